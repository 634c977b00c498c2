"""Tells whether writing a file would change something that a workspace reads or has made."""

import os
from collections.abc import Iterable
from pathlib import Path

from snaketune.build.plan import Plan
from snaketune.config import inputs
from snaketune.system.files import RESULTS


def same_file(path: Path, others: Iterable[str | Path]) -> bool:
    """Return whether a file is one of the others, by any link or spelling."""
    there = (os.path.expanduser(other) for other in others if os.path.isfile(os.path.expanduser(other)))  # noqa: PTH111, PTH113
    return path.is_file() and any(map(path.samefile, there))


def reaches(text: str, path: Path) -> bool:
    """Return whether a file, folder or glob names the path, or would once that exists."""
    named = os.path.realpath(os.path.expanduser(text))  # noqa: PTH111 - Path raises for an unknown ~user
    if RESULTS.resolve().is_relative_to(named):  # the workspace as a whole is no input
        return False
    return inputs.covers(text, path) or inputs.covers(named, path.resolve())


def use_of(plan: Plan, path: Path) -> str:
    """Say what the workspace has at this path, or return the empty text."""
    if same_file(path, plan.document.texts):
        return "is the config"
    for stage in plan.stages.values():
        if path.resolve().is_relative_to(stage.result.resolve()):
            return f"lies in the result of {stage.id}"
        for text, files in plan.verdicts[stage.id].identity.paths.items():
            if reaches(text, path) or same_file(path, files):
                return f"is an input of {stage.id}, as '{text}'"
    named = (text for text in inputs.option_texts(plan.document.values) if same_file(path, [text]))
    return next((f"is named in the config, as '{text}'" for text in named), "")
