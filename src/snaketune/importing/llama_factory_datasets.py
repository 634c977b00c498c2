"""Translates the datasets that a LLaMA-Factory config names, from their entries in dataset_info.json."""

import json
from pathlib import Path
from typing import Any

from snaketune.config.foreign import llama_factory as tables
from snaketune.config.formats import format_by_ending
from snaketune.errors import nearest
from snaketune.importing import held_out, messages
from snaketune.importing.draft import Draft
from snaketune.importing.foreign_keys import ForeignKeys
from snaketune.importing.held_out import Entry

INFO = "dataset_info.json"
DEFAULT_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
"""They hold only for an entry without `columns`."""
PAIR = {"chosen": "chosen", "rejected": "rejected"}
PARTS = {
    ("alpaca", "pt"): {"prompt": "text"},
    ("alpaca", "sft"): {"prompt": "prompt", "response": "completion"},
    ("alpaca", "kto"): {"prompt": "prompt", "response": "completion", "kto_tag": "label"},
    **{("alpaca", stage): {"prompt": "prompt", **PAIR} for stage in ("dpo", "rm")},
    ("sharegpt", "sft"): {"messages": "messages"},
    ("sharegpt", "kto"): {"messages": "messages", "kto_tag": "label"},
    **{("sharegpt", stage): {"messages": "prompt", **PAIR} for stage in ("dpo", "rm")},
}
"""For a formatting and a stage: the columns that are required, each with our name for its part."""
TAGS = {
    **{f"{meaning}_tag": meaning for meaning in ("role", "content", "user", "assistant", "system")},
    **{"observation_tag": "tool", "function_tag": "call"},
}


def comma_list(keys: ForeignKeys, name: str) -> list[str]:
    """Take a list, which may be written as text with commas."""
    return [word.strip() for text in keys.texts(name) for word in text.split(",") if word.strip()]


def fill(keys: ForeignKeys, draft: Draft, stage: str) -> None:
    """Translate the datasets, their splits and their mix."""
    keys.require("dataset")
    info = _Info(keys, draft)
    shared: dict[str, Any] = {"deduplicate": False}
    if rows := keys.number("max_samples"):
        shared = {"builder": "first_rows", "options": {"rows": rows}} | shared
        if type(rows) is not int or rows < 1:
            keys.refuse("max_samples", f"should be a whole number above 0, not {rows}.")
    if stage != "pt" and (system := keys.text("default_system")):
        shared["system"] = system
    trained, tested = (
        [
            Entry(name, _source(entry, draft, info.folder) | _columns(entry, draft, stage) | shared, entry.at)
            for name in comma_list(keys, key)
            if (entry := info.entry(key, name))
        ]
        for key in ("dataset", "eval_dataset")
    )
    if names := held_out.add_datasets(keys, draft, trained, tested, "val_size", "early_stopping_steps"):
        draft.set("data", _mix(keys, names), "dataset")


