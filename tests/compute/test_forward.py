"""The prefix tree gives the numbers and gradients of each row alone through the model's own forward pass."""

from itertools import product

import numpy as np
import pytest
import torch
from comparing import DEVICE, alone, assert_same, load, random_rows, shared, takes_trees

from snaketune.compute.cpu import cpu_matmul, in_place
from snaketune.config.models import Model
from snaketune.tokens import tree
from snaketune.tokens.encoding import Sequence
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import RowWriter, TokenRows, Tokens
from snaketune.upstream import torch_cpu

QUICK = {("llama", "4-bit", True), ("qwen2", "lora", False), ("qwen3", "full", True), ("phi", "full", False)}


@pytest.mark.parametrize(
    ("family", "mode", "checkpointing"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
        for case in product(["llama", "qwen2", "qwen3", "phi"], ["full", "lora", "4-bit"], [False, True])
    ],
)
def test_loss_and_gradients_equal_the_plain_paths(tmp_path, family, mode, checkpointing):
    runner = load(tmp_path, family, mode, tie_word_embeddings=family == "qwen3")
    batches = [random_rows([seed, len(family), len(mode)]) for seed in range(3)]
    expected = [alone(runner, rows) for rows in batches]
    assert_same(shared(runner, batches[0], size=4), expected[0])
    assert takes_trees(runner, batches[0])
    if checkpointing:
        runner.model.activation_checkpointing_enable()
    assert_same(shared(runner, batches[0]), expected[0])
    runner.buffers = in_place.Buffers(runner.model)
    for rows, plain in zip(batches[1:], expected[1:], strict=True):
        assert_same(shared(runner, rows), plain)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 6}),
        ("gemma3_text", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 4.0}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("bloom", {}),
        ("llama4_text", {"attention_chunk_size": 8, "num_local_experts": 2, "intermediate_size_mlp": 64}),
    ],
)
def test_other_models_are_right_by_whichever_path(tmp_path, capsys, family, changes):
    runner, rows = load(tmp_path, family, device=DEVICE, **changes), random_rows(5)
    plain = alone(runner, rows)
    share = takes_trees(runner, rows)
    assert share == (family not in ("bloom", "llama4_text"))
    assert share != ("prefixes are not shared" in capsys.readouterr().err)
    assert_same(shared(runner, rows, 48 if share else 3), plain)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("extra", [{"stop": 7}, {"lora": {"modules_to_save": ["lm_head"]}}])
def test_rows_of_the_output_layer_that_an_adapter_trains_get_their_gradients(tmp_path, tied, extra):
    runner, rows = load(tmp_path, "llama", "lora", tie_word_embeddings=tied, **extra), random_rows(2)
    plain = alone(runner, rows)
    assert takes_trees(runner, rows)
    runner.buffers = in_place.Buffers(runner.model)
    assert_same(shared(runner, rows), plain)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.unit
def test_the_products_for_amd_are_the_layers_own_and_come_off_again(monkeypatch, capability, bias):
    monkeypatch.setattr(cpu_matmul, "_is_amd", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    torch.manual_seed(0)
    layer = torch.nn.Linear(24, 40, bias=bias)
    own, inputs = layer.forward, [torch.randn(*rows, 24) for rows in ((1,), (3, 5), (2, cpu_matmul.FEW_ROWS))]
    with torch.no_grad(), cpu_matmul.installed(layer):
        assert layer.forward != own
        for each in inputs:
            torch.testing.assert_close(layer(each), own(each))
    assert layer.forward == own


@pytest.mark.skipif(not torch_cpu.onednn_has_bf16(), reason="oneDNN has no bf16 on this processor")
@pytest.mark.parametrize("bias", [False, True])
def test_packed_weights_are_the_current_ones_and_take_no_more_than_their_room(monkeypatch, bias):
    monkeypatch.setattr(cpu_matmul, "MOST_PACKED", 24 * 40)
    torch.manual_seed(0)
    layer, beyond = model = torch.nn.Sequential(torch.nn.Linear(24, 40, bias=bias), torch.nn.Linear(40, 8))
    own, inputs = [each.forward for each in model], [torch.randn(*rows, 24) for rows in ((1,), (3, 5), (2, 200))]
    for _ in range(2):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16), cpu_matmul.installed(model):
            assert (layer.forward == own[0], beyond.forward == own[1]) == (False, True)
            for each in inputs:
                torch.testing.assert_close(layer(each), own[0](each))
            with torch.autocast("cpu", enabled=False):
                assert torch.equal(layer(inputs[1]), own[0](inputs[1]))
        assert layer.forward == own[0]
        layer.weight.data.neg_()


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.unit
def test_passes_hold_every_row_once_and_stay_within_the_budget(seed):
    rows = random_rows(seed, count=30)
    passes = tree.cut(rows, 64)
    assert sorted(index for members, _ in passes for index in members) == list(range(len(rows)))
    for members, size in passes:
        assert size == len(tree.build([rows[index] for index in members]).ids)
        assert size <= tree.pass_limit(64, max(len(row.ids) for row in rows))


@pytest.mark.parametrize(("padded", "reach"), [(False, tree.REACH), (True, tree.PADDED_REACH)])
@pytest.mark.unit
def test_many_replies_to_one_prompt_are_cut_before_their_paths_outgrow_the_budget(padded, reach):
    rows = [Tokens.joined([7] * 200, [reply, 5]) for reply in range(50)]
    passes = tree.cut(rows, 256, tree.Rules(padded=padded))
    assert 1 < len(passes) < len(rows)
    assert max(len(tree.build([rows[index] for index in members]).paths) for members, _ in passes) <= reach * 256


@pytest.mark.parametrize("settings", [{}, {"group_size": 16}, {"share_prefixes": False}])
def test_a_step_holds_the_rows_asked_for_and_an_epoch_each_row_once(tmp_path, settings):
    draw = np.random.default_rng(0)
    prefixes = draw.integers(4, 300, (9, 40)).tolist()
    with RowWriter(tmp_path, "train") as writer:
        for number in range(203):
            writer.add([Sequence(prefixes[number % 9] + draw.integers(4, 300, 5).tolist(), b"\0" * 44 + b"\1")])
        writer.set_copies(np.ones(203))
    spec = Model(base="b", data={"d": None}, train={"per_device_train_batch_size": 16}, **settings)
    first, again, other = (Schedule(TokenRows(tmp_path, "train"), spec, seed) for seed in (1, 1, 2))
    steps = [first.rows_of(step) for step in range(26)]
    assert [len(step) for step in steps] == ([16] * 12 + [11]) * 2
    assert sorted(sum(steps[:13], [])) == sorted(sum(steps[13:], [])) == list(range(203))
    assert again.rows_of(20) == steps[20] != other.rows_of(20)
    prefixes_in_a_step = np.mean([len({row % 9 for row in step}) for step in steps[:8]])
    assert round(prefixes_in_a_step) in {4: (4,), 16: (1, 2), 1: (7, 8, 9)}[spec.rows_per_group]
