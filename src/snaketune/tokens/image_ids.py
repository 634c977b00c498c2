"""Ids for the tokens of images, by which sequences tell images apart.

To a model, every token of every image has the same id. Here an image's first token has an id of that image's own, and
its others have `IMAGE`. So two sequences part at the first token of different images, in any prefix tree and KV cache.
The ids come from the images' hashes, and hold within one process. The model is given its own id in their place.
"""

from collections.abc import Iterable, Sequence

import numpy as np

IMAGE = 1 << 30
"""No vocabulary reaches this. The ids of first tokens lie between it and its double."""
AROUND = 8
"""Tokens on each side of an image in a trial, which hold the marks that open and close it."""

Ids = Sequence[int] | np.ndarray

_names: dict[int, str] = {}


def id_of(name: str) -> int:
    """Return the id of an image's first token. Of two images with one hash's start, the later takes the next free."""
    number = int(name[:16], 16)
    while _names.setdefault(found := IMAGE + 1 + number % (IMAGE - 1), name) != name:
        number += 1
    return found


def forget() -> None:
    """Free the ids, once no sequence has them."""
    _names.clear()


def has_any(ids: Ids) -> bool:
    return len(ids) > 0 and bool((ids.max() if isinstance(ids, np.ndarray) else max(ids)) >= IMAGE)


def names_in(ids: Ids) -> list[str]:
    """List the images in order, each as often as it occurs."""
    ids = np.asarray(ids)
    return [_names[each] for each in ids[ids > IMAGE].tolist()]


def marked(ids: list[int], token: int, images: Iterable[tuple[str, int]]) -> list[int]:
    """Give the model's image `token` our ids. `images` has each image's name and its number of tokens."""
    own = (each for name, count in images for each in [id_of(name)] + [IMAGE] * (count - 1))
    return [next(own) if each == token else each for each in ids]


def text_of(ids: Ids) -> list[int]:
    """Leave out the tokens of images."""
    return [int(each) for each in ids if each < IMAGE]


def for_key(ids: Ids) -> list[int | str]:
    """Spell a sequence so that it is the same in any process."""
    return [_names[each] if each > IMAGE else each for each in map(int, ids)]


def first_image(ids: Ids) -> list[int]:
    """Return the first image whole, with a few tokens of the text on each side."""
    ids = np.asarray(ids)
    start, *later = np.flatnonzero(ids > IMAGE).tolist()
    own = ids[: later[0] if later else None]
    return own[max(0, start - AROUND) : np.flatnonzero(own >= IMAGE)[-1] + 1 + AROUND].tolist()
