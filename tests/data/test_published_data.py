"""Datasets in the layouts that they are published in."""

import json
from pathlib import Path

import pytest
import tiny
from raw_data import REPLY, USER, build, of_rows, pairs, scratch, write_table  # noqa: F401 - scratch is a fixture
from templates import texts

from snaketune import tasks
from snaketune.data import prepare
from snaketune.errors import UserError

pytestmark = pytest.mark.unit

FUNCTION = {"name": "stock", "description": "Counts.", "parameters": {"type": "object", "properties": {}}}
TOOL = {"type": "function", "function": FUNCTION}
WRITTEN = {"name": "stock", "arguments": {"item": 2}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": WRITTEN}]}
LONG = "The shed holds two bicycles."


@pytest.mark.parametrize(
    "names",
    ["question answer", "Question Response", "problem solution", "query answer", "inputs targets", "input target"],
)
def test_the_usual_pairs_need_no_settings(names):
    assert of_rows([dict(zip(names.split(), ("hi", "yes"), strict=True))])[0] == [{"messages": [USER, REPLY]}]
    assert pairs(build(write_table("a.csv", [("A title",), names.split(), ("hi", "yes")]))[0]) == [("hi", "yes")]


@pytest.mark.parametrize(
    ("given", "settings", "expected"),
    [
        ({"prompt": "hi", "answer": "4"}, {}, {"prompt": [USER], "answer": "4"}),
        ({"question": "hi", "answer": "4"}, {"prompt": "question"}, {"prompt": [USER], "answer": "4"}),
        ({"problem": "hi", "answer": "4", "solution": "yes"}, {}, {"messages": [USER, REPLY], "answer": "4"}),
        ({"question": "h", "input": "hi", "output": "yes"}, {}, {"messages": [USER, REPLY], "question": "h"}),
        ({"question": "q", "answer": "a", "text": "hi"}, {}, {"text": "hi", "question": "q", "answer": "a"}),
    ],
)
def test_a_pair_gives_way_to_a_shape_that_was_known_before_it(given, settings, expected):
    assert of_rows([given], columns=settings)[0] == [expected]


@pytest.mark.parametrize(
    ("given", "columns"),
    [
        ({"question": "hi", "context": LONG, "answer": "yes"}, {}),
        ({"question": "hi", "context": LONG, "response": "yes"}, {}),
        ({"q": "hi", "doc": LONG, "a": "yes"}, {"prompt": "q", "context": "doc", "completion": "a"}),
        ({"question": "hi", "passages": [LONG], "answer": "yes"}, {"context": "passages"}),
    ],
)
def test_a_context_follows_the_question(given, columns):
    rows, _, summary = of_rows([given], columns=columns)
    assert (pairs(rows), summary["notes"]) == ([(f"hi\n\n{LONG}", "yes")], [])


def test_long_text_that_reaches_no_message_is_named_with_the_line_to_write():
    record = {"q": "hi", "a": "yes", "context": LONG, "CoT": LONG, "kind": "closed qa", "again": "hi"}
    first, second, others = of_rows([record], columns={"prompt": "q", "completion": "a"})[2]["notes"]
    assert first.endswith('{context: "context"}')
    assert second.endswith('{reasoning: "CoT"}')
    assert others == "other columns, kept but not trained on: kind, again"


@pytest.mark.parametrize("thought", ["So.", "<think>\nSo.\n</think>"])
@pytest.mark.parametrize("rest", [{"question": "hi", "answer": "yes"}, {"messages": [USER, REPLY]}])
def test_a_reasoning_column_joins_the_reply(rest, thought):
    rows, _, summary = of_rows([rest | {"why": thought}], columns={"reasoning": "why"})
    assert rows == [{"messages": [USER, REPLY | {"reasoning_content": "So."}]}]
    assert summary["features"]["train"] == ["reasoning"]


@pytest.mark.parametrize(
    ("record", "columns", "words"),
    [
        ({"prompt": "hi", "why": "So."}, {"reasoning": "why"}, "not a known shape"),
        ({"text": "hi", "why": "So."}, {"text": "text", "reasoning": "why"}, "columns.reasoning: .*does not go"),
        ({"messages": [USER, REPLY], "doc": LONG}, {"context": "doc"}, "columns.context: .*does not go"),
        ({"messages": [USER, REPLY | {"thinking": "No."}], "why": "So."}, {"reasoning": "why"}, "1: why: .*other"),
        ({"query": "hi", "calls": "[{"}, {"tool_calls": "calls"}, "1: calls: not valid JSON"),
        ({"query": "hi", "calls": "[]"}, {"tool_calls": "calls"}, "1: calls: the reply is empty"),
    ],
)
def test_a_column_that_cannot_be_used_as_named_is_refused(record, columns, words):
    with pytest.raises(UserError, match=words):
        of_rows([record], columns=columns)


@pytest.mark.parametrize("calls", [json.dumps([WRITTEN]), [WRITTEN]], ids=["text", "list"])
@pytest.mark.parametrize("columns", [{}, {"tool_calls": "answers"}, {"prompt": "query", "completion": "answers"}])
def test_a_column_of_calls_becomes_calls(columns, calls):
    rows = of_rows([{"query": "hi", "answers": calls, "tools": json.dumps([FUNCTION])}], columns=columns)[0]
    assert rows == [{"messages": [USER, CALLING], "tools": [TOOL]}]


def test_a_row_with_no_calls_keeps_its_words():
    records = [{"query": "hi", "output": said, "calls": calls} for said, calls in (("yes", ""), (None, [WRITTEN]))]
    assert [row["messages"][1] for row in of_rows(records, columns={"tool_calls": "calls"})[0]] == [REPLY, CALLING]


@pytest.mark.parametrize(
    "said",
    [
        json.dumps({"name": "Ada", "arguments": ["for", "against"]}),
        json.dumps({"name": "other", "arguments": {}}),
        json.dumps(FUNCTION),
    ],
)
def test_json_that_calls_no_tool_stays_text(said):
    assert pairs(of_rows([{"prompt": "hi", "completion": said, "tools": [TOOL]}])[0]) == [("hi", said)]


def tagged(call=None, spell=json.dumps):
    turns = {
        "system": f"Help out. Tools are in <tools> </tools> tags.\n<tools>\n{spell([TOOL])}\n</tools>\nBe brief.",
        "human": "hi",
        "gpt": f"<tool_call>\n{call or spell(WRITTEN)}\n</tool_call>",
        "tool": "<tool_response>\nseven\n</tool_response>",
        "assistant": "yes",
    }
    return {"conversations": [{"from": role, "value": text} for role, text in turns.items()]}


@pytest.mark.parametrize("column", [{}, {"tools": json.dumps([TOOL])}])
@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_tags_in_the_text_are_read_and_come_out_once_in_the_models_form(column, spell):
    (row,) = of_rows([tagged(spell=spell) | column])[0]
    system, *turns = row["messages"]
    assert system["content"].split() == ["Help", "out.", "Be", "brief."]
    assert (turns, row["tools"]) == ([USER, CALLING, {"role": "tool", "content": "seven"}, REPLY], [TOOL])
    qwen, gemma = (texts(name, row["messages"], ("tools",), row["tools"])[1][0] for name in ("qwen3", "gemma4_v5"))
    assert [qwen.count(part) for part in ("Counts.", '"item"', "<tool_response>")] == [1, 1, 1]
    assert [gemma.count(part) for part in ("Counts.", "call:stock{item:2}", "<tool_call>")] == [1, 1, 0]


def test_tags_that_cannot_be_read_stay_text_and_are_reported():
    rows, _, summary = of_rows([tagged("{cut")])
    assert "{cut" in rows[0]["messages"][2]["content"]
    assert "stay plain text (first: rows.jsonl:1: not valid JSON" in summary["notes"][0]


def test_a_builder_sees_calls_that_were_text():
    rows = of_rows([tagged()], builder=tasks.builders()["next_action"])[0]
    assert [row["messages"][-1]["content"] for row in rows] == ["stock", "respond"]


RUNS = [("a", "1.0", "en"), ("b", "0", "en"), ("c", " 1", "de"), ("d", "TRUE", "fr"), ("e", "", "en"), ("f", "1,0", "")]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"reward": 1}, "acdf"),
        ({"reward": False}, "b"),
        ({"reward": "1.0"}, "a"),
        ({"reward": None}, "e"),
        ({"reward": 1, "language": ["en", "de"]}, "ac"),
    ],
)
def test_where_keeps_rows_with_those_values_and_counts_the_rest(where, kept):
    write_table("a.csv", [("prompt", "Reward", "language", "completion"), *((*run, "yes") for run in RUNS)])
    rows, _, summary = build("a.csv", where=where)
    assert "".join(prompt for prompt, _ in pairs(rows)) == kept
    assert (
        prepare.describe(summary)[0] == f"6 rows read: {len(kept)} train, 0 test, {6 - len(kept)} left out by `where`"
    )


