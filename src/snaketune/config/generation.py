"""A dataset's `generate:`."""

from typing import Literal, Self

from pydantic import Field, model_validator

from snaketune.config.playing import Playing
from snaketune.config.resources import GpuResources
from snaketune.config.rewards import Rewards
from snaketune.config.section import Number, Positive, reject


class Generate(Playing):
    model: str
    """The model of this config that writes the replies, local or an endpoint."""
    prompts: str
    """A dataset. Its training rows are asked, and its held-out rows pass through unchanged."""
    limit: Positive | None = None
    """Ask a seeded sample of this many prompts."""
    samples: Positive = Field(default=1, le=1000)
    """Replies to each prompt."""
    temperature: Number = Field(default=0.8, ge=0)
    """0 is greedy."""
    top_p: Number = Field(default=1, gt=0, le=1)
    """Draw among the likeliest tokens that hold this much of the probability."""
    max_new_tokens: Positive = 512
    """The longest reply. One that is cut off is counted, and not kept."""
    scores: Rewards = []
    """As a model's `rewards`. A reply's score is their weighted sum."""
    min_score: Number | None = None
    """The lowest score of a reply that is kept, chosen or labelled true."""
    keep: Literal["all", "best", "pairs", "labels"] = "all"
    """Every reply; each prompt's best; its best against its worst, for DPO; or every reply with a label, for KTO."""
    resources: GpuResources | None = None
    """Default: those of the model, with one GPU at most; none for an endpoint."""

    @model_validator(mode="after")
    def _can_work(self) -> Self:
        if not any(score.weight for score in self.scores) and (self.keep != "all" or self.min_score is not None):
            reject([(("scores",), "are needed for `keep` and `min_score`. Add one, with a weight other than 0.")])
        if len({score.name for score in self.scores}) < len(self.scores):
            reject([(("scores",), "names a score twice. Remove one.")])
        if self.keep == "labels" and self.min_score is None:
            reject([(("min_score",), "is required for `keep: labels`, to tell true from false. Add it.")])
        if self.keep == "pairs" and self.samples < 2:
            reject([(("samples",), "`keep: pairs` needs 2 or more. Raise it.")])
        if not self.temperature and (self.samples > 1 or self.top_p < 1):
            reject([(("temperature",), "at 0 every sample is the same. Raise it, or remove `samples` and `top_p`.")])
        if self.resources and self.resources.processes > 1:
            key = "gpu" if self.resources.gpu > 1 else "nodes"
            reject([(("resources", key), "generating uses one GPU. Set 1, or remove this.")])
        return self
