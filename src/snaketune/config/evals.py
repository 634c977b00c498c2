"""The `evals:` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from snaketune.config.playing import Playing
from snaketune.config.resources import GpuResources
from snaketune.config.rewards import DEFAULT_TIMEOUT
from snaketune.config.section import Free, Names, Number, Positive, Section, reject

ROLES = ("proposer", "verifier", "large")
BENCHMARK_OPTIONS = ("include_path", "num_fewshot", "apply_chat_template", "batch_size", "confirm_run_unsafe_code")

Turns = Literal["last", "all"] | None


class EarlyStopping(Section):
    metric: str = "loss"
    """The method's own `loss`, or any metric that an eval can have."""
    patience: Positive = 3
    """Checks in a row without a better value, after which training stops."""
    every: Positive | None = None
    """Steps between checks. Default: as `train.eval_strategy` says, or a tenth of the run, and an epoch at most."""
    min_delta: Number = Field(default=0, ge=0)
    """How much better a value must be to count."""
    lower_is_better: bool = False
    """For a metric of your own that counts faults."""
    limit: Positive | None = None
    """As for an eval."""
    turns: Turns = None
    """As for an eval."""
    max_new_tokens: Positive | None = None
    """As for an eval."""
    options: dict[str, Free] = {}
    """As for an eval."""
    timeout: Number = Field(default=DEFAULT_TIMEOUT, gt=0)
    """As for an eval."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        unused = self.changed("limit", "turns", "max_new_tokens", "options", "timeout") if self.metric == "loss" else {}
        reject([((key,), "has no effect on `loss`, which covers every validation row. Remove it.") for key in unused])
        return self

    def as_eval(self, data: str) -> "Eval":
        shared = self.model_dump(include={"limit", "turns", "max_new_tokens", "options", "timeout"})
        return Eval(data=data, metrics=[self.metric], lower_is_better=[self.metric] * self.lower_is_better, **shared)


class Cascade(Section):
    proposer: str
    """The small model, which guesses first."""
    verifier: str | None = None
    """The model that accepts or rejects each guess. Without one, the proposer's own probability decides."""
    large: str
    """The model that answers after a rejection."""
    costs: dict[Literal["proposer", "verifier", "large"], Annotated[Number, Field(ge=0)]] = {}
    """The cost of one call of each of its models. Default: its parameters times the tokens that it reads."""
    verify_below: Number | None = Field(default=None, gt=0, le=1)
    """A guess stands unverified if the proposer gives it at least this probability. Default: all are verified."""

    @property
    def roles(self) -> list[str]:
        return [role for role in ROLES if getattr(self, role)]

    @model_validator(mode="after")
    def _all_costs_or_none(self) -> Self:
        if self.costs and (self.costs.keys() != set(self.roles) or not self.costs["large"]):
            reject([(("costs",), f"give all of {', '.join(self.roles[:-1])} and large, the last above 0; or none.")])
        if self.verify_below and not self.verifier:
            reject([(("verify_below",), "there is no `verifier`. Add one, or remove this.")])
        return self


class Eval(Playing):
    data: str | None = None
    """The dataset whose held-out rows are scored."""
    split: Literal["test", "validation"] = "test"
    """Which of them. A gate reads test rows only."""
    turns: Turns = None
    """Which replies of a conversation are scored. Default: all for a metric of calls, and else the last."""
    benchmarks: Names = []
    """Tasks of lm-evaluation-harness, in place of `data` and `metrics`."""
    models: Names = []
    """The models to score: of this config, on the Hub, or in a folder. Default: all that its metrics apply to."""
    metrics: Names = Field(default=["loss"], min_length=1)
    """What to measure: built-in metrics, and anything that can be a reward."""
    by: Names = []
    """Columns of the rows. Every metric is also given for each of a column's values, of which there may be 50."""
    lower_is_better: Names = []
    """Those of your own metrics, or a benchmark's, that count faults."""
    limit: Positive | None = None
    """Score a seeded sample of this many rows."""
    max_new_tokens: Positive | None = None
    """The longest reply to generate. Default: 8 times the row's reference, 64 to 1,024; with turns or none, 256."""
    options: dict[str, Free] = {}
    """Settings of the metrics."""
    timeout: Number = Field(default=DEFAULT_TIMEOUT, gt=0)
    """Seconds that one call of a metric may take."""
    cascade: Cascade | None = None
    """Also draws a cascade's accuracy against its cost."""
    resources: GpuResources | None = None
    """Default: those of the model, with one GPU at most."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if not self.data and not self.benchmarks:
            reject([(("data",), "is required, unless the eval has `benchmarks`. Add it.")])
        if self.benchmarks:
            others = self.changed("data", "split", "turns", "metrics", "by", "max_new_tokens", "timeout", "cascade")
            others |= self.playing
            reject([((key,), "does not go with `benchmarks`. Move it to an eval of its own.") for key in others])
        if self.cascade and not self.cascade_metric:
            reject([(("metrics",), "a cascade needs label_accuracy or exact_match. Add one.")])
        return self

    @property
    def records_probabilities(self) -> bool:
        return bool(self.cascade and (self.cascade.verify_below or not self.cascade.verifier))

    @property
    def cascade_metric(self) -> str:
        return next((metric for metric in ("label_accuracy", "exact_match") if metric in self.metrics), "")
