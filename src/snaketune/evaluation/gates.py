"""Judges a release's gates. They read finished evals only, so planning can judge them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from snaketune.config.releases import Best, Gate, Release
from snaketune.config.spelling import spell
from snaketune.evaluation import best_model, rivals, slices
from snaketune.evaluation.compare import GateComparison
from snaketune.evaluation.slices import Slice
from snaketune.evaluation.table import Column, ResultTable
from snaketune.scoring import unscored
from snaketune.scoring.metric import built_in_metrics
from snaketune.system.files import RESULTS, read_json
from snaketune.terminal import count

ROUNDING = 1e-9
"""So that 0.8 - 0.75 is no more than 0.05."""
EMPTY = "an empty reply"
UNSEEN = "Add test rows that the previous version did not train on"
HEADINGS = ("Gate", "Value", "Must be", "Result")


class Check(NamedTuple):
    """One condition of a gate, and whether it is met."""

    subject: str
    """Mostly `EVAL: METRIC`."""
    value: str
    threshold: str
    passed: bool
    figures: dict[str, Any]
    """The same as numbers, for gates.json."""
    cure: str = ""
    """For a failure that a better model would not mend."""

    def __str__(self) -> str:
        return f"{self.subject} is {self.value}, and must be {self.threshold}{self.cure and f'. {self.cure}'}"

    def as_row(self) -> list[str]:
        """Return its line in a table with `HEADINGS`."""
        return [self.subject, self.value, self.threshold, "passed" if self.passed else "failed"]

    def as_json(self) -> dict[str, Any]:
        return self.figures | {"passed": self.passed}


def chosen(release: Release) -> str:
    """Name the model that the release takes."""
    return best_model.choose(release).model


def failed(release: Release) -> tuple[str, ...]:
    """Return, in words, each check that withholds the release."""
    return tuple(dict.fromkeys(str(check) for check in checks(release) if not check.passed))


def checks(release: Release) -> list[Check]:
    """Check every gate of a release, and that `best` could choose."""
    made = best_model.choose(release)
    found = [check for gate in release.require for check in _check_model(gate, made.model)]
    if release.best and not made.values:
        words = f"not comparable ({'; '.join(f'{model}: {why}' for model, why in made.left_out.items())})"
        cure = "Choose by a metric that scores every model on the same rows. `loss` needs one tokenizer and template"
        must = "comparable, to choose by"
        found.append(_check(release.best, words, must, False, cure, value=None, bound=None, of="best"))
    return found


def slice_of(gate: Gate) -> Slice | None:
    """Return the slice that a gate reads, if it names one."""
    return next(((column, slices.name_of(value)) for column, value in gate.where.items()), None)


def _check_model(gate: Gate, model: str) -> list[Check]:
    compared = RESULTS / rivals.comparison_stage(gate) / "differences.json"
    return check_gate(gate, ResultTable.for_model(gate.eval, model), read_json(compared)[model] if gate.against else {})


def check_gate(gate: Gate, result: ResultTable, against_rival: Mapping[str, Any]) -> list[Check]:
    """Return a check for each of the gate's bounds, and one for each further condition that is not met.

    `against_rival` is what `compare.changes_for_gates` gave for this result and the gate's `against`.
    """
    if where := slice_of(gate):
        slices.require(gate.eval, where, [value for column, value in result.slices if column == where[0]])
    result = result.sliced(where)
    ours, paired = result.column(gate.metric), None
    found = [_bound(gate, ours, bound, side) for bound, side in _bounds(gate)]
    if gate.previous_of and rivals.is_absent(rivals.result_of(gate)):
        found.append(_first_release(gate, ours))
    elif gate.against:
        paired = GateComparison.with_rival(result, rivals.result_of(gate).sliced(where), gate.metric)
        found.append(regression := _regression(gate, paired, against_rival.get(slices.subject(gate.metric, where))))
        found += _fair_try(gate, paired) if regression.passed else []
    elif gate.max_regression is not None:
        paired = GateComparison(ours, result.start_column(gate.metric), is_rival=False)
        found.append(_regression(gate, paired, result.change(gate.metric)))
    if gate.metric in result.metrics:
        found += _enough_rows(gate, ours, paired)
    if all(check.passed for check in found):
        found += _beats_trivial(gate, ours, result.trivial(gate.metric))
    return found


def _bounds(gate: Gate) -> list[tuple[float, int]]:
    """Each plain bound, with 1 for a `min` and -1 for a `max`."""
    return [(bound, side) for bound, side in ((gate.min, 1), (gate.max, -1)) if bound is not None]


def _bound(gate: Gate, ours: Column, bound: float, side: int) -> Check:
    worst, words, more = ours.at_worst(side), _value(ours), {}
    if worst != ours.value:
        words += f", or {_shown(worst)} with its unscored rows at their worst ({unscored.in_words(ours.missing)})"
        more = {"at_worst": worst}
    passed = _meets(worst, bound, side)
    cure = unscored.cure(ours.missing, gate.metric) if not passed and _meets(ours.value, bound, side) else ""
    must = f"at {_least(side)} {_shown(bound)}"
    return _check(gate, words, must, passed, cure, value=ours.value, bound=bound, side=_side(side), **more)


def _first_release(gate: Gate, ours: Column) -> Check:
    figures: dict[str, Any] = {"value": ours.value, "bound": None, "side": _side(ours.direction), "against": gate.rival}
    must = "scored (a first release has no previous version)"
    return _check(gate, _value(ours), must, ours.value is not None, **figures, difference=None)


def _regression(gate: Gate, paired: GateComparison, interval: dict[str, Any] | None) -> Check:
    """The measured difference decides. A gain that is asked for over a rival must also be more than noise."""
    ours, theirs, allowed, side = paired.ours, paired.theirs, gate.max_regression or 0, paired.ours.direction
    bound = None if theirs.value is None else theirs.value - side * allowed
    figures: dict[str, Any] = {"value": ours.value, "bound": bound, "side": _side(side)}
    figures |= {"against": gate.rival, "difference": interval} if gate.against else {}
    whose = f"{gate.rival or 'its start'} has {_shown(theirs.value)}"
    must = f"at {_least(side)} {_shown(bound)} ({whose}; max_regression {spell(allowed)})"
    value = _value(ours)
    if paired.seen_by_rival:
        seen = count(paired.seen_by_rival, "row")
        value += f"{' and' if ours.leaked else ''} without {seen} that previous trained on"
    if paired.difference is None:
        words = "" if None in (ours.value, bound) else f", on {len(paired.pairs):,} shared rows of {len(paired.rows):,}"
        cure = unscored.cure(ours.missing + theirs.missing, gate.metric) or UNSEEN * bool(paired.seen_by_rival)
        return _check(gate, value + words, must + ", on half of them" * bool(words), False, cure, **figures)
    passed = _holds(gate, paired.at_worst, side)
    words, cure = f"a difference of {paired.difference:+.3g}", ""
    if interval and interval["low"] is not None:
        words += ", 95% interval {low:+.3g} to {high:+.3g}".format(**interval)
    if paired.unsure:
        missing, figures["difference_at_worst"] = paired.ours_missing + paired.rival_missing, paired.at_worst
        words += f"; {paired.at_worst:+.3g} with the unscored rows against it: {unscored.in_words(missing)}"
        cure = unscored.cure(missing, gate.metric) if not passed and _holds(gate, paired.difference, side) else ""
    if gate.against and allowed < 0:
        must += ", and clearly better"
        passed = passed and interval is not None and not interval["noise"]
    return _check(gate, f"{value} ({words})", must, passed, cure, **figures)


def _fair_try(gate: Gate, paired: GateComparison) -> Iterator[Check]:
    """Fail a gate that passes only because its rival's replies were cut off or not scored."""
    rows = len(paired.rows)
    if paired.cut_off and not _holds(gate, paired.had_it_finished, paired.ours.direction):
        words = f"compared with {gate.rival}, whose reply was cut off on {paired.cut_off:,} of {rows:,} rows"
        cure = f"Raise evals.{gate.eval}.max_new_tokens"
        figures = {"value": paired.cut_off, "bound": None, "against": gate.rival, "of": "cut_off"}
        yield _check(gate, words, "ahead had those been right", False, cure, **figures)
    if not paired.ours.range and unscored.too_many(paired.rival_missing.total(), rows):
        words = f"compared with {gate.rival}, which has no score on {unscored.in_words(paired.rival_missing)}"
        yield _too_many_missing(gate, words, paired.rival_missing, rows)


