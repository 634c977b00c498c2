"""What a reader of an evaluation's scores must know."""

import operator
from collections.abc import Container, Iterator
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from snaketune.build import provenance, store
from snaketune.data import splits
from snaketune.data.records import Row
from snaketune.data.rows import read_rows
from snaketune.data.splits import drawn_validation, leaks
from snaketune.evaluation.setup import Evaluation
from snaketune.hub import pins
from snaketune.inference.client import CUT_OFF, EMPTY, REFUSED
from snaketune.models.resolved import ResolvedModel
from snaketune.rollouts.trajectory import FAILED
from snaketune.scoring import unscored
from snaketune.scoring.metric import NOT_APPLICABLE, NOT_FINITE, built_in_metrics
from snaketune.system.files import read_json
from snaketune.system.user_code import user_function

FIGURES = ("value", "low", "high", "n", "tokens", "baseline", "trivial", "agreement", CUT_OFF, EMPTY, REFUSED, *FAILED)


def find(model: ResolvedModel, entries: list[Row], earlier: list[Row], metrics: dict[str, Any]) -> list[str]:
    """`earlier` are the entries of the model's start."""
    found = []
    for metric, entry in metrics.items():
        plain = (*FIGURES, NOT_FINITE, *([] if user_function(metric) else [NOT_APPLICABLE]))
        if apart := {cause: number for cause, number in entry.items() if cause not in plain}:
            cure = unscored.cure(apart, metric)
            found.append(f"{metric} could not score some rows: {unscored.in_words(apart)}{cure and f'. {cure}'}")
        if place := next((each["place"] for each in entries if each["scores"].get(metric) == NOT_FINITE), None):
            found.append(f"{metric} has no value: it returned NaN or an infinity for {place}")
    for fault in (EMPTY, REFUSED):
        if places := [entry["place"] for entry in entries if entry.get("fault") == fault]:
            found.append(
                f"{len(places):,} of the replies are {fault}, and are scored as they came (first: {places[0]})"
            )
    if failed := [entry for entry in entries if "failure" in entry]:
        found.append(
            f"the environment failed in {len(failed):,} of the episodes, which get the worst score "
            f"(first: {failed[0]['place']}: {failed[0]['failure']})"
        )
    lengths = ([(each.get("prompt_tokens"), each.get("tokens")) for each in side] for side in (entries, earlier))
    if operator.ne(*lengths) and not model.spec.new_tokens:
        found.append(
            "the model and its start read the rows differently, as when only one of them has thinking on. "
            "Set the model's `template_options`, which then hold for both"
        )
    asked = np.array([entry["prompt_digest"] for entry in entries if "prompt_digest" in entry], dtype="<u8")
    for who, rows, folder in _trained_on(model):
        if seen := np.isin(asked, leaks.trained_prompts(folder)).sum():
            found.append(f"leak: {who} trained on {seen:,} of the {len(asked):,} test prompts ({rows})")
    return found


def _trained_on(model: ResolvedModel) -> Iterator[tuple[str, str, Path]]:
    """Lists the known training rows: who saw them, their name, and their folder. A base may have been made here."""
    for ancestor in model.ancestors:
        who = "the model" if ancestor is model else f"its ancestor {ancestor.name}"
        yield from ((who, f"dataset {data}", folder) for data, folder in ancestor.datasets.items())
    who = "its base" if model.spec.data or model.parent else "the model"
    for folder in _behind_base(model):
        earlier = "an earlier result of " * folder.is_relative_to(store.KEPT)
        yield who, f"{earlier}dataset {store.owner(folder).partition('/')[2]}", folder


def _behind_base(model: ResolvedModel) -> Iterator[Path]:
    """Lists the datasets that the model's base was trained on, if it was made here."""
    if model.spec.endpoint:
        return
    for weights in filter(None, (pins.adapter_folder(model.base, False), pins.base_folder(model.base, False))):
        yield from (folder for folder in provenance.datasets_behind(weights) if (folder / "train.prompts").exists())


def trained_on(given: Evaluation, rows: list[Row]) -> list[bool]:
    """Says of each row whether the model, an ancestor or its base trained on its input, so that no gate may count it.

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


def no_better(floors: dict[str, Any], lower_is_better: Container[str]) -> Iterator[str]:
    """`floors` has each metric's best trivial reply."""
    for metric, floor in floors.items():
        lead, lower, known = floor["lead"], metric in lower_is_better, built_in_metrics().get(metric)
        if known and known.trivially_met:
            if known.is_share and floor["value"] == (not lower):
                yield f"{floor['reply']} gets the best possible {metric}, so read that beside another metric"
        elif lead and (lead["noise"] or (lead["value"] < 0) != lower):
            side, scores = "below" if lower else "above", f"{floor['reply']} scores {floor['value']:.3f}"
            if lead["noise"]:
                yield f"{metric} is not clearly {side} trivial: {scores}"
            else:
                yield f"{metric} is clearly worse than trivial: {scores}"


def optimistic(given: Evaluation) -> Iterator[str]:
    """Where the rows that are scored also chose the weights."""
    for model in given.model.ancestors:
        if not model.spec.is_steered or given.rows not in (model.datasets[name] for name in model.spec.data):
            continue
        if read_json(model.folder / "training.json").get("held_out", "test") == given.spec.split == "test":
            who = "the model" if model is given.model else f"its ancestor {model.name}"
            yield (
                f"the scores are optimistic: these test rows also chose the weights of {who}. "
                f"To train it with validation rows: snaketune run --force models/{model.name}"
            )
