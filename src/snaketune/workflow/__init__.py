"""Joins the stages to the engines that schedule them. A Snakefile takes `snakefile` and `result` from here."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from snaketune import config, tasks
from snaketune.build.plan import Plan
from snaketune.installation import BUNDLED


def snakefile() -> str:
    """Return the path of the Snakefile that has snaketune's rules, for `include:` or a `module`."""
    return str(BUNDLED / "Snakefile")


def result(stage: str) -> Callable[[Any], str]:
    """Return a rule's input: the stage's folder, once it is current. It may hold wildcards, as in `models/{name}`."""

    def folder(wildcards: Any) -> str:
        from snaketune.workflow.driver import Driver

        return Driver.latest().folder(stage.format(**wildcards))

    return folder


def plan(paths: Sequence[Path] = (), overrides: dict[str, Any] | None = None, lenient: bool = False) -> Plan:
    """Load the config, and judge each of its stages."""
    return Plan(*config.load(paths or [config.DEFAULT_CONFIG], tasks.catalog(), overrides), lenient)
