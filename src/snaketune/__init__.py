"""The build system for fine-tuned language models."""

from typing import Any

from snaketune.errors import UserError

__all__ = ["UserError", "Workspace"]


def __getattr__(name: str) -> Any:
    """On first use, so that a process which needs one small module does not load the planner."""
    if name != "Workspace":
        raise AttributeError(f"module 'snaketune' has no attribute {name!r}")
    from snaketune.workspace import Workspace

    return Workspace
