"""Judges a release's gates. They read finished evals only, so planning can judge them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from snaketune import tasks
from snaketune.config.releases import Best, Gate, Release
from snaketune.config.spelling import spell
from snaketune.evaluation import best_model, compare, table
from snaketune.evaluation.compare import Pairing
from snaketune.evaluation.table import Column
from snaketune.scoring import unscored
from snaketune.system.files import RESULTS, read_json
from snaketune.terminal import count

ROUNDING = 1e-9
"""So that 0.8 - 0.75 is no more than 0.05."""
EMPTY = "an empty reply"


class Check(NamedTuple):
    metric: str
    """`EVAL: METRIC`."""
    value: str
    threshold: str
    passed: bool
    cure: str = ""
    """For a failure that a better model would not mend."""

    def __str__(self) -> str:
        return f"{self.metric} is {self.value}, and must be {self.threshold}{self.cure and f'. {self.cure}'}"


class GateFinding(NamedTuple):
    check: Check
    figures: dict[str, Any]
    """The same as numbers, for gates.json."""


@dataclass(frozen=True)
class GateScores:
    """Where the scores of what is gated lie."""

    model: str

    def folder(self, evaluation: str) -> Path:
        return RESULTS / "evals" / evaluation / self.model

    def difference(self, gate: Gate) -> dict[str, Any] | None:
        """These less those of the gate's `against`, with the interval."""
        found = read_json(RESULTS / "comparisons" / gate.eval / str(gate.against) / "differences.json")
        return found[self.model].get(gate.metric)


def chosen(release: Release) -> str:
    return best_model.choose(release).model


def checks(release: Release) -> list[Check]:
    return [finding.check for finding in findings(release)]


def failed(release: Release) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(check) for check in checks(release) if not check.passed))


def findings(release: Release) -> list[GateFinding]:
    made = best_model.choose(release)
    found = [finding for gate in release.require for finding in of_gate(gate, GateScores(made.model))]
    if release.best and not made.values:
        words = f"not comparable ({'; '.join(f'{model}: {why}' for model, why in made.left_out.items())})"
        cure = "Choose by a metric that scores every model on the same rows. `loss` needs one tokenizer and template"
        found.append(
            _finding(release.best, words, "comparable, to choose by", False, cure, value=None, bound=None, of="best")
        )
    return found


def of_gate(gate: Gate, scores: GateScores) -> list[GateFinding]:
    """Gives a finding for each bound, and one for each further condition that is not met."""
    ours = table.column(scores.folder(gate.eval), gate.metric)
    found = [_bound(gate, ours, bound, side) for bound, side in ((gate.min, 1), (gate.max, -1)) if bound is not None]
    paired = None
    if gate.max_regression is not None:
        theirs = table.column(GateScores(gate.against).folder(gate.eval), gate.metric) if gate.against else ours.start
        paired = compare.pair(ours, theirs, is_rival=bool(gate.against))
        interval = scores.difference(gate) if gate.against else ours.summary.get("changes", {}).get(gate.metric)
        found.append(regression := _regression(gate, paired, theirs, interval))
        found += _fair_try(gate, paired) if regression.check.passed and gate.against else []
    found += _enough_rows(gate, ours, paired)
    return found + (list(_beats_trivial(gate, ours)) if all(each.check.passed for each in found) else [])


def _bound(gate: Gate, ours: Column, bound: float, side: int) -> GateFinding:
    worst, words, more = ours.at_worst(side), _value(ours), {}
    if worst != ours.value:
        words += f", or {_shown(worst)} with its unscored rows at their worst ({unscored.in_words(ours.missing)})"
        more = {"at_worst": worst}
    passed = _meets(worst, bound, side)
    cure = unscored.cure(ours.missing, gate.metric) if not passed and _meets(ours.value, bound, side) else ""
    must = f"at {_least(side)} {_shown(bound)}"
    return _finding(gate, words, must, passed, cure, value=ours.value, bound=bound, side=_side(side), **more)


