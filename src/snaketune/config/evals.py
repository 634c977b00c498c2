"""The `evals:` section."""

from typing import Any

from pydantic import Field

from snaketune.config.resources import GpuResources
from snaketune.config.section import Names, Positive, Section


class Eval(Section):
    data: str
    """The dataset whose test rows are scored."""
    models: Names = []
    """The models to score. Default: all."""
    metrics: Names = Field(default=["loss"], min_length=1)
    """What to measure."""
    limit: Positive | None = None
    """Score a seeded sample of this many rows."""
    max_new_tokens: Positive | None = None
    """The longest reply to generate. Default: twice the longest reference reply, and at least 64."""
    options: dict[str, Any] = {}
    """Settings of the metrics."""
    resources: GpuResources | None = None
    """Default: those of the model, with one card at most."""
