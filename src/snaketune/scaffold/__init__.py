"""Writes a first config for a data file, for `snaketune init --from`. It uses no network.

`columns` finds what the file's columns hold, `task` what its rows teach and how to score that, and `bases` a model
that fits this machine.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from snaketune.config.datasets import Dataset
from snaketune.config.hub import hub_model
from snaketune.config.inputs import seen_from
from snaketune.config.methods import DEFAULT_METHOD
from snaketune.config.section import as_name, problems_of
from snaketune.data import sources
from snaketune.data.images.content import images_of
from snaketune.data.pipeline import Pipeline
from snaketune.data.records import Record
from snaketune.errors import LeftOut, UserError
from snaketune.scaffold import bases, columns, held_out
from snaketune.scaffold.commented_yaml import Setting, written
from snaketune.scaffold.task import Task, task_of
from snaketune.terminal import count, first_few

SAMPLED_ROWS, SAMPLED_CHARACTERS = 50_000, 200_000_000
"""The most that is read. That settles what a file holds, and the dataset's stage checks all of it."""
MANY_ROWS = 20_000
"""From here on, one epoch is planned."""
HEADING = "# `snaketune check` shows what this will do. Every key is in snaketune's docs/config.md."
EVAL = "test"
FLAGS = ("format", "encoding", "sheet")
"""Settings of the dataset that have a flag of their name."""


class Choices(NamedTuple):
    """What the user has decided by flags."""

    base: str | None = None
    prompt: str | None = None
    completion: str | None = None
    format: str | None = None
    encoding: str | None = None
    sheet: str | None = None


class FirstConfig(NamedTuple):
    text: str
    notes: list[str]
    """What was found and chosen, and what will stop the first run."""


class Sample(NamedTuple):
    records: list[Record]
    is_whole: bool
    has_test_split: bool


def first_config(source: str, workspace: Path, choices: Choices) -> FirstConfig:
    """Read a source, whose path is relative to the current folder, and write the config that trains on it."""
    given = {name: value for name in FLAGS if (value := getattr(choices, name))}
    named = {part: value for part in ("prompt", "completion") if (value := getattr(choices, part))}
    sample = _sample(source, given, named)
    reading = columns.reading_of(source, sample.records, named)
    shaped, parts = columns.shaped(sample.records, reading), reading.get("columns", {})
    rows = [record.row for record in shaped if not record.fault]
    faults = [record for record in shaped if record.fault and not isinstance(record.fault, LeftOut)]
    if not rows:
        raise UserError(f"{source}: no row can be trained on. The first is {shaped[0].place}: {shaped[0].fault}.")
    split = held_out.split_of(rows, parts.get("images"))
    task, base = task_of(rows, parts.get("completion", ""), split), bases.choose(any(map(images_of, rows)))
    if named_base := choices.base:
        base = replace(base, name=named_base if hub_model(named_base) else seen_from(workspace, named_base), why="")

    dataset = {"source": Setting(seen_from(workspace, source), "read anew whenever it changes")}
    dataset |= {name: Setting(value) for name, value in (given | reading).items()}
    if task.output:
        dataset["output"] = Setting(task.output, "the model can write nothing else")
    if not sample.has_test_split:
        dataset["split"] = Setting(split.setting, "held out, and never trained on")
    if faults:
        dataset["skip_bad_rows"] = Setting(False, "true leaves them out, and counts them")
    data, name = as_name(Path(source).name.partition(".")[0]) or "rows", as_name(workspace.resolve().name) or "model"
    limit = {} if sample.is_whole else {"limit": Setting(held_out.MOST_TESTED)}
    sections = {
        "datasets": {data: dataset},
        "models": {name: _model(data, task, base, epochs=3 if len(rows) < MANY_ROWS and sample.is_whole else 1)},
        "evals": {EVAL: {"data": Setting(data), "metrics": Setting(task.metrics)} | limit},
        "releases": {name: {"model": Setting(name), "require": _gates(task)}},
    }

    places = " and ".join(f"the {part} in '{column}'" for part, column in parts.items())
    notes = [
        f"{source}: {'' if sample.is_whole else 'over '}{count(len(rows), 'row')}{places and f', with {places}'}.",
        f"{base.name} will learn {task.words}, and be released if it passes on {task.gated}.",
        *columns.left_out(sample.records, reading),
    ]
    if rare := list(map(repr, task.rare_labels)):
        notes.append(f"warning: these labels have one row each, and may be slips: {first_few(rare)}.")
    if not sample.is_whole:
        notes.append("Only the first rows were read. If the file is sorted, check `output` and the metrics.")
    if faults:
        notes.append(
            f"warning: {count(len(faults), 'bad row')} will stop the run (first: {faults[0].place}: "
            f"{faults[0].fault}). Mend the file, or set `skip_bad_rows: true` in the config."
        )
    if not split.is_enough and not sample.has_test_split:
        notes.append("warning: a gate needs 10 test rows, or groups, and there may be fewer. Add rows.")
    return FirstConfig(f"{HEADING}\n{written(sections)}", notes)


def _sample(source: str, given: dict[str, str], named: dict[str, str]) -> Sample:
    """Read the source's first rows."""
    records, characters = list[Record](), 0
    try:
        dataset = Dataset.model_validate({"source": source, "columns": named} | given)
        files = sources.find(dataset, note=lambda _: None)
        for record in Pipeline("", dataset, None).read(files["train"], note=lambda _: None):
            if len(records) == SAMPLED_ROWS or characters > SAMPLED_CHARACTERS:
                return Sample(records, False, bool(files["test"]))
            records.append(record)
            characters += len(str(record.row))
    except ValidationError as error:
        raise UserError("\n".join(f"--{key[0]}: {problem}" for key, problem in problems_of(error))) from None
    except UserError as error:
        flags = "".join(f" Here that is --{name}." for name in FLAGS if f"`{name}:" in str(error))
        raise UserError(str(error).removesuffix(" Paths are relative to the workspace.") + flags) from None
    if not records:
        raise UserError(f"{source}: has no rows. Check the file.")
    return Sample(records, True, bool(files["test"]))


def _model(data: str, task: Task, base: bases.Base, epochs: int) -> dict[str, Setting]:
    model = {"base": Setting(base.name, base.why), "data": Setting(data)}
    if task.method != DEFAULT_METHOD:
        model["method"] = Setting(task.method)
    if base.image_tokens:
        model["images"] = Setting({"max_tokens": base.image_tokens}, "more show finer detail, and take longer")
    model["lora"] = Setting({"r": 16}, "train an adapter, not every weight")
    model["train"] = Setting({"num_train_epochs": epochs}, "add `learning_rate: auto` to try several rates")
    return model


def _gates(task: Task) -> list[Setting]:
    gate = {"eval": EVAL, "metric": task.gated}
    previous = {"max_regression": task.chance, "against": "previous"}
    return [
        Setting(gate | {"max_regression": 0}, "No worse than the base. Add a `min` or `max` that says what you need."),
        Setting(gate | previous, "No worse than the last version that went out, beyond chance."),
    ]
