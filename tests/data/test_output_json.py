"""`output` with JSON: every target is written as llguidance's grammar allows."""

import json
import random
from pathlib import Path

import jsonschema
import pytest
import tiny
from llguidance import LLMatcher, LLTokenizer
from raw_data import of_rows, scratch  # noqa: F401 - fixtures

from snaketune.config.datasets import Dataset
from snaketune.data import prepare
from snaketune.data.output import inferred_schema
from snaketune.data.output.spec import OutputSpec
from snaketune.data.rows import read_rows, reference_reply
from snaketune.errors import UserError

pytestmark = pytest.mark.unit

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


def rows_of(replies, asked="question"):
    return [{"prompt": f"{asked} {index}", "completion": reply} for index, reply in enumerate(replies)]


def targets(split="train"):
    return [reference_reply(row) for row in read_rows(Path(f"out/{split}.jsonl"))]


def stored():
    return OutputSpec.read(Path("out")).schema


def refused_by_the_grammar(texts):
    spacing = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
    fresh = LLMatcher(LLTokenizer("byte"), LLMatcher.grammar_from_json_schema(stored(), overrides=spacing), log_level=0)
    matchers = ((fresh.deep_copy(), text) for text in texts)
    return [text for each, text in matchers if not (each.consume_tokens(list(text.encode())) and each.is_accepting())]


def written(replies, schema="auto", **settings):
    of_rows(rows_of(replies), output={"schema": schema}, **settings)
    assert not refused_by_the_grammar(targets())
    return targets()


RECORDS = [
    {"b": 1.5, "a": "é"},
    ["x", {"y": None}],
    [],
    {"role": "engineer", "name": "Ada"},
    {"role": "user", "name": "Ada"},
    [{"from": "Paris", "to": "Rome"}],
    {"from": "Ada", "content": "hello"},
    {"parts": ["bolt"]},
    {"messages": 3},
    [{"type": "PERSON", "text": "Ada"}],
]


@pytest.mark.parametrize("spelt", [lambda value: value, lambda value: json.dumps(value, ensure_ascii=False)])
def test_a_completion_may_be_json_without_output(spelt):
    summary = of_rows(rows_of(map(spelt, RECORDS)))[2]
    assert targets() == [json.dumps(each, ensure_ascii=False) for each in RECORDS]
    assert not Path("out/output.json").exists()
    assert any("`output: json`" in note for note in summary["notes"])


def test_messages_are_still_messages_and_alternative_answers_are_not_one_reply():
    of_rows(rows_of([{"role": "assistant", "content": "a"}, [{"from": "gpt", "value": "b"}]]))
    assert targets() == ["a", "b"]
    with pytest.raises(UserError, match="answers: is not text .*columns: {completion: answers}"):
        of_rows([{"question": "q", "answers": ["a", "b"]}])
    of_rows([{"question": "q", "answers": ["a", "b"]}], columns={"completion": "answers"})
    assert targets() == ['["a", "b"]']


def test_a_schema_is_read_off_the_training_rows():
    replies = [
        {"items": [{"n": 1}], "name": "a", "tags": []},
        '{"name":"a","note":null,\n"items":[{"n":2.5,"ok":true}]}',
        {"name": "a", "note": "x", "items": []},
    ]
    assert written(replies)[:2] == [
        '{"name": "a", "items": [{"n": 1}], "tags": []}',
        '{"name": "a", "items": [{"n": 2.5, "ok": true}], "note": null}',
    ]
    item = closed(n={"type": "number"}, ok={"type": "boolean"}) | {"required": ["n"]}
    assert stored() == closed(
        name=TEXT,
        note={"type": ["string", "null"]},
        items={"type": "array", "items": item},
        tags={"type": "array", "maxItems": 0},
    ) | {"required": ["name", "items"]}


def test_a_held_out_row_with_a_new_field_is_kept_and_named():
    tiny.write_rows(Path("a.jsonl"), rows_of([{"z": 1, "b": 2}]))
    tiny.write_rows(Path("b.jsonl"), rows_of([{"b": 2, "z": 1}, {"new": 3, "b": 2, "z": 1}], "held out"))
    dataset = Dataset.model_validate({"source": {"train": "a.jsonl", "test": "b.jsonl"}, "output": "json"})
    notes = prepare.prepare("d", dataset, 42, None, Path("out"))["notes"]
    assert targets("test") == ['{"z": 1, "b": 2}', '{"z": 1, "b": 2, "new": 3}']
    assert notes[0] == "output: JSON by a schema read off the training rows, with z, b"
    assert "1 test row" in notes[1] and "b.jsonl:2: the reply breaks the schema" in notes[1] and "'new'" in notes[1]


