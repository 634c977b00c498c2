"""How often a judge agrees with the rows' own labels: true or false, the better of a pair, or a column of ratings."""

from collections.abc import Iterator
from typing import Any

from snaketune.config.judges import Judge
from snaketune.data.records import Row, cell
from snaketune.data.rows import reference_message
from snaketune.errors import UserError, nearest
from snaketune.evaluation import intervals
from snaketune.models.resolved import ResolvedModel
from snaketune.scoring import judges


def labelled_replies(spec: Judge, row: Row) -> list[str]:
    """Return the row's own replies whose quality it states, for the judge to score."""
    if spec.labels:
        message = row["completion"][0] if "completion" in row else reference_message(row)
        return [judges.said(message)] if message and str(cell(row, spec.labels)).strip() not in ("", "None") else []
    sides = ("chosen", "rejected") if "chosen" in row else ("completion",) if "label" in row else ()
    return [judges.said(row[side][0]) for side in sides]


def measure(name: str, model: ResolvedModel, rows: list[tuple[str, Row, Any]]) -> dict[str, Any] | None:
    """Measure the judge's agreement on these rows, each with its place and group. None if they have no labels."""
    spec = model.rubric
    assert spec
    labelled = [(place, row, group, replies) for place, row, group in rows if (replies := labelled_replies(spec, row))]
    if not labelled and spec.labels:
        raise UserError(
            f"judges.{name}.labels: no row has a reply and '{spec.labels}'. {nearest(spec.labels, rows[0][1])}"
        )
    if not labelled:
        return None
    ratings = [_rating(spec, place, row) for place, row, *_ in labelled]
    # A judge that is shown the row's own reply as the reference would only be asked to recognise it.
    judge = judges.ModelJudge(model)
    judge.spec = spec.model_copy(update={"reference": False})
    pairs = [(row, reply) for _, row, _, replies in labelled for reply in replies]
    verdicts: Iterator[Any] = iter(judge.score([row for row, _ in pairs], [reply for _, reply in pairs]))
    scores, groups = [], []
    for (_, row, group, replies), rating in zip(labelled, ratings, strict=True):
        given = [next(verdicts) for _ in replies]
        if not any(isinstance(each, str) for each in given):
            scores.append(_agrees(spec, row, rating, given))
            groups.append(group)
    found = intervals.for_share(scores, groups)._asdict() if scores else {"value": None, "low": None, "high": None}
    return found | {"n": len(scores), judges.UNREADABLE: len(labelled) - len(scores)}


def _rating(spec: Judge, place: str, row: Row) -> float | None:
    if not spec.labels:
        return None
    try:
        if spec.scale[0] <= (rating := float(cell(row, spec.labels))) <= spec.scale[1]:
            return rating
    except (TypeError, ValueError):
        pass
    raise UserError(f"{place}: {spec.labels}: should be a number from {spec.scale[0]:g} to {spec.scale[1]:g}. Mend it.")


def _agrees(spec: Judge, row: Row, rating: float | None, verdicts: list[float]) -> float:
    """A tie, or the scale's middle, is half right. A rating is met within a tenth of the scale, 0.5 at most."""
    low, high = spec.scale
    if rating is not None:
        return float(abs(verdicts[0] - rating) <= min(0.5, (high - low) / 10))
    lead = (
        verdicts[0] - verdicts[1]
        if len(verdicts) > 1
        else (verdicts[0] - (low + high) / 2) * (1 if row["label"] else -1)
    )
    return 0.5 if lead == 0 else float(lead > 0)
