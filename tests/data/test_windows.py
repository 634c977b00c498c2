"""A window of plain text is a row, and few rows may be left out for their length."""

import random
from pathlib import Path

import pytest
import tiny
from workspaces import model

from snaketune import workflow
from snaketune.errors import UserError
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows

LENGTH = {"max_length": 32, "max_steps": -1, "num_train_epochs": 1}


@pytest.fixture
def books(workspace):
    texts = [" ".join(random.Random(seed).choices(tiny.WORDS, k=600)) for seed in range(4)]
    tiny.write_rows(Path("books.jsonl"), [{"text": text} for text in texts])
    workspace.config["datasets"]["books"] = {"source": "books.jsonl", "split": {"test": 0}}
    return texts


def test_an_epoch_trains_each_token_once_in_steps_of_so_many_windows(workspace, books):
    workspace.make("datasets/books", "tokens/m", models={"m": model(LENGTH, data="books")})
    schedule = Schedule(TokenRows(Path("results/tokens/m"), "train"), workflow.plan().config.models["m"], 0)
    steps = [schedule.sequences_of(step) for step in range(schedule.steps)]
    predicted = [len(tiny.tokenizer()(text)["input_ids"]) for text in books]  # all but the first, and the end
    windows = sum(-(-tokens // 31) for tokens in predicted)
    assert [len(step) for step in steps] == [8] * (windows // 8) + [windows % 8] * bool(windows % 8)
    assert sum(int(each.trained.sum()) for step in steps for each in step) == sum(predicted)


def test_replayed_text_gets_its_share_in_windows(workspace, books):
    workspace.config["datasets"]["chat"]["split"] = {"test": 0}
    replaying = model({"max_length": 64}, replay={"books": 0.2})
    workspace.make("datasets/books", "datasets/chat", "tokens/m", models={"m": replaying})
    assert workspace.read("tokens/m/summary.json")["train"]["rows_per_epoch"] == {"chat": 48, "books": 12}


def test_one_row_in_twenty_may_be_too_long(workspace):
    def tokenize(too_long, **settings):
        rows = [{"prompt": f"{n}", "completion": "red " * (99 if n < too_long else 1)} for n in range(40)]
        tiny.write_rows(Path("chat.jsonl"), rows)
        workspace.make("datasets/chat", "tokens/m", models={"m": model({"max_length": 64}, **settings)})
        return workspace.read("tokens/m/summary.json")["train"]["too_long"]

    workspace.config["datasets"]["chat"]["split"] = {"test": 0}
    assert tokenize(2) == 2
    with pytest.raises(UserError, match="3 of 40 rows do not fit 64 tokens"):
        tokenize(3)
    assert tokenize(3, max_too_long=0.5) == 3


@pytest.mark.parametrize(
    ("given", "keyed"), [({}, None), ({"max_too_long": 0.5}, None), ({"max_too_long": 0.05}, 0.05)]
)
def test_the_limit_is_in_a_key_exactly_where_it_was_under_the_earlier_default(workspace, given, keyed):
    workspace.write(models={"m": model(**given)})
    assert workflow.plan().verdicts["tokens/m"].identity.settings.get("max_too_long") == keyed
