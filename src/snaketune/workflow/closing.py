"""The end of a run: DVC gets the results, and the user gets before and after."""

from collections.abc import Container

from snaketune.errors import UserError
from snaketune.evaluation import results
from snaketune.stages import dvc_cache, dvc_file, gates, stamps
from snaketune.stages.files import read_json
from snaketune.stages.plan import Plan
from snaketune.terminal import table

LISTED = 8


def commit(plan: Plan) -> None:
    if dvc_file.in_use() and dvc_cache.UNCOMMITTED.exists():
        dvc_cache.commit(plan)


def summary(plan: Plan) -> str:
    current = [stage for stage in plan.stages.values() if plan.verdicts[stage.id].current]
    evaluations = [stage for stage in current if stage.kind == "evals"]
    lines = [table([results.HEADINGS, *results.score_rows(evaluations)]), ""] if evaluations else []
    lines += [line for stage in current if stage.kind == "cascades" for line in results.cascade_lines(stage)]
    lines += [f"warning: {warning}" for warning in results.warnings(evaluations)]
    lines += [f"notice: {notice}" for notice in plan.notices]
    for kind in ("datasets", "models", "releases", "report"):
        paths = [str(stage.result) for stage in current if stage.kind == kind]
        if paths:
            more = f" and {len(paths) - LISTED:,} more" if len(paths) > LISTED else ""
            lines.append(f"{kind.capitalize() + ':':10}{', '.join(paths[:LISTED])}{more}")
    for pushed in (read_json(stage.result / "push.json") for stage in current if stage.kind == "pushes"):
        lines.append(f"{'Hub:':10}{pushed['repo']}, tag {pushed['tag']}")
    return "\n".join(["", *lines, ""])


def require_released(plan: Plan, among: Container[str] | None = None) -> None:
    """The run's exit status, if a gate failed for one of the stages that it was asked for."""
    messages = []
    for stage in plan.withheld:
        if among is None or stage.id in among:
            failed = "".join(f"\n  {check}" for check in plan.verdicts[stage.id].withheld)
            earlier = f" {stage.result} still holds the earlier release." if stamps.read(stage.result) else ""
            messages.append(
                f"{stage.id} is withheld, since '{gates.chosen(plan.config, stage.name)}' fails a gate:{failed}\n"
                f"Improve the model, or change releases.{stage.name}.require.{earlier}"
            )
    if messages:
        raise UserError("\nerror: ".join(messages))