def _regression(gate: Gate, paired: Pairing, theirs: Column, interval: dict[str, Any] | None) -> GateFinding:
    """The measured difference decides. A gain that is asked for over a rival must also be more than noise."""
    ours, allowed, side = paired.ours, gate.max_regression or 0, paired.ours.direction
    bound = None if theirs.value is None else theirs.value - side * allowed
    figures: dict[str, Any] = {"value": ours.value, "bound": bound, "side": _side(side)}
    figures |= {"against": gate.against, "difference": interval} if gate.against else {}
    whose = f"{gate.against or 'its start'} has {_shown(theirs.value)}"
    must = f"at {_least(side)} {_shown(bound)} ({whose}; max_regression {spell(allowed)})"
    if paired.difference is None:
        words = "" if None in (ours.value, bound) else f", on {len(paired.pairs):,} shared rows of {paired.rows:,}"
        cure = unscored.cure(ours.missing + theirs.missing, gate.metric)
        return _finding(gate, _value(ours) + words, must + ", on half of them" * bool(words), False, cure, **figures)
    passed = _holds(gate, paired.at_worst, side)
    words, cure = f"a difference of {paired.difference:+.3g}", ""
    if interval and interval["low"] is not None:
        words += ", 95% interval {low:+.3g} to {high:+.3g}".format(**interval)
    if paired.unsure:
        missing, figures["difference_at_worst"] = ours.missing + paired.rival_missing, paired.at_worst
        words += f"; {paired.at_worst:+.3g} with the unscored rows against it: {unscored.in_words(missing)}"
        cure = unscored.cure(missing, gate.metric) if not passed and _holds(gate, paired.difference, side) else ""
    if gate.against and allowed < 0:
        must += ", and clearly better"
        passed = passed and interval is not None and not interval["noise"]
    return _finding(gate, f"{_value(ours)} ({words})", must, passed, cure, **figures)


def _fair_try(gate: Gate, paired: Pairing) -> Iterator[GateFinding]:
    """Fails a gate that passes only because its rival's replies were cut off or not scored."""
    if paired.cut_off and not _holds(gate, paired.had_it_finished, paired.ours.direction):
        words = f"compared with {gate.against}, whose reply was cut off on {paired.cut_off:,} of {paired.rows:,} rows"
        cure = f"Raise evals.{gate.eval}.max_new_tokens"
        figures = {"value": paired.cut_off, "bound": None, "against": gate.against, "of": "cut_off"}
        yield _finding(gate, words, "ahead had those been right", False, cure, **figures)
    if not paired.ours.range and unscored.too_many(paired.rival_missing.total(), paired.rows):
        words = f"compared with {gate.against}, which has no score on {unscored.in_words(paired.rival_missing)}"
        yield _missing(gate, words, paired.rival_missing, paired.rows)


def _enough_rows(gate: Gate, ours: Column, paired: Pairing | None) -> Iterator[GateFinding]:
    if not ours.figures:
        return
    rows, missing = len(ours.counted), ours.missing
    if not ours.range and ours.value is not None and unscored.too_many(missing.total(), rows):
        yield _missing(gate, f"without {unscored.in_words(missing)}", missing, rows)
    cells = [cell for cell, _ in paired.pairs] if paired and paired.difference is not None else ours.counted
    if (units := ours.units(cells)) < gate.min_rows:
        noun = "group" if units < sum(cell.is_scored for cell in cells) else "row"
        words = f"from {count(units, noun)}"
        figures = {"value": units, "bound": gate.min_rows, "side": "min", "of": "rows"}
        cure = "Score more rows, or lower the gate's `min_rows`"
        if any(cell.leaked for cell in ours.cells):
            cure = "Score rows that it did not train on. If a dataset's sides are meant to share inputs, give it "
            cure += "`split.drop_leaks: false`"
        yield _finding(gate, words, f"from at least {gate.min_rows:,}", False, cure, **figures)


def _missing(gate: Gate, words: str, missing: Counter[str], rows: int) -> GateFinding:
    share, cure = 1 - unscored.MOST_MISSING, unscored.cure(missing, gate.metric)
    figures = {"value": rows - missing.total(), "bound": share * rows, "side": "min", "of": "rows"}
    return _finding(gate, words, f"from {share:.0%} of its {rows:,} rows", False, cure, **figures)


