"""Metrics and rewards get a reply's content, reasoning and calls apart."""

from pathlib import Path

import pytest
import tiny
from test_templates import STOCK, TOOLS, encoder_for, reply, user
from workspaces import model

from snaketune import tasks
from snaketune.data.rows import read_rows
from snaketune.evaluation import cases
from snaketune.tasks.metric import Prediction
from snaketune.tokens.replies import Reader

PARTS = """
def parts(completions, completion_texts, **_):
    return [
        (message.get("reasoning_content") == "red") + 10 * ("tool_calls" in message)
        + 100 * ("<|" in message["content"]) + 1000 * ("<|channel|>" in text)
        for (message,), text in zip(completions, completion_texts)
    ]
"""
PRICE = ("price", {"item": 2})


def test_a_model_that_writes_channels_is_scored_by_what_it_says(workspace):
    tokenizer = encoder_for("gptoss").tokenizer
    stop = tokenizer.convert_tokens_to_ids("<|return|>")
    tiny.model(vocab_size=len(tokenizer), eos_token_id=stop, max_position_embeddings=1024).save_pretrained("base")
    tokenizer.save_pretrained("base")
    answers = {"where": reply("Shelf 7", "red"), "cost": reply("", None, PRICE)}
    rows = [{"messages": [user(asked), answer], "tools": TOOLS[1:]} for asked, answer in answers.items()]
    tiny.write_rows(Path("chat.jsonl"), rows)
    Path("mine.py").write_text(PARTS)
    workspace.build(
        datasets={"chat": {"source": {"train": "chat.jsonl", "test": "chat.jsonl"}}},
        models={"m": model({"max_steps": 150, "learning_rate": 0.005})},
        evals={"e": {"data": "chat", "metrics": ["exact_match", "tool_call_match", "stop_rate", "mine.py:parts"]}},
    )
    said, called = read_rows(Path("results/evals/e/m/predictions.jsonl"))
    assert (said["reply"], said["reasoning"], called["tool_calls"]) == ("Shelf 7", "red", answers["cost"]["tool_calls"])
    right = {"exact_match": 1, "tool_call_match": 1, "stop_rate": 1}
    assert (said["scores"], called["scores"]) == (right | {"mine.py:parts": 1001}, right | {"mine.py:parts": 1010})
    assert workspace.read("tokens/m/summary.json")["call_stop_token"] == "<|call|>"


@pytest.mark.parametrize("name", ["gemma4_v5", "qwen3_coder", "mistral_medium_3_5", "smollm2"])
@pytest.mark.parametrize(
    ("expected", "made", "exact", "calls"),
    [
        (reply("", None, STOCK, PRICE), reply("", None, STOCK, PRICE), True, True),
        (reply("", None, STOCK, PRICE), reply("", None, PRICE, STOCK), False, True),
        (reply("", None, PRICE), reply("Looking.", None, PRICE), False, True),
        (reply("", None, PRICE), reply("", None, ("price", {"item": 3})), False, False),
        (reply("", None, PRICE), reply(""), False, False),
        (reply("Yes."), reply("Yes.", None, PRICE), False, False),
    ],
)
def test_calls_are_compared_in_any_templates_form(name, expected, made, exact, calls):
    encoder, row = encoder_for(name, ("tools",)), {"messages": [user("In?"), expected], "tools": TOOLS}
    ids = [encoder.stop_id] if made == reply("") else encoder.reply([user("In?"), made], TOOLS)
    for reference in (cases.reference_of(row, encoder)[0], expected["content"]):  # in an eval, and in GRPO
        prediction = Prediction(row, reference)
        prediction.take(ids, Reader(encoder).read(encoder.prompt(row, 0)[0], ids, row))
        assert [tasks.metrics()[metric].score(prediction) for metric in ("exact_match", "tool_call_match")] == [
            exact,
            calls,
        ]
