"""All that snaketune knows of a model is in its runner."""

from pathlib import Path

import pytest
from comparing import load, random_rows, takes_trees
from transformers import AutoModelForCausalLM
from workspaces import model

from snaketune.compute import fast_paths, forward
from snaketune.compute.runner import ModelRunner
from snaketune.inference.engine import dialogues, hf_generate, slots
from snaketune.models import loading

REWARD = "def high(completion_ids, **_):\n    return [sum(ids) for ids in completion_ids]\n"
NOT_OURS = {"forward", "_is_accelerate_prepared"}
"""A `forward` that is replaced by a fused one, and accelerate's mark."""


def attribute_names(network):
    parts = (*network.modules(), *network.parameters(), network.config)
    return {name for part in parts for name in vars(part)}


def test_a_model_has_no_attribute_of_ours_after_training_and_generating(workspace, at_step):
    Path("mine.py").write_text(REWARD)
    runners, train = [], {"max_steps": 2, "num_generations": 2, "max_completion_length": 3}
    at_step(2, lambda loop: runners.append(loop.run.runner))
    workspace.build(models={"m": model(train, method="grpo", rewards=["mine.py:high"])})
    (runner,), prompt = runners, list(range(20, 40))
    assert runner.shares_prefixes and runner.buffers and runner.is_fused and runner.verdicts[slots.NAME]
    assert dialogues.supported(runner, [prompt]) and hf_generate.choose(runner, prompt, [2]).cached
    assert attribute_names(runner.model) - attribute_names(AutoModelForCausalLM.from_pretrained("base")) <= NOT_OURS


def test_a_path_is_tried_once_for_a_model_and_again_for_another(tmp_path, capsys):
    first, trials = load(tmp_path, "llama"), []

    def trial():
        trials.append(1)
        raise fast_paths.Unsuited("it is wrong")

    second = ModelRunner(loading.empty(tmp_path, False))
    assert [each.proved("a path", trial) for each in (first, first, second)] == [False] * 3
    assert len(trials) == 2
    assert capsys.readouterr().err.count("not using a path, since it is wrong") == 1


@pytest.mark.parametrize("pads", [True, False])
def test_a_reference_takes_the_paths_that_were_checked_for_the_model(tmp_path, pads):
    checked, reference = (load(tmp_path, "llama") for _ in range(2))
    assert takes_trees(checked, random_rows(0))
    checked.shares_prefixes = checked.pads = pads
    forward.copy_fast_paths(checked, reference)
    assert (reference.is_fused, reference.shares_prefixes, reference.pads) == (True, pads, pads)
