"""Scores a release's previous version on today's test rows, as it ships, and less the rows that it trained on."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from snaketune.build import stamps
from snaketune.config import lockfile
from snaketune.config.hub import ADAPTER_CONFIG
from snaketune.config.models import Model
from snaketune.data.records import Row
from snaketune.errors import UserError
from snaketune.evaluation import aggregate, formatting, row_selection, run, slices, table
from snaketune.evaluation.inputs import Evaluation
from snaketune.evaluation.rivals import ABOUT
from snaketune.models.resolved import ResolvedModel
from snaketune.release import request_defaults
from snaketune.release.history import adapter_base, record, trained_rows, versions
from snaketune.release.history.trained_rows import TrainedRows
from snaketune.release.history.versions import BASE, EXPORT, ROWS, Version
from snaketune.system.files import read_json, write_json
from snaketune.terminal import count, say

OF_THE_CANDIDATE = ("start", "trivial")
"""Fields of a row that come from the candidate's baseline."""


def score(release: str, given: Evaluation, out: Path) -> None:
    """Fill `out` as an eval does. `given` is the candidate's own eval. A first release gets only a summary."""
    record.update(release)
    if (version := versions.previous(release, stamps.read(given.model.folder) or {})) is None:
        say("there is no previous version, so this is a first release")
        write_json(out / table.SUMMARY, {ABOUT: None})
        return
    _require_comparable(release, version, given.model)
    say(f"the previous version is number {version.number}, of {version.date[:10]}")
    system = request_defaults.defaults_of(request_defaults.training_rows(given.model)).system
    if version.system not in (None, system):  # its template then gives its own, as to a bare request
        given = replace(given, as_sent=partial(trained_rows.without_system, system=system))
    model = _as_model(release, version, given.model)
    run.evaluate(replace(given, model=model, alone=True, chooses=False, choosing=None), out)
    rows = TrainedRows.read(version.folder(release, ROWS), version.rows_known)
    about = {"version": version.number, "date": version.date, "model": version.model, "rows_known": version.rows_known}
    _leave_out(out, _trained_on(given, rows, [system, version.system]), about)


def _require_comparable(release: str, version: Version, candidate: ResolvedModel) -> None:
    differs = version.is_reward_model != candidate.is_reward_model
    if why := version.problem or "only one of the two is a reward model" * differs:
        raise UserError(
            f"releases.{release}: its previous version, of {version.date[:10]}, cannot be scored: {why}. "
            "Put that right, or take `against: previous` out until the next version has gone out."
        )


def _as_model(release: str, version: Version, candidate: ResolvedModel) -> ResolvedModel:
    """Describe an export as a trained model. Of the candidate it takes only which tokens a loss is over."""
    folder = version.folder(release, EXPORT)
    is_adapter, own = (folder / ADAPTER_CONFIG).exists(), candidate.spec
    base = _base_of(release, version, folder) if is_adapter else str(folder)
    return replace(
        candidate,
        spec=Model.model_construct(base=base, data=own.data, method=own.method, train_on=own.train_on),
        parent=None,
        base=base,
        quantized=version.quantized,
        owner_name=candidate.name if is_adapter else None,
        folder=folder,
        calibration=folder,
    )


def _base_of(release: str, version: Version, adapter: Path) -> str:
    """Name an adapter's base. A Hub commit goes by a name that is pinned to it already, which needs no network."""
    if not (found := adapter_base.on_hub(adapter)):
        return str(version.folder(release, BASE))
    (repo, commit), pinned = found, lockfile.read("hub")
    names = (
        pin.removeprefix("models/") for pin in pinned if pin.startswith(f"models/{repo}@") and pinned[pin] == commit
    )
    return next(names, f"{repo}@{commit}")


def _trained_on(given: Evaluation, rows: TrainedRows, systems: list[str | None]) -> set[int]:
    """Return the numbers of the eval's turns whose row has an input that the version trained on."""
    if not given.dataset or given.dataset.split.shares_inputs:
        return set()
    inputs, spec = rows.inputs, given.spec
    placed = row_selection.sampled_rows(given.rows, spec.limit, given.seed, spec.split)
    seen = [
        any(trained_rows.input_digest(trained_rows.without_system(row, each)) in inputs for each in {None, *systems})
        for _, row in placed
    ]
    return {number for number, turn in enumerate(row_selection.scored_turns(placed, spec)) if seen[turn.conversation]}


def _leave_out(out: Path, seen: set[int], about: dict[str, Any]) -> None:
    """Take these turns' scores out of a result, and give it its slices and the facts of its version."""
    result = table.ResultTable(out)
    entries: list[Row] = [
        {name: value for name, value in entry.items() if name not in OF_THE_CANDIDATE}
        | ({"scores": {}, "leaked": True} if number in seen else {})
        for number, entry in enumerate(result.rows().values())
    ]
    metrics = {name: aggregate.figures(entries, name) for name in result.metrics} if seen else result.metrics
    summary = read_json(out / table.SUMMARY) | {ABOUT: about | {"trained_on": len(seen), "rows": len(entries)}}
    for (column, value), numbers in slices.split(entries).items():
        summary.setdefault("by", {}).setdefault(column, {})[value] = {}
        for name, figures in metrics.items():
            part = aggregate.figures([entries[number] for number in numbers], name)
            figures.setdefault("by", {}).setdefault(column, {})[value] = part
    if seen:
        summary = {name: value for name, value in summary.items() if name not in ("confusion", "commonest")}
        values = ", ".join(f"{name} {formatting.shown(figures['value'])}" for name, figures in metrics.items())
        say(f"without {count(len(seen), 'row')} that it trained on: {values}")
    table.write_rows(entries, out)
    write_json(out / table.METRICS, metrics)
    write_json(out / table.SUMMARY, summary)
