"""Chooses and downloads the data files of a Hub dataset, at its pinned commit."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from snaketune.config.formats import FORMATS, format_by_ending
from snaketune.config.hub import HubRef
from snaketune.errors import UserError, nearest
from snaketune.hub import pins
from snaketune.upstream import dataset_splits

NOT_DATA = ("dataset_info.json", "dataset_infos.json")


def download(ref: HubRef) -> dict[str, dict[str, Path]]:
    """Return the local copy of each split's files, by name. After the first call this needs no network."""
    found = pins.download(ref, lambda names, get: _choose(ref, names, get))
    return _split_anew(ref, found["train"]) if list(found) == ["train"] and ref.part in ("", "train") else found


def _split_anew(ref: HubRef, files: dict[str, Path]) -> dict[str, dict[str, Path]]:
    """Split the files of a stored listing, which may hold all of a dataset card's `data_dir` as one split."""
    cards = (path.parents[name.count("/")] / "README.md" for name, path in files.items() if "/" in name)
    card = next(cards, None)
    if not card or not card.exists() or (ref.part and all(name.startswith("train/") for name in files)):
        return {"train": files}
    folder, patterns = _declared(ref, card)
    splits = _by_split(ref, list(files), None, folder) if folder and not patterns else {"train": list(files)}
    return {split: {name: files[name] for name in splits[split]} for split in splits if ref.part in ("", split)}


def _choose(ref: HubRef, names: list[str], get: pins.Get) -> dict[str, list[str]]:
    if ref.part in names:
        return {"train": [ref.part]}
    data = [name for name in names if format_by_ending(name) not in (None, "text") and Path(name).name not in NOT_DATA]
    if ref.part and (named := [name for name in data if fnmatchcase(name, ref.part)]):
        return {"train": named}
    if ref.part and not ref.subset and (inside := [name for name in data if name.startswith(f"{ref.part}/")]):
        return _by_split(ref, inside, None)
    if not data and (script := next((name for name in names if name.endswith(".py") and "/" not in name), None)):
        raise UserError(
            f"hf://datasets/{ref.repo}: holds a loading script, {script}, which is never run, and no data file. "
            f"If the Hub has converted it, name hf://datasets/{ref.repo}@refs/convert/parquet/SUBSET."
        )
    if not data:
        kinds = ", ".join(kind for kind in FORMATS if kind != "text")
        raise UserError(f"hf://datasets/{ref.repo}: holds no file of rows ({kinds}). Name another dataset.")
    folder, patterns = _declared(ref, get("README.md") if "README.md" in names else None)
    splits = _by_split(ref, data, patterns, folder)
    if not ref.part:
        return splits
    if ref.part not in splits:
        choices = nearest(ref.part, [*splits, *data])
        raise UserError(f"hf://datasets/{ref.repo}: has no file or split '{ref.part}'. {choices}")
    return {ref.part: splits[ref.part]}


def _declared(ref: HubRef, card: Path | None) -> tuple[str, Any]:
    """The folder, and the file patterns within it, that the dataset's card gives for the chosen subset."""
    from huggingface_hub import metadata_load

    configs = ((metadata_load(card) if card else None) or {}).get("configs") or []
    subsets = {config.get("config_name", "default"): config for config in configs}
    preferred = [name for name, config in subsets.items() if config.get("default") or name == "default"]
    chosen = ref.subset or next(iter(preferred or (subsets if len(subsets) == 1 else [])), "")
    if chosen not in subsets and (subsets or ref.subset):
        raise UserError(f"hf://datasets/{ref.repo}: set `subset:` to one that it has. {nearest(chosen, subsets)}")
    config = subsets.get(chosen, {})
    return str(config.get("data_dir") or ""), config.get("data_files")


def _by_split(ref: HubRef, names: list[str], patterns: Any, folder: str = "") -> dict[str, list[str]]:
    """Sort files into splits by the Hub's own rules, and refuse a dataset card whose patterns leave the repo."""
    try:
        rules = dataset_splits.rules(patterns) if patterns else {}
        places = [folder, *(str(pattern) for each in rules.values() for pattern in each)]
        if outside := next((place for place in places if re.search(r"^/|://|(^|/)\.\.(/|$)", place)), None):
            raise UserError(f"hf://datasets/{ref.repo}: its card names '{outside}', outside it. Name one file.")
        return dataset_splits.by_split(names, rules, folder)
    except FileNotFoundError:
        raise UserError(f"hf://datasets/{ref.repo}: its card lists files that it lacks. Name one file.") from None
