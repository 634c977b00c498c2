import csv
import json
import random
from pathlib import Path

import openpyxl
import pictures
import pytest
import tiny
import yaml

from snaketune import scaffold
from snaketune.cli import main
from snaketune.config.document import Document
from snaketune.config.schema import Config
from snaketune.errors import UserError
from snaketune.scaffold import bases, commented_yaml

TEAMS = ("billing", "returns", "delivery")
N = 90


def text(number, words=7):
    return " ".join(random.Random(str(number)).choices(tiny.WORDS, k=words))


def talk(number, reply=None):
    return [{"role": "user", "content": text(number)}, {"role": "assistant", "content": text(-number)} | (reply or {})]


CALL = {"content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
TOOLS = [{"name": "f", "parameters": {"type": "object", "properties": {}}}]
TICKETS = [{"Ticket": str(1000 + n), "Message": text(n), "Team": TEAMS[n % 3]} for n in range(N)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config_for(rows=None, file="rows.jsonl", **flags):
    if rows:
        tiny.write_rows(Path(file), rows)
    first = scaffold.first_config(file, Path(), scaffold.Choices(**flags))
    Path("config.yaml").write_text(first.text)
    (document := Document()).read(Path("config.yaml"))
    config = Config.model_validate(document.values)
    (dataset,), (model,), (release,) = (document.values[key].values() for key in ("datasets", "models", "releases"))
    assert [gate.get("against") for gate in release["require"]] == [None, "previous"]
    assert release["require"][0]["metric"] in config.evals["test"].metrics
    return dataset | model | {"gated": release["require"][0]["metric"], "notes": first.notes}


def pair(prompt, completion):
    return {"columns": {"prompt": prompt, "completion": completion}}


LABELS = {"output": "labels", "gated": "label_accuracy"}
FREE = {"output": None, "gated": "loss", "method": None}
CASES = {
    "ids, text and labels": (TICKETS.__getitem__, pair("Message", "Team") | LABELS),
    "0 and 1": (lambda n: {"text": text(n), "label": n % 2}, pair("text", "label") | LABELS),
    "a label first": (lambda n: {"kind": TEAMS[n % 3], "body": text(n)}, pair("body", "kind") | LABELS),
    "a label in two cases": (
        lambda n: {"text": text(n), "label": ["no", "yes", "yes", "Yes"][n % 4]},
        {"output": {"labels": ["no", "yes"]}},
    ),
    "several labels": (lambda n: {"text": text(n), "tags": TEAMS[: n % 3 + 1]}, {"output": {"several": True}}),
    "lists as Python prints them": (
        lambda n: {"text": text(n), "tags": str(list(TEAMS[: n % 3 + 1]))},
        {"output": {"several": True}},
    ),
    "a tag for each word": (lambda n: {"text": text(n), "tags": ["O", TEAMS[n % 3], "O"]}, {"output": "json"}),
    "lists of objects": (lambda n: {"text": text(n), "items": [{"n": n}]}, {"output": "json"}),
    "a fixed instruction": (
        lambda n: {"instruction": "Sort it.", "body": text(n), "output": TEAMS[n % 3]},
        {"columns": {"input": "body"}},
    ),
    "two texts": (
        lambda n: {"question": text(n), "sentence": text(-n), "label": TEAMS[n % 3]},
        {"columns": {"prompt": "question", "completion": "label", "input": "sentence"}},
    ),
    "the pair written out": (
        lambda n: {"instruction": text(n), "output": text(-n), "text": f"Q: {text(n)} A: {text(-n)}"},
        {"columns": None},
    ),
    "rows marked as test rows": (
        lambda n: {"text": text(n), "label": n % 2, "Split": "test" if n < 9 else "train"},
        {"where": {"Split": "train"}},
    ),
    "JSON beside a label": (
        lambda n: {"text": text(n), "intent": TEAMS[n % 3], "target": {"n": n}},
        pair("text", "target") | {"output": "json", "gated": "field_f1"},
    ),
    "an answer that only a reward would read": (
        lambda n: {"prompt": text(n), "answer": str(n)},
        pair("prompt", "answer") | {"output": None, "gated": "exact_match"},
    ),
    "an instruction, its input and a label": (
        lambda n: {"instruction": "Sort it.", "input": text(n), "category": TEAMS[n % 3]},
        {"columns": {"prompt": "instruction", "input": "input", "completion": "category"}},
    ),
    "summaries": (lambda n: {"article": text(n, 30), "summary": text(-n)}, pair("article", "summary") | FREE),
    "conversations": (lambda n: {"messages": talk(n)}, {"columns": None} | FREE),
    "conversations under another name, in cases": (
        lambda n: {"task_id": n % 60, "traj": talk(n)},
        {"columns": {"messages": "traj"}, "split": {"test": 0.3, "group_by": "task_id"}},
    ),
    "calls": (lambda n: {"messages": talk(n, CALL), "tools": TOOLS}, {"gated": "tool_call_match"}),
    "too few calls to gate": (lambda n: {"messages": talk(n, CALL if n < 9 else {}), "tools": TOOLS}, FREE),
    "pairs": (
        lambda n: {"prompt": text(n), "chosen": "yes", "rejected": "no"},
        {"method": "dpo", "gated": "preference_accuracy", "output": None},
    ),
    "ratings": (lambda n: {"prompt": text(n), "completion": text(-n), "label": n % 2 == 0}, {"method": "kto"}),
    "documents": (lambda n: {"id": n, "text": text(n, 40)}, {"columns": None} | FREE),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_written_for_each_kind_of_row(case):
    row, wanted = CASES[case]
    found = config_for([row(n) for n in range(N)])
    assert {key: found.get(key) for key in wanted} == wanted
    assert not any(note.startswith("warning") for note in found["notes"])


def test_columns_that_no_message_gets_are_named():
    rows = [{"id": n, "prompt": text(n), "response": text(-n), "why": text(n, 9), "rating": n % 5} for n in range(N)]
    _, _, listed, unseen, rated = config_for(rows)["notes"]
    assert listed == "Not trained on: id, why, rating."
    assert ("will not see 'why'" in unseen, "whatever their 'rating'" in rated) == (True, True)


def test_images_get_a_base_that_sees_and_a_split_that_keeps_each_on_one_side():
    rows = [{"scan": row.pop("image")} | row for row in pictures.rows(images=6)]
    found = config_for(rows)
    assert (found["columns"], found["split"]["group_by"]) == ({"images": "scan"}, "scan")
    assert (found["base"], found["images"]) == (bases.WITH_IMAGES[0], {"max_tokens": 64})
    assert "a gate needs 10 test rows" in found["notes"][-1]


def test_a_table_gives_one_config_however_it_was_saved():
    lines = [list(TICKETS[0]), *(list(row.values()) for row in TICKETS)]
    titled = [["Export of 3 May"], [], *lines, []]
    for file, rows, separator, encoding in [
        ("a.csv", lines, ",", "utf-8"),
        ("a.CSV", titled, ";", "utf-8-sig"),
        ("a.tsv", lines, "\t", "utf-8"),
        ("a.txt", titled, "\t", "utf-16"),
    ]:
        with Path(file).open("w", encoding=encoding, newline="") as out:
            csv.writer(out, delimiter=separator).writerows(rows)
    book = openpyxl.Workbook()
    for line in titled:
        book.active.append(line)
    book.save("a.xlsx")
    wanted = pair("Message", "Team") | LABELS
    for file in ("a.csv", "a.CSV", "a.tsv", "a.xlsx"):
        assert config_for(file=file).items() >= wanted.items()
    with pytest.raises(UserError, match="not utf-8 text.* --encoding"):
        config_for(file="a.txt", format="tsv")
    assert config_for(file="a.txt", format="tsv", encoding="utf-16").items() >= (wanted | {"format": "tsv"}).items()


@pytest.mark.parametrize(
    ("row", "flags", "words"),
    [
        (lambda n: {"english": text(n), "french": text(-n)}, {}, "which column holds the prompt.*--prompt"),
        (lambda n: {"question": text(n), "query": text(-n)}, {}, "--prompt.*--completion"),
        (lambda n: TICKETS[n] | {"My mood": "ab"[n % 2]}, {}, "Team or My mood could be.*--completion Team"),
        (lambda n: {"text": text(n), "total": n * 37 % 101, "unit": "ab"[n % 2]}, {}, "total or unit could be"),
        (lambda n: {"summary": text(-n), "text": text(n), "label": n % 2}, {}, "summary or label could be"),
        (lambda n: {"question": text(n), "choices": TEAMS, "answer": n % 3}, {}, "options in choices would not reach"),
        (lambda n: {"prompt": text(n)}, {}, "and no replies.*--completion"),
        (TICKETS.__getitem__, {"completion": "Teem"}, "--completion: rows.jsonl has no column 'Teem'. Did you mean"),
        (TICKETS.__getitem__, {"prompt": "team", "completion": "Team"}, "both name 'Team'"),
        (TICKETS.__getitem__, {"encoding": "klingon"}, "--encoding: 'klingon' is not an encoding"),
        (lambda n: {"Where is my parcel?": text(n), "delivery": TEAMS[n % 3]}, {}, "first line reads like a row"),
        (lambda n: {"prompt": text(n), "completion": " "}, {}, "no row can be trained on. The first is rows.jsonl:1"),
    ],
)
def test_where_it_cannot_tell_it_names_the_flag(row, flags, words):
    with pytest.raises(UserError, match=words):
        config_for([row(n) for n in range(N)], **flags)


def test_flags_decide():
    rows = [{"english": text(n), "french": text(-n)} for n in range(N)]
    for flags in ({"prompt": "French"}, {"completion": "english"}, {"prompt": "french", "completion": "english"}):
        assert config_for(rows, **flags)["columns"] == {"prompt": "french", "completion": "english"}
    assert config_for(rows, prompt="french", base="a/b@v2")["base"] == "a/b@v2"


def test_bad_rows_are_foretold_and_not_skipped_unasked():
    found = config_for([*TICKETS, TICKETS[0] | {"Team": ""}])
    assert found["skip_bad_rows"] is False
    assert "1 bad row will stop the run (first: rows.jsonl:91: Team: the reply is empty" in found["notes"][-1]


def test_a_label_that_may_be_a_slip_is_named():
    found = config_for([*TICKETS, {"Ticket": "2000.0", "Message": text(-1), "Team": "billing."}])
    assert found["notes"][-1].endswith("may be slips: 'billing.'.")


def test_a_large_file_is_sampled_and_gets_one_epoch(monkeypatch):
    monkeypatch.setattr(scaffold, "SAMPLED_ROWS", 60)
    found = config_for(TICKETS)
    assert (found["train"], found["notes"][0][:24]) == ({"num_train_epochs": 1}, "rows.jsonl: over 60 rows")


@pytest.mark.unit
def test_the_base_grows_with_the_gpu():
    chosen = [bases.for_gpu(gigabytes, False).name for gigabytes in (0, 4.2, 8.5, 16, 25, 85)]
    assert [name.split("-")[1] for name in chosen] == ["135M", "135M", "0.5B", "1.5B", "4B", "7B"]


@pytest.mark.unit
def test_any_text_stays_text_in_the_config():
    draw, signs = random.Random(0), [*"a1 :#-'\"\\{}[],&*!|>%@`\n\t.é\u2028\x85", "no", "null", "1e3", "007", "~"]
    texts = [*signs, *("".join(draw.choices(signs, k=draw.randint(2, 6))) for _ in range(300))]
    written = commented_yaml.written({"a": {each: commented_yaml.Setting([each], "so") for each in texts}})
    Path("config.yaml").write_text(written)
    (document := Document()).read(Path("config.yaml"))
    assert document.values == yaml.safe_load(written) == {"a": {each: [each] for each in texts}}


def test_a_refusal_makes_no_workspace(capsys):
    Path("a.yaml").write_text(json.dumps({"base_model": "a/b"}))
    for flags, words in [
        (["--from", "absent.csv"], "there is no file 'absent.csv'"),
        (["--base", "a/b"], "--base goes with --from FILE"),
        (["--from", "a.yaml", "--prompt", "x"], "--prompt is for data"),
    ]:
        assert main(["init", "ws", *flags]) == 1
        assert words in capsys.readouterr().err
    assert not Path("ws").exists()
