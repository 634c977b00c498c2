"""Which of a model's modules read images: its vision encoder, and the projector that follows it."""

import re
from typing import NamedTuple

from snaketune.config.images import ImageParts
from snaketune.models.probe import ProbeResult, within
from snaketune.models.types import LanguageModel

OF_OTHER_MEDIA = re.compile(r"audio|speech|talker|wav|mtp")
PROJECTOR = re.compile(r".*(projector|connector|merger|aligner|resampler).*|embed_vision|vision_(adapter|projection)")


class ImageModules(NamedTuple):
    """Names of modules, and of single weights."""

    whole: tuple[str, ...] = ()
    projector: tuple[str, ...] = ()
    """These lie in `whole`."""

    def trained(self, parts: ImageParts) -> tuple[str, ...]:
        return {"none": (), "projector": self.projector, "all": self.whole}[parts]


def find(model: LanguageModel, probe: ProbeResult) -> ImageModules:
    """Find them among what text does not reach, in a model that has no adapter."""
    whole = tuple(name for name in probe.unreached if not OF_OTHER_MEDIA.search(name))
    projector: list[str] = []
    for name, module in model.named_modules():
        named = PROJECTOR.fullmatch(name.rpartition(".")[2]) and any(True for _ in module.parameters())
        if named and within(name, whole) and not within(name, projector):
            projector.append(name)
    return ImageModules(whole, tuple(projector))
