"""Brings datasets and tokens up to date for the commands that look at them. No weights are fetched or loaded."""

from collections.abc import Collection, Sequence
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path

from snaketune import workflow
from snaketune.build import runner
from snaketune.build.plan import Plan
from snaketune.errors import UserError
from snaketune.hub import pins
from snaketune.system import locks
from snaketune.terminal import say


def stages(plan: Plan) -> list[str]:
    """List the stages that need no weights."""
    return [stage.id for stage in plan.stages.values() if stage.kind.is_early(stage)]


def build(paths: Sequence[Path], plan: Plan, wanted: Collection[str]) -> tuple[Plan, dict[str, str]]:
    """Build the wanted stages. Return the plan afterwards, and the error of each stage that failed.

    Those that need a failed stage, or one that loads weights, are left.
    """
    needed = set(wanted)
    for stage in reversed(plan.stages.values()):
        if stage.id in needed:
            needed.update(stage.needs)
    errors: dict[str, str] = {}
    blocked: set[str] = set()
    for stage in plan.stale:
        if stage.id not in needed:
            continue
        if blocked & set(stage.needs) or not (stage.ref or stage.kind.is_early(stage)):
            blocked.add(stage.id)
            continue
        try:
            if stage.ref:
                pins.commit_of(stage.ref)
                continue
            say(f"building {stage.id}")
            with locks.hold_workspace(), redirect_stderr(StringIO()):
                runner.run(plan.config, stage)
        except UserError as error:
            errors[stage.id] = str(error)
            blocked.add(stage.id)
    return workflow.plan(paths), errors


def raise_all(errors: dict[str, str]) -> None:
    """Raise one error with those of all the stages, if there are any."""
    if errors:
        raise UserError("\nerror: ".join(f"{stage}: {message}" for stage, message in errors.items()))
