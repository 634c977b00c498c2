"""The prefix tree gives the numbers and gradients of each row alone through the model's own forward pass."""

import numpy as np
import pytest
import tiny
import torch

from snaketune.config.models import Model
from snaketune.models import (
    adapters,
    attention,
    forward,
    fused,
    generation,
    hardware,
    in_place,
    loading,
    products,
    suitability,
)
from snaketune.tokens import tree
from snaketune.tokens.encoding import Sequence
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import RowWriter, TokenRows, Tokens

CPU = hardware.Hardware(torch.device("cpu"), torch.float32, "cpu", 0)
needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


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
    total = 0.0
    for ids, trained in rows:
        inputs = forward.on(model, ids.astype(np.int64))[None]
        labels = inputs.masked_fill(forward.on(model, trained == 0), -100)
        loss = model(input_ids=inputs, labels=labels, num_items_in_batch=1, use_cache=False).loss
        loss.backward()
        total += loss.item()
    return total, gradients(model)


def shared(model, rows, share=True, size=48, buffers=None):
    total = 0.0
    if buffers:
        buffers.begin_step()
    for members, _ in forward.passes(rows, share, size):
        loss = -forward.log_probs(model, [rows[index] for index in members], share).log_probs.sum()
        loss.backward()
        total += loss.item()
    return total, gradients(model)


def assert_same(ours, plain, tolerance=1e-4):
    assert ours[0] == pytest.approx(plain[0], rel=tolerance)
    assert plain[1].norm() > 0
    assert (ours[1] - plain[1]).norm() <= tolerance * plain[1].norm()


def load(folder, family, mode="full", lora=None, stop=None, device=CPU, **changes):
    tiny.model(family, **changes).save_pretrained(folder)
    model = loading.load(loading.Weights(folder, quantized=mode == "4-bit"), device, torch.float32)
    if mode != "full":
        model = adapters.add(model, {"init_lora_weights": False} | (lora or {}), stop)
    return model.train()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("mode", ["full", "lora", "4-bit"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "phi"])
def test_loss_and_gradients_equal_the_plain_paths(tmp_path, family, mode, checkpointing):
    model = load(tmp_path, family, mode, tie_word_embeddings=family == "qwen3")
    batches = [random_rows([seed, len(family), len(mode)]) for seed in range(3)]
    expected = [alone(model, rows) for rows in batches]
    assert_same(shared(model, batches[0], share=False, size=4), expected[0])
    fused.install(model)
    assert suitability.shares_prefixes(model, batches[0])
    if checkpointing:
        model.activation_checkpointing_enable()
    assert_same(shared(model, batches[0]), expected[0])
    buffers = in_place.Buffers(model)
    for rows, plain in zip(batches[1:], expected[1:], strict=True):
        assert_same(shared(model, rows, buffers=buffers), plain)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"sliding_window": 6}),
        ("gemma3_text", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}),
        ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 2.0}),
        ("granite", {"logits_scaling": 4.0}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_other_models_are_right_by_whichever_path(tmp_path, capsys, family, changes):
    model, rows = load(tmp_path, family, **changes), random_rows(5)
    plain = alone(model, rows)
    fused.install(model)
    share = suitability.shares_prefixes(model, rows)
    assert share == (family in ("mistral", "gemma3_text"))
    assert share != ("prefixes are not shared" in capsys.readouterr().err)
    assert_same(shared(model, rows, share, 48 if share else 3), plain)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("extra", [{"stop": 7}, {"lora": {"modules_to_save": ["lm_head"]}}])
def test_rows_of_the_output_layer_that_an_adapter_trains_get_their_gradients(tmp_path, tied, extra):
    model, rows = load(tmp_path, "llama", "lora", tie_word_embeddings=tied, **extra), random_rows(2)
    plain = alone(model, rows)
    assert suitability.shares_prefixes(model, rows)
    assert_same(shared(model, rows, buffers=in_place.Buffers(model)), plain)


def test_an_evaluation_leaves_4_bit_gradients_as_they_were(tmp_path):
    model, rows = load(tmp_path, "llama", "4-bit"), random_rows(0)
    before = alone(model, rows)
    with torch.no_grad():
        forward.log_probs(model.eval(), rows[:1], share=False)
    assert_same(alone(model.train(), rows), before, 1e-6)


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
@pytest.mark.parametrize("bias", [False, True])
def test_the_products_for_amd_are_the_layers_own_and_come_off_again(monkeypatch, capability, bias):
    monkeypatch.setattr(products, "_is_amd", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    torch.manual_seed(0)
    layer = torch.nn.Linear(24, 40, bias=bias)
    own, inputs = layer.forward, [torch.randn(*rows, 24) for rows in ((1,), (3, 5), (2, products.FEW_ROWS))]
    with torch.no_grad(), products.installed(layer):
        assert layer.forward != own
        for each in inputs:
            torch.testing.assert_close(layer(each), own(each))
    assert layer.forward == own


def test_the_cpus_bf16_attention_is_the_fused_kernels():
    built = tree.build(random_rows(3, longest=300))
    layout = attention.TreeLayout(built.segments, torch.from_numpy(built.paths))
    torch.manual_seed(0)
    states = [torch.randn(1, heads, len(built.ids), 16).bfloat16() for heads in (4, 2, 2)]
    upstream, results = torch.randn(1, len(built.ids), 4, 16), []
    for dtype in (torch.bfloat16, torch.float32):
        leaves = [state.to(dtype).clone().requires_grad_() for state in states]
        output = layout.attend(0, *leaves, None, scale=None, dropout_p=0.0)
        output.backward(upstream.to(dtype))
        results.append([output, *(leaf.grad for leaf in leaves)])
    for ours, exact in zip(*results, strict=True):
        assert (ours.float() - exact).norm() < 0.02 * exact.norm()


@needs_card
@pytest.mark.parametrize("half", [False, True])
def test_a_cards_kernels_give_the_plain_gradients(tmp_path, half):
    card = hardware.detect(bf16=half)
    model, rows = load(tmp_path, "qwen3", device=card), random_rows(0, longest=200)
    plain = alone(model, rows)
    fused.install(model)
    assert suitability.shares_prefixes(model, rows)
    with card.autocast():
        assert_same(shared(model, rows, size=512), plain, 0.05 if half else 1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_passes_hold_every_row_once_and_stay_within_the_budget(seed):
    rows = random_rows(seed, count=30)
    passes = tree.cut(rows, 64)
    assert sorted(index for members, _ in passes for index in members) == list(range(len(rows)))
    for members, size in passes:
        assert size == len(tree.build([rows[index] for index in members]).ids)
        assert size <= tree.pass_limit(64, max(len(row.ids) for row in rows))


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("phi", {}), ("mistral", {"sliding_window": 6})])
def test_generation_gives_transformers_greedy_text(tmp_path, family, changes):
    model, rows = load(tmp_path, family, **changes).eval(), random_rows(1)
    prompts, stops = [row.ids.tolist() for row in rows], list(range(0, tiny.VOCABULARY, 9))
    limits = [5 + index for index in range(len(prompts))]
    expected = [
        model.generate(torch.tensor([ids]), max_new_tokens=limit, eos_token_id=stops, pad_token_id=1)[
            0, len(ids) :
        ].tolist()
        for ids, limit in zip(prompts, limits, strict=True)
    ]
    assert generation.generate(model, prompts, limits, stops, share=False) == expected
    assert suitability.shares_prefixes(model, rows)
    assert generation.generate(model, prompts, limits, stops, share=True) == expected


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