def test_where_matches_a_word_however_it_was_typed():
    rows = [{"prompt": f"{word}?", "language": word} for word in ("en", "EN", " En. ", "ｅｎ", "end", "de")]
    assert [row["language"] for row in of_rows(rows, where={"language": "en"})[0]] == ["en", "EN", " En. ", "ｅｎ"]


@pytest.mark.parametrize(
    ("where", "words"), [({"rewrad": 1}, "where.rewrad: .*Did you mean 'reward'"), ({"reward": 2}, "reward has 0, 1")]
)
def test_a_where_that_keeps_nothing_says_why(where, words):
    with pytest.raises(UserError, match=words):
        of_rows([{"prompt": "hi", "reward": reward} for reward in (0, 1)], where=where)


@pytest.mark.parametrize("from_files", [False, True])
def test_system_and_tools_go_to_the_rows_that_have_none(from_files):
    Path("system.txt").write_bytes(b"\xef\xbb\xbfBe\r\nbrief.\r\n")
    Path("tools.json").write_text(json.dumps({"tools": [FUNCTION]}))
    given = {"system": "system.txt", "tools": "tools.json"} if from_files else {"system": "Be\nbrief.", "tools": [TOOL]}
    own = {"messages": [{"role": "system", "content": "Own."}, USER, REPLY], "tools": [TOOL, TOOL]}
    filled = {"messages": [{"role": "system", "content": "Be\nbrief."}, USER, REPLY], "tools": [TOOL]}
    assert of_rows([{"messages": [USER, REPLY]}, own], **given)[0] == [filled, own]
    assert [note[:19] for note in of_rows([own], **given)[2]["notes"]] == ["warning: no row got"] * 2


@pytest.mark.parametrize(
    ("text", "words"), [("[\n{", "JSON .* line 2"), ("[{}]", "has no name"), ("[]", "has no tool")]
)
def test_a_file_of_tools_that_has_none_is_refused(text, words):
    Path("tools.json").write_text(text)
    with pytest.raises(UserError, match=f"tools.*{words}"):
        of_rows([{"prompt": "hi"}], tools="tools.json")


def test_a_system_message_moves_no_row_to_the_other_side():
    records = [{"messages": row["messages"][1:]} for row in tiny.rows()]
    plain, opened = (of_rows(records, split={"test": 0.5}, **given)[1] for given in ({}, {"system": "Be brief."}))
    assert plain
    assert [row["messages"][1:] for row in opened] == [row["messages"] for row in plain]
