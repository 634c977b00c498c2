"""The `releases:` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from snaketune.config.resources import Resources
from snaketune.config.section import Free, Names, Number, Positive, Section, listed, reject
from snaketune.errors import nearest

REPO_PART = r"(?!.*(--|\.\.))\w([\w.-]{0,94}\w)?"
GGUF_TYPES = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "IQ3_M", "IQ3_S", "Q2_K"),
)
"""Those that need no importance matrix."""
PREVIOUS = "previous"
"""As a gate's `against`, it is written out as `previous/RELEASE`, which no model can be called."""


class Gate(Section):
    eval: str
    """The eval to read."""
    metric: str
    """One of its metrics."""
    min: Number | None = None
    """The lowest value that passes."""
    max: Number | None = None
    """The highest value that passes."""
    max_regression: Number | None = None
    """How much worse than the model's start it may be, in the metric's own units. Below 0 it must be better."""
    against: str | None = None
    """A model to compare with in place of the start, on the same rows; or `previous`, this release's last version."""
    where: dict[str, Free] = {}
    """`{COLUMN: VALUE}`: it reads only that slice of the eval's rows."""
    min_rows: Positive = 10
    """The fewest scored rows that it may rest on. With `split.group_by`, a group counts as one."""
    allow_trivial: bool = False
    """Let a model pass that is no better than a reply which needs no model."""

    @property
    def previous_of(self) -> str | None:
        """The release whose previous version it is held against, if any."""
        word, _, release = (self.against or "").partition("/")
        return release if release and word == PREVIOUS else None

    @property
    def rival(self) -> str | None:
        """Its `against`, as users write it."""
        return PREVIOUS if self.previous_of else self.against

    @model_validator(mode="after")
    def _can_fail_and_pass(self) -> Self:
        if self.min is None and self.max is None and self.max_regression is None:
            reject([((), "needs `min`, `max` or `max_regression`, or it could never fail.")])
        if self.against and self.max_regression is None:
            reject([(("against",), "needs `max_regression`: how much worse than that model it may be. Add it.")])
        if len(self.where) > 1:
            reject([(("where",), "takes one column. For rows that agree in two, add a column that joins them.")])
        if self.min is not None and self.max is not None and self.min > self.max:
            reject([(("min",), "is above `max`, so no model could pass. Swap them.")])
        return self


class Best(Section):
    eval: str
    """The eval that compares the models."""
    metric: str
    """One of its metrics. The best value on the validation rows wins; of equal ones, the first."""


class Hub(Section):
    repo: str
    """`OWNER/NAME` of the model repo to push to."""
    private: bool = True
    """A repo that already exists must agree."""
    message: str | None = Field(default=None, min_length=1)
    """The commit's message. Default: the release's name."""
    tag: str | None = Field(default=None, pattern=r"^\w([\w.-]*\w)?$")
    """The commit's tag. Default: `snaketune-` and the start of its hash."""

    @field_validator("repo")
    @classmethod
    def _names_a_repo(cls, repo: str) -> str:
        if not re.fullmatch(f"{REPO_PART}/{REPO_PART}", repo, re.ASCII):
            raise ValueError(f"'{repo}' is not a repo's name. Write OWNER/NAME, in letters, digits, '-', '_' and '.'.")
        return repo


class Release(Section):
    model: Names = Field(min_length=1)
    """The model to export; with `best`, a sweep or a list of models."""
    best: Best | None = None
    """Takes the best of several models."""
    require: Annotated[list[Gate], BeforeValidator(listed)] = []
    """Gates. If one fails, the release is withheld."""
    adapter: bool = False
    """Export the LoRA adapter alone, not merged weights."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """Of the exported weights. Default: the base's, or float32 with `qat` or if that would change the scores."""
    gguf: Names = []
    """Types of GGUF file, such as `Q8_0` and `Q4_K_M`. Each is scored under llama.cpp, and gated by itself."""
    hub: Hub | None = None
    """Where to push it. Leave out for a local release only."""
    resources: Resources = Resources()
    """For merging and checking, which run on the CPU."""

    @property
    def keeps_history(self) -> bool:
        return any(gate.previous_of for gate in self.require)

    @field_validator("hub", mode="before")
    @classmethod
    def _repo_alone(cls, hub: Any) -> Any:
        return {"repo": hub} if isinstance(hub, str) else hub

    @field_validator("gguf")
    @classmethod
    def _known_types(cls, given: list[str]) -> list[str]:
        kinds = [kind.strip().upper() for kind in given]
        unknown = [(at, kind) for at, kind in enumerate(kinds) if kind not in GGUF_TYPES]
        reject([((at,), f"'{kind}' is no type of GGUF file. {nearest(kind, GGUF_TYPES)}") for at, kind in unknown])
        return list(dict.fromkeys(kinds))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.adapter and self.gguf:
            reject([(("gguf",), "holds merged weights, and `adapter: true` has none. Make it a release of its own.")])
        if len(self.model) > 1 and not self.best:
            reject([(("model",), f"names {len(self.model)} models. Name one, or add `best: {{eval: E, metric: M}}`.")])
        if self.adapter and self.dtype:
            reject([(("dtype",), "applies to merged weights, not to `adapter: true`. Remove one of the two.")])
        return self
