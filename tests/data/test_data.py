import gzip
import json
import random
import re
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import pyzstd
import tiny
from raw_data import (
    REPLY,
    USER,
    build,
    of_rows,
    pairs,
    scratch,  # noqa: F401, F811 - fixtures
    write_table,
)

from snaketune.config.datasets import Dataset
from snaketune.data import builders, prepare
from snaketune.data.formats.source_file import SourceFile
from snaketune.data.rows import read_rows
from snaketune.errors import UserError

pytestmark = pytest.mark.unit

PAIRS = [("What is missing?", "None"), ("Agent, number?", "007"), ("Apply; or not?", "N/A"), ('Café "price"?', "1.50")]
RECORDS = [{"prompt": prompt, "completion": reply} for prompt, reply in PAIRS]


def write_book(lines):
    book = openpyxl.Workbook()
    for line in lines:
        book.active.append(line)
    book.save("a.xlsx")
    return "a.xlsx"


def write_bytes(name, content):
    Path(name).write_bytes(content)
    return name


def write_saved():
    import datasets

    datasets.Dataset.from_list(RECORDS).save_to_disk("saved")
    return "saved"


def write_parquet():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), "a.parquet")
    return "a.parquet"


def write_parts():
    tiny.write_rows(Path("p1.jsonl"), RECORDS[:2])
    tiny.write_rows(Path("p2.jsonl"), RECORDS[2:])
    return "p*.jsonl"


CLEAN = [("prompt", "completion"), *PAIRS]
UNTIDY = [("Support tickets",), (), (" Prompt ", "COMPLETION"), *PAIRS[:2], ("", ""), *PAIRS[2:], ()]
LINES = "".join(json.dumps(record) + "\r\n\r\n" for record in RECORDS).encode()
FILES = {
    "csv": lambda: write_table("a.csv", CLEAN),
    "tsv": lambda: write_table("a.tsv", CLEAN, delimiter="\t"),
    "semicolons, a BOM, a title and empty rows": lambda: write_table("a.CSV", UNTIDY, "utf-8-sig", delimiter=";"),
    "xlsx": lambda: write_book(UNTIDY),
    "jsonl from Windows": lambda: write_bytes("a.jsonl", b"\xef\xbb\xbf" + LINES),
    "gzip": lambda: write_bytes("a.jsonl.gz", gzip.compress(LINES)),
    "zstd in two frames": lambda: write_bytes("a.jsonl.zst", b"".join(map(pyzstd.compress, (LINES[:9], LINES[9:])))),
    "json": lambda: write_bytes("a.json", json.dumps(RECORDS, indent=2).encode()),
    "parquet": write_parquet,
    "save_to_disk": write_saved,
    "glob": write_parts,
}


@pytest.mark.parametrize(("ending", "compress"), [("gz", gzip.compress), ("zst", pyzstd.compress)])
def test_a_compressed_file_that_is_cut_short_is_refused(tmp_path, ending, compress):
    (file := tmp_path / f"a.jsonl.{ending}").write_bytes(compress(LINES)[:-3])
    with (
        pytest.raises(UserError, match=f"not a whole .{ending} file"),
        SourceFile(file.name, file, any, print).open_text() as text,
    ):
        text.read()


@pytest.mark.parametrize("form", FILES)
def test_every_cell_is_the_text_that_was_typed(form):
    assert pairs(build(FILES[form]())[0]) == PAIRS


def test_other_encodings_need_the_key():
    write_table("a.csv", CLEAN, "cp1252")
    with pytest.raises(UserError, match="`encoding:`"):
        build("a.csv")
    assert pairs(build("a.csv", encoding="cp1252")[0]) == PAIRS


def test_text_stays_text_and_a_number_is_its_digits():
    replies = ["four", "4", 4, "2024-05-01"]
    rows = of_rows([{"prompt": f"q{n}", "completion": reply} for n, reply in enumerate(replies)])[0]
    assert [reply for _, reply in pairs(rows)] == ["four", "4", "4", "2024-05-01"]


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [USER, {"role": "assistant", "content": None, "tool_calls": [call]}]}


def test_tool_arguments_arrive_unchanged_and_parsed_once():
    rows = of_rows([calling({"x": 1}), calling({"x": 1.5}), calling('{"city": "Bergen"}')])[0]
    arguments = [json.dumps(row["messages"][1]["tool_calls"][0]["function"]["arguments"]) for row in rows]
    assert arguments == ['{"x": 1}', '{"x": 1.5}', '{"city": "Bergen"}']
    with pytest.raises(UserError, match=r"rows.jsonl:1: .*arguments"):
        of_rows([calling("{city")])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yes"}]},
            {"messages": [USER, REPLY]},
        ),
        ({"instruction": "hi", "input": "", "output": "yes", "id": 3}, {"messages": [USER, REPLY], "id": 3}),
        ({"prompt": [USER], "completion": [REPLY]}, {"messages": [USER, REPLY]}),
        ({"messages": [USER | {"content": [{"type": "text", "text": "hi"}]}, REPLY]}, {"messages": [USER, REPLY]}),
        ({"text": "hi"}, {"text": "hi"}),
        ({"prompt": "hi"}, {"prompt": [USER]}),
        (
            {"prompt": "hi", "completion": "yes", "label": False},
            {"prompt": [USER], "completion": [REPLY], "label": False},
        ),
        (
            {"chosen": [USER, REPLY], "rejected": [USER, REPLY | {"content": "no"}]},
            {"prompt": [USER], "chosen": [REPLY], "rejected": [REPLY | {"content": "no"}]},
        ),
    ],
)
def test_shapes_are_recognised_with_no_settings(given, expected):
    assert of_rows([given])[0] == [expected]


