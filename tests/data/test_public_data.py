"""Real files, each checked against a plain reading that shares no code with ours."""

import csv
import json
import re
from pathlib import Path

import pytest

from snaketune.config.datasets import Dataset
from snaketune.data import prepare
from snaketune.data.rows import placed_rows
from snaketune.errors import UserError

COLUMNS = {
    "glaive/conversations.json": {},
    "gsm8k/test.jsonl": {"prompt": "question", "completion": "answer"},
    "gsm8k/train.jsonl": {"prompt": "question", "completion": "answer"},
    "tau_airline/runs.json": {"messages": "traj"},
}
NOT_TEXT = {"role", "from", "type"}
FAULTY = {"sharegpt_empty_turn.json": "1: conversations[1]: the reply is empty"}


def plain_reading(path):
    if path.suffix == ".csv":
        return list(csv.DictReader(path.open(newline="", encoding="utf-8")))
    text = path.read_text("utf-8")
    return (
        json.loads(text) if path.suffix == ".json" else [json.loads(line) for line in text.split("\n") if line.strip()]
    )


def texts(value):
    """Every piece of text in a row; of JSON inside a string, its own pieces."""
    if isinstance(value, dict):
        return [text for key, item in value.items() if key not in NOT_TEXT for text in texts(item)]
    if isinstance(value, list):
        return [text for item in value for text in texts(item)]
    if not isinstance(value, str):
        return []
    try:
        return texts(json.loads(value)) if value[:1] in "[{" else [value]
    except ValueError:
        return [value]


@pytest.mark.parametrize("pattern", ["formats/*.*", *COLUMNS])
def test_each_file_is_read_whole_or_its_faulty_rows_are_named(public_data, tmp_path, pattern):
    paths = sorted(public_data.glob(pattern))
    assert paths
    for path in paths:
        out = Path(tmp_path, path.name)
        out.mkdir()
        settings = {"columns": COLUMNS.get(pattern, {}), "deduplicate": False}
        dataset = Dataset.model_validate({"source": str(path), "split": {"test": 0}} | settings)
        if path.name in FAULTY:
            with pytest.raises(UserError, match=re.escape(f"{path}:{FAULTY[path.name]}")):
                prepare.prepare("d", dataset, 42, None, out)
            continue
        prepare.prepare("d", dataset, 42, None, out)
        for given, (place, ours) in zip(plain_reading(path), placed_rows(out, "train"), strict=True):
            found = "\n".join(texts(ours))
            assert not [text for text in texts(given) if text.strip() not in found], place
