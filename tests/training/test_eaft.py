"""EAFT beside TRL's trainer with that loss written out on whole logits."""

import math

import pytest
import stock
import tiny
import torch
from trl import SFTConfig, SFTTrainer

from snaketune.compute import head

ALPHA, K = 2.0, 5


class Weighted(SFTTrainer):
    def compute_loss(self, model, inputs, **_):
        logits = model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, :-1]
        trained = inputs["labels"][:, 1:] != -100
        top = torch.distributions.Categorical(logits=logits[trained].detach().topk(K).values)
        losses = torch.nn.functional.cross_entropy(logits[trained], inputs["labels"][:, 1:][trained], reduction="none")
        return (losses * (top.entropy() / math.log(K)) ** ALPHA).mean()


@pytest.mark.slow
def test_its_losses_and_updates_are_those_of_whole_logits(workspace, capsys, monkeypatch):
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", 1)
    tiny.save("base", template=stock.TEMPLATE, initializer_range=0.2)
    theirs = stock.by_trl(Weighted, SFTConfig, stock.one_turn_rows(), {})
    plain = stock.by_trl(SFTTrainer, SFTConfig, stock.one_turn_rows(), {})
    assert theirs[0][0]["loss"] < 0.95 * plain[0][0]["loss"]
    train = {"eaft_alpha": ALPHA, "eaft_k": K}
    stock.assert_same(workspace, capsys, theirs, stock.one_turn_rows(), train, by_logs=False, method="eaft")


@pytest.mark.unit
def test_the_highest_logits_are_found_across_slices(monkeypatch):
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", 1)
    hidden, weight = torch.randn(607, 8, generator=torch.Generator().manual_seed(0)).split([7, 600])
    for count in (20, 300, 1000):
        expected = (hidden @ weight.T).topk(min(count, 600)).values
        torch.testing.assert_close(head.highest(head.Logits(hidden, weight), count), expected)
