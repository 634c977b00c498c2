from pathlib import Path

import pytest
import stock
import tiny
from workspaces import model

from snaketune.cli import main
from snaketune.compute import head
from snaketune.config import library_table
from snaketune.errors import UserError

slow = pytest.mark.slow


@pytest.fixture
def workspace(workspace):
    tiny.write_rows(Path("chat.jsonl"), tiny.pairs())
    return workspace


@pytest.mark.parametrize(
    ("train", "lora", "changes"),
    [
        ({"beta": 0.7}, False, {}),
        pytest.param({}, True, {}, marks=slow),
        pytest.param({}, False, {"family": "mixtral", "router_aux_loss_coef": 0.1}, marks=slow),
        pytest.param(
            {}, False, {"family": "mixtral", "router_aux_loss_coef": 0.1, "output_router_logits": True}, marks=slow
        ),
    ],
    ids=["full", "lora", "experts", "balanced"],
)
def test_it_gives_trls_loss_updates_and_logs(workspace, capsys, train, lora, changes):
    settings = library_table.import_class("trl.experimental.orpo.ORPOConfig")
    from trl.experimental.orpo import ORPOTrainer

    tiny.save(Path("base"), template=stock.TEMPLATE, **changes)
    theirs = stock.by_trl(ORPOTrainer, settings, tiny.pairs(6), train, lora)
    stock.assert_same(workspace, capsys, theirs, tiny.pairs(6), train, method="orpo")


@slow
def test_a_shared_prompt_meets_the_output_layer_once(workspace, at_step, monkeypatch):
    scored, own = [], head.log_probs
    counting = lambda logits, targets: scored.append(len(targets)) or own(logits, targets)  # noqa: E731
    at_step(1, lambda _: monkeypatch.setattr(head, "log_probs", counting))
    workspace.build(models={"m": model({"max_steps": 1}, method="orpo")})
    training = workspace.read("models/m/training.json")
    assert training["tokens_computed"] < sum(scored) < 0.4 * training["tokens"]


@slow
@pytest.mark.parametrize("settings", [{}, {"lora": {"r": 4}, "quantize": "nf4"}], ids=str)
def test_it_resumes_to_the_same_weights_and_test_loss(workspace, at_step, settings):
    earlier, later = stock.assert_resumes(workspace, at_step, {}, method="orpo", **settings)
    assert later < earlier


@slow
def test_it_learns_a_planted_preference(workspace, capsys):
    models = {"m": model({"max_steps": 24, "beta": 1}, method="orpo")}
    workspace.build(models=models, evals={"e": {"data": "chat", "metrics": ["preference_accuracy"]}})
    assert workspace.read("evals/e/m/metrics.json")["preference_accuracy"]["value"] > 0.8
    main(["show", "m"])
    main(["check"])
    shown = capsys.readouterr().out
    assert all(words in shown for words in ("is trained too", ", rejected: ", "24 steps"))


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_give_one_processs_weights(workspace, strategy):
    stock.assert_two_processes_agree(workspace, strategy, tiny.pairs, {}, method="orpo")


@pytest.mark.parametrize(
    ("train", "words"),
    [
        ({"generate_during_eval": True}, "generate_during_eval: cannot be set: name a metric"),
        ({"max_completion_length": 8}, "max_completion_length: cannot be set: `max_length`"),
        ({"padding_value": 0}, "padding_value: cannot be set"),
        ({"is_encoder_decoder": True}, "is_encoder_decoder: cannot be set"),
        ({"loss_type": "ipo"}, "loss_type: not a setting of TRL's ORPOConfig"),
        ({"beta": -1}, "beta: should be 0 or more"),
    ],
    ids=str,
)
def test_no_setting_is_ignored(workspace, train, words):
    with pytest.raises(UserError, match=f"models.m.train.{words}"):
        workspace.build(models={"m": model(train, method="orpo")})


def test_rows_that_are_no_pairs_are_refused(workspace):
    tiny.write_rows(Path("chat.jsonl"), tiny.rows())
    with pytest.raises(UserError, match="orpo cannot use 'chat', which has conversations. Give it preference pairs"):
        workspace.build(models={"m": model(method="orpo")})
