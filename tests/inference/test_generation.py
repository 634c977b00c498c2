"""Generation in slots gives transformers' own replies, on whichever device is here."""

import numpy as np
import pytest
import tiny
import torch
from comparing import DEVICE, load, random_rows, takes_trees

from snaketune.compute import fast_paths
from snaketune.inference import engine
from snaketune.inference.engine import cuda_graphs, decode_attention, decode_options, prefixes, sampling, slots
from snaketune.inference.request import SamplingParams

STOPS = list(range(0, tiny.VOCABULARY, 19))
ON_GPU = DEVICE.device.type == "cuda"
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
FAMILIES = {
    "llama": {},
    "phi": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 1.0},
    "gpt_oss": {"sliding_window": 6, "num_local_experts": 4, "num_experts_per_tok": 2},
    "granite": {"logits_scaling": 4.0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "phi3": {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32},
}


def asked(seed=1, count=7):
    rows = random_rows(seed, count)
    return rows, [row.ids.tolist() for row in rows], [1 + 5 * index % 13 for index in range(len(rows))]


def for_generation(*arguments, **changes):
    runner = load(*arguments, device=DEVICE, **changes)
    runner.model.eval()
    return runner


def by_transformers(runner, prompts, limits):
    settings = {"eos_token_id": STOPS, "pad_token_id": STOPS[0]}
    made = [
        runner.model.generate(input_ids=torch.tensor([ids], device=runner.device), max_new_tokens=limit, **settings)
        for ids, limit in zip(prompts, limits, strict=True)
    ]
    return [reply[0, len(ids) :].tolist() for reply, ids in zip(made, prompts, strict=True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_gives_transformers_greedy_text(tmp_path, monkeypatch, family):
    monkeypatch.setattr(engine, "MAX_ROWS", 4)
    runner, (rows, prompts, limits) = for_generation(tmp_path, family, **FAMILIES[family]), asked()
    expected = by_transformers(runner, prompts, limits)
    assert engine.generate(runner, prompts, limits, STOPS) == expected
    assert takes_trees(runner, rows)
    heard, progress = [[] for _ in prompts], []
    listening = {"advance": progress.append, "heard": lambda row, tokens: heard[row].extend(tokens)}
    assert engine.generate(runner, prompts, limits, STOPS, **listening) == heard == expected
    assert sum(progress) == sum(map(len, prompts)) + sum(limits)
    assert (slots.NAME in fast_paths.taken) == (family != "lfm2")
    assert family != "llama" or (cuda_graphs.NAME in fast_paths.taken) == ON_GPU


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_a_shared_prefix_is_held_once_and_no_reply_changes(tmp_path, monkeypatch, family):
    monkeypatch.setattr(prefixes, "COST", 4)
    monkeypatch.setattr(engine, "MAX_ROWS", 4)
    runner, draw, caches = for_generation(tmp_path, family, **FAMILIES[family]), np.random.default_rng(0), []
    starts = [draw.integers(1, tiny.VOCABULARY, size).tolist() for size in (40, 30, 5)]
    shapes = [(0, 0), (0, 0), (1, 3), (0, 5), (1, 1), (2, 2), (1, 4)]
    prompts, limits = [starts[n] + draw.integers(1, 99, own).tolist() for n, own in shapes], [9, 3, 5, 11, 2, 7, 8]
    expected, run = by_transformers(runner, prompts, limits), slots.Slots.run
    assert takes_trees(runner, random_rows(0))
    monkeypatch.setattr(slots.Slots, "run", lambda self, rows: caches.append(self.cache) or run(self, rows))
    assert engine.generate(runner, prompts, limits, STOPS) == expected
    assert (caches[-1].pool.width, caches[-1].own.width) == (72, 16)
    assert not fast_paths.dropped


@pytest.mark.unit
@pytest.mark.parametrize("seed", range(20))
def test_a_planned_prefix_is_one_that_its_prompts_have(seed, monkeypatch):
    monkeypatch.setattr(prefixes, "COST", 3)
    draw = np.random.default_rng(seed)
    prompts = [[7] * 4 + draw.choice(2, draw.integers(9), p=[0.8, 0.2]).tolist() for _ in range(9)]
    planned = prefixes.plan(prompts, range(len(prompts)))
    assert all(prompts[row][:length] == prompts[name][:length] for row, (name, length) in planned.items())
    held = sum(length + 3 for length in dict(planned.values()).values())
    assert sum(each.length for each in planned.values()) - held >= 8 * 4 - 3


@pytest.mark.parametrize("mode", ["lora", "4-bit"])
def test_an_adapter_is_merged_on_a_gpu_except_into_4_bits_and_comes_out_again(tmp_path, mode):
    runner, (rows, prompts, limits) = for_generation(tmp_path, "llama", mode), asked(count=3)
    expected, weights = by_transformers(runner, prompts, limits), [each.clone() for each in runner.model.parameters()]
    assert takes_trees(runner, rows)
    assert engine.generate(runner, prompts, limits, STOPS) == expected
    assert (decode_options.MERGED in fast_paths.taken) == (ON_GPU and mode == "lora")
    assert all(torch.equal(*pair) for pair in zip(weights, runner.model.parameters(), strict=True))
    with runner.model.disable_adapter():
        assert by_transformers(runner, prompts, limits) != expected


def test_a_sampled_reply_depends_on_its_seed_and_not_on_its_slot(tmp_path, monkeypatch):
    runner, (rows, prompts, limits) = for_generation(tmp_path, "llama"), asked()

    def sample(penalty=30.0):
        settings = SamplingParams(0.3, top_k=40, top_p=0.9, min_p=0.01, repetition_penalty=penalty)
        sampler = sampling.Sampler(settings, [[7, row] for row in range(len(prompts))])
        return engine.generate(runner, prompts, limits, STOPS, sampler=sampler)

    expected = sample()
    assert takes_trees(runner, rows)
    assert sample() == expected != sample(penalty=1.0)
    monkeypatch.setattr(engine, "MAX_ROWS", 2)
    assert sample() == expected


def test_waiting_prompts_take_the_slots_of_finished_ones(tmp_path, monkeypatch):
    runner, steps = for_generation(tmp_path, "llama"), []
    prompts, limits = [[4 + row, 5, 6] for row in range(9)], [80] + [9] * 8
    assert takes_trees(runner, random_rows(0))
    engine.generate(runner, prompts[:1], [2], [-1])
    monkeypatch.setattr(engine, "MAX_ROWS", 2)
    monkeypatch.setattr(slots.Slots, "_collect", lambda self, own=slots.Slots._collect: steps.append(1) or own(self))
    assert list(map(len, engine.generate(runner, prompts, limits, [-1]))) == limits
    assert len(steps) == np.ceil(79 / slots.TOKENS_BETWEEN_FETCHES[DEVICE.device.type])


def test_a_cache_that_gives_other_numbers_is_dropped_for_transformers_own(tmp_path, monkeypatch, capsys):
    runner, (rows, prompts, limits) = for_generation(tmp_path, "llama"), asked(count=3)
    expected = by_transformers(runner, prompts, limits)
    assert takes_trees(runner, rows)
    own = decode_attention.DecodeLayout.attend
    monkeypatch.setattr(decode_attention.DecodeLayout, "attend", lambda *given: 0 * own(*given))
    assert engine.generate(runner, prompts, limits, STOPS) == expected
    assert f"not using {slots.NAME}, since the log-probabilities" in capsys.readouterr().err


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_model_that_waits_for_the_device_generates_without_graphs(tmp_path):
    runner, (rows, prompts, limits) = for_generation(tmp_path, "llama"), asked(count=3)
    runner.model.model.norm.register_forward_hook(lambda _, __, output: output * (output.sum().item() != 0))
    expected = by_transformers(runner, prompts, limits)
    assert takes_trees(runner, rows)
    assert engine.generate(runner, prompts, limits, STOPS) == expected
    assert list(fast_paths.dropped) == [cuda_graphs.NAME]
