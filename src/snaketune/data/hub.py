"""The data files of a Hub dataset, at its pinned commit."""

import re
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from snaketune.config.hub import HubRef
from snaketune.errors import UserError, nearest
from snaketune.stages import pins

DATA_FILE = re.compile(r"\.(jsonl|ndjson|json|csv|tsv|parquet|xlsx)(\.gz)?$", re.IGNORECASE)


def download(ref: HubRef) -> dict[str, dict[str, Path]]:
    """For each split, the local copy of each file. After the first call this needs no network."""
    return pins.download(ref, lambda names, get: _choose(ref, names, get))


def _choose(ref: HubRef, names: list[str], get: pins.Get) -> dict[str, list[str]]:
    if ref.part in names:
        return {"train": [ref.part]}
    data = [name for name in names if DATA_FILE.search(name)]
    if ref.part and (named := [name for name in data if fnmatchcase(name, ref.part)]):
        return {"train": named}
    if ref.part and not ref.subset and (inside := [name for name in data if name.startswith(f"{ref.part}/")]):
        return _by_split(ref, inside, None)
    if not data:
        raise UserError(f"hf://datasets/{ref.repo}: holds no JSONL, JSON, CSV, TSV, Parquet or xlsx file.")
    splits = _by_split(ref, data, _declared(ref, get("README.md") if "README.md" in names else None))
    if not ref.part:
        return splits
    if ref.part not in splits:
        choices = nearest(ref.part, [*splits, *data])
        raise UserError(f"hf://datasets/{ref.repo}: has no file or split '{ref.part}'. {choices}")
    return {ref.part: splits[ref.part]}


def _declared(ref: HubRef, card: Path | None) -> Any:
    """The file patterns that the dataset's card gives for the chosen subset, if it gives any."""
    from huggingface_hub import metadata_load

    configs = ((metadata_load(card) if card else None) or {}).get("configs") or []
    subsets = {config.get("config_name", "default"): config for config in configs}
    preferred = [name for name, config in subsets.items() if config.get("default") or name == "default"]
    chosen = ref.subset or next(iter(preferred or (subsets if len(subsets) == 1 else [])), "")
    if chosen not in subsets and (subsets or ref.subset):
        raise UserError(f"hf://datasets/{ref.repo}: set `subset:` to one that it has. {nearest(chosen, subsets)}")
    config = subsets.get(chosen, {})
    return config.get("data_files") or (f"{config['data_dir']}/**" if "data_dir" in config else None)


def _by_split(ref: HubRef, names: list[str], patterns: Any) -> dict[str, list[str]]:
    """The Hub's own rules for which file is in which split, applied to empty stand-ins so that nothing downloads."""
    from datasets.data_files import DataFilesDict, get_data_patterns, sanitize_patterns

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        try:
            rules = sanitize_patterns(patterns) if patterns else get_data_patterns(str(root))
            splits = DataFilesDict.from_patterns(rules, base_path=str(root))
        except FileNotFoundError:
            raise UserError(f"hf://datasets/{ref.repo}: its card lists files that it lacks. Name one file.") from None
        return {str(split): [str(Path(file).relative_to(root)) for file in files] for split, files in splits.items()}
