"""Each provider's export gives the same tokens, and no key of a row is dropped unread."""

import io
import json
import random
import re
from pathlib import Path

import exports
import pytest
from exports import FORMS, said
from raw_data import REPLY, USER, build, of_rows, pairs, scratch, write_table  # noqa: F401 - scratch is a fixture
from templates import encoder_for, trained

from snaketune.data.formats import csv
from snaketune.data.formats.source_file import SourceFile
from snaketune.data.prompts.from_columns import Prompts
from snaketune.errors import UserError
from snaketune.rollouts import tool_calls as playing

pytestmark = pytest.mark.unit

FEATURES = ("reasoning", "tools")


def call(name="stock", mark=None, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}} | ({"id": mark} if mark else {})


def read(*messages, **columns):
    return of_rows([{"messages": list(messages)} | columns])[0][0]["messages"]


def warnings(record, **settings):
    return [note for note in of_rows([record], **settings)[2]["notes"] if note.startswith("warning")]


@pytest.mark.parametrize("template", ["qwen3", "gemma4_v5", "inkling", "phi3"])
def test_every_providers_form_of_one_conversation_gives_the_same_tokens(template):
    calls = [call(name, mark, **given) for mark, name, given, _ in exports.CALLS]
    messages = [
        said("system", exports.SYSTEM),
        said("user", exports.OPENING),
        said("assistant", exports.RUDE, weight=0),
        said("user", exports.ASKED),
        said("assistant", exports.ASIDE, reasoning_content=exports.THOUGHT, tool_calls=calls),
        said("tool", "40", tool_call_id="c1"),
        said("tool", "3 euros", tool_call_id="c2"),
        said("assistant", exports.ANSWER),
    ]
    right = trained(encoder_for(template, FEATURES), {"messages": messages, "tools": exports.chat_tools()})
    assert len(right) == 2
    for name, form in FORMS.items():
        (row,), _, summary = of_rows([form()])
        assert trained(encoder_for(template, tuple(summary["features"]["train"])), row) == right, name
        assert not [note for note in summary["notes"] if note.startswith("warning")], name


def objects_in(value):
    inside = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [found for each in inside for found in objects_in(each)]


@pytest.mark.parametrize("form", FORMS)
def test_an_unknown_key_at_any_depth_reaches_the_tokens_or_is_named(form):
    draw, encoder = random.Random(form), encoder_for("qwen3", FEATURES)
    for at in range(len(objects_in(FORMS[form]()))):
        name, text = ("".join(draw.choices("bcdfghjkqvwxz", k=9)) for _ in range(2))
        record = FORMS[form]()
        objects_in(record)[at][name] = draw.choice([text, f"{text} and some more words", [text], {"text": text}])
        try:
            (row,), _, summary = of_rows([record])
        except UserError as error:
            assert name in str(error), record
            continue
        shown = "".join(encoder.tokenizer.decode(prompt + ids) for prompt, ids in trained(encoder, row))
        assert text in shown or name in " ".join(summary["notes"]), record


@pytest.mark.parametrize("seed", range(5))
def test_results_follow_their_calls_however_they_are_shuffled(seed):
    draw = random.Random(seed)
    calls = [call(draw.choice(["stock", "price"]), f"c{n}", part=n) for n in range(6)]
    results = draw.sample([said("tool", str(n), tool_call_id=f"c{n}") for n in range(6)], 6)
    messages = read(USER, said("assistant", "", tool_calls=calls), *results, REPLY)
    assert "".join(each["content"] for each in messages[2:-1]) == "012345"


BOTH = said("assistant", "", tool_calls=[call(mark="a"), call(mark="b")])


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([said("assistant", "", tool_calls=[{"name": "f", "params": {"a": 1}}])], r"\[0\].params: .*of `arguments`"),
        ([REPLY | {"lossMask": 0}], r"messages\[1\].lossMask: .*what is trained"),
        ([REPLY | {"weight": 1, "loss": False}], r"loss: .*what is trained"),
        ([REPLY | {"loss_scale": 2}], "0 or 1"),
        ([said("assistant", [{"text": "a", "train": False}, {"text": "b"}])], "only a part"),
        ([REPLY | {"loss": False}, said("tool_call", '{"name": "f"}')], "only a part"),
        ([BOTH, {"role": "tool", "returned": "4"}, REPLY], "returned: .*of `content`"),
        ([BOTH, said("tool", "4", tool_call_id="b"), REPLY], "has no result.*'a'"),
        ([BOTH, said("tool", "4", tool_call_id="z"), REPLY], "answers no open call.*'z'"),
        ([REPLY | {"status": "incomplete"}], "cut off"),
        ([{"type": "ai", "content": "a", "response_metadata": {"finish_reason": "MAX_TOKENS"}}], "cut off"),
        ([{"type": "ai", "content": "a", "invalid_tool_calls": [{"name": "f"}]}], "malformed call"),
        ([{"type": "web_search_call", "id": "w"}, REPLY], "type 'web_search_call'"),
        ([USER | {"audio": ["aGk="]}, REPLY], "audio: only text"),
        (
            [{"role": "user", "parts": [{"text": "a"}, {"inlineData": {"mimeType": "audio/wav"}}]}, REPLY],
            "neither text nor an image",
        ),
        ([said("user", [{"type": "input_audio", "input_audio": {}}]), REPLY], "'input_audio'; only text"),
    ],
)
def test_a_row_that_would_train_something_else_than_it_says_is_refused(messages, words):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{words}"):
        read(USER, *messages)


