"""`snaketune predict`: every row back, in order, and no reply made twice."""

import csv
import io
import json
from pathlib import Path

import openpyxl
import pytest
import tiny
from chat_server import last_word
from workspaces import crash, model

from snaketune import workflow
from snaketune.cli import main, model_argument
from snaketune.data.columns import ColumnLayout
from snaketune.data.formats import output_files
from snaketune.data.prompts.from_columns import Prompts
from snaketune.data.rows import read_rows
from snaketune.data.shapes import reshape
from snaketune.errors import BadRow
from snaketune.inference import batch_prediction, client_for, engine
from snaketune.inference.cache import ReplyCache
from snaketune.inference.local import LocalClient
from snaketune.models.resolved import ResolvedModel


def test_a_kill_repeats_no_finished_row_and_replies_are_the_evals(workspace, monkeypatch):
    workspace.config["datasets"]["chat"]["split"] = {"test": 0.5}
    workspace.make("datasets/chat", "tokens/m", "models/m", models={"m": model({"max_steps": 12})})
    monkeypatch.setattr(batch_prediction, "ROWS_AT_ONCE", 10)
    kept, asked, put, generate = [], [], ReplyCache.put, engine.generate

    def dying(*arguments):
        if len(kept) == 15:
            raise KeyboardInterrupt
        kept.append(arguments)
        return put(*arguments)

    command = ["predict", "m", "chat.jsonl", "--out", "out.jsonl", "--max-new-tokens", "4"]
    with monkeypatch.context() as patch:
        patch.setattr(ReplyCache, "put", dying)
        assert (main(command), list(Path().glob("*out.jsonl*"))) == (130, [])
    monkeypatch.setattr(
        engine, "generate", lambda m, prompts, *rest: asked.extend(prompts) or generate(m, prompts, *rest)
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


def table(name):
    with Path(name).open(newline="") as file:
        return list(csv.reader(file))


def asked(server):
    return [[message["content"] for message in request["messages"]] for request in server.paid]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (",prompt,,id,\n0,a b,x,7,y\n", [["", "prompt", "", "id", "", "reply"], ["0", "a b", "x", "7", "y", "b"]]),
        (
            "Question\nfirst one\nQuestion; is it late?\nwell, no\nQuestion\n",
            [
                ["Question", "reply"],
                ["first one", "one"],
                ["Question; is it late?", "late?"],
                ["well, no", "no"],
                ["Question", "Question"],
            ],
        ),
        ("Prompt\n\nid;prompt\n1;a b\n", [["id", "prompt", "reply"], ["1", "a b", "b"]]),
    ],
)
def test_every_cell_comes_back_in_place(echo, text, expected):
    Path("in.csv").write_text(text)
    assert (main(["predict", "api", "in.csv", "--out", "out.csv"]), table("out.csv")) == (0, expected)


def test_empty_rows_and_a_repeated_header_keep_their_places(echo, server):
    Path("in.csv").write_text('prompt\n\na b\n\nc d\n""\n\n\n')
    assert main(["predict", "api", "in.csv", "--out", "out.csv"]) == 0
    assert [row[1] for row in table("out.csv")] == ["reply", "", "b", "", "d", ""]
    book = openpyxl.Workbook()
    for row in (["id", "prompt"], [1, "e f"], [], ["id", "prompt"], [2, "g h", None, "a note"]):
        book.active.append(row)
    book.active["F9"].number_format = "0.00"
    book.save("in.xlsx")
    assert main(["predict", "api", "in.xlsx", "--out", "out.csv"]) == 0
    assert [row[:5] for row in table("out.csv")] == [
        ["id", "prompt", "", "", "reply"],
        ["1", "e f", "", "", "f"],
        ["", "", "", "", ""],
        ["id", "prompt", "", "", ""],
        ["2", "g h", "", "a note", "h"],
    ]


def test_a_number_keeps_its_digits(echo):
    row = '{"prompt": "a b", "price": 1.50, "more": [{"n": 12345678901234567890.5}]'
    Path("in.jsonl").write_text(row + "}\n")
    assert main(["predict", "api", "in.jsonl", "--out", "out.jsonl"]) == 0
    assert Path("out.jsonl").read_text() == row + ', "reply": "b"}\n'


