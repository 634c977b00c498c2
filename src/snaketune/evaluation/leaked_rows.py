"""Finds the rows of an eval that a model, an ancestor or its base trained on."""

from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import numpy as np

from snaketune.build import provenance, store
from snaketune.data import splits
from snaketune.data.records import Row
from snaketune.data.rows import read_rows
from snaketune.data.splits import drawn_validation, leaks, prompt_digest
from snaketune.evaluation.inputs import Evaluation
from snaketune.hub import pins
from snaketune.models.resolved import ResolvedModel


def warnings(model: ResolvedModel, entries: list[Row]) -> Iterator[str]:
    """Say how many of the test prompts the model, each ancestor and its base trained on."""
    asked = np.array([entry["prompt_digest"] for entry in entries if "prompt_digest" in entry], dtype="<u8")
    for who, rows, folder in _training_sets(model):
        if seen := np.isin(asked, leaks.trained_prompts(folder)).sum():
            yield f"leak: {who} trained on {seen:,} of the {len(asked):,} test prompts ({rows})"


def trained_on(given: Evaluation, rows: list[Row]) -> list[bool]:
    """Say of each row whether the model, an ancestor or its base trained on its input, so that no gate may count it.

    A dataset that says `drop_leaks: false` or `by: row` means its own rows to repeat.
    """
    meant = given.rows if given.dataset and given.dataset.split.shares_inputs else None
    learnt = [
        (set(each.datasets.values()), drawn_validation.held_out_by(each.folder)) for each in given.model.ancestors
    ]
    learnt += [] if meant else [(set(_behind_base(given.model)), set())]
    seen: set[tuple[int, int]] = set()
    prompts = np.array(list(map(splits.prompt_digest, rows)), dtype="<u8")
    for folders, unseen in learnt:
        for folder in folders - {meant}:
            trained = leaks.trained_prompts(folder)
            if (alike := np.isin(trained, np.setdiff1d(prompts, np.array(list(unseen), dtype="<u8")))).any():
                inputs = map(splits.input_digest, compress(read_rows(folder / "train.jsonl"), alike))
                seen.update(zip(trained[alike].tolist(), inputs, strict=True))
    return [
        bool(seen) and (int(each), splits.input_digest(row)) in seen for each, row in zip(prompts, rows, strict=True)
    ]


def trained_on_any(model: ResolvedModel, inputs: set[int]) -> bool:
    """Whether the model or an ancestor trained on one of these inputs, which were drawn for validation."""
    for ancestor in model.ancestors:
        if others := inputs - drawn_validation.held_out_by(ancestor.folder):
            rows = (row for folder in ancestor.datasets.values() for row in read_rows(folder / "train.jsonl"))
            if any(prompt_digest(row) in others for row in rows):
                return True
    return False


def _training_sets(model: ResolvedModel) -> Iterator[tuple[str, str, Path]]:
    """List the known training rows: who saw them, their name, and their folder. A base may have been made here."""
    for ancestor in model.ancestors:
        who = "the model" if ancestor is model else f"its ancestor {ancestor.name}"
        yield from ((who, f"dataset {data}", folder) for data, folder in ancestor.datasets.items())
    who = "its base" if model.spec.data or model.parent else "the model"
    for folder in _behind_base(model):
        earlier = "an earlier result of " * folder.is_relative_to(store.KEPT)
        yield who, f"{earlier}dataset {store.owner(folder).partition('/')[2]}", folder


def _behind_base(model: ResolvedModel) -> Iterator[Path]:
    """List the datasets that the model's base was trained on, if it was made here."""
    if model.spec.endpoint:
        return
    for weights in filter(None, (pins.adapter_folder(model.base, False), pins.base_folder(model.base, False))):
        yield from (folder for folder in provenance.datasets_behind(weights) if (folder / "train.prompts").exists())
