"""`snaketune predict`: every row back, in order, and no reply made twice."""

import csv
import json
from pathlib import Path

import pytest
import tiny
from chat_server import last_word
from workspaces import model

from snaketune.asking import predictions
from snaketune.asking.cache import Cache
from snaketune.cli import main
from snaketune.data.rows import read_rows
from snaketune.models import generation


def test_a_kill_repeats_no_finished_row_and_replies_are_the_evals(workspace, monkeypatch):
    workspace.config["datasets"]["chat"]["split"] = {"test": 0.5}
    workspace.make("datasets/chat", "tokens/m", "models/m", models={"m": model({"max_steps": 12})})
    monkeypatch.setattr(predictions, "ROWS_AT_ONCE", 10)
    kept, asked, put, generate = [], [], Cache.put, generation.generate

    def dying(*arguments):
        if len(kept) == 15:
            raise KeyboardInterrupt
        kept.append(arguments)
        return put(*arguments)

    command = ["predict", "m", "chat.jsonl", "--out", "out.jsonl", "--max-new-tokens", "4"]
    with monkeypatch.context() as patch:
        patch.setattr(Cache, "put", dying)
        assert (main(command), list(Path().glob("*out.jsonl*"))) == (130, [])
    monkeypatch.setattr(
        generation, "generate", lambda m, prompts, *rest: asked.extend(prompts) or generate(m, prompts, *rest)
    )
    assert (main(command), len(asked)) == (0, 48 - 15)
    rows = list(read_rows(Path("out.jsonl")))
    assert [{"messages": row["messages"]} for row in rows] == tiny.rows()

    assert main(["gc", "--delete", "--replies"]) == 0
    workspace.build(evals={"e": {"data": "chat", "metrics": ["exact_match"], "max_new_tokens": 4}})
    scored = list(read_rows(Path("results/evals/e/m/predictions.jsonl")))
    assert [rows[int(each["place"].rpartition(":")[2]) - 1]["reply"] for each in scored] == [
        each["reply"] for each in scored
    ]


@pytest.fixture
def echo(workspace, server):
    return workspace.write(models={"api": server.model()})


def test_a_table_keeps_its_columns_and_no_cell_is_a_formula(echo, server):
    lines = ["Tickets of May", "", "Id;Question;Note", "007;say =1+1;@home", "8;;x", "9;say -5;-2", "10;say long;"]
    Path("in.csv").write_text("\n".join(lines))
    cut = {"message": {"content": "half"}, "finish_reason": "length"}
    server.answer = lambda request: cut if last_word(request) == "long" else last_word(request)
    assert main(["predict", "api", "in.csv", "--out", "out.csv"]) == 0
    with Path("out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["Id", "Question", "Note", "reply", "reply_fault"],
            ["007", "say =1+1", "'@home", "'=1+1", ""],
            ["8", "", "x", "", "skipped: prompt: the prompt is empty"],
            ["9", "say -5", "-2", "-5", ""],
            ["10", "say long", "", "half", "cut_off"],
        ]


def test_a_conversation_is_asked_for_the_reply_that_comes_next(echo, server):
    said = [{"role": role, "content": f"{role} {n}"} for n in range(2) for role in ("user", "assistant")]
    tiny.write_rows(
        Path("in.jsonl"), [{"messages": said[:3]}, {"messages": said[:2]}, {"instruction": "a", "input": "b"}]
    )
    assert main(["predict", "api", "in.jsonl", "--out", "out.json", "--system", "Be brief."]) == 0
    assert [row["reply"] for row in json.loads(Path("out.json").read_text())] == ["1", "0", "b"]
    assert {request["messages"][0]["content"] for request in server.paid} == {"Be brief."}


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ('{"prompt": "a", "Reply": "b"}', [], "Name another for the reply, with --column"),
        ('{"prompt": "a"}\n{"prompt": ', [], "in.jsonl:2"),
        ('{"words": "a"}', [], "--prompt COLUMN"),
        ('{"words": "a"}', ["--prompt", "word"], "Did you mean 'words'"),
        ('{"prompt": "a"}', ["--out", "in.jsonl"], "is the file that is read"),
        ('{"prompt": "a"}', ["--out", "out.xlsx"], "ending in .jsonl"),
        ('{"prompt": "a"}', ["--encoding", "utf-9"], "--encoding: 'utf-9' is not an encoding"),
    ],
)
def test_what_cannot_come_back_whole_is_refused_before_any_reply(echo, server, capsys, text, flags, message):
    Path("in.jsonl").write_text(text)
    assert main(["predict", "api", "in.jsonl", "--out", "out.jsonl", *flags]) == 1
    assert (message in capsys.readouterr().err, server.requests) == (True, [])
