"""The memory that a vision encoder's activations take, from its config. It is a rough estimate."""

from typing import Any, NamedTuple

KEPT_WIDTHS = 12
"""Of the hidden size, that a layer keeps for a patch: norms in fp32, queries, keys, values and outputs."""


class VisionSize(NamedTuple):
    layers: int = 0
    values: int = 0
    """That one layer holds for one of the language model's tokens, which stands for several patches."""
    parameters: int = 0

    def bytes(self, tokens: int, itemsize: int, trains: bool, checkpointing: bool) -> float:
        """Estimate it for images of so many tokens. A frozen encoder holds one layer at a time."""
        layers = 1 if not trains else 2 + self.layers / KEPT_WIDTHS if checkpointing else self.layers + 1
        return tokens * self.values * itemsize * layers


def measure(config: Any, parameters: int) -> VisionSize:
    """Read the encoder's shape off a whole model's config."""
    if (own := getattr(config, "vision_config", None)) is None:
        return VisionSize(parameters=parameters)

    def first(*names: str, otherwise: int) -> int:
        found = (getattr(part, name, None) for name in names for part in (own, config))
        return next((each for each in found if isinstance(each, int) and each), otherwise)

    hidden = first("embed_dim", "hidden_size", otherwise=1024)
    patches = first("spatial_merge_size", "scale_factor", "pooling_kernel_size", otherwise=1) ** 2
    if tokens := first("mm_tokens_per_image", otherwise=0):
        patches = (own.image_size // own.patch_size) ** 2 // tokens
    values = patches * (KEPT_WIDTHS * hidden + 2 * first("intermediate_size", otherwise=4 * hidden))
    return VisionSize(first("depth", "num_hidden_layers", otherwise=24), values, parameters)
