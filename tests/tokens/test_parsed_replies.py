"""Metrics, rewards and `chat` get a reply's content, reasoning and calls apart."""

import io
import re
from pathlib import Path

import pytest
import tiny
from scripted import scores
from templates import STOCK, TOOLS, encoder_for, reply, result, user
from workspaces import model

from snaketune.cli import main
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.evaluation import encoded_rows
from snaketune.rollouts.trajectory import Trajectory
from snaketune.scoring.metric import built_in_metrics
from snaketune.scoring.user_rewards import UserReward
from snaketune.tokens.replies import ReplyParser

PARTS = """
def parts(completions, completion_texts, **_):
    return [
        (message.get("reasoning_content") == "red") + 10 * ("tool_calls" in message)
        + 100 * ("<|" in message["content"]) + 1000 * ("<|channel|>" in text)
        for (message,), text in zip(completions, completion_texts)
    ]
"""
PRICE = ("price", {"item": 2})
THINKS, CALLS = reply("Four", "Two."), reply("", None, PRICE)


@pytest.mark.slow
def test_a_model_that_writes_channels_is_scored_by_what_it_says(workspace, monkeypatch, capsys):
    tokenizer = encoder_for("gptoss").tokenizer
    stop = tokenizer.convert_tokens_to_ids("<|return|>")
    tiny.model(vocab_size=len(tokenizer), eos_token_id=stop, max_position_embeddings=1024).save_pretrained("base")
    tokenizer.save_pretrained("base")
    answers = {"where": reply("Shelf 7", "red"), "cost": reply("", None, PRICE)}
    rows = [{"messages": [user(asked), answer], "tools": TOOLS[1:]} for asked, answer in answers.items()]
    rows[1]["messages"] += [result("seven", "price"), reply("apple")]
    tiny.write_rows(Path("chat.jsonl"), rows)
    tiny.write_rows(Path("asked.jsonl"), [row | {"messages": row["messages"][:2]} for row in rows])
    Path("mine.py").write_text(PARTS)
    workspace.build(
        datasets={"chat": {"source": {"train": "chat.jsonl", "test": "asked.jsonl"}, "split": {"drop_leaks": False}}},
        models={"m": model({"max_steps": 150, "learning_rate": 0.005})},
        evals={"e": {"data": "chat", "metrics": ["exact_match", "tool_call_match", "stop_rate", "mine.py:parts"]}},
    )
    said, called = read_rows(Path("results/evals/e/m/predictions.jsonl"))
    assert (said["reply"], said["reasoning"], called["tool_calls"]) == ("Shelf 7", "red", answers["cost"]["tool_calls"])
    right = {"exact_match": 1, "stop_rate": 1}
    assert said["scores"] == right | {"mine.py:parts": 1001}
    assert called["scores"] == right | {"tool_call_match": 1, "mine.py:parts": 1010}
    assert workspace.read("tokens/m/summary.json")["call_stop_token"] == "<|call|>"

    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("where\n/new\ncost\nseven\n"))
    assert main(["chat", "m", "--max-new-tokens", "80"]) == 0
    heard = capsys.readouterr()
    assert heard.out.splitlines() == ["Shelf 7", '(call) {"name": "price", "arguments": {"item": 2}}', "apple"]
    assert heard.err.splitlines()[-2:] == ["(reasoning) red", "(type the result of price)"]

    # Its replies hardly vary, so `place` tells those of a group apart, and only the decay moves a weight.
    Path("place.py").write_text("def place(completions, **_):\n    return list(range(len(completions)))\n")
    train = {"max_steps": 1, "num_generations": 4, "max_completion_length": 80, "temperature": 0.1, "weight_decay": 0.1}
    rewards = ["exact_match", "tool_call_match", "mine.py:parts", "place.py:place"]
    workspace.config["datasets"]["asked"] = {"source": "asked.jsonl", "split": {"test": 0}}
    workspace.config["models"]["g"] = model(train, parent="m", method="grpo", data="asked", rewards=rewards)
    workspace.build(evals={})
    curves = workspace.read("models/g/training.json")["curves"]
    assert [curves[f"reward {name}"] for name in rewards[:3]] == [[1], [1], [(1001 + 1010) / 2]]
    assert curves["clipped replies"] == [0]


def parsed(*answers):
    encoder, made = encoder_for("qwen3", ("tools", "reasoning")), []
    for answer in answers:
        row = {"messages": [user("In?"), answer], "tools": TOOLS}
        made.append(Trajectory(row, answer["content"]))
        ids = encoder.reply(row["messages"], TOOLS)
        made[-1].set_reply(ReplyParser(encoder).read(encoder.prompt(row, 0)[0], ids, row))
    return made


def rewarded(function, *answers, **options):
    return UserReward("f", function, options, list(options))(parsed(*answers), {}, [])


def contents(completions, **_):
    return [message["content"] for (message,) in completions]


def test_what_content_holds_goes_by_the_parameters_or_the_option():
    thinks, calls, plain = rewarded(contents, THINKS, CALLS, reply("Four"))
    assert re.fullmatch(r"<think>\s*Two.\s*</think>\s*Four", thinks)
    assert ("<tool_call>" in calls, plain.endswith("Four")) == (True, True)
    for function, options in (
        (contents, {"completion_content": "parsed"}),
        (lambda completions, reference: contents(completions), {}),
        (lambda completions, completion_texts: contents(completions), {}),
    ):
        assert rewarded(function, THINKS, CALLS, **options) == ["Four", ""]
        assert rewarded(function, THINKS, completion_content="whole") == [thinks]
    assert rewarded(lambda completions: [completions[0][0]["reasoning_content"]], THINKS) == ["Two."]
    with pytest.raises(UserError, match="should be whole or parsed, not 'raw'"):
        rewarded(contents, THINKS, completion_content="raw")


@pytest.mark.parametrize("comment", ["", "# reasoning_content, completion_texts and 'tool_calls' are not read"])
def test_a_format_reward_finds_its_tags_whatever_the_comments_say(tmp_path, monkeypatch, comment):
    monkeypatch.chdir(tmp_path)
    code = "def f(completions, **_):\n    return ['Two.\\n</' + 'think>' in c[0]['content'] for c in completions]"
    Path("mine.py").write_text(f"{comment}\n{code}\n")
    assert scores(parsed(THINKS, reply("Four")), "mine.py:f") == [1, 0]


@pytest.mark.parametrize(
    ("function", "meant"),
    [
        (lambda completions: [text == "Four" for text in contents(completions)], "parsed"),
        (lambda completions, reference: ["Two.\n</think>" in text for text in contents(completions)], "whole"),
    ],
)
def test_a_reward_that_is_blind_with_its_form_of_content_is_stopped(function, meant):
    answers = THINKS, reply("Five", "Three.")
    with pytest.raises(UserError, match=f"returned 0 for every reply .* up to 1 with the {meant} one"):
        rewarded(function, *answers)
    assert rewarded(function, *answers, completion_content=meant) == [1, 0]
    assert rewarded(function, answers[1], answers[1]) == [0, 0]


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
    for reference in (encoded_rows.reference_of(row, encoder)[0], expected["content"]):  # in an eval, and in GRPO
        trajectory = Trajectory(row, reference)
        trajectory.set_reply(ReplyParser(encoder).read(encoder.prompt(row, 0)[0], ids, row))
        assert [built_in_metrics()[metric].score(trajectory) for metric in ("exact_match", "tool_call_match")] == [
            exact,
            calls,
        ]