def test_a_field_that_is_text_in_one_row_and_a_number_in_another_is_named():
    replies = [{"a": [{"n": each}], "b": other} for each, other in ((1, "x"), ("n/a", ["y"]))]
    assert "false in others: a[].n. " in of_rows(rows_of(replies), output="json")[2]["notes"][1]


def test_keys_that_are_data_give_no_schema(monkeypatch):
    monkeypatch.setattr(inferred_schema, "MAX_FIELDS", 2)
    with pytest.raises(UserError, match="by rows.jsonl:3 the training rows have more than 2 different keys"):
        written([{name: 1} for name in "abc"])


ZA = closed(z=WHOLE, a=WHOLE)
AZ = {"a": 1, "z": 2}
ORDERED = {
    "$ref": ({"$defs": {"it": ZA}, "type": "array", "items": {"$ref": "#/$defs/it"}}, [AZ], '[{"z": 2, "a": 1}]'),
    "itself": (closed(z=WHOLE, a={"$ref": "#"}), {"a": {"a": {}, "z": 1}, "z": 2}, '{"z": 2, "a": {"z": 1, "a": {}}}'),
    "anyOf": ({"anyOf": [{"type": "null"}, closed(a=TEXT, z=TEXT), ZA]}, AZ, '{"z": 2, "a": 1}'),
    "$ref in anyOf": (
        {"definitions": {"it": ZA}, "anyOf": [TEXT, {"$ref": "#/definitions/it"}]},
        AZ,
        '{"z": 2, "a": 1}',
    ),
    "oneOf": ({"oneOf": [TEXT, ZA]}, AZ, '{"z": 2, "a": 1}'),
    "allOf": ({"allOf": [{"properties": {"z": WHOLE}}, {"properties": {"a": WHOLE}}]}, AZ, '{"z": 2, "a": 1}'),
    "allOf first": ({"allOf": [{"properties": {"z": WHOLE}}], "properties": {"a": WHOLE}}, AZ, '{"z": 2, "a": 1}'),
    "allOf last": ({"properties": {"z": WHOLE}, "allOf": [{"properties": {"a": WHOLE}}]}, AZ, '{"z": 2, "a": 1}'),
    "required": ({"required": ["y"], "properties": {"z": WHOLE}}, AZ | {"y": 3}, '{"z": 2, "y": 3, "a": 1}'),
    "required first": (closed(a=WHOLE, z=WHOLE) | {"required": ["z"]}, AZ, '{"z": 2, "a": 1}'),
    "a map": ({"type": "object", "additionalProperties": ZA}, {"k": AZ}, '{"k": {"z": 2, "a": 1}}'),
    "a pattern": ({"type": "object", "patternProperties": {"^k": ZA}}, {"k": AZ}, '{"k": {"z": 2, "a": 1}}'),
    "a tuple": ({"prefixItems": [ZA], "items": {"type": "object"}}, [AZ, AZ], '[{"z": 2, "a": 1}, {"a": 1, "z": 2}]'),
    "const": ({"enum": [1, {"z": 2, "a": 1}]}, AZ, '{"z": 2, "a": 1}'),
    "a number in an enum": ({"enum": [1.0, 2.5]}, 1, "1"),
    "bounds": ({"items": {"minimum": -1}}, [-1e-5, 1e20, '"1e-05'], '[-0.00001, 100000000000000000000, "\\"1e-05"]'),
    "an integer": (closed(z=WHOLE, a={"type": "number"}), {"a": 1.0, "z": 2.0}, '{"z": 2, "a": 1.0}'),
}


@pytest.mark.parametrize("case", ORDERED)
def test_keys_follow_the_schema(case):
    schema, value, text = ORDERED[case]
    assert written([value], schema) == [text]


