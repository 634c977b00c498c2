"""Draws validation rows from a dataset's training rows, where a choice needs some and it has none."""

import shutil
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from snaketune.data import splits
from snaketune.data.output.spec import copy_spec
from snaketune.data.records import Row
from snaketune.data.rows import VALIDATION, held_out_splits, placed_rows, read_rows, reference_reply
from snaketune.data.splits import prompt_digest
from snaketune.data.splits.writer import SplitWriter
from snaketune.errors import UserError
from snaketune.system.files import read_json, write_json

RECORD = "drawn.json"
"""In a model's folder: the `inputs` that it was not trained on, as digests, and how many `rows` those were."""
SHARE, FEWEST, MOST = 0.1, 20, 500
"""Of the training rows. A small dataset gives up a quarter at most to reach the fewest."""
FEWEST_TO_CALIBRATE = 10


@dataclass(frozen=True)
class Draw:
    """The draw of validation rows from one prepared dataset."""

    folder: Path
    """Of a dataset that is not generated."""
    group_by: str | None
    seed: int

    @property
    def is_needed(self) -> bool:
        return VALIDATION not in held_out_splits(self.folder)

    def inputs(self) -> set[int]:
        """Return the digests of the drawn prompts. Whole groups go by their hash, so every model gets the same ones."""
        units: dict[int | str, list[int]] = defaultdict(list)
        for row in read_rows(self.folder / "train.jsonl"):
            units[splits.group_of(row, self.group_by) if self.group_by else prompt_digest(row)].append(
                prompt_digest(row)
            )
        rows, taken = sum(map(len, units.values())), list[int]()
        wanted = min(MOST, max(SHARE * rows, min(FEWEST, rows / 4)))
        for unit in sorted(units, key=lambda unit: splits.digest([VALIDATION, self.seed, unit])):
            if len(taken) < wanted and 2 * (len(taken) + len(units[unit])) <= rows:
                taken += units[unit]
        if not taken:
            raise UserError(
                f"datasets.{self.folder.name}: a choice needs validation rows, and its training rows are too few, or "
                "of one group, to spare any. Give it `split.validation` or `source.validation`."
            )
        return set(taken)

    def can_calibrate(self) -> bool:
        """Tell whether the draw would have enough rows with a reply to be worth their loss."""
        if read_json(self.folder / "summary.json")["train"] < 4 * FEWEST_TO_CALIBRATE:
            return False
        try:
            drawn = self.inputs()
        except UserError:  # its rows are of one group
            return False
        rows = (row for row in read_rows(self.folder / "train.jsonl") if prompt_digest(row) in drawn)
        return sum(bool(reference_reply(row)) for row in rows) >= FEWEST_TO_CALIBRATE


def held_out_by(model: Path) -> set[int]:
    """Return the digests of the prompts that a trained model left out to be chosen by."""
    return set(read_json(model / RECORD)["inputs"]) if (model / RECORD).exists() else set()


def copy_without(folder: Path, origin: Path, inputs: Collection[int], out: Path) -> int:
    """Copy a dataset without the training rows of these inputs, and return how many those were.

    Unless it has validation rows, it gets those of `origin`, the dataset whose prompts it has, that have these inputs.
    """
    out.mkdir(parents=True)
    copy_spec(folder, out)
    for file in (file for split in held_out_splits(folder) for file in folder.glob(f"{split}.*")):
        shutil.copyfile(file, out / file.name)
    summary = read_json(folder / "summary.json")
    kept = _write((each for each in placed_rows(folder, "train") if prompt_digest(each[1]) not in inputs), out, "train")
    write_json(out / "summary.json", summary | {"train": kept})
    if VALIDATION not in held_out_splits(folder):
        add_validation(origin, inputs, out)
    return summary["train"] - kept


def add_validation(origin: Path, inputs: Collection[int], out: Path) -> None:
    """Give the dataset in `out` the training rows of `origin` that have these inputs, if any, as validation rows."""
    if rows := [each for each in placed_rows(origin, "train") if prompt_digest(each[1]) in inputs]:
        summary, features = read_json(out / "summary.json"), read_json(origin / "summary.json")["features"]["train"]
        summary["features"][VALIDATION] = features
        write_json(out / "summary.json", summary | {VALIDATION: _write(rows, out, VALIDATION)})


def _write(rows: Iterable[tuple[str, Row]], out: Path, split: str) -> int:
    with SplitWriter(out, split) as writer:
        for place, row in rows:
            writer.add(place, row)
    return writer.rows