def _beats_trivial(gate: Gate, ours: Column) -> Iterator[GateFinding]:
    side, floors = _asked_direction(gate, ours), _trivial(ours)
    if not floors or _is_exempt(gate, ours):
        return
    way = max(floors, key=lambda each: floors[each] * side)
    value, floor = ours.at_worst(side), ours.summary["trivial"][ours.metric]
    leads = [0 if value is None else value - floors[way]]
    # A judge sees trivial replies for some rows only, so the model must be ahead on those too.
    leads += [floor["lead"]["value"]] if floor.get("lead") and floor["reply"] == way else []
    if min(side * lead for lead in leads) <= ROUNDING:
        must = f"{'above' if side > 0 else 'below'} trivial: {way} scores {_shown(floors[way])}"
        cure = "If that is enough, give the gate `allow_trivial: true`"
        figures = {"value": value, "bound": floors[way], "side": _side(side), "of": "trivial"}
        yield _finding(gate, _shown(value), must, False, cure, **figures)


def _trivial(ours: Column) -> dict[str, float]:
    return ours.summary.get("trivial", {}).get(ours.metric, {}).get("all", {})


def _asked_direction(gate: Gate, ours: Column) -> int:
    """For a metric of the user's own, a gate with one plain bound says which way is better."""
    sides = [side for bound, side in ((gate.min, 1), (gate.max, -1)) if bound is not None]
    says = len(sides) == 1 and gate.max_regression is None and ours.metric not in tasks.metrics()
    return sides[0] if says else ours.direction


def _is_exempt(gate: Gate, ours: Column) -> bool:
    """Whether the model need not beat trivial, because the gate says so or because nothing could."""
    if known := tasks.metrics().get(ours.metric):
        return gate.allow_trivial or known.trivially_met
    faultless = _asked_direction(gate, ours) < 0 and not ours.range and _trivial(ours).get(EMPTY) == 0
    return gate.allow_trivial or faultless


def cautions(release: Release) -> Iterator[str]:
    """Says why gates that pass may prove little."""
    made = best_model.choose(release)
    if release.best and len(release.model) > 1 and made.split == "test":
        yield (
            f"the scores on {release.best.eval} are optimistic: the same rows chose {made.model} among "
            f"{len(release.model)} models, since not all of those have scores on validation rows. To choose fairly, "
            "train them again, or choose by an eval of a dataset with `split.validation`"
        )
    ways = [set(_passing_trivially(gate, GateScores(made.model))) for gate in release.require]
    for way in sorted(set.intersection(*ways))[:1] if ways else ():
        yield f"{way} would pass every gate. Add one that needs skill"


def _passing_trivially(gate: Gate, scores: GateScores) -> Iterator[str]:
    ours = table.column(scores.folder(gate.eval), gate.metric)
    bounds = [each.figures for each in of_gate(gate, scores) if "of" not in each.figures]
    for way, value in _trivial(ours).items() if _is_exempt(gate, ours) else ():
        if all(_meets(value, each["bound"], 1 if each["side"] == "min" else -1) for each in bounds):
            yield way


def choice_in_words(release: Release) -> str:
    """Says by which scores `best` chose. Empty if it did not."""
    made = best_model.choose(release)
    if not release.best or not made.values:
        return ""
    scores = [f"{model} {_shown(value)}" for model, value in made.values.items()]
    scores += [f"{model} is left out, since {why}" for model, why in made.left_out.items()]
    by = f"{release.best.eval}: {release.best.metric} on the {made.split} rows"
    return f"{made.model} is the best of {len(release.model)} by {by} ({'; '.join(scores)})"


def _finding(reader: Gate | Best, shown: str, must: str, passed: bool, cure: str = "", **figures: Any) -> GateFinding:
    check = Check(f"{reader.eval}: {reader.metric}", shown, must, passed, cure)
    return GateFinding(check, {"eval": reader.eval, "metric": reader.metric, **figures, "passed": passed})


def _meets(value: float | None, bound: float | None, side: int) -> bool:
    return value is not None and bound is not None and side * (value - bound) >= -ROUNDING


def _holds(gate: Gate, difference: float | None, side: int) -> bool:
    return _meets(difference, -side * (gate.max_regression or 0), side)


def _side(side: int) -> str:
    return "min" if side > 0 else "max"


def _least(side: int) -> str:
    return "least" if side > 0 else "most"


def _value(ours: Column) -> str:
    leaked = sum(cell.leaked for cell in ours.cells)
    return _shown(ours.value) + f" without {count(leaked, 'row')} that it trained on" * bool(leaked)


def _shown(figure: float | None) -> str:
    return "missing" if figure is None else f"{figure:.5g}"
