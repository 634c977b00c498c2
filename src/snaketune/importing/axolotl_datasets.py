"""Translates the datasets of an Axolotl config."""

import re
from pathlib import Path
from typing import Any

from snaketune.config.foreign import axolotl as tables
from snaketune.config.foreign.axolotl_methods import SUPERVISED, Objective
from snaketune.config.formats import format_by_ending
from snaketune.config.section import listed
from snaketune.importing import held_out, messages
from snaketune.importing.draft import Draft
from snaketune.importing.foreign_keys import ForeignKeys
from snaketune.importing.held_out import Entry

SPLIT = re.compile(r"(\w+)(?:\[0?:([1-9]\d*)(%?)\])?")
REWORDED = (
    "rows are shown in the model's chat template, and not in this type's own prompt. Ask the model through that "
    "template, which is saved with it."
)


def fill(keys: ForeignKeys, draft: Draft, objective: Objective) -> list[ForeignKeys]:
    """Translate the datasets and their splits, and return the keys of each."""
    if not keys.has("pretraining_dataset"):
        keys.require("datasets")
    given = {name: list(keys.children(name, tables.DATASET_KEYS)) for name in ("datasets", "test_datasets")}
    deduplicate = keys.switch("dataset_exact_deduplication")
    trained, tested = ([_entry(each, draft, objective, deduplicate) for each in entries] for entries in given.values())
    if deduplicate:
        trained = list({repr(entry.settings): entry for entry in trained}.values())
        if len(trained) > 1:
            keys.differs("dataset_exact_deduplication", "repeats are removed within each dataset, not across them.")
    names = held_out.add_datasets(keys, draft, trained, tested, "val_set_size", "early_stopping_patience")
    if names:
        draft.set("data", names if len(names) > 1 else names[0], "datasets")
    return [*given["datasets"], *given["test_datasets"]]


def _entry(keys: ForeignKeys, draft: Draft, objective: Objective, deduplicate: bool) -> Entry:
    keys.require("path")
    if not keys.has("type"):
        keys.refuse("type", "without it the rows are token ids, which snaketune does not read. Give it their text.")
    path = keys.text("path")
    settings = _source(keys, draft, path) | _shape(keys, objective) | {"deduplicate": deduplicate}
    return Entry(Path(path).stem if format_by_ending(path) else Path(path).name, settings, keys.at)


def _source(keys: ForeignKeys, draft: Draft, path: str) -> dict[str, Any]:
    """Translate where the rows are, and how many of them are taken."""
    split, rows = _split(keys)
    files, settings = keys.texts("data_files"), dict[str, Any]()
    is_named_as_repo = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path) and not format_by_ending(path)
    if "://" in path or re.search(r"[<>]", path):
        keys.refuse("path", "is neither a file nor a dataset of the Hub. Name one of those.")
        sources = ["-"]
    elif is_named_as_repo and not Path(path).exists():
        revision = keys.text("revision")
        repo = f"hf://datasets/{path}{'@' if revision else ''}{revision}"
        sources = [f"{repo}/{part}" for part in files or [split]]
        settings = {"subset": subset} if (subset := keys.text("name")) else {}
    elif Path(path, "dataset_dict.json").is_file() and not files:
        sources = [draft.path(Path(path, split))]
    else:
        sources = [draft.path(file) for file in files or [path]]
        files = files or ([] if Path(path).is_dir() else [path])
    if files and split != "train":
        keys.refuse("split", "files have only the split `train`.")
    kind = keys.text("ds_type") if any(not format_by_ending(file) for file in files) else ""
    for file in files:
        if kind == "text" or format_by_ending(file) == "text":
            problem = "is read as one document here, and as a row for each line there. Write it as JSONL."
        elif file.endswith((".bz2", ".xz", ".zip", ".arrow", ".arrow.zst", ".parquet.zst")):
            problem = "is in a form that snaketune does not read. Write it as JSONL, which may be gzipped, or Parquet."
        else:
            continue
        keys.refuse("data_files" if keys.has("data_files") else "path", f"{file} {problem}")
    settings |= {"format": kind} if kind else {}
    return {"source": sources if len(sources) > 1 else sources[0]} | settings | rows


def _split(keys: ForeignKeys) -> tuple[str, dict[str, Any]]:
    """Return the split's name, and the settings that keep only its first rows if it is a slice."""
    if not (found := SPLIT.fullmatch(keys.text("split", "train").replace(" ", ""))):
        keys.refuse("split", "only a whole split or its beginning is taken, as in train[:500] or train[:10%].")
        return "train", {}
    name, size, is_share = found.groups()
    if not size:
        return name, {}
    options = {"share": min(int(size), 100) / 100} if is_share else {"rows": int(size)}
    return name, {"builder": "first_rows", "options": options}


def _shape(keys: ForeignKeys, objective: Objective) -> dict[str, Any]:
    """Translate the `type`, which says what the columns hold."""
    if isinstance(keys.values.get("type"), dict) and keys.has("type") and objective.fields:
        keys.differs("type", REWORDED)
        return _named_columns(keys.child("type", tables.TYPE_KEYS), objective)
    kind = keys.text("type")
    if kind not in objective.types:
        advice = "Such rows take a `builder` here."
        keys.refuse("type", f"'{kind}' is not translated for `method: {objective.method}`. {advice}")
        return {}
    usual, naming = objective.types[kind]
    columns = usual | {part: keys.text(key, usual[part]) for part, key in naming.items()}
    if "text" not in columns:
        _require_known_messages(keys)
        if "chat_template" not in kind:
            keys.differs("type", REWORDED)
    return {"columns": {part: name for part, name in columns.items() if name}}


def _named_columns(keys: ForeignKeys, objective: Objective) -> dict[str, Any]:
    columns = {part: keys.text(f"field_{name}", name) for part, name in objective.fields.items()}
    if objective is not SUPERVISED:
        return {"columns": columns}
    columns |= {part: name for part in ("input", "system") if (name := keys.text(f"field_{part}"))}
    if "input" not in columns:
        keys.differs("field_input", "no column `input` is read. If the rows have one, add it to `columns`.")
    return {"columns": columns} | ({"system": system} if (system := keys.text("system_prompt")) else {})


def _require_known_messages(keys: ForeignKeys) -> None:
    meanings = {
        "message_field_role": "role",
        "message_field_content": "content",
        "message_field_training": "weight",
        "field_thinking": "reasoning_content",
    }
    for key in filter(keys.has, meanings):
        messages.require_known(keys, key, meanings[key], keys.text(key))
    for key in ("message_property_mappings", "roles"):
        if not isinstance(mapping := keys.take(key, {}), dict):
            keys.refuse(key, "should be a mapping.")
            continue
        for meaning, spellings in mapping.items():
            for spelling in listed(spellings):
                messages.require_known(keys, key, meaning, spelling)
    if any(role not in messages.SPELLINGS["assistant"] for role in keys.texts("roles_to_train")):
        keys.refuse("roles_to_train", "either the replies are trained or, with `train_on_inputs`, everything.")
