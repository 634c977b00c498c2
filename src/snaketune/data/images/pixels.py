"""Decodes an image's bytes, through Pillow, to what a viewer would show."""

from __future__ import annotations

import base64
import io
import warnings
from typing import TYPE_CHECKING

from snaketune.errors import BadRow, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
ENDINGS = {"JPEG": "jpg", "MPO": "jpg", "TIFF": "tif"}
"""MPO is a camera's JPEG, with a preview or a depth map behind the photo."""


def opened(data: bytes) -> Image:
    """Read an image's header. It raises `BadRow` for one that is not to be decoded."""
    from PIL import Image

    too_large = BadRow(f"the image has more than {MAX_PIXELS:,} pixels", detail="scale it down")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
            frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    except Image.DecompressionBombError:
        raise too_large from None
    except Exception:  # a broken header can raise anything
        raise BadRow("the image cannot be read", detail=f"it is none of {', '.join(FORMATS)}") from None
    if image.width * image.height > MAX_PIXELS:
        raise too_large
    if frames > 1:
        raise BadRow("the image has several frames or pages", detail="save each that is meant as an image of its own")
    if image.mode in ("I", "F"):
        raise BadRow("the image has 32-bit values, of no known range", detail="save it with 8 or 16 bits")
    return image


def decoded(data: bytes) -> Image:
    """Return the image upright and in RGB, on white where it is transparent."""
    import numpy as np
    from PIL import Image, ImageOps

    image = opened(data)
    try:
        with warnings.catch_warnings(action="ignore"):
            image = ImageOps.exif_transpose(image)
    except Exception as error:
        raise BadRow("the image cannot be read", detail=first_line(error)) from None
    if image.mode.startswith("I;16"):  # `convert` would make all above 255 white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def ending(data: bytes) -> str:
    """Return the usual ending of a file with these bytes."""
    kind = str(opened(data).format)
    return ENDINGS.get(kind, kind.lower())


def size(data: bytes) -> tuple[int, int]:
    """Return the width and height that `decoded` gives."""
    image = opened(data)
    return image.size if _is_upright(image) else decoded(data).size


def as_data_uri(data: bytes) -> str:
    """Spell an image for a server. One that a server might decode otherwise than `decoded` does becomes a PNG."""
    image = opened(data)
    is_plain = image.mode in ("RGB", "L") and not image.has_transparency_data and _is_upright(image)
    if image.format in ("JPEG", "PNG") and is_plain:
        return _uri(str(image.format), data)
    return _saved(decoded(data), "PNG")


def thumbnail(data: bytes, side: int) -> str:
    """Return a small JPEG of an image, as a data URI."""
    (image := decoded(data)).thumbnail((side, side))
    return _saved(image, "JPEG")


def _is_upright(image: Image) -> bool:
    from PIL import ExifTags

    return image.getexif().get(ExifTags.Base.Orientation, 1) == 1


def _saved(image: Image, kind: str) -> str:
    image.info.clear()
    image.save(file := io.BytesIO(), kind)
    return _uri(kind, file.getvalue())


def _uri(kind: str, data: bytes) -> str:
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"
