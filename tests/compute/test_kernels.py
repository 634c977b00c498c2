"""Each attention kernel and fused operator against its formula, on whichever device is here, and their trials."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from comparing import DEVICE, alone, assert_same, load, random_rows, shared, takes_trees
from torch.nn.attention import flex_attention

from snaketune.compute import attention, compiled_regions, fast_paths, forward, fused, head, self_check
from snaketune.compute.attention import blocks, flash, flex, segments
from snaketune.compute.attention.terms import AttentionKind, Branches
from snaketune.compute.fused import gate, lora, norm, rotary
from snaketune.inference.engine import decode_attention
from snaketune.models import hardware
from snaketune.tokens import tree
from snaketune.upstream import torch_compiler

HALF = hardware.detect().dtype if DEVICE.device.type == "cuda" else torch.bfloat16
EXTRAS = [{}, {"windowed": True}, {"capped": True}, {"sinks": True, "windowed": True}, {"value_width": 32}]


def by_rows(kind, built, query, key, value, sinks=None):
    """In fp64, from a mask of every node's ancestors."""
    call, seen = attention.trial_call(kind), torch.zeros(len(query), len(query), dtype=torch.bool)
    for path in np.split(built.paths, np.cumsum([length for _, length in built.segments])[:-1]):
        for depth, node in enumerate(path):
            seen[node, path[max(0, depth + 1 - (call.window or len(path))) : depth + 1]] = True
    key, value = (each.repeat_interleave(kind.heads // kind.key_heads, 1) for each in (key, value))
    scores = torch.einsum("qhw,khw->hqk", query, key) * call.scale
    scores = ((scores / call.cap).tanh() * call.cap if call.cap else scores).masked_fill(~seen, -math.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None, None].expand(-1, len(query), 1)), 2)
    return torch.einsum("hqk,khw->qhw", scores.softmax(-1)[..., : len(key)], value)


def assert_right(kernel, kind, seed):
    built = tree.build(random_rows(seed, count=6, longest=200))
    inputs = attention.trial_inputs(kind, len(built.ids))
    exact = fast_paths.with_gradients(partial(by_rows, kind, built), [each.cpu().double() for each in inputs])
    branches = Branches(built.segments, torch.from_numpy(built.paths).to(kind.device))
    found = [each.cpu() for each in attention.results(kernel, kind, branches, inputs)]
    assert fast_paths.difference(found, exact) < fast_paths.ROUNDING[kind.dtype] / 2, kernel.NAME


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("extras", EXTRAS, ids=str)
def test_every_kernel_that_takes_a_kind_of_attention_gets_it_right(monkeypatch, dtype, extras):
    monkeypatch.setattr(segments, "MASKED_QUERIES", 50)
    kind = AttentionKind(DEVICE.device, dtype, 4, 2, 16, 16)._replace(**extras)
    takers = [kernel for kernel in attention.BEST_FIRST if kernel.takes(kind)] + [blocks]
    for seed, kernel in enumerate(takers):
        assert_right(kernel, kind, [seed, len(str(extras))])
    assert attention.choose(kind) is takers[0], fast_paths.dropped


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the compiled kernel, in the test above")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("extras", [{"capped": True}, {"sinks": True, "capped": True, "windowed": True}], ids=str)
def test_flex_attention_is_given_the_right_mask_cap_and_sinks(monkeypatch, extras):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "_compiled", lambda: flex_attention.flex_attention)
    assert_right(flex, AttentionKind(DEVICE.device, torch.float32, 4, 2, 16, 16)._replace(**extras), 1)


