"""Joins the stages to the engines that schedule them. A Snakefile takes `snakefile` and `result` from here."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from snaketune import config, tasks
from snaketune.build.plan import Plan


def bundled() -> Path:
    """The folder with Snakefile, rules, scripts, config and profiles: in the wheel, or the checkout itself."""
    package = Path(__file__).resolve().parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parents[1]


def snakefile() -> str:
    return str(bundled() / "Snakefile")


def result(stage: str) -> Callable[[Any], str]:
    """An input for a rule: the stage's folder, once it is current. It may hold wildcards, as in `models/{name}`."""

    def folder(wildcards: Any) -> str:
        from snaketune.workflow.driver import Driver

        return Driver.latest().folder(stage.format(**wildcards))

    return folder


def plan(paths: Sequence[Path] = (), overrides: dict[str, Any] | None = None, lenient: bool = False) -> Plan:
    return Plan(*config.load(paths or [config.DEFAULT_CONFIG], tasks.catalog(), overrides), lenient)
