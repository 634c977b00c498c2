"""Tries, before any stage starts, what would otherwise fail only after hours of training."""

import importlib.util
from collections.abc import Iterable

from snaketune.build.graph import Stage
from snaketune.build.plan import Plan
from snaketune.config import Config
from snaketune.errors import UserError
from snaketune.installation import pip_command


def extra_packages(config: Config, stages: Iterable[Stage]) -> dict[str, str]:
    """Name the optional packages that these stages import, each with the config's key that asks for it."""
    return {package: key for stage in stages for package, key in stage.kind.packages(config, stage).items()}


def require_nodes(plan: Plan, stages: Iterable[Stage]) -> None:
    """Raise if one of the stages, which are to run on this machine, has work to do on several."""
    for stage in stages:
        if stage.nodes > 1 and not plan.verdicts[stage.id].kept:
            plan.config.models[stage.name].resources.require_cluster(f"models.{stage.name}")


def require(config: Config, stages: list[Stage], write_access: bool = True) -> None:
    """Raise for a package, key or right that a stage will lack. Trying `write_access` creates the repos."""
    for package, key in extra_packages(config, stages).items():
        if importlib.util.find_spec(package) is None:
            extra = f"`{pip_command(package)}` in Python 3.13 or later"
            fix = extra if package == "vllm" else f"`pip install {package}`"
            raise UserError(f"{key}: needs {package}, which is not installed. Run {fix}.")
    may_write = write_access and any(stage.kind.costly for stage in stages)
    for stage in stages:
        stage.kind.preflight(config, stage, may_write)
