"""Episodes on a GPU, in its half precision."""

import pytest
from talks import talking

from snaketune.inference.engine import cuda_graphs, dialogues

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("settings", [{}, {"lora": {"r": 4}}], ids=str)
def test_rollouts_keep_their_cache_and_their_graph(workspace, settings):
    workspace.build(models={"m": talking(workspace, {"max_steps": 2, "bf16": True}, **settings)})
    training = workspace.read("models/m/training.json")
    assert training["fast_paths"]["dropped"] == {}
    assert {dialogues.NAME, cuda_graphs.NAME} <= set(training["fast_paths"]["ran"])
    assert "4" in training["episodes"]["turns"]