@pytest.mark.parametrize(
    ("tool", "words"),
    [({"name": "f", "args_schema": {"type": "object"}}, "args_schema"), ({"type": "web_search"}, "provider's own")],
)
def test_a_tool_whose_parameters_would_be_lost_is_refused(tool, words):
    with pytest.raises(UserError, match=words):
        read(USER, REPLY, tools=[tool])


def test_other_unknown_keys_are_named_once_unless_they_are_ignored():
    records = [{"messages": [said("user", f"q{n}", mood="calm", id=n), REPLY | {"skipped": 0}]} for n in range(3)]
    (note,) = of_rows(records, ignore="skipped")[2]["notes"]
    assert re.findall(r"`(messages.*?)` \((.*?)\)", note) == [("messages[].mood", "3, first at rows.jsonl:1")]
    assert of_rows(records, ignore=["skipped", "Mood"])[2]["notes"] == []


@pytest.mark.parametrize(
    ("parts", "text"),
    [
        ([{"text": "One."}, {"text": "Two."}], "One.\nTwo."),
        ([{"text": "One. "}, {"text": "Two."}], "One. Two."),
        ([{"text": "Green", "citations": [{"cited_text": "g"}]}, {"text": "."}], "Green."),
    ],
)
def test_blocks_of_text_are_not_glued(parts, text):
    assert read(said("user", [{"type": "text"} | part for part in parts]), REPLY)[0]["content"] == text


def test_a_result_that_is_json_is_shown_as_its_text():
    results = [said("tool", {"left": "é"}), said("tool", [{"type": "bolt", "left": 2}])]
    texts = [each["content"] for each in read(USER, BOTH, *results, REPLY)[2:4]]
    assert texts == ['{"left": "é"}', '[{"type": "bolt", "left": 2}]']


def test_calls_that_break_their_schema_are_counted():
    calls = [call(part="B2"), call(part=2), call(), call(part="B2", size=1), call("sell")]
    messages = [USER, said("assistant", "", tool_calls=calls, weight=0), USER, said("assistant", "", tool_calls=calls)]
    (note,) = warnings({"messages": messages}, tools=exports.chat_tools())
    assert "4 calls" in note and "rows.jsonl:1: stock.part: 2 is not of type 'string'" in note


@pytest.mark.parametrize("part", [{"$ref": "#/nowhere"}, {"pattern": "("}, {"type": "word"}, {"enum": 3}, "text"])
def test_a_schema_that_cannot_be_applied_stops_nothing(part):
    tools = [{"name": "stock", "parameters": {"type": "object", "properties": {"part": part}}}]
    assert warnings({"messages": [USER, said("assistant", "", tool_calls=[call(part="B2")])], "tools": tools}) == []


def test_a_column_of_calls_is_not_taken_for_messages():
    (row,) = of_rows([{"query": "hi", "output": [call(part="B2")], "tools": exports.chat_tools()}])[0]
    assert row["messages"] == [USER, said("assistant", "", tool_calls=[call(part="B2")])]


def test_messages_in_a_cell_are_never_trained_as_their_text():
    def table(cell):
        return write_table("a.csv", [("prompt", "completion"), (cell, "yes")])

    assert pairs(build(table(json.dumps([USER], indent=1)))[0]) == [("hi", "yes")]
    with pytest.raises(UserError, match="a.csv:2: prompt: .*as Python prints them"):
        build(table(repr([{"content": "hi", "role": "user"}])))


def test_rows_that_differ_in_their_template_variables_are_no_duplicates():
    efforts = ["low", "high", "low"]
    records = [{"messages": [USER, REPLY], "chat_template_kwargs": {"reasoning_effort": each}} for each in efforts]
    assert of_rows(records)[0] == records[:2]


