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
from snaketune.workflow import work


def stages(plan: Plan) -> list[str]:
    return [stage.id for stage in plan.stages.values() if stage.kind.is_early(stage)]


def build(paths: Sequence[Path], plan: Plan, wanted: Collection[str]) -> tuple[Plan, dict[str, str]]:
    """The plan afterwards, and the error of each stage that failed. Those that need a failed or late one are left."""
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
                runner.run(plan.config, stage, work.do)
        except UserError as error:
            errors[stage.id] = str(error)
            blocked.add(stage.id)
    return workflow.plan(paths), errors


def raise_all(errors: dict[str, str]) -> None:
    if errors:
        raise UserError("\nerror: ".join(f"{stage}: {message}" for stage, message in errors.items()))