def test_a_row_that_reads_like_a_header_hides_no_row_above_it(echo, capsys):
    Path("in.csv").write_text("body,kind\na b,photo\nc d,text\ne f,photo\n")
    assert main(["predict", "api", "in.csv", "--out", "out.csv"]) == 1
    assert "in.csv:3: this line reads as the header" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"question": "q", "system_prompt": "s", "answer": "a"}, {}),
        ({"instruction": "q", "input": "i", "System Prompt": "s", "output": "a"}, {}),
        ({"question": "q", "context": "c", "functions": [{"name": "f"}], "answer": "a"}, {}),
        ({"query": "q", "history": [["h", "r"]], "response": "a"}, {}),
        ({"text": "q", "system_prompt": "s", "team": "a"}, {"prompt": "text", "completion": "team"}),
        (
            {"body": "q", "input": "i", "persona": "s", "passages": ["p", "r"], "team": "a"},
            {"prompt": "body", "system": "persona", "context": "passages", "completion": "team"},
        ),
        ({"question": "q", "persona": "s", "team": "a"}, {"system": "persona", "completion": "team"}),
    ],
)
def test_a_row_gets_the_prompt_that_training_made_of_it(row, columns):
    trained = reshape(row, ColumnLayout(columns))
    for given in (row, dict(list(row.items())[:-1])):
        for named in (None, next(iter(row))):
            made = Prompts(named, [columns]).read(given)
            assert [each["content"] for each in made["prompt"]] == [m["content"] for m in trained["messages"][:-1]]
            assert made.get("tools") == trained.get("tools")


def test_a_column_that_training_read_may_not_be_absent_unnoticed():
    columns = {"prompt": "body", "context": "passages"}
    with pytest.raises(BadRow, match="context from 'passages', which is absent"):
        Prompts(None, [columns]).read({"body": "q"})
    assert Prompts("body", [columns]).read({"body": "q"}) == {"prompt": [{"role": "user", "content": "q"}]}


@pytest.mark.parametrize(("flag", "opening"), [("Be brief.", ["Be brief."]), ("", [])])
def test_the_flag_wins_over_a_rows_own_system_message(echo, server, flag, opening):
    said = [{"role": "system", "content": "own"}, {"role": "user", "content": "b"}]
    tiny.write_rows(Path("in.jsonl"), [{"question": "a", "System": "billing"}, {"messages": said}])
    assert main(["predict", "api", "in.jsonl", "--out", "out.jsonl", "--system", flag]) == 0
    assert sorted(asked(server)) == [[*opening, "a"], [*opening, "b"]]


@pytest.mark.parametrize(
    "out",
    ["chat.jsonl", "base/../chat.jsonl", "soft.jsonl", "hard.jsonl", "more/new.csv", "linked/new.csv"]
    + ["tools.json", "base/config.json", "results/datasets/chat/train.jsonl", "same.csv"],
)
def test_no_input_is_overwritten(echo, server, capsys, out):
    for folder in ("more", "results/datasets/chat"):
        Path(folder).mkdir(parents=True)
    for file in ("in.csv", "more/old.csv", "tools.json"):
        Path(file).write_text("prompt\na\n")
    Path("soft.jsonl").symlink_to("chat.jsonl")
    Path("linked").symlink_to("more")
    Path("hard.jsonl").hardlink_to("chat.jsonl")
    Path("same.csv").hardlink_to("in.csv")
    echo.config["datasets"]["more"] = {"source": "more/*.csv", "tools": "tools.json"}
    echo.write(models=echo.config["models"] | {"m": model()})
    assert main(["predict", "api", "in.csv", "--out", out]) == 1
    assert (capsys.readouterr().err.endswith("Name another.\n"), server.requests) == (True, [])
    assert main(["predict", "api", "in.csv", "--out", "more/new.jsonl"]) == 0


def test_a_second_run_with_the_same_output_is_refused(echo, server, capsys):
    Path("in.csv").write_text("prompt\na b\n")
    Path(".out.csv.draft").write_text("what a killed run left\n")
    with output_files.replacing(Path("out.csv").absolute()) as first:
        first.write("first")
        assert main(["predict", "api", "in.csv", "--out", "out.csv"]) == 1
    assert ("another run is writing it" in capsys.readouterr().err, Path("out.csv").read_text()) == (True, "first")


def test_a_release_is_asked_with_its_own_weights_and_its_datasets_system_message(workspace, monkeypatch):
    rows = [{"question": f"red {n}", "answer": "blue", "system": "own" * (n % 2)} for n in range(24)]
    tiny.write_rows(Path("chat.jsonl"), rows)
    workspace.config["datasets"]["chat"]["system"] = "green lamp"
    workspace.build(models={"m": model({"max_steps": 1}, lora={"r": 2})}, releases={"v1": {"model": "m"}})
    seen, fetch = [], LocalClient.fetch

    def watched(client, requests, *rest):
        seen.append(
            (client.model.source.folder.name, client.model.source.adapter, client.tokenizer.decode(requests[0].prompt))
        )
        return fetch(client, requests, *rest)

    monkeypatch.setattr(LocalClient, "fetch", watched)
    Path("in.csv").write_text("question\nred 2\n")
    assert main(["predict", "releases/v1", "in.csv", "--out", "out.csv", "--max-new-tokens", "2"]) == 0
    prompt = "<|im_start|>system\ngreen lamp<|im_end|>\n<|im_start|>user\nred 2<|im_end|>\n<|im_start|>assistant\n"
    assert seen == [("v1", None, prompt)]