def test_a_lone_column_may_end_each_line_with_a_separator():
    text = io.StringIO("question,\nLost,\nQuestion; is it late?,\n")
    records = csv.records(text, SourceFile("a.csv", Path("a.csv"), Prompts(None, []).is_header, print, whole=True))
    assert [record.row["question"] for record in records] == ["Lost", "Question; is it late?"]


def test_instructions_are_the_system_message_unless_the_columns_are_named():
    record = {"instructions": "Brief.", "input": "hi", "output": "yes"}
    assert pairs(of_rows([record])[0]) == [("Brief.", "hi", "yes")]
    assert pairs(of_rows([record], columns={"prompt": "input", "completion": "output"})[0]) == [("hi", "yes")]
    assert read(said("developer", "Kind."), USER, REPLY, instructions="Brief.")[0]["content"] == "Brief.\n\nKind."


def test_a_response_trains_only_its_output():
    items = exports.openai_responses()["input"]
    (row,) = of_rows([{"input": items[:3], "output": items[3:7], "tools": exports.chat_tools()}])[0]
    assert [each.get("weight") for each in row["messages"]] == [None, 0, None, None]
    assert (row["messages"][-1]["reasoning_content"], len(row["messages"][-1]["tool_calls"])) == (exports.THOUGHT, 2)


def test_a_rejected_response_beside_the_messages_makes_a_pair():
    record = {"messages": [USER, REPLY], "rejected_response": "no, not at all"}
    assert warnings(record, columns={"messages": "messages"})[0].endswith('{rejected: "rejected_response"}')
    (row,) = of_rows([record], columns={"rejected": "rejected_response"})[0]
    assert row == {"prompt": [USER], "chosen": [REPLY], "rejected": [said("assistant", "no, not at all")]}


@pytest.mark.parametrize("earlier", [[], [said("user", "a"), said("assistant", "b")]])
def test_every_providers_form_of_one_pair_gives_the_same_row(earlier):
    def turn(message):
        return {"role": message["role"].replace("assistant", "model"), "parts": [{"text": message["content"]}]}

    system, worse = said("system", "Brief."), said("assistant", "no")
    prompt = [system, *earlier, USER]
    scored = [{"score": 0, "completion": turn(worse)}, {"score": 1, "completion": turn(REPLY)}]
    vertex = {"system_instruction": turn(system), "contents": list(map(turn, prompt[1:])), "completions": scored}
    forms = [
        {"input": {"messages": prompt}, "preferred_output": [REPLY], "non_preferred_output": [worse]},
        vertex,
        {"messages": [*prompt, REPLY], "rejected_response": "no"},
        *({"messages": [*prompt, REPLY], "rejected_messages": [*start, worse]} for start in (prompt, prompt[1:], [])),
    ]
    for form in forms:
        (row,), _, summary = of_rows([form])
        assert (row, summary["notes"]) == ({"prompt": prompt, "chosen": [REPLY], "rejected": [worse]}, []), form
        assert Prompts(None, []).read(form) == {"prompt": prompt}, form
    with pytest.raises(UserError, match="completions: should be two replies, with the scores 1 and 0"):
        of_rows([vertex | {"completions": scored[1:] * 2}])


