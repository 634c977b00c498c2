"""A method is one file, and every setting that it accepts is read."""

import ast
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
from transformers import TrainingArguments
from workspaces import model

import snaketune
import snaketune.training.methods
from snaketune.cli import main
from snaketune.config import library_table, methods, training
from snaketune.config.models import Model
from snaketune.errors import UserError

PACKAGE = Path(snaketune.__file__).parent
PROJECT = Path(__file__).parents[2]
BUILT_IN = list(methods.names())

READ_ELSEWHERE = {
    "tf32 ddp_backend ddp_timeout": "by the settings class, as it is made",
    "vllm_importance_sampling_cap": "the same, into `vllm_importance_sampling_clip_max`",
    "gradient_checkpointing gradient_checkpointing_kwargs": "under their new names",
    "run_name project trackio_space_id trackio_bucket_id trackio_static_space_id": "by a tracker",
    "optim_target_modules": "by the optimizers that take it",
    "log_level_replica": "on the other ranks",
    "data_seed": "by the schedule of rows",
    "router_aux_loss_coef": "for a mixture of experts",
    "disable_tqdm": "there is no tqdm bar to disable",
    "log_multimodal": "there are no images to log",
    "num_completions_to_print log_unique_prompts": "see test_logs.py",
    "vllm_model_impl vllm_enable_sleep_mode vllm_structured_outputs_regex vllm_server_base_url vllm_server_host "
    "vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length "
    "vllm_tensor_parallel_size vllm_mode": "see test_vllm.py",
}
"""Settings that a plain run in one process does not read."""


@pytest.fixture
def simpo(tmp_path, monkeypatch):
    """The example of CONTRIBUTING.md, as one new file."""
    text = (PROJECT / "CONTRIBUTING.md").read_text()
    (example,) = re.findall(r"```python\n(# src/snaketune/training/methods/simpo.py.*?)```", text, re.S)
    (tmp_path / "methods").mkdir()
    (tmp_path / "methods/simpo.py").write_text(example)
    package = snaketune.training.methods
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / "methods")])
    methods.names.cache_clear()
    yield
    methods.names.cache_clear()
    methods.find.cache_clear()
    sys.modules.pop(f"{package.__name__}.simpo", None)


def test_a_new_method_is_checked_shown_and_trained(workspace, simpo, capsys):
    tiny.write_rows(Path("chat.jsonl"), tiny.pairs())
    spec = model({"max_steps": 16, "beta": 2, "simpo_gamma": 1}, method="simpo")
    workspace.build(models={"m": spec}, evals={"e": {"data": "chat", "metrics": ["preference_accuracy"]}})
    assert workspace.read("evals/e/m/metrics.json")["preference_accuracy"]["value"] > 0.8
    assert (main(["show", "m"]), main(["check"])) == (0, 0)
    shown = capsys.readouterr().out
    assert ", rejected: " in shown and "16 steps" in shown
    with pytest.raises(UserError, match="cpo_alpha: cannot be set: SimPO has no such setting"):
        workspace.build(models={"m": model({"cpo_alpha": 2}, method="simpo")})


@pytest.mark.parametrize("name", [*BUILT_IN, "simpo"])
def test_every_accepted_setting_is_read(workspace, simpo, monkeypatch, name):
    """By a run, or else, as a setting of one loss among many is, by a line of the method's own file."""
    method, read, own_setting = methods.find(name), set(), Model.setting

    def watched(args, key):
        frame = sys._getframe(1)
        if frame.f_locals.get("self") is not args or frame.f_code.co_name.startswith(("get_", "should_")):
            read.add(key)  # and not by the class itself, to check it or to copy it
        return object.__getattribute__(args, key)

    monkeypatch.setattr(TrainingArguments, "__getattribute__", watched)
    monkeypatch.setattr(Model, "setting", lambda spec, key: read.add(key) or own_setting(spec, key))
    tiny.write_rows(Path("chat.jsonl"), tiny.rows(24) if "preference" not in method.shapes else tiny.pairs(24))
    train = {"max_steps": 1, "save_steps": 1, "activation_checkpointing": True}
    if method.has_rewards:
        spec = model(train | {"num_generations": 4, "max_completion_length": 4}, rewards=["length"])
    else:
        spec = model(train | {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True})
    spec |= {"method": name} | ({"teacher": "teacher"} if method.has_teacher else {})
    teacher = {"teacher": {"base": str(tiny.save(Path("large"), hidden_size=96))}} if method.has_teacher else {}
    workspace.make("datasets/chat", "tokens/m", "models/m", models={"m": spec} | teacher)

    accepted = {*library_table.fields(method.settings_class), *method.own_fields}
    accepted = {key for key in accepted if not training.why_refused(key, name)}
    named = set(re.findall(r"\bargs\.(\w+)", inspect.getsource(sys.modules[method.__module__])))
    unread = accepted - read - named - set(" ".join(READ_ELSEWHERE).split())
    if method.has_rewards:  # there is no best model, and that has no effect without one
        unread -= {"greater_is_better"}
    assert not unread, "read these, or refuse them"


