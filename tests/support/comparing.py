"""Random trees of rows, and their loss and gradients by snaketune's passes and by each row alone."""

import numpy as np
import pytest
import tiny
import torch

from snaketune.compute import batching, forward, self_check
from snaketune.compute.runner import ModelRunner
from snaketune.models import adapters, hardware, loading
from snaketune.models.loaded import LoadedModel
from snaketune.tokens.store import Tokens

CPU = hardware.Hardware(torch.device("cpu"), torch.float32, "cpu", 0)
DEVICE = hardware.detect(bf16=False)


def random_rows(seed, count=9, longest=30):
    """Each row starts as an earlier one does. Some repeat it, and some are only its beginning."""
    draw, rows = np.random.default_rng(seed), []
    while len(rows) < count:
        start = rows[draw.integers(len(rows))].ids if rows else np.zeros(0, np.uint32)
        start = start[: draw.choice([0, len(start), draw.integers(len(start) + 1)])]
        ids = np.concatenate((start, draw.integers(4, tiny.VOCABULARY, draw.choice([0, draw.integers(1, longest)]))))
        if len(ids) > 1:
            trained = draw.random(len(ids)) < 0.4
            trained[0], trained[-1] = False, True
            rows.append(Tokens(ids.astype(np.uint32), trained.astype(np.uint8)))
    return [*rows, rows[0], Tokens(rows[1].ids[:2], np.array([0, 1], np.uint8))]


def gradients(model):
    found = torch.cat([p.grad.to_dense().flatten() for p in model.parameters() if p.requires_grad])
    model.zero_grad()
    return found


def alone(model, rows):
    """The loss and gradients of a transformers model, or of a runner's, by its own forward pass."""
    model, total = model.model if isinstance(model, ModelRunner) else model, 0.0
    for ids, trained in rows:
        inputs = hardware.to_device(ids.astype(np.int64), model.device)[None]
        labels = inputs.masked_fill(hardware.to_device(trained == 0, model.device), -100)
        loss = model(input_ids=inputs, labels=labels, num_items_in_batch=1, use_cache=False).loss
        loss.backward()
        total += loss.item()
    return total, gradients(model)


def shared(runner, rows, size=48):
    """The same by snaketune's passes, on the runner's paths."""
    total = 0.0
    if runner.buffers:
        runner.buffers.begin_step()
    for members, _ in batching.passes(rows, runner.shares_prefixes, size, batching.rules_for(runner.inner.config)):
        loss = -forward.log_probs(runner, [rows[index] for index in members]).log_probs.sum()
        loss.backward()
        total += loss.item()
    return total, gradients(runner.model)


def takes_trees(runner, rows, training=None):
    self_check.enable_fast_paths(runner, rows, training)
    return runner.shares_prefixes


def on_trees(model):
    """A runner for a bare model, which shares prefixes unchecked."""
    forward.enable_trees(runner := ModelRunner(LoadedModel(model.eval())))
    return runner


def assert_same(ours, plain, tolerance=1e-4):
    assert ours[0] == pytest.approx(plain[0], rel=tolerance)
    assert plain[1].norm() > 0
    assert (ours[1] - plain[1]).norm() <= tolerance * plain[1].norm()


def load(folder, family, mode="full", lora=None, stop=None, device=CPU, **changes):
    if mode == "4-bit":
        pytest.importorskip("bitsandbytes")
    tiny.model(family, **changes).save_pretrained(folder)
    loaded = loading.load(loading.Weights(folder, quantized=mode == "4-bit"), device, torch.float32)
    if mode != "full":
        loaded = adapters.add(loaded, {"init_lora_weights": False} | (lora or {}), stop)
    loaded.model.train()
    return ModelRunner(loaded)
