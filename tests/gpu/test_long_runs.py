"""A long run holds no more at its end than early on, even if Python's collector never runs."""

import gc
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from talks import talking
from workspaces import model

from snaketune.inference.engine import buffers, cuda_graphs

HALF = {"bf16": True}
SAMPLING = HALF | {"num_generations": 4, "max_completion_length": 5, "per_device_train_batch_size": 4}
REWARD = "def high(completion_ids, **_):\n    return [sum(ids) / len(ids) / 100 for ids in completion_ids]\n"
RUNS = {
    "grpo": model(SAMPLING | {"beta": 0.1}, method="grpo", lora={"r": 4}, rewards=["mine.py:high"]),
    "sft": model(HALF),
    "distill": model(HALF, method="distill", teacher="teacher"),
    **{method: model(HALF, method=method, data="pairs") for method in ("dpo", "kto", "orpo", "reward")},
}


def bytes_held():
    """The simulated GPU counts no memory while it computes, so tensors are looked for."""
    storages = (each.untyped_storage() for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    return torch.cuda.memory_allocated() or sum({each.data_ptr(): each.nbytes() for each in storages}.values())


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize(
    ("name", "first", "last"),
    [
        ("grpo", 3, 6),
        pytest.param("episodes", 6, 12, marks=pytest.mark.slow),  # the kept KV cache grows in the first steps
        *(pytest.param(name, 10, 200, marks=pytest.mark.slow) for name in RUNS),
    ],
)
def test_memory_is_flat(workspace, at_step, no_collector, name, first, last):
    Path("mine.py").write_text(REWARD)
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(24))
    workspace.config["datasets"]["pairs"] = {"source": "pairs.jsonl", "split": {"test": 0}}
    spec, held = RUNS.get(name) or talking(workspace, HALF), []
    for step in (first, last):
        at_step(step, lambda _: held.append((bytes_held(), torch.cuda.memory_reserved())))
    spec = spec | {"train": spec["train"] | {"max_steps": last, "logging_steps": 1}}
    workspace.build(models={"m": spec, "teacher": {"base": "base"}})
    (early, reserved_early), (late, reserved_late) = held
    print(f"{name}: {early:,} bytes at step {first}, {late:,} at step {last}")
    assert 0 < late < 1.05 * early  # steps differ a little by their rows' lengths
    assert reserved_late - reserved_early < 2**26


@pytest.mark.parametrize("adapter", [{}, {"lora": {"r": 4}}], ids=["full", "lora"])
def test_graphs_are_kept_between_steps_and_read_the_new_weights(workspace, simulated, monkeypatch, adapter):
    Path("mine.py").write_text(REWARD)
    captures, own = [], cuda_graphs.Replayed._capture
    monkeypatch.setattr(cuda_graphs.Replayed, "_capture", lambda *given: captures.append(1) or own(*given))
    spec = model(SAMPLING | {"max_steps": 4, "learning_rate": 0.02}, method="grpo", rewards=["mine.py:high"], **adapter)

    def run(room):
        captures.clear()
        shutil.rmtree("results/models", ignore_errors=True)
        monkeypatch.setattr(buffers.Kept, "has_room", lambda *_: room)
        workspace.build(models={"m": spec})
        return len(captures), Path("results/models/m/loss.csv").read_text()

    (anew, expected), (kept, found) = run(False), run(True)
    assert found == expected
    assert 0 < kept <= anew - 2


def test_every_graph_is_captured_in_one_pool(workspace, simulated):
    from simulation import POOLS

    Path("mine.py").write_text(REWARD)
    workspace.build(models={"m": model(SAMPLING | {"max_steps": 2}, method="grpo", rewards=["mine.py:high"])})
    assert len(POOLS) == 1
