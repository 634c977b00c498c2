"""Puts finished evals into words and table rows, for the terminal, the model card and the report."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from snaketune.build.graph import Stage
from snaketune.evaluation.table import ResultTable
from snaketune.scoring import unscored
from snaketune.system.files import read_json
from snaketune.terminal import count

HEADINGS = [
    "Eval",
    "Model",
    "Metric",
    "Trivial",
    "Blind",
    "Classical",
    "Before",
    "After",
    "95% interval",
    "Change",
    "Rows",
]


class ScoreRow(NamedTuple):
    """A line of the table of results, under `HEADINGS`."""

    eval: str
    model: str
    metric: str
    trivial: str
    blind: str
    classical: str
    before: str
    after: str
    interval: str
    change: str
    rows: str


def score_rows(evaluations: Iterable[Stage]) -> list[ScoreRow]:
    """Return a row for each metric of each of these stages."""
    results = ((stage, ResultTable(stage.result)) for stage in evaluations)
    return [score_row(stage, result, metric) for stage, result in results for metric in result.metrics]


def score_table(evaluations: Iterable[Stage]) -> list[list[str]]:
    """Return the headings and `score_rows`. Blind and Classical are left out where no metric has them."""
    rows = score_rows(evaluations)
    unused = [at for at in map(HEADINGS.index, ("Blind", "Classical")) if not any(row[at] for row in rows)]
    return [[cell for at, cell in enumerate(row) if at not in unused] for row in (HEADINGS, *rows)]


def score_row(stage: Stage, result: ResultTable, metric: str) -> ScoreRow:
    """Return the row of one metric. The result may be a slice."""
    entry, trivial = result.metrics[metric], result.trivial_value(metric)
    return ScoreRow(
        stage.evaluation,
        stage.model,
        metric,
        trivial="" if trivial is None else shown(trivial),
        blind=shown(entry["blind"]) if "blind" in entry else "",
        classical=shown(entry["classical"]) if "classical" in entry else "",
        before=shown(entry["baseline"]) if result.summary["trained"] else "",
        after=shown(entry["value"]),
        interval=interval(entry),
        change=in_words(result.change(metric), result.lower_is_better(metric)),
        rows=_counted(entry),
    )


def _counted(entry: dict[str, Any]) -> str:
    """Say how many rows were scored, how many of those abstained or were cut off, and how many more have no score."""
    lacking = sum(entry.get(cause, 0) for cause in unscored.CURES if cause not in unscored.LIMITS)
    others = {"abstained": entry.get("abstained"), "cut off": entry.get("cut_off"), "unscored": lacking}
    return f"{entry['n']:,}" + "".join(f", {number:,} {words}" for words, number in others.items() if number)


def shown(figure: float | None) -> str:
    """Spell a score. metrics.json has null for NaN."""
    return "NaN" if figure is None else f"{figure:.3f}"


def interval(entry: dict[str, Any]) -> str:
    """Spell the `low` and `high` of a metric or of a change."""
    return "none" if entry["low"] is None else f"{entry['low']:.3f} to {entry['high']:.3f}"


def in_words(change: dict[str, Any] | None, lower_is_better: bool) -> str:
    """Spell a paired change, as in `+0.120 better`. Empty if there is none."""
    if change is None:
        return ""
    verdict = "noise" if change["noise"] else "better" if (change["value"] < 0) == lower_is_better else "worse"
    return f"{change['value']:+.3f} {verdict}"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else text[:most] + "\N{HORIZONTAL ELLIPSIS}"


def warnings(evaluations: Iterable[Stage]) -> list[str]:
    return [f"{stage.id}: {each}" for stage in evaluations for each in ResultTable(stage.result).summary["warnings"]]


def judge_lines(evaluations: Iterable[Stage]) -> list[str]:
    """Say of each judge that its scores are a model's, and how often it agrees with the rows' labels."""
    lines = []
    for stage in evaluations:
        for name, found in ResultTable(stage.result).summary.get("judges", {}).items():
            known = "The rows have no labels to check it by"
            if found:
                share = f"{shown(found['value'])} of the time ({interval(found)}; {found['n']:,} rows)"
                known = f"It agrees with the rows' labels {share}"
            lines.append(f"{stage.evaluation}: the scores of the judge {name} are model-labelled. {known}.")
    return list(dict.fromkeys(lines))


def classical_lines(evaluations: Iterable[Stage]) -> list[str]:
    """Say what Classical is, and where it had to keep within its limits."""
    lines = []
    for stage in evaluations:
        if facts := ResultTable(stage.result).summary.get("classical"):
            rows = f"{facts['rows']:,} of the " * (facts["rows"] < facts["of"]) + count(facts["of"], "training row")
            limits = ", to keep within its limits of time and memory" * (facts["rows"] < facts["of"])
            cut = f" It read only the ends of {count(facts['shortened'], 'long prompt')}." * bool(facts["shortened"])
            lines.append(f"{stage.evaluation}: Classical is TF-IDF with logistic regression, on {rows}{limits}.{cut}")
    return list(dict.fromkeys(lines))


def slice_lines(evaluations: Iterable[Stage]) -> list[str]:
    """Name each model's weakest slice of each column, by the eval's first metric."""
    lines = []
    for stage in evaluations:
        result = ResultTable(stage.result)
        metric, figures = next(iter(result.metrics.items()))
        for column, values in figures.get("by", {}).items():
            if known := {value: own["value"] for value, own in values.items() if own["value"] is not None}:
                worst = (max if result.lower_is_better(metric) else min)(known, key=known.__getitem__)
                own, among = values[worst], count(len(values), "slice")
                lines.append(
                    f"{stage.id}: of {among} by {column}, the worst {metric} is {shown(own['value'])}, for "
                    f"{shortened(worst, 60)!r} ({interval(own)}; {count(own['n'], 'row')})."
                )
    return lines


def cascade_lines(stage: Stage) -> list[str]:
    found = read_json(stage.result / "cascade.json")
    points = {"small alone": found["small"], "threshold 0.5": found["at_half"], "large alone": found["large"]}
    listed = "; ".join(f"{name} {each['accuracy']:.3f} at {each['cost']:.2f}" for name, each in points.items())
    line = f"Cascade {stage.name}, accuracy at cost: {listed}; the commonest action {found['commonest']:.3f}"
    return [line, *filter(None, [cascade_verdict(found)]), ""]


def cascade_verdict(found: dict[str, Any]) -> str:
    """Say whether the cascade beats a random mix. Empty for a result of the first release, which lacks that."""
    if not (gain := found.get("over_mix")):
        return ""
    if found["at_half"]["cost"] >= 1:
        verdict = "the cascade costs as much as the large model alone, or more"
    else:
        change = f"{in_words(gain, False)}, with an interval of {interval(gain)}"
        verdict = f"the cascade's lead over a random mix of the two models at the same cost: {change}"
    reads = f"The verifier reads {found['verified']:.0%} of the proposals. " if found["verified"] else ""
    return f"{reads}At threshold 0.5, {verdict}."
