"""The settings by which an image processor keeps to a number of tokens. Families limit them in a few ways."""

import math
from typing import Any

WHOLE, OWN = "processor_config.json", "preprocessor_config.json"
"""The image processor's settings lie inside the first, or in the second."""
SOFT_TOKENS = (70, 140, 280, 560, 1120)
"""The numbers that Gemma 4 takes."""


def settings_for(processor: Any, most: int) -> dict[str, Any]:
    """Return the changes to a processor's image processor that give an image `most` tokens at most, or its fewest.

    None raises a limit.
    """
    own = processor.image_processor
    size = {name: value for name, value in dict(getattr(own, "size", None) or {}).items() if value}
    if soft := getattr(own, "max_soft_tokens", None):
        fitting = min(soft, max((each for each in SOFT_TOKENS if each <= most), default=SOFT_TOKENS[0]))
        return {"max_soft_tokens": fitting}
    if tile := getattr(own, "max_image_size", None):  # a square of tiles, and the whole image once more
        across = math.isqrt(max(1, most // processor.image_seq_len - 1))
        edge = min(size["longest_edge"], across * tile["longest_edge"])
        return {"size": {"longest_edge": edge}} | ({} if across > 1 else {"do_image_splitting": False})
    if hasattr(own, "merge_size") and size.keys() == {"shortest_edge", "longest_edge"}:  # which are areas here
        area = min(size["longest_edge"], most * (own.patch_size * own.merge_size) ** 2)
        least = min(size["shortest_edge"], area // 4)  # an image that is scaled up is rounded up too
        return {"size": {"shortest_edge": least, "longest_edge": area}, "min_pixels": least, "max_pixels": area}
    if hasattr(processor, "spatial_merge_size") and size.keys() == {"longest_edge"}:
        edge = math.isqrt(most) * processor.patch_size * processor.spatial_merge_size
        return {"size": {"longest_edge": min(size["longest_edge"], edge)}}
    if (tiles := getattr(own, "max_patches", None)) and (each := getattr(processor, "image_seq_length", None)):
        return {"max_patches": min(tiles, max(1, most // each - 1))}
    return {}