def test_ms_swifts_other_forms_are_read_or_get_their_columns():
    record = {"system": "Brief.", "conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]}
    assert pairs(of_rows([record])[0]) == [("Brief.", *"abcd")]
    with pytest.raises(UserError, match=r"columns: \{prompt: messages\}"):
        of_rows([{"messages": [USER]}])
    assert of_rows([{"messages": [USER]}], columns={"prompt": "messages"})[0] == [{"prompt": [USER]}]


@pytest.mark.parametrize("template", ["gemma4_v5", "inkling"])
def test_an_episodes_parallel_results_have_their_own_tools_names(template):
    calls, encoder = [call("stock"), call("price")], encoder_for(template, ("tools",))
    played = [USER, said("assistant", "", tool_calls=calls), *(playing.result(each, "4") for each in calls)]
    marked = [USER, said("assistant", "", tool_calls=[call("stock", "a"), call("price", "b")])]
    marked += [said("tool", "4", tool_call_id=mark) for mark in "ab"]
    assert encoder.next_turn(played, exports.chat_tools()) == encoder.next_turn(marked, exports.chat_tools())


def test_text_inside_a_harmless_key_is_named_unless_it_is_ignored():
    record = {"messages": [USER | {"metadata": {"note": "urgent", "tries": 2}}, REPLY]}
    assert re.findall(r"`(messages.*?)`", warnings(record)[0]) == ["messages[].metadata.note"]
    assert warnings(record, ignore="metadata") == warnings(record, ignore="note") == []


@pytest.mark.parametrize("form", FORMS)
def test_predict_reads_the_prompt_that_training_read(form):
    record = FORMS[form]() | {"chat_template_kwargs": {"enable_thinking": False}}
    (row,), asked = of_rows([record])[0], Prompts(None, []).read(record)
    assert asked == {"prompt": row["messages"][:-1]} | {key: row[key] for key in ("tools", "chat_template_kwargs")}


@pytest.mark.parametrize("image", [{"Image": "7"}, {"images": [{"path": "a"}]}, {"file": "scans/1.PNG"}])
def test_a_column_of_images_that_cannot_be_used_is_refused_unless_it_is_ignored(image):
    record = {"question": "hi", "answer": "yes"}
    with pytest.raises(UserError, match=f"rows.jsonl:1: {next(iter(image))}: .*(is missing|reaches no message)"):
        of_rows([record | image], columns={"prompt": "question", "completion": "answer"})
    assert pairs(of_rows([record | image], ignore=list(image))[0]) == [("hi", "yes")]
    assert pairs(of_rows([record | dict.fromkeys(image, "")])[0]) == [("hi", "yes")]


def test_text_beside_what_may_be_its_label_needs_columns():
    write_table("a.csv", [("id", "text", "team"), ("1", "hi", "sales")])
    with pytest.raises(UserError, match=r'columns: \{prompt: "text", completion: "team"\}.*columns: \{text: text\}'):
        build("a.csv")
    assert build("a.csv", columns={"text": "text"})[0] == [{"text": "hi", "id": "1", "team": "sales"}]
    page = {"text": "hi", "url": "u", "dump": "d", "language": "en", "language_score": 1, "token_count": 1}
    assert of_rows([page])[0] == [page]


@pytest.mark.parametrize(
    ("prompt", "turns"),
    [
        ("\n\nHuman: a\n\nAssistant: b\n\nc\n\nHuman: d\n\nAssistant:", ("a", "b\n\nc", "d", "yes")),
        ("Human: a\nAssistant: b\nHuman: d", ("a", "b", "d", "yes")),
        ("Human: a\n\nAssistant: ", ("a", "yes")),
        ("Human: a\nAssistant: b", ("Human: a\nAssistant: b", " yes")),
        ("Human: a word to define", ("Human: a word to define", " yes")),
    ],
)
def test_a_prompt_that_is_a_transcript_becomes_its_turns(prompt, turns):
    rows = of_rows([{"prompt": prompt, "response": " yes"}])[0]
    assert pairs(rows) == [turns]
    assert [each["content"] for each in rows[0]["messages"][1::2] if each.get("weight") != 0] == [turns[-1]]


@pytest.mark.parametrize("names", ["anchor positive", "query pos neg", "sentence1 sentence2 score"])
def test_rows_for_an_embedding_model_get_no_advice_to_train_on_them(names):
    with pytest.raises(UserError, match="embedding models are not trained here") as error:
        of_rows([dict.fromkeys(names.split(), "a")])
    assert "columns:" not in str(error.value)


def test_each_document_of_a_folder_or_glob_is_a_row():
    Path("books/more").mkdir(parents=True)
    for name, content in {"a.txt": b"\xef\xbb\xbfOne, two\r\n", "more/b.MD": b"# B", ".hidden": b"x"}.items():
        Path("books", name).write_bytes(content)
    assert build("books")[0] == [{"text": "One, two\n"}, {"text": "# B"}]
    assert build("books/*.txt")[0] == build("books/a.txt")[0] == [{"text": "One, two\n"}]
    Path("books/rows.jsonl").write_text(json.dumps({"text": "c"}))
    for source in ("books", "books/*.*"):
        with pytest.raises(UserError, match="books/rows.jsonl"):
            build(source)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("prompt\tcompletion\nhi\tyes", "tsv"),
        ("prompt;output\nhi;yes", "csv"),
        ('{"query": "hi", "output": "yes"}', "jsonl"),
    ],
)
def test_rows_that_were_saved_as_txt_are_not_taken_for_a_document(text, kind):
    Path("a.txt").write_text(text)
    with pytest.raises(UserError, match=f"`format: {kind}`"):
        build("a.txt")
    assert pairs(build("a.txt", format=kind)[0]) == [("hi", "yes")]
    assert build("a.txt", format="text")[0] == [{"text": text}]
