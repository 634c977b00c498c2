"""Show the rows of an eval that one model gets right and the other wrong."""

import argparse
import json
import textwrap
from pathlib import Path

from snaketune import workflow
from snaketune.build.plan import Plan
from snaketune.cli.show import harmless
from snaketune.config.releases import PREVIOUS
from snaketune.errors import UserError, nearest
from snaketune.evaluation import diff, formatting, rivals
from snaketune.evaluation.compare import Comparison
from snaketune.evaluation.table import ResultTable
from snaketune.terminal import count
from snaketune.workspace import current

START = "start"
SHOWN_CHARACTERS = 600


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("eval", metavar="EVAL")
    parser.add_argument("first", metavar="A", help=f"a model of the eval, or `{START}` for the one that B started from")
    parser.add_argument("second", metavar="B", help=f"another; or `{PREVIOUS}`, the last version of a release of A")
    parser.add_argument("--metric", action="append", help="default: all but loss and calibration_error")
    parser.add_argument("--only", metavar="MODEL", help="the rows on which this one of the two is the better")
    parser.add_argument("--filter", metavar="TEXT", default="", help="the rows that hold this text, in any case")
    parser.add_argument("--rows", "-n", type=int, default=20, help="how many to show (default: 20; 0: all)")
    parser.add_argument(
        "--json", action="store_true", help="a JSON object a line, for every such row, with whole texts"
    )
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> None:
    plan, names = workflow.plan(options.configfile, lenient=True), [options.first, options.second]
    if options.eval not in plan.config.evals:
        raise UserError(f"there is no eval '{options.eval}'. {nearest(options.eval, plan.config.evals)}")
    if options.only not in (None, *names) or options.rows < 0 or names[0] == names[1]:
        raise UserError("give two different models, one of the two for --only, and 0 or more --rows.")
    first, second = (ResultTable(_folder(plan, options.eval, name, other)) for name, other in (names, names[::-1]))
    shared = [metric for metric in first.metrics if metric in second.metrics]
    if unknown := next((metric for metric in options.metric or () if metric not in shared), None):
        raise UserError(f"they have no metric '{unknown}' in common. {nearest(unknown, shared)}")
    metrics = options.metric or diff.default_metrics(shared)
    rows = [row for row in diff.row_diffs(first, second, metrics) if row.ahead]
    kept = [row for row in rows if options.only in (None, names[row.ahead < 0]) and _holds(row, options.filter)]
    if options.json:
        for row in kept:
            sides = {part: dict(zip(names, getattr(row, part), strict=True)) for part in ("scores", "replies")}
            shown = {part: getattr(row, part) for part in ("place", "metric", "asked", "expected")}
            print(json.dumps(shown | {"better": names[row.ahead < 0]} | sides, ensure_ascii=False))
        return
    for metric in metrics:
        change = Comparison(second.column(metric), first.column(metric)).change_if_comparable()
        lower = first.lower_is_better(metric) or second.lower_is_better(metric)
        gap = change and f"{formatting.in_words(change, lower)} (95% interval: {formatting.interval(change)})"
        print(f"{metric}: {names[1]} against {names[0]} {gap or 'cannot be compared'}")
    for about in (each.summary.get(rivals.ABOUT) for each in (first, second)):
        if about:
            left_out = f", without {count(about['trained_on'], 'row')} that it trained on" * bool(about["trained_on"])
            print(f"{PREVIOUS} is version {about['version']}, of {about['date'][:10]}{left_out}.")
    ahead = sum(row.ahead > 0 for row in rows)
    print(f"{names[0]} is better on {count(ahead, 'row')}, and {names[1]} on {len(rows) - ahead:,}.")
    for row in kept[: options.rows or None]:
        _show(row, names)
    if len(kept) < len(rows) or 0 < options.rows < len(kept):
        print(
            f"\n{min(len(kept), options.rows or len(kept)):,} of {len(rows):,} shown; {len(kept):,} pass the filters."
        )


def _folder(plan: Plan, evaluation: str, name: str, other: str) -> Path:
    """Find the current result of the model `name`. A model's start is also found by its own name."""
    config, scored = plan.config, plan.config.models_of(evaluation)
    by_base = [each for each in scored if not config.models[each].data and config.models[each].base == name]
    if found := [name] if name in scored else by_base:
        return current(plan, f"evals/{evaluation}/{found[0]}")
    if other in scored and name in (START, "base", config.models[other].parent or config.models[other].base):
        return current(plan, plan.stages[f"evals/{evaluation}/{other}"].baseline)
    if name.partition("/")[0] == PREVIOUS:
        return _previous(plan, evaluation, name, other)
    raise UserError(f"'{evaluation}' does not score '{name}'. {nearest(name, [*scored, START, PREVIOUS])}")


def _previous(plan: Plan, evaluation: str, name: str, other: str) -> Path:
    """Find the scores of `previous/RELEASE`. Without a release, it is the only one, or the one of the model `other`."""
    releases = plan.config.releases
    gated = {g.against: g for r in releases.values() for g in r.require if g.previous_of and g.eval == evaluation}
    if not gated:
        raise UserError(f"'{evaluation}' scores no previous version. Give a gate on it `against: previous`.")
    meant = [gate for against, gate in gated.items() if name in (against, PREVIOUS)]
    meant = [gate for gate in meant if other in releases[str(gate.previous_of)].model] or meant
    if len(meant) != 1:
        raise UserError(f"say whose previous version is meant: {' or '.join(map(str, gated))}.")
    if rivals.is_absent(ResultTable(folder := current(plan, rivals.scores_stage(meant[0])))):
        raise UserError(f"releases/{meant[0].previous_of} has no previous version yet. Try `{START}`.")
    return folder


def _holds(row: diff.RowDiff, text: str) -> bool:
    return any(text.casefold() in each.casefold() for each in (row.place, row.asked, row.expected, *row.replies))


def _show(row: diff.RowDiff, names: list[str]) -> None:
    print(harmless(f"\n--- {row.place}: {names[row.ahead < 0]} is better by {row.metric}"))
    labels = ["asked", "expected", *(f"{name} ({score:.3g})" for name, score in zip(names, row.scores, strict=True))]
    width = max(map(len, labels)) + 2
    for label, text in zip(labels, (row.asked[-SHOWN_CHARACTERS:], row.expected, *row.replies), strict=True):
        cut = formatting.shortened(text, SHOWN_CHARACTERS)
        print(f"{label:{width}}{textwrap.indent(harmless(cut), ' ' * width).strip()}".rstrip())
