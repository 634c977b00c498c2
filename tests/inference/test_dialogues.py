import random

import pytest
import tiny
import torch
from comparing import on_trees

from snaketune.compute import fast_paths
from snaketune.inference import engine
from snaketune.inference.engine import dialogues
from snaketune.inference.engine.dialogues import Dialogues, SlotTurn
from snaketune.inference.engine.sampling import Sampler
from snaketune.inference.request import SamplingParams

STOPS = range(2, 60)
SAMPLING = SamplingParams(0.9, repetition_penalty=1.3)


@pytest.mark.parametrize("between", [1, 8], ids=["as on a CPU", "looking as seldom as on a GPU"])
@pytest.mark.parametrize("shape", [{}, {"family": "mistral", "sliding_window": 12}], ids=["full", "window"])
@pytest.mark.parametrize("cost", [0, 999], ids=["one copy of the opening", "a copy each"])
@torch.no_grad()
def test_each_turn_is_what_its_prompt_alone_would_give(shape, between, cost, monkeypatch):
    """Dialogues outnumber the slots, return in any order, outgrow the cache, and have their history rewritten."""
    monkeypatch.setitem(engine.slots.TOKENS_BETWEEN_FETCHES, "cpu", between)
    monkeypatch.setattr(engine.prefixes, "COST", cost)
    if between > 1:
        monkeypatch.setattr(engine.slots.Slots, "_compact", lambda _: None)
    runner, draw = on_trees(tiny.model(**shape)), random.Random(0)

    def words(most):
        return draw.choices(range(60, tiny.VOCABULARY), k=draw.randint(1, most))

    opening = words(20)
    asked = {number: SlotTurn(number, opening + words(5), 9, number) for number in range(9)}
    assert dialogues.supported(runner, [opening])
    slots = Dialogues(runner, list(asked.values()), STOPS, Sampler(SAMPLING, []), 4, 5)
    slots.ask(list(asked.values()))
    made, parked, new = [], [], 0
    while slots.busy or parked:
        for number, reply in slots.advance().items():
            made.append((turn := asked[number], reply))
            if turn.seed > 30:
                slots.forget(number)
                continue
            history = turn.prompt + reply
            kept = history if draw.random() < 0.6 else history[: draw.randrange(len(history))]
            asked[number] = SlotTurn(number, kept + words(30), 9, turn.seed + 10)
            new += len(asked[number].prompt) - len(kept) + 1
            parked.append(asked[number])
        draw.shuffle(parked)
        slots.ask([parked.pop() for _ in range(draw.randint(0, len(parked)))])
    assert len(made) > 36
    assert bool(slots.cache.pool.layers) == (cost == 0)
    assert 0 < slots.computed <= new
    runner.shares_prefixes = False
    for turn, reply in made:
        alone = engine.generate(runner, [turn.prompt], [9], STOPS, sampler=Sampler(SAMPLING, [(turn.seed,)]))
        assert [reply] == alone


@torch.no_grad()
def test_a_cache_that_gives_other_numbers_is_dropped(monkeypatch, capsys):
    monkeypatch.setattr(dialogues.trees, "common_prefix", lambda held, prompt: min(len(held), len(prompt)))
    runner = on_trees(tiny.model(initializer_range=0.3))
    runner.verdicts[engine.slots.NAME] = True
    assert not dialogues.supported(runner, [list(range(60, 90))])
    assert "a later turn differ" in fast_paths.dropped[dialogues.NAME]
