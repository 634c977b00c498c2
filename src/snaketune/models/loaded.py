"""A model together with what the probe found out about it."""

from dataclasses import dataclass

from snaketune.config.images import ImageParts
from snaketune.models import output_layers
from snaketune.models.image_parts import ImageModules
from snaketune.models.probe import ProbeResult
from snaketune.models.types import LanguageModel, unwrapped
from snaketune.tokens.image_processor import ProcessorFiles


@dataclass(frozen=True)
class Sight:
    """How a model reads images."""

    processor: ProcessorFiles | None = None
    modules: ImageModules = ImageModules()
    changing: ImageParts = "none"
    """What may differ from step to step, or from model to model on one base."""


@dataclass(frozen=True)
class LoadedModel:
    """A model and its probe result. Without a `probe`, text is taken to reach every layer."""

    model: LanguageModel
    probe: ProbeResult = ProbeResult()
    sight: Sight = Sight()

    @property
    def output_head(self) -> output_layers.OutputHead:
        """What the model does to its logits: as measured, or else as its config states."""
        return self.probe.output_head or output_layers.stated(self.model.config)

    def freeze_unreached(self) -> None:
        """Freeze the weights that text never reaches, and any adapter's weights on them."""
        for name, parameter in unwrapped(self.model).named_parameters():
            if self.probe.misses(name):
                parameter.requires_grad_(False)
