"""The `models:` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from snaketune.config import training
from snaketune.config.resources import GpuResources
from snaketune.config.section import Number, Positive, Section, reject

# Names of chat templates, and TRL's copy of each.
TEMPLATES = {"qwen": "qwen2_5", "qwen3": "qwen3", "llama3": "llama3", "llama3.1": "llama3_1", "llama3.2": "llama3_2"}
PLAIN_TEMPLATE = "plain"


def default_group_size(rows_per_step: int) -> int:
    """Four related rows, while a step still holds four groups. docs/performance.md has the measurements."""
    return max(1, min(4, rows_per_step // 4))


class Model(Section):
    base: str | None = None
    """The model to start from: a Hub `NAME[@REV]`, or a folder."""
    parent: str | None = None
    """A model of this config to continue, in place of `base`."""
    method: Literal["sft"] = "sft"
    """How to train."""
    data: dict[str, Annotated[Number, Field(gt=0)] | None] = Field(min_length=1)
    """A dataset; a list of them, each row once an epoch; or `{name: weight}` for their shares of an epoch."""
    lora: dict[str, Any] | None = None
    """PEFT's `LoraConfig` settings; all linear layers by default. Leave out for full fine-tuning."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen weights in 4 bits (QLoRA)."""
    train: dict[str, Any] = {}
    """TRL's `SFTConfig` settings."""
    template: str | None = None
    """A chat template: `qwen`, `qwen3`, `llama3`, `llama3.1`, `llama3.2`, `plain` or a file. Default: the start's."""
    template_options: dict[Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")], bool | int | str] = {}
    """Variables of the template, such as `enable_thinking`. They are saved with it."""
    train_on: Literal["replies", "last", "all"] = "replies"
    """Which tokens get a loss: every reply, the last reply, or everything."""
    max_too_long: Number = Field(default=0.5, ge=0, le=1)
    """The share of rows that may be left out for not fitting `train.max_length`."""
    share_prefixes: bool = True
    """Compute each shared prefix once. `false` gives padded batches and a plain shuffle."""
    group_size: Positive | None = None
    """Related rows kept together in a step. Default: 4, and at most a quarter of the step. 1 is a plain shuffle."""
    tokens_per_pass: Positive | None = None
    """Tokens in memory at once, unless a row is longer. Default: from the memory estimate."""
    save_minutes: Number = Field(default=15, gt=0)
    """The longest time between two checkpoints."""
    trust_remote_code: bool = False
    """Allow the base's own Python code to run."""
    resources: GpuResources = GpuResources()
    """For training."""

    @field_validator("data", mode="before")
    @classmethod
    def _by_name(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return data
        weights: dict[str, Any] = {}
        for item in data if isinstance(data, list) else [data]:
            if not isinstance(item, dict):
                item = {str(item): None}
            elif label := next((key for key in ("name", "dataset") if key in item and set(item) <= {key, "weight"}), 0):
                item = {str(item[label]): item.get("weight")}
            if weights.keys() & item.keys():
                raise ValueError("names a dataset twice. To see it more often, give weights: {name: weight}.")
            weights |= item
        return weights

    @field_validator("data")
    @classmethod
    def _all_weighted_or_none(cls, data: dict[str, float | None]) -> dict[str, float | None]:
        if len({weight is None for weight in data.values()}) > 1:
            raise ValueError("give every dataset a weight, or none.")
        return dict(sorted(data.items())) if len(data) > 1 else dict.fromkeys(data)

    @field_validator("lora", mode="before")
    @classmethod
    def _switch(cls, lora: Any) -> Any:
        return ({} if lora else None) if isinstance(lora, bool) else lora

    @field_validator("lora")
    @classmethod
    def _peft_names(cls, lora: dict[str, Any] | None) -> dict[str, Any] | None:
        return None if lora is None else training.check_lora(lora)

    @field_validator("train")
    @classmethod
    def _trl_names(cls, train: dict[str, Any]) -> dict[str, Any]:
        return training.check_train(train)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.base is None) == (self.parent is None):
            reject([((), "needs either `base` (a Hub name or a folder) or `parent` (a model here), and not both.")])
        for name in ("group_size", "tokens_per_pass"):
            if not self.share_prefixes and getattr(self, name):
                reject([((name,), "has no effect with `share_prefixes: false`. Remove one of the two.")])
        if self.group_size and self.group_size > self.rows_per_step:
            reject([(("group_size",), f"is more than the {self.rows_per_step} rows of a step. Lower it.")])
        return self

    def setting(self, name: str) -> Any:
        """A `train:` setting, or its default."""
        return self.train.get(name, training.default(name))

    @property
    def rows_per_step(self) -> int:
        """The same for any number of cards, so that resources never change what is learnt."""
        return int(self.setting("per_device_train_batch_size") * self.setting("gradient_accumulation_steps"))

    @property
    def rows_per_group(self) -> int:
        return (self.group_size or default_group_size(self.rows_per_step)) if self.share_prefixes else 1

    @property
    def template_file(self) -> str | None:
        return None if self.template in (*TEMPLATES, PLAIN_TEMPLATE) else self.template
