"""Prompts whose shared prefixes nest get the replies that each gets alone."""

import random

import pytest
import tiny
import torch

from snaketune.compute import forward
from snaketune.inference import engine, frozen_model
from snaketune.inference.engine import prefixes
from snaketune.models import hardware, loading


@pytest.mark.parametrize("seed", range(4))
def test_several_prefixes_with_one_beginning_each_keep_all_their_keys(tmp_path, seed):
    draw = random.Random(seed)

    def words(least, most):
        return draw.choices(range(8, tiny.VOCABULARY), k=draw.randint(least, most))

    system = words(10, 30)
    documents = [system + words(80, 120) for _ in range(3)]
    prompts = [document + words(1, 5) for document in documents for _ in range(6)] + [system + words(3, 9)]
    assert len({each.prefix for each in prefixes.plan(prompts, range(len(prompts))).values()}) == len(documents)
    runner = frozen_model.load(loading.Weights(tiny.save(tmp_path)), hardware.detect(bf16=False))
    forward.enable_trees(runner)
    replies, plain = engine.generate(runner, prompts, [draw.randint(4, 10) for _ in prompts], [2]), tiny.model()
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = plain(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        assert (logits.max(-1).values - logits[range(len(reply)), reply]).max() < 1e-3
