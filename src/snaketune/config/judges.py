"""The `judges:` section."""

from typing import Self

from pydantic import Field, model_validator

from snaketune.config.section import Number, Positive, Section, reject


class Judge(Section):
    model: str
    """The model of this config that gives the verdicts, local or an endpoint."""
    rubric: str = Field(min_length=1)
    """What to judge a reply by."""
    scale: tuple[Number, Number] = (1, 5)
    """The worst and the best verdict."""
    reference: bool = False
    """Show the judge the row's own reply too."""
    images: bool = True
    """Show the judge the row's images. `false` for one that reads text alone."""
    labels: str | None = None
    """A column that rates each row's own reply on this scale. An eval reports how often the judge agrees with it."""
    max_new_tokens: Positive = 256
    """The longest verdict, its reasons included."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.scale[0] >= self.scale[1]:
            reject([(("scale",), "should be the lowest verdict and then the highest, as in [1, 5].")])
        return self
