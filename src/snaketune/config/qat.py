"""A model's `qat:`."""

from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from snaketune.config.section import Count, Positive, Section, reject

GROUP_SIZES = {"q4_0": 32, "w4a8": 32, "mxfp4": 32, "nvfp4": 16}


class Qat(Section):
    format: Literal["q4_0", "w4a8", "mxfp4", "nvfp4"]
    """What the model will be quantized to."""
    group_size: Positive | None = None
    """For `w4a8`: the weights that share a scale. Default: 32."""
    after_steps: Count = 0
    """Steps that are trained without rounding first."""

    @field_validator("format", mode="before")
    @classmethod
    def _in_any_case(cls, name: Any) -> Any:
        return name.lower() if isinstance(name, str) else name

    @model_validator(mode="after")
    def _group_suits_format(self) -> Self:
        if self.format != "w4a8" and self.group != GROUP_SIZES[self.format]:
            reject([(("group_size",), f"is always {GROUP_SIZES[self.format]} in {self.format}. Remove it.")])
        return self

    @property
    def group(self) -> int:
        return self.group_size or GROUP_SIZES[self.format]