def test_an_unknown_shape_shows_the_line_to_write():
    records = [{"Frage": "hi", "Antwort": "yes"}]
    with pytest.raises(UserError, match=r'columns: \{prompt: "Frage", completion: "Antwort"\}'):
        of_rows(records)
    assert pairs(of_rows(records, columns={"prompt": "Frage", "completion": "Antwort"})[0]) == [("hi", "yes")]


def test_bad_rows_stop_the_stage_or_are_counted_and_kept():
    lines = [json.dumps({"instruction": "q", "output": output}) for output in ("Blue", {"role": "assistant"}, "")]
    Path("bad.jsonl").write_text("\n".join([*lines, '{"instruction":"Cut off', "[" * 5000]))
    with pytest.raises(UserError) as error:
        build("bad.jsonl")
    assert re.findall(r"bad.jsonl:(\d)", str(error.value)) == ["2", "3", "4", "5"]
    assert "output: the reply is empty" in str(error.value)
    Path("out/skipped.jsonl").unlink()
    rows, _, summary = build("bad.jsonl", skip_bad_rows=True)
    assert (len(rows), summary["skipped"], len(list(read_rows(Path("out/skipped.jsonl"))))) == (1, 4, 4)


def test_a_row_past_the_size_limit_is_refused():
    with pytest.raises(UserError, match="rows.jsonl:1: .*16,000,000"):
        of_rows([{"text": "x" * 17_000_000}])


@pytest.mark.parametrize("seed", range(3))
def test_added_rows_move_no_old_row_and_groups_stay_together(seed):
    draw = random.Random(seed)
    records = [{"prompt": f"q{n}", "completion": "a", "who": f"c{draw.randrange(40)}"} for n in range(300)]
    for split in ({"test": 0.3}, {"test": 0.3, "group_by": "who"}):
        few = of_rows(records[:150], split=split)
        train, test, _ = of_rows(draw.sample(records, 300), split=split)
        assert few[1]
        assert set(pairs(few[0])) <= set(pairs(train))
        assert set(pairs(few[1])) <= set(pairs(test))
    assert not {row["who"] for row in train} & {row["who"] for row in test}


def test_duplicates_are_removed_and_counted():
    assert of_rows(RECORDS + RECORDS[:3])[2]["duplicates"] == 3
    assert len(of_rows(RECORDS * 2, deduplicate=False)[0]) == 8


def test_test_prompts_that_occur_in_training_are_reported():
    long = "please list every order that the customer from the harbour office placed during the last week of march"
    for name, prompts in {"a": ["Who is it?", long], "b": ["who is  it?", long + " thanks", "Something else"]}.items():
        tiny.write_rows(Path(f"{name}.jsonl"), [{"prompt": prompt, "completion": name} for prompt in prompts])
    dataset = Dataset.model_validate(
        {"source": {"train": "a.jsonl", "test": "b.jsonl"}, "split": {"drop_leaks": False}}
    )
    leaks = prepare.prepare("d", dataset, 42, None, Path("out"))["leaks"]
    assert (leaks["exact"], leaks["near"]) == (1, 1)


def test_a_users_builder_is_named_with_its_line_and_row():
    Path("mine.py").write_text("def rows(row):\n    return {'prompt': 'q', 'completion': str(6 // row['n'])}\n")
    builder = builders.user_builder(Path("mine.py"), "rows")
    assert pairs(of_rows([{"n": 2}], builder=builder)[0]) == [("q", "3")]
    with pytest.raises(UserError, match=r"rows.jsonl:2: .*ZeroDivisionError.*mine.py:2"):
        of_rows([{"n": 2}, {"n": 0}], builder=builder)


@pytest.mark.parametrize("number", [b"1" * 5000, b"1</c>"], ids=["endless", "broken"])
def test_a_sheet_that_cannot_be_read_is_named_with_its_row(number):
    with zipfile.ZipFile(write_book([*CLEAN, ("q", 98765)])) as whole, zipfile.ZipFile("b.xlsx", "w") as book:
        for part in whole.namelist():
            book.writestr(part, whole.read(part).replace(b"98765", number))
    with pytest.raises(UserError, match=r"b.xlsx: the sheet 'Sheet' cannot be read after row \d"):
        build("b.xlsx")


@pytest.mark.parametrize(
    ("file", "words"),
    [
        ("a.jsonl", "a.jsonl:1: a number has too many"),
        ("a.json", "endless number"),
        ("dataset_dict.json", "the splits"),
    ],
)
def test_an_endless_number_is_refused(file, words):
    Path(file).write_text('{"prompt": "q", "completion": ' + "1" * 5000 + "}")
    with pytest.raises(UserError, match=words):
        build("." if file == "dataset_dict.json" else file)


def test_where_tells_versions_apart_and_compares_stored_numbers_by_value():
    rows = [{"prompt": f"q{n}", "v": value} for n, value in enumerate(["1.10", "1.1", 1.1, "007", "7"])]
    assert [row["v"] for row in of_rows(rows, where={"v": ["1.10", "007"]})[0]] == ["1.10", 1.1, "007"]
