"""A model's `images:`."""

from typing import Literal

from snaketune.config.section import Positive, Section

ImageParts = Literal["none", "projector", "all"]


class Images(Section):
    max_tokens: Positive | None = None
    """The most tokens for one image; a larger one is scaled down. Default: the parent's, or the base's processor's."""
    train: ImageParts = "none"
    """What trains beside the language model: the `projector`, or `all`, which is the vision encoder too."""