def _enough_rows(gate: Gate, ours: Column, paired: GateComparison | None) -> Iterator[Check]:
    missing, rows = ours.missing, len(ours.counted)
    if paired:  # the other result may have rows that ours lacks
        missing, rows = paired.ours_missing, rows + (paired.ours_missing - missing).total()
    if not ours.range and ours.value is not None and unscored.too_many(missing.total(), rows):
        yield _too_many_missing(gate, f"without {unscored.in_words(missing)}", missing, rows)
    cells = [cell for cell, _ in paired.pairs] if paired and paired.difference is not None else ours.counted
    if (units := ours.units(cells)) < gate.min_rows:
        noun = "group" if units < sum(cell.counts for cell in cells) else "row"
        figures = {"value": units, "bound": gate.min_rows, "side": "min", "of": "rows"}
        cure = "Score more rows, or lower the gate's `min_rows`"
        if paired and paired.seen_by_rival:
            cure = f"{UNSEEN}, or lower the gate's `min_rows`"
        if ours.leaked:
            cure = "Score rows that it did not train on. If a dataset's sides are meant to share inputs, give it "
            cure += "`split.drop_leaks: false`"
        yield _check(gate, f"from {count(units, noun)}", f"from at least {gate.min_rows:,}", False, cure, **figures)


