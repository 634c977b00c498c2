"""Files of raw rows, and the datasets that they become."""

import csv
from pathlib import Path

import pytest
import tiny

from snaketune.config.datasets import Dataset
from snaketune.data import prepare
from snaketune.data.rows import read_rows

USER, REPLY = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "yes"}


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()


def build(source, builder=None, **settings):
    """The training rows, the test rows and the summary."""
    dataset = Dataset.model_validate({"source": str(source), "split": {"test": 0}} | settings)
    summary = prepare.prepare("d", dataset, 42, builder, Path("out"))
    return list(read_rows(Path("out/train.jsonl"))), list(read_rows(Path("out/test.jsonl"))), summary


def of_rows(records, **settings):
    return build(tiny.write_rows(Path("rows.jsonl"), records), **settings)


def pairs(rows):
    return [tuple(message["content"] for message in row["messages"]) for row in rows]


def write_table(name, lines, encoding="utf-8", **options):
    with Path(name).open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **options).writerows(lines)
    return name