BUILDER = """
def titled(row):
    return {"prompt": f"In {row['language']}: {row['body']}", "completion": ["red", "blue"][int(row["label"])]}
"""


def test_a_row_gets_the_template_variables_that_all_training_rows_had(workspace, monkeypatch):
    tiny.save(Path("base"), template="{{ mood | default('') }}" + tiny.CHATML)
    rows = [{"prompt": f"red {n}", "completion": "blue", "chat_template_kwargs": {"mood": "lamp"}} for n in range(24)]
    tiny.write_rows(Path("chat.jsonl"), rows)
    workspace.build(models={"m": model({"max_steps": 1})})
    seen, fetch = [], LocalClient.fetch

    def watched(client, requests, *rest):
        seen.extend(client.tokenizer.decode(each.prompt).partition("<")[0] for each in requests)
        return fetch(client, requests, *rest)

    monkeypatch.setattr(LocalClient, "fetch", watched)
    tiny.write_rows(Path("in.jsonl"), [{"prompt": "a"}, {"prompt": "a", "chat_template_kwargs": {"mood": "stone"}}])
    assert main(["predict", "m", "in.jsonl", "--out", "out.jsonl", "--max-new-tokens", "1"]) == 0
    monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
    monkeypatch.setattr(LocalClient, "stream", lambda _, request, *__: seen.append(request.prompt) or crash(None))
    assert main(["chat", "m"]) == 130
    assert sorted(seen[:2]) == ["lamp", "stone"] and tiny.tokenizer().decode(seen[2]).startswith("lamp")


def test_a_model_that_also_read_plain_text_gets_the_system_message_that_serve_gives(workspace, monkeypatch):
    tiny.write_rows(Path("book.jsonl"), [{"text": f"red blue {n}"} for n in range(4)])
    rows = [{"system": "green lamp", "prompt": f"red {n}", "completion": "blue"} for n in range(24)]
    tiny.write_rows(Path("chat.jsonl"), rows)
    workspace.config["datasets"]["book"] = {"source": "book.jsonl", "split": {"test": 0}}
    workspace.build(models={"m": model({"max_steps": 1}, data=["chat", "book"])})
    seen = []
    monkeypatch.setattr(LocalClient, "fetch", lambda _, requests, *__: seen.append(requests[0].prompt) or crash(None))
    Path("in.csv").write_text("prompt\nred\n")
    assert main(["predict", "m", "in.csv", "--out", "out.csv"]) == 130
    assert "system\ngreen lamp" in tiny.tokenizer().decode(seen.pop())


def test_the_builder_of_the_training_rows_makes_the_prompts_without_the_replies(echo, server, monkeypatch, capsys):
    Path("mine.py").write_text(BUILDER)
    rows = [{"body": f"text {n}", "language": "en" if n < 9 else "de", "label": n % 2} for n in range(10)]
    tiny.write_rows(Path("chat.jsonl"), rows)
    echo.config["datasets"]["chat"]["builder"] = "mine.py:titled"
    echo.make("datasets/chat", models=echo.config["models"] | {"m": model()})
    config = workflow.plan().config
    # The endpoint stands in for the weights, and shows what was asked.
    monkeypatch.setattr(model_argument, "current_model", lambda plan, name: ResolvedModel.from_config(config, name))
    monkeypatch.setattr(
        "snaketune.inference.client_for", lambda *_: client_for(ResolvedModel.from_config(config, "api"))
    )
    for text, flags in (
        ("Body,Language\nnew,fr\n", []),
        ("prompt\nwhole\n", []),
        ("body\nbare\n", ["--prompt", "body"]),
    ):
        Path("in.csv").write_text(text)
        assert main(["predict", "m", "in.csv", "--out", "out.csv", *flags]) == 0
    assert asked(server) == [["In fr: new"], ["whole"], ["bare"]]
    assert main(["predict", "m", "in.csv", "--out", "out.csv"]) == 1
    assert "the builder makes the prompt from 'language', which is absent" in capsys.readouterr().err
