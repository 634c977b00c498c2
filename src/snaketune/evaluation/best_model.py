"""Chooses a release's `best` model, from finished evals."""

from collections import Counter
from typing import NamedTuple

from snaketune.config.releases import Release
from snaketune.data.rows import VALIDATION
from snaketune.evaluation.table import ABSENT, Column, ResultTable, join
from snaketune.scoring import unscored


class Choice(NamedTuple):
    model: str
    """The first of them, if none could be chosen."""
    values: dict[str, float] = {}
    """What the models were ranked by."""
    left_out: dict[str, str] = {}
    """The models that could not be ranked, each with the reason."""
    split: str = ""
    """The rows that chose: `validation`, or `test` where some model has no scores on validation rows."""


def choose(release: Release) -> Choice:
    """Choose the model that a release takes: its only one, or the best on the rows that all were scored on."""
    if (best := release.best) is None:
        return Choice(release.model[0])
    tables = {model: ResultTable.for_model(best.eval, model) for model in release.model}
    if all((table.folder / VALIDATION).is_dir() for table in tables.values()):
        tables = {model: ResultTable(table.folder / VALIDATION) for model, table in tables.items()}
    columns, first = {model: table.column(best.metric) for model, table in tables.items()}, release.model[0]
    left_out = {model: "it has no value" for model, column in columns.items() if column.value is None}
    values = _ranked({model: column for model, column in columns.items() if model not in left_out}, left_out)
    model = max(values, key=lambda each: values[each] * columns[first].direction, default=first)
    return Choice(model, values, left_out, tables[first].split)


def in_words(release: Release, made: Choice) -> str:
    """Say by which scores `best` chose. Empty if it did not."""
    if not release.best or not made.values:
        return ""
    scores = [f"{model} {value:.5g}" for model, value in made.values.items()]
    scores += [f"{model} is left out, since {why}" for model, why in made.left_out.items()]
    by = f"{release.best.eval}: {release.best.metric} on the {made.split} rows"
    return f"{made.model} is the best of {len(release.model)} by {by} ({'; '.join(scores)})"


def _ranked(columns: dict[str, Column], left_out: dict[str, str]) -> dict[str, float]:
    """Return each model's value over the same rows, and add those that have none to `left_out`."""
    rows = [
        dict(zip(columns, row, strict=True))
        for row in join(*(column.cells for column in columns.values()), absent=ABSENT)
        if any(cell.is_scored for cell in row) and not any(cell.leaked for cell in row)
    ]
    ranked = []
    for model, column in columns.items():
        missing = Counter(str(row[model].score) for row in rows if not row[model].is_scored)
        if ends := column.range:
            for row in rows:
                if not row[model].is_scored:
                    row[model] = column.at_end(row.values(), ends.worst(column.direction))
        elif unscored.too_many(missing.total(), len(rows)):
            left_out[model] = f"of {len(rows):,} rows it has no score on {unscored.in_words(missing)}"
            continue
        ranked.append(model)
    scored = [row for row in rows if all(row[model].is_scored for model in ranked)]
    alike = [row for row in scored if len({row[model].weight for model in ranked}) == 1]
    if not alike or 2 * len(alike) < len(scored):
        left_out |= dict.fromkeys(ranked, "it is over other rows or tokens for each model")
        return {}
    values = {model: columns[model].over(row[model] for row in alike) for model in ranked}
    left_out |= {model: "it has no value on the rows that all share" for model in ranked if values[model] is None}
    return {model: value for model, value in values.items() if value is not None}
