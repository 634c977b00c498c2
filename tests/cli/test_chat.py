"""`snaketune chat` prompts a model as it was trained."""

import io
from pathlib import Path

import pytest
import tiny
from workspaces import model

from snaketune.cli import main
from snaketune.tokens.encoding import Encoder


def test_chat_answers_in_the_template_that_was_trained(workspace, monkeypatch, capsys):
    answers = {"red": "apple stone", "blue": "river"}
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": asked, "completion": reply} for asked, reply in answers.items()])
    workspace.config["datasets"]["chat"]["split"] = {"test": 0}
    workspace.write(models={"m": model({"max_steps": 60, "learning_rate": 0.01}, template="llama3", lora={})})
    assert main(["chat", "m"]) == 1
    assert "not current" in capsys.readouterr().err
    workspace.build()
    capsys.readouterr()
    monkeypatch.setattr("sys.stdin", io.StringIO("red\n/new\n<|eot_id|>\nblue\n"))
    assert main(["chat", "m"]) == 0
    said = capsys.readouterr()
    assert said.out.splitlines() == list(answers.values())
    assert "control token" in said.err


@pytest.mark.parametrize(
    ("systems", "flags", "opening"),
    [("aa", [], ["a"]), ("ab", [], []), ("aa", ["--system", ""], []), ("aa", ["--system", "c"], ["c"])],
)
def test_chat_opens_with_the_system_message_that_every_training_row_has(
    workspace, monkeypatch, systems, flags, opening
):
    rows = [{"system": each, "prompt": f"red {n}", "completion": "river"} for n, each in enumerate(systems)]
    tiny.write_rows(Path("chat.jsonl"), rows)
    workspace.config["datasets"]["chat"]["split"] = {"test": 0}
    workspace.build(models={"m": model({"max_steps": 1})})
    asked, encode = [], Encoder.prompt
    monkeypatch.setattr(Encoder, "prompt", lambda self, row, room: asked.append(row) or encode(self, row, room))
    monkeypatch.setattr("sys.stdin", io.StringIO("blue\n"))
    assert main(["chat", "m", "--max-new-tokens", "2", *flags]) == 0
    assert [turn["content"] for turn in asked[0]["prompt"]] == [*opening, "blue"]
