"""The parts of transformers' `Trainer` that the loop uses. tests/parity/test_stock_loop.py holds the whole to it."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from transformers import TrainerCallback

from snaketune.upstream import trainer_parts

pytestmark = pytest.mark.unit


def test_biases_and_norms_get_no_weight_decay():
    model = tiny.model(attention_bias=True)
    spared = dict(model.named_parameters()).keys() - trainer_parts.decayed_names(model)
    assert spared == {name for name, weight in model.named_parameters() if weight.ndim == 1}


def test_a_tracker_is_found_by_its_name():
    (tracker,) = trainer_parts.trackers(["tensorboard"])
    assert issubclass(tracker, TrainerCallback) and "TensorBoard" in tracker.__name__
    assert trainer_parts.trackers([]) == []


@pytest.mark.parametrize("skip", [True, False])
def test_memory_is_measured_on_request_under_the_callers_name(skip):
    def train():
        tracker, found = trainer_parts.memory_tracker(skip), {}
        tracker.start()
        tracker.stop_and_update_metrics(found)
        return found

    assert ("train_mem_cpu_alloc_delta" in train()) != skip


def test_a_quantization_without_gradients_is_named():
    model = tiny.model()
    assert trainer_parts.why_untrainable(model) is None
    settings = SimpleNamespace(quant_method="fp8")
    model.is_quantized = True
    model.hf_quantizer = SimpleNamespace(is_trainable=False, is_qat_trainable=True, quantization_config=settings)
    assert "fp8" in trainer_parts.why_untrainable(model)


def test_random_states_are_read_without_running_a_pickle(tmp_path):
    torch.save({"python": random.getstate(), "numpy": np.random.get_state()}, file := tmp_path / "rng_state.pth")
    states = trainer_parts.load_rng_states(file)
    assert states["python"] == random.getstate() and (states["numpy"][1] == np.random.get_state()[1]).all()
    torch.save({"python": random.Random()}, file)
    with pytest.raises(Exception, match="Weights only load failed"):
        trainer_parts.load_rng_states(file)
