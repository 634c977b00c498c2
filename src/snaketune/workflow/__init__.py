"""Joins the stages to the work that they do, and to the engines that schedule them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from snaketune import config, tasks
from snaketune.stages.plan import Plan


def bundled() -> Path:
    """The folder with Snakefile, rules, scripts, config and profiles: in the wheel, or the checkout itself."""
    package = Path(__file__).resolve().parents[1]
    return package / "bundled" if (package / "bundled").is_dir() else package.parents[1]


def snakefile() -> str:
    return str(bundled() / "Snakefile")


def plan(paths: Sequence[Path] = (), overrides: dict[str, Any] | None = None) -> Plan:
    return Plan(*config.load(paths or [config.DEFAULT_CONFIG], tasks.catalog(), overrides))