class _Info:
    """dataset_info.json, from `dataset_dir` under the current folder or the config's, or else beside the config."""

    def __init__(self, keys: ForeignKeys, draft: Draft) -> None:
        self.keys, named = keys, keys.text("dataset_dir", "data")
        self.is_online = named == "ONLINE"
        self.entries: dict[str, Any] | None = None
        folders = dict.fromkeys([Path(named), draft.file.parent / named, draft.file.parent])
        self.folder = next((folder for folder in folders if (folder / INFO).is_file()), Path(named))
        self.file = self.folder / INFO
        if self.is_online or not keys.has("dataset"):
            return
        if named.startswith("REMOTE:") or not self.file.is_file():
            looked = " or ".join(f"{folder}/" for folder in folders)
            keys.refuse("dataset_dir", f"there is no {INFO} in {looked}. Run this where you run LLaMA-Factory.")
            return
        try:
            entries = json.loads(self.file.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            keys.refuse("dataset_dir", f"{self.file} cannot be read as JSON: {error}. Mend it.")
            return
        self.entries = entries if isinstance(entries, dict) else {}

    def entry(self, key: str, name: str) -> ForeignKeys | None:
        """Return the keys of a dataset that the config's `key` names, or None if it is refused."""
        if self.is_online:
            return self.keys.adopt({"hf_hub_url": name}, tables.DATASET_KEYS, (key, name))
        if self.entries is None:
            return None
        if not isinstance(self.entries.get(name), dict):
            self.keys.refuse(f"{key}.{name}", f"{self.file} has no such entry. {nearest(name, self.entries)}")
            return None
        self.keys.findings.document.places[key, name] = str(self.file)
        return self.keys.adopt(self.entries[name], tables.DATASET_KEYS, (key, name))


def _source(keys: ForeignKeys, draft: Draft, folder: Path) -> dict[str, Any]:
    if repo := keys.text("hf_hub_url"):
        if "/" not in repo:
            keys.refuse("hf_hub_url", "lacks its owner. Write it as OWNER/NAME.")
        split, part = keys.text("split", "train"), keys.text("folder")
        if not split.isidentifier() or (part and split != "train"):
            keys.refuse("split", "only a whole split is taken, and of a `folder` only `train`. See `max_samples`.")
        subset = keys.text("subset")
        return {"source": f"hf://datasets/{repo}/{part or split}"} | ({"subset": subset} if subset else {})
    for name in filter(keys.has, ("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")):
        keys.refuse(name, f"{tables.OTHER_HUBS.advice} Save the rows as a file, and name that in `file_name`.")
        return {"source": "-"}
    keys.require("file_name")
    path = folder / keys.text("file_name")
    if format_by_ending(path) == "text" or path.suffix == ".arrow":
        keys.refuse("file_name", "is not read as a row for each line or record here. Write it as JSONL.")
    if keys.text("split", "train") != "train":
        keys.refuse("split", "a file is read whole. See `max_samples`.")
    return {"source": draft.path(path / "*" if path.is_dir() else path)}


def _columns(keys: ForeignKeys, draft: Draft, stage: str) -> dict[str, Any]:
    formatting = keys.text("formatting", "alpaca").replace("openai", "sharegpt")
    if (formatting, stage) not in PARTS:
        keys.refuse("formatting", f"'{formatting}' is not translated for the stage {stage}.")
        return {"columns": {}}
    if keys.switch("ranking") != (stage in ("dpo", "rm")):
        keys.refuse("ranking", f"does not suit the stage {stage}: only dpo and rm take ranked pairs.")
        return {"columns": {}}
    tags = keys.child("tags", tables.TAG_KEYS)
    for tag in filter(tags.has, TAGS):
        messages.require_known(tags, tag, TAGS[tag], tags.text(tag))
    given = keys.child("columns", tables.COLUMN_KEYS)
    defaults = {} if "columns" in keys.values else DEFAULT_COLUMNS
    given.require(*(name for name in PARTS[formatting, stage] if name not in defaults))
    columns = {part: given.text(name, defaults.get(name, "")) for name, part in PARTS[formatting, stage].items()}
    query = given.text("query", defaults.get("query", "")) if formatting == "alpaca" else ""
    if stage == "pt":
        if query:
            given.refuse("query", "plain text is one column. Name only that, as `prompt`.")
        return {"columns": columns}
    if query:
        columns["input"] = query
        given.differs("query", "an empty line stands between a prompt and its input, not a line break.")
    if formatting == "alpaca" and (history := given.text("history")):
        is_context = stage != "sft" or draft.model.get("train_on") == "last"
        if history != "history" or not query or not is_context:
            given.refuse("history", "its turns would not be read and trained alike. Write the rows as conversations.")
    columns |= {part: name for part in ("system", "tools", "images") if (name := given.text(part))}
    if "images" in columns and not draft.method_spec.takes_images:
        given.refuse("images", f"`method: {draft.method}` reads no images.")
    return {"columns": columns}


def _mix(keys: ForeignKeys, names: list[str]) -> str | list[str] | dict[str, Any]:
    """Return the model's `data`."""
    if len(names) == 1:
        return names[0]
    if (strategy := keys.text("mix_strategy", "concat")) == "concat":
        return names
    if strategy != "interleave_over":
        keys.refuse("mix_strategy", "weights never drop a row, and repeat the smaller datasets: see interleave_over.")
    try:
        weights = [float(each) for each in comma_list(keys, "interleave_probs")] or [1] * len(names)
        return dict(zip(names, weights, strict=True))
    except ValueError:
        keys.refuse("interleave_probs", "should have a number for each dataset.")
        return names
