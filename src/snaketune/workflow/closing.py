"""The end of a run: DVC gets the results, and the user gets before and after."""

from snaketune.evaluation import results
from snaketune.stages import dvc_cache, dvc_file
from snaketune.stages.plan import Plan
from snaketune.terminal import table

LISTED = 8


def commit(plan: Plan) -> None:
    if dvc_file.in_use() and dvc_cache.UNCOMMITTED.exists():
        dvc_cache.commit(plan)


def summary(plan: Plan) -> str:
    current = [stage for stage in plan.stages.values() if not plan.verdicts[stage.id].reason]
    evaluations = [stage for stage in current if stage.kind == "evals"]
    lines = [table([results.HEADINGS, *results.score_rows(evaluations)]), ""] if evaluations else []
    lines += [f"warning: {warning}" for warning in results.warnings(evaluations)]
    lines += [f"notice: {notice}" for notice in plan.notices]
    for kind in ("datasets", "models", "releases", "report"):
        paths = [str(stage.result) for stage in current if stage.kind == kind]
        if paths:
            more = f" and {len(paths) - LISTED:,} more" if len(paths) > LISTED else ""
            lines.append(f"{kind.capitalize() + ':':10}{', '.join(paths[:LISTED])}{more}")
    return "\n".join(["", *lines, ""])