def _too_many_missing(gate: Gate, words: str, missing: Counter[str], rows: int) -> Check:
    share, cure = 1 - unscored.MOST_MISSING, unscored.cure(missing, gate.metric)
    figures = {"value": rows - missing.total(), "bound": share * rows, "side": "min", "of": "rows"}
    return _check(gate, words, f"from {share:.0%} of its {rows:,} rows", False, cure, **figures)


def _beats_trivial(gate: Gate, ours: Column, trivial: dict[str, Any]) -> Iterator[Check]:
    side, floors = _asked_direction(gate, ours), trivial.get("all", {})
    if not floors or _is_exempt(gate, ours, floors):
        return
    way, value = max(floors, key=lambda each: floors[each] * side), ours.at_worst(side)
    leads = [0 if value is None else value - floors[way]]
    # A judge sees trivial replies for some rows only, so the model must be ahead on those too.
    leads += [trivial["lead"]["value"]] if trivial.get("lead") and trivial["reply"] == way else []
    if min(side * lead for lead in leads) <= ROUNDING:
        must = f"{'above' if side > 0 else 'below'} trivial: {way} scores {_shown(floors[way])}"
        cure = "If that is enough, give the gate `allow_trivial: true`"
        figures = {"value": value, "bound": floors[way], "side": _side(side), "of": "trivial"}
        yield _check(gate, _shown(value), must, False, cure, **figures)


def _asked_direction(gate: Gate, ours: Column) -> int:
    """For a metric of the user's own, a gate with one plain bound says which way is better."""
    sides = [side for _, side in _bounds(gate)]
    says = len(sides) == 1 and gate.max_regression is None and ours.metric not in built_in_metrics()
    return sides[0] if says else ours.direction


def _is_exempt(gate: Gate, ours: Column, floors: dict[str, float]) -> bool:
    """Whether the model need not beat trivial, because the gate says so or because nothing could."""
    if known := built_in_metrics().get(ours.metric):
        return gate.allow_trivial or known.trivially_met
    faultless = _asked_direction(gate, ours) < 0 and not ours.range and floors.get(EMPTY) == 0
    return gate.allow_trivial or faultless


def warnings(release: Release) -> Iterator[str]:
    """Say why gates that pass may prove little."""
    made = best_model.choose(release)
    if release.best and len(release.model) > 1 and made.split == "test":
        yield (
            f"the scores on {release.best.eval} are optimistic: the same rows chose {made.model} among "
            f"{len(release.model)} models, since not all of those have scores on validation rows. To choose fairly, "
            "train them again, or choose by an eval of a dataset with `split.validation`"
        )
    ways = [set(_passing_trivially(gate, made.model)) for gate in release.require]
    if ways and (everywhere := set.intersection(*ways)):
        yield f"{min(everywhere)} would pass every gate. Add one that needs skill"


def _passing_trivially(gate: Gate, model: str) -> Iterator[str]:
    result = ResultTable.for_model(gate.eval, model).sliced(slice_of(gate))
    floors = result.trivial(gate.metric).get("all", {})
    if not _is_exempt(gate, result.column(gate.metric), floors):
        return
    bounds = [check.figures for check in _check_model(gate, model) if "of" not in check.figures]
    if gate.previous_of and rivals.is_absent(rivals.result_of(gate)):
        bounds.pop()
    for way, value in floors.items():
        if all(_meets(value, each["bound"], 1 if each["side"] == "min" else -1) for each in bounds):
            yield way


def _check(reader: Gate | Best, shown: str, must: str, passed: bool, cure: str = "", **figures: Any) -> Check:
    where = slice_of(reader) if isinstance(reader, Gate) else None
    figures = {"eval": reader.eval, "metric": reader.metric, **({"where": dict([where])} if where else {}), **figures}
    return Check(f"{reader.eval}: {slices.subject(reader.metric, where)}", shown, must, passed, figures, cure)


def _meets(value: float | None, bound: float | None, side: int) -> bool:
    return value is not None and bound is not None and side * (value - bound) >= -ROUNDING


def _holds(gate: Gate, difference: float | None, side: int) -> bool:
    return _meets(difference, -side * (gate.max_regression or 0), side)


def _side(side: int) -> str:
    return "min" if side > 0 else "max"


def _least(side: int) -> str:
    return "least" if side > 0 else "most"


def _value(ours: Column) -> str:
    return _shown(ours.value) + f" without {count(ours.leaked, 'row')} that it trained on" * bool(ours.leaked)


def _shown(figure: float | None) -> str:
    return "missing" if figure is None else f"{figure:.5g}"