def compared_words(tree, tables=True):
    """Yield each text that is compared, matched, or used as a key with something that is called `method`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Compare | ast.Subscript | ast.Match) or (
            isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("get", "startswith")
        ):
            parts = list(ast.walk(node))
            words = {getattr(part, field, None) for part in parts for field in ("id", "attr")}
            texts = {part.value for part in parts if isinstance(part, ast.Constant)}
            if "method" in words | texts:
                yield from ((node.lineno, text) for text in texts)
        elif tables and isinstance(node, ast.Tuple | ast.List | ast.Set | ast.Dict):  # or is in a table of them
            items = node.keys if isinstance(node, ast.Dict) else node.elts
            texts = {item.value for item in items if isinstance(item, ast.Constant)} & set(BUILT_IN)
            yield from ((node.lineno, text) for text in texts if len(texts) > 1)


@pytest.mark.unit
def test_no_methods_name_is_compared():
    sources = {file: file.read_text() for file in PACKAGE.rglob("*.py")}
    foreign = PACKAGE / "config/foreign"  # its tables are keyed by other tools' words, some of which are ours too
    found = [
        f"{file.relative_to(PACKAGE)}:{line}: {word}"
        for file, source in sources.items()
        if any(f'"{name}"' in source for name in BUILT_IN)
        for line, word in compared_words(ast.parse(source), tables=file.parent != foreign)
        if word in BUILT_IN
    ]
    assert found == [], "declare a property in the method's file"
    for code in ('spec.method == "dpo"', 'found["method"] in ("sft", "x")', '{"dpo": 1, "kto": 2}'):
        assert {word for _, word in compared_words(ast.parse(code))} & set(BUILT_IN)


def test_the_methods_declare_themselves_without_heavy_imports():
    code = "import sys; from snaketune.config import training; training.every_name();"
    code += "assert not {'torch', 'numpy', 'transformers', 'trl'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"method": "dop"}, "'dop' is not a choice.*'dpo'"),
        ({"method": "dpo", "train_on": "all"}, "applies to `method: distill` or .*`method: sft`, not to dpo"),
        ({"train": {"optim": "galore_adamw_layerwise"}}, "updates weights in each backward pass"),
        ({"teacher": "t"}, "only `method: distill` has a teacher"),
        ({"rewards": ["length"]}, "only `method: grpo` has rewards"),
        ({"method": "kto", "train": {"per_device_train_batch_size": 1}}, "needs two or more"),
        ({"method": "dpo", "train": {"loss_type": ["sigmoid", "aot"]}}, "'aot' is not a choice"),
        ({"method": "dpo", "train": {"f_divergence_type": "forward_kl", "loss_type": "apo_zero"}}, "only reverse_kl"),
        ({"method": "dpo", "train": {"label_smoothing": 0.5, "loss_type": "udpo"}}, "below 0.5"),
        ({"method": "grpo", "rewards": ["length"], "train": {"use_vllm": True, "loss_type": "vespo"}}, "token_mask"),
        ({"method": "grpo", "rewards": ["length"], "train": {"num_generations": 3}}, "divide the 8 replies"),
    ],
    ids=str,
)
def test_what_does_not_suit_a_method_is_refused_with_the_config(settings, words):
    with pytest.raises(ValueError, match=words):
        Model.model_validate({"base": "base", "data": "chat"} | settings)
