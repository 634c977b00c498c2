"""transformers' undocumented ways of building a processor."""

import importlib
import inspect
import sys
from pathlib import Path
from typing import Any

PIXTRAL = "transformers.models.pixtral"


def processor_class(name: str) -> Any:
    """Return transformers' processor of this name, or None.

    Pixtral's, which Mistral 3 uses, asks for torchvision for one function that its Pillow twin has too.
    """
    import transformers

    if name != "PixtralProcessor" or transformers.utils.is_torchvision_available():
        return getattr(transformers, name, None)
    twin = importlib.import_module(f"{PIXTRAL}.image_processing_pil_pixtral")
    sys.modules[own := f"{PIXTRAL}.image_processing_pixtral"] = twin
    try:
        return importlib.import_module(f"{PIXTRAL}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[own]


def for_images_alone(kind: Any, folder: Path, image_processor: Any, tokenizer: Any) -> Any:
    """Build a processor without its parts for video and audio, which may need packages that images do not."""

    def check_argument_for_proper_class(self: Any, name: str, part: Any) -> Any:
        return None if part is None else kind.check_argument_for_proper_class(self, name, part)

    lenient = type(kind.__name__, (kind,), {"check_argument_for_proper_class": check_argument_for_proper_class})
    saved, taken = kind.get_processor_dict(folder)[0], inspect.signature(kind.__init__).parameters
    parts = dict.fromkeys(kind.get_attributes()) | {"image_processor": image_processor, "tokenizer": tokenizer}
    return lenient(**{name: value for name, value in saved.items() if name in taken} | parts)
