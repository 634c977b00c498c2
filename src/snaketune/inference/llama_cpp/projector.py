"""The `mmproj` file, which holds a vision encoder and its projector for llama.cpp, and the options that go with it."""

from pathlib import Path
from typing import Any, NamedTuple

from snaketune.system.files import read_json
from snaketune.tokens.image_limits import OWN, WHOLE

FILE = "mmproj.gguf"
"""In a GGUF stage's result."""


class Projector(NamedTuple):
    file: Path
    sizing: list[str]
    """llama-server's options for an image's size, where the file does not hold it."""

    @property
    def options(self) -> list[str]:
        return ["--mmproj", str(self.file), *self.sizing]


def name_in_release(release: str) -> str:
    return f"mmproj-{release}.gguf"


def beside(model: Path) -> Projector | None:
    """Find the projector of a release's `NAME-TYPE.gguf`."""
    file = model.with_name(name_in_release(model.stem.rpartition("-")[0]))
    return Projector(file, sizing(model.parent)) if file.is_file() else None


def sizing(folder: Path) -> list[str]:
    """Return the options that bound an image's tokens as the processor in this folder does."""
    whole, own = (read_json(folder / name) if (folder / name).is_file() else dict[str, Any]() for name in (WHOLE, OWN))
    saved = whole | own | whole.get("image_processor", {})
    size, patch = saved.get("size") or {}, saved.get("patch_size")
    if most := saved.get("max_soft_tokens"):
        bounds = [min(most, 252), most]  # llama.cpp's own least, which must not exceed the most
    elif "merge_size" in saved and "longest_edge" in size:  # which are areas here
        token = (patch * saved["merge_size"]) ** 2
        bounds = [max(1, size[edge] // token) for edge in ("shortest_edge", "longest_edge")]
    elif "spatial_merge_size" in saved and "longest_edge" in size:
        bounds = [1, (size["longest_edge"] // (whole["patch_size"] * saved["spatial_merge_size"])) ** 2]
    else:
        return []
    return ["--image-min-tokens", str(bounds[0]), "--image-max-tokens", str(bounds[1])]