@pytest.mark.parametrize("window", [None, 40, 300])
@pytest.mark.parametrize("seed", range(3))
def test_flex_attention_skips_no_block_that_counts_and_masks_none_that_it_calls_full(seed, window):
    built = tree.build(random_rows(seed, longest=700))
    size = -(-len(built.ids) // flex.BLOCK) * flex.BLOCK
    mask, nodes = flex.block_mask(built.segments, size, window, torch.device("cpu")), torch.arange(size)
    seen = mask.mask_mod(0, 0, nodes[:, None], nodes[None]).view(-1, flex.BLOCK, size // flex.BLOCK, flex.BLOCK)
    some, every = seen.any(3).any(1), seen.all(3).all(1)
    listed = mask.to_dense()[0, 0].bool()
    assert not (some & ~listed).any()
    assert listed.sum() < len(listed) * (len(listed) + 1) / 2
    for row, count, full in zip(every, mask.full_kv_num_blocks[0, 0], mask.full_kv_indices[0, 0], strict=True):
        assert row[full[:count].long()].all()
    assert window or mask.full_kv_num_blocks.sum() > 0


class WrongGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, upstream):
        return upstream / 2


def fail(*_):
    raise RuntimeError("no kernel image is available")


SPOILERS = {"raises": fail, "nan": lambda result: result * math.nan, "gradient": WrongGradient.apply}


@pytest.mark.parametrize("spoil", SPOILERS)
@pytest.mark.unit
def test_a_kernel_that_raises_or_differs_is_dropped_by_name(monkeypatch, capsys, spoil):
    kind = AttentionKind(DEVICE.device, HALF, 4, 2, 16, 16)
    best = next(kernel for kernel in attention.BEST_FIRST if kernel.takes(kind))
    monkeypatch.setattr(best, "attend", lambda *given, own=best.attend: SPOILERS[spoil](own(*given)))
    assert attention.choose(kind) is not best
    assert list(fast_paths.dropped) == [best.NAME]
    assert f"not using {best.NAME}, since " in capsys.readouterr().err


def test_a_kernel_that_ignores_the_window_is_dropped_though_no_row_reaches_it_yet(tmp_path, monkeypatch):
    runner = load(tmp_path, "mistral", device=DEVICE, sliding_window=400)
    kind = AttentionKind(DEVICE.device, torch.float32, 4, 2, 16, 16, windowed=True)
    best = next(kernel for kernel in attention.BEST_FIRST if kernel.takes(kind))
    monkeypatch.setattr(best, "attend", lambda *given, own=best.attend: own(*given[:4], given[4]._replace(window=None)))
    assert takes_trees(runner, random_rows(0))
    assert best.NAME in fast_paths.dropped


@pytest.mark.parametrize("spoil", SPOILERS)
def test_fused_operators_that_spoil_the_model_are_dropped_and_the_tree_stays(tmp_path, monkeypatch, spoil):
    runner, rows = load(tmp_path, "qwen3", device=DEVICE), random_rows(0)
    plain = alone(runner, rows)
    monkeypatch.setattr(gate, "_mlp", lambda *given, own=gate._mlp: SPOILERS[spoil](own(*given)))
    assert takes_trees(runner, rows, DEVICE)
    assert list(fast_paths.dropped) == [fused.NAME]
    assert_same(shared(runner, rows), plain)
    assert gate.NAME not in fast_paths.taken


def test_a_tree_that_gives_nan_is_not_taken(tmp_path, monkeypatch):
    monkeypatch.setattr(head, "log_probs", lambda *given, own=head.log_probs: own(*given) * math.nan)
    assert not takes_trees(load(tmp_path, "llama", device=DEVICE), random_rows(0))
    assert "by nan" in fast_paths.dropped[self_check.NAME]


@pytest.mark.parametrize("family", ["qwen3", "gemma2"])
def test_fused_operators_run_both_ways_after_a_change_of_mode(tmp_path, monkeypatch, family):
    runner, rows, backward = load(tmp_path, family, "lora", device=DEVICE), random_rows(0), set()
    assert takes_trees(runner, rows, DEVICE)
    for operator in (norm._Norm, gate._Gate, rotary._Rotate):
        noted = partial(lambda name, own, *given: backward.add(name) or own(*given), operator, operator.backward)
        monkeypatch.setattr(operator, "backward", staticmethod(noted))
    fast_paths.taken.clear()
    runner.model.train().eval().train()
    forward.log_probs(runner, rows).log_probs.sum().backward()
    calls = [fast_paths.taken[part.NAME] for part in (norm, gate, rotary, lora)]
    assert (calls, len(backward)) == ([9, 2, 2, 14], 3)


@pytest.mark.parametrize("way", [head.plain, head.fused] if torch.cuda.is_available() else [head.plain])
@pytest.mark.unit
def test_the_loss_head_sums_its_slices_in_fp32(monkeypatch, way):
    """Every row of the output layer has one large part, which cancels only in the sum over the whole vocabulary."""
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", 1)
    like = torch.empty(0, dtype=HALF, device=DEVICE.device)
    hidden, weight = fast_paths.noise(8, 16, like=like) / 4, fast_paths.noise(20000, 16, like=like, seed=1)
    hidden[:, 0], weight[:, 0], targets = 0, 200, torch.arange(8, device=like.device) * 2400
    hidden.requires_grad_()
    way(targets, None, hidden, weight).sum().backward()
    assert hidden.grad[:, 0].abs().max() < 0.1


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU compiles them in every other test, if it can")
@pytest.mark.slow
def test_compiled_regions_give_the_plain_gradients_for_any_number_of_tokens(tmp_path, monkeypatch):
    """By the real compiler, for this CPU."""
    monkeypatch.setattr(compiled_regions, "compiles", lambda _: True)
    runner, rows = load(tmp_path, "llama"), random_rows(0)
    plain = alone(runner, rows)
    assert takes_trees(runner, rows, DEVICE)
    monkeypatch.setattr(torch_compiler, "Kernel", fail)
    assert_same(shared(runner, rows), plain)
    assert fast_paths.taken[compiled_regions.NAME] > 50
    assert not fast_paths.dropped


@pytest.mark.parametrize("spoil", ["raises", "nan"])
@pytest.mark.unit
def test_a_region_that_is_compiled_wrongly_runs_as_it_is_written(monkeypatch, spoil):
    monkeypatch.setattr(compiled_regions, "compiles", lambda _: True)
    monkeypatch.setattr(torch_compiler, "Kernel", lambda own, _: lambda _, given: (SPOILERS[spoil](*own(*given)),))
    assert compiled_regions.Region(lambda values: (2 * values,))(torch.ones(2, 3))[0].sum() == 12
    assert compiled_regions.NAME in fast_paths.dropped


@pytest.mark.unit
def test_a_trial_runs_without_tf32_and_the_run_keeps_it():
    matmul, seen = torch.backends.cuda.matmul, []
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert fast_paths.proved("any", 1, lambda: seen.append(matmul.fp32_precision))
        assert [*seen, matmul.fp32_precision] == ["ieee", "tf32"]
    finally:
        matmul.fp32_precision = before


@pytest.mark.parametrize("extras", [{}, {"sinks": True}, {"sinks": True, "windowed": True}], ids=str)
def test_flash_attention_decodes_on_the_cache(extras):
    kind = AttentionKind(DEVICE.device, HALF, 4, 2, 16, 16)._replace(**extras)
    if not flash.takes(kind):
        pytest.skip("flash attention runs from an A100 on")
    assert fast_paths.failure(partial(decode_attention.prove, decode_attention.FLASH, kind)) is None