def random_value(rng, depth):
    letters = 'ab "\\/\n\t\x00\x1f\x7f\x80é\u2028中😀'
    kind = rng.randrange(8 if depth else 5)
    if kind == 5:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind > 5:
        keys = rng.sample(["a", "b", "", 'q"\\', "é😀", "\n", "$ref"], rng.randrange(4))
        return {key: random_value(rng, depth - 1) for key in keys}
    whole, real = rng.randint(-9, 9) * 10 ** rng.randrange(22), rng.uniform(-1, 1) * 10.0 ** rng.randint(-25, 25)
    return [None, rng.random() < 0.5, whole, rng.choice([real, -0.0, 3.0]), "".join(rng.choices(letters, k=4))][kind]


@pytest.mark.parametrize("seed", range(4))
def test_the_grammar_accepts_any_value_as_it_is_written(seed):
    rng = random.Random(seed)
    values = [{"v": random_value(rng, 3)} for _ in range(60)]
    texts, schema = written(values), stored()
    assert list(map(json.loads, texts)) == values
    for value in values:
        jsonschema.validate(value, schema)
    assert written([json.dumps(value, sort_keys=True, indent=1) for value in values], schema) == texts


@pytest.mark.parametrize(
    ("schema", "reply", "message"),
    [
        (ZA, {"z": "1"}, r"the reply breaks the schema \(z: '1' is not of type 'integer'"),
        (ZA, "{z: 1}", "the reply: not valid JSON"),
        (ZA, '{"z": 1, "z": 2}', "z: a key is given twice"),
        ("auto", '{"z": 1e999}', "a value cannot be written as JSON"),
        ("auto", '{"z": "\\ud83d"}', "the text holds half of a character"),
        (closed(on=TEXT | {"format": "date"}), {"on": "2026/1"}, 'the schema.s grammar does not .*"2026/`'),
    ],
)
def test_a_reply_that_breaks_the_schema_is_a_bad_row(schema, reply, message):
    with pytest.raises(UserError, match=f"rows.jsonl:2: {message}"):
        written([{}, reply], schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, "llguidance cannot .*uniqueItems"),
        (closed(a={"not": TEXT}), "llguidance cannot .*not"),
        ({"oneOf": [WHOLE, {"type": "number"}]}, "llguidance cannot .*oneOf"),
        (closed(a=TEXT | {"format": "colour"}), "llguidance cannot .*colour"),
        ({"$ref": "#/$defs/absent"}, "llguidance cannot .*absent"),
        ({"$ref": "other.json"}, "llguidance cannot .*other.json"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "'x-guidance' is no known keyword"),
        (closed(a={"type": "object", "requried": ["b"]}), "'requried' is no known keyword.*Did you mean 'required'"),
        (closed(a={"type": "text"}), "is no valid JSON Schema: properties.a.type"),
        (closed(a={"type": ["string", None]}), 'Put quotes round the type "null"'),
        ({"pattern": "^(?=a)"}, "llguidance cannot .*look-around"),
        ({"$ref": "#"}, "a `.ref` leads only to itself"),
        ([ZA], "is no JSON Schema"),
    ],
)
def test_a_schema_that_cannot_be_enforced_whole_is_refused(schema, message):
    Path("s.json").write_text(json.dumps(schema))
    with pytest.raises(UserError, match=f"s.json: .*{message}"):
        written([{}], "s.json")


def test_a_stored_output_json_serves_as_a_schema():
    texts = written([{"z": 1, "a": 2}])
    Path("out/output.json").rename("mine.json")
    assert written([{"a": 2, "z": 1}], "mine.json") == texts


@pytest.mark.slow
@pytest.mark.parametrize("is_given", [True, False])
def test_the_grammar_accepts_all_of_snips(public_data, is_given):
    folder, splits = public_data / "snips", ("train", "validation", "test")
    dataset = {
        "source": {split: str(folder / f"{split}.jsonl") for split in splits},
        "columns": {"prompt": "text", "completion": "target"},
        "output": {"schema": str(folder / "schema.json")} if is_given else "json",
    }
    summary = prepare.prepare("d", Dataset.model_validate(dataset), 42, None, Path("out"))
    assert not refused_by_the_grammar(targets("train"))
    for split in splits[1:]:
        assert len(refused_by_the_grammar(targets(split))) == summary["output"]["held_out_misfits"].get(split, 0)
    assert not (is_given and summary["output"]["held_out_misfits"])
    gold = {json.dumps(json.loads(row["target"]), sort_keys=True) for row in read_rows(folder / "test.jsonl")}
    assert {json.dumps(json.loads(text), sort_keys=True) for text in targets("test")} == gold
