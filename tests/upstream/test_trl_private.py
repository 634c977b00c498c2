"""`upstream/trl_private.py` lists exactly the trainers' private names that snaketune uses, and none has changed."""

import ast
import importlib
import inspect
import re
from functools import cache
from hashlib import sha256
from pathlib import Path

import pytest
import trl

import snaketune
from snaketune.config.methods import METHODS
from snaketune.upstream import trl_private

SOURCE = Path(snaketune.__file__).parent
TRAINERS = (trl.SFTTrainer, trl.DPOTrainer, trl.KTOTrainer, trl.RewardTrainer, trl.GRPOTrainer)
FOLLOWED = {"GKDTrainer": METHODS["distill"].module, "ORPOTrainer": METHODS["orpo"].module}
"""No trainer of snaketune is made from these."""
LISTED = trl_private.OVERRIDDEN | trl_private.USED
# Before changing one, read what the library changed, and run test_same_as_trl.py and test_several_gpus.py.
FINGERPRINTS = {
    "_send_telemetry": "c4058f07d080",
    "_prepare_dataset": "9582cf561e5b",
    "_move_model_to_device": "45db0d07f32c",
    "_wrap_model": "640bffd20a22",
    "_get_grad_norm": "c9a920051594",
    "_save_checkpoint": "fb95140acb1f",
    "_load_from_checkpoint": "a32f67c71784",
    "_load_optimizer_and_scheduler": "ee3c98e65356",
    "_load_best_model": "a407ef5eeb01",
    "_tokenize_prompts": "498f33cda8b6",
    "_generate_single_turn": "7dbfdc5086d1",
    "_calculate_rewards": "ca9844a29fa1",
    "_save_rng_state": "920644393022",
    "_save_scaler": "9f5fc3dadc31",
    "_generate_and_score_completions": "984c65f51202",
    "_tokenizer": "cb0120a90ecb",
    "_log_metric": "e3f77f17fa8e",
    "_log_completion_extra": "be7a333fc1c8",
    "_metrics": "101c815f9f10",
    "DPOTrainer.__init__": "c112f6b3ea27",
    "KTOTrainer.__init__": "4aaa1aaf0de3",
    "DPOTrainer._compute_loss": "bc783464e739",
    "KTOTrainer._compute_loss": "06606802e6e5",
    "GRPOTrainer._compute_loss": "efd7eb3d76cd",
    "RewardTrainer.compute_loss": "f4233af5a9a3",
    "ORPOTrainer.concatenated_forward": "427b4511ef70",
    "ORPOTrainer.odds_ratio_loss": "e4277f1d7ba6",
    "ORPOTrainer.get_batch_loss_metrics": "3ea8a2bc3390",
    "GKDTrainer.compute_loss": "3e2cf3ce1e4a",
    "GKDTrainer.generalized_jsd_loss": "9e884b28dc79",
}


@cache
def library(followed=None):
    """The text and the tree of each trainer, and of the classes that it is made from."""
    trainers = [getattr(importlib.import_module(FOLLOWED[followed]), followed)] if followed else TRAINERS
    texts = {each.__name__: inspect.getsource(each) for trainer in trainers for each in trainer.__mro__[:-1]}
    return {name: (text.splitlines(), ast.parse(text).body[0]) for name, text in sorted(texts.items())}


def evidence(listed):
    """A method's whole source. For a bare name also each line that uses it, since an override must still be called."""
    only, _, name = listed.rpartition(".")
    for owner, (lines, tree) in (library(only) if only in FOLLOWED else library()).items():
        for node in tree.body if only in ("", owner) else ():
            if getattr(node, "name", None) == name:
                first = min(each.lineno for each in (node, *node.decorator_list))
                yield from (owner, *lines[first - 1 : node.end_lineno])
        yield from (line.strip() for line in lines if not only and re.search(rf"\.{name}\b", line))


def private_names(tree):
    """Defined, assigned, read, or spelt as text for `getattr`."""
    fields = {ast.FunctionDef: "name", ast.Attribute: "attr", ast.Name: "id", ast.Constant: "value"}
    found = (getattr(node, fields[type(node)]) for node in ast.walk(tree) if type(node) in fields)
    return {name for name in found if isinstance(name, str) and re.fullmatch(r"_[a-z]\w*", name)}


def trees(folder):
    return {file: ast.parse(file.read_bytes()) for file in folder.rglob("*.py") if file.stem != "trl_private"}


@pytest.mark.parametrize("name", LISTED | trl_private.REPLACED)
@pytest.mark.filterwarnings("ignore:.*trl.experimental")
def test_the_installed_library_has_not_changed_it(name):
    found = "\n".join(evidence(name))
    assert found, f"{name} is gone"
    assert sha256(found.encode()).hexdigest()[:12] == FINGERPRINTS.get(name), f"{name} has changed"


def test_the_list_has_every_private_name_that_is_used_and_no_other():
    theirs = set().union(*(private_names(tree) for _, tree in library().values()))
    ours = set().union(*map(private_names, trees(SOURCE / "training").values()))
    # Elsewhere a class's own private names are no trainer's.
    for tree in trees(SOURCE).values():
        reached = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute))
        ours |= {node.attr for node in reached if "trainer" in ast.unparse(node.value).lower()}
    assert ours & theirs == set(LISTED)


def test_the_source_imports_no_mock():
    imports = [
        f"{file.name}: {ast.unparse(node)}"
        for file, tree in trees(SOURCE).items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert imports
    assert [each for each in imports if re.search(r"\b(unittest|mock)\b", each)] == []
