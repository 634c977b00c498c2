"""A model's processor, as far as images go: the tokens that stand for one, and the tensors that its encoder takes."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from snaketune.data.images import files, pixels
from snaketune.errors import BadRow, UserError, first_line
from snaketune.system import hashes
from snaketune.system.files import read_json, write_json
from snaketune.tokens import image_ids, image_limits
from snaketune.tokens.image_limits import OWN, WHOLE
from snaketune.tokens.loading import cannot_load, load_tokenizer
from snaketune.upstream.transformers_processors import for_images_alone, processor_class

if TYPE_CHECKING:
    from PIL.Image import Image

NO_IMAGES = "the model reads no images"
SIDE = 224
"""Of the image in a trial of the processor."""


class Spelling(NamedTuple):
    """What the processor puts in place of an image."""

    text: str
    tokens: int
    """Of those, the ones that get the image's features."""


@dataclass(frozen=True)
class ProcessorFiles:
    """Where a processor comes from."""

    model: Path
    """A whole model's folder."""
    adapter: Path | None = None
    """Its own processor, if it has one, goes first."""
    max_tokens: int | None = None
    trust_remote_code: bool = False

    @property
    def folder(self) -> Path | None:
        folders = (each for each in (self.adapter, self.model) if each and (each / "tokenizer_config.json").is_file())
        return next((each for each in folders if (each / WHOLE).is_file() or (each / OWN).is_file()), None)


class ImageProcessor:
    """It loads nothing until the first image comes."""

    def __init__(self, source: ProcessorFiles) -> None:
        self.source, self.changes = source, dict[str, Any]()
        self.spelling = lru_cache(maxsize=1024)(self._spelling)
        """Gives an image's `Spelling`, by its name."""
        self._of_size = lru_cache(maxsize=4096)(self._of_size_anew)

    @cached_property
    def _config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.source.model, trust_remote_code=self.source.trust_remote_code)

    @property
    def exists(self) -> bool:
        return bool(self.source.folder) and getattr(self._config, "image_token_id", None) is not None

    @property
    def token_id(self) -> int:
        return self._config.image_token_id

    @cached_property
    def _processor(self) -> Any:
        if not self.exists:
            raise BadRow(NO_IMAGES, detail="use a base with a vision encoder and its processor's files")
        processor = self._load()
        if most := self.source.max_tokens:
            self.changes = image_limits.settings_for(processor, most)
            processor = self._load()
        return processor

    def _load(self) -> Any:
        import transformers

        folder = self.source.folder
        assert folder
        tokenizer = load_tokenizer(folder, self.source.trust_remote_code)
        try:
            named = next(filter(None, (each.get("processor_class") for each in self._saved().values())), "")
            kind = processor_class(named) or processor_class(
                transformers.PROCESSOR_MAPPING[type(self._config)].__name__
            )
            own = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False, **self.changes)
            return for_images_alone(kind, folder, own, tokenizer)
        except ImportError as error:
            lacking = " ".join(str(error).split()).partition(". ")[0]
            raise UserError(f"the image processor in {folder} lacks a package: {lacking}. Install it.") from None
        except Exception as error:
            raise cannot_load(f"the image processor in {folder}", error) from error

    def _saved(self) -> dict[str, dict[str, Any]]:
        folder = self.source.folder
        return {name: read_json(folder / name) for name in (WHOLE, OWN) if folder and (folder / name).is_file()}

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return str(self._processor.image_token)

    @property
    def chat_template(self) -> str | None:
        return own if isinstance(own := self._processor.chat_template, str) else None

    @cached_property
    def key(self) -> str:
        """A hash of all that decides an image's tensors."""
        own = self._processor.image_processor
        settings = {name: repr(getattr(own, name, None)) for name in own.valid_kwargs.__annotations__}
        merging = [getattr(self._processor, name, None) for name in ("patch_size", "spatial_merge_size")]
        return hashes.of_value([type(own).__name__, settings, merging])

    def save(self, out: Path) -> None:
        """Write the processor's files with the settings in use, in each place where a program may look for them."""
        self._of_size(1024, 1024)
        for name, saved in self._saved().items():
            if name == OWN:
                saved |= self.changes
            elif isinstance(saved.get("image_processor"), dict):
                saved["image_processor"] |= self.changes
            write_json(out / name, saved)

    def tensors(self, images: list[list[Image]]) -> dict[str, Any]:
        """Return what the processor makes of some rows' images, with ids for those images alone."""
        texts = [self.placeholder * len(each) for each in images]
        try:
            return dict(self._processor(text=texts, images=images, add_special_tokens=False, return_tensors="pt"))
        except ValueError as error:
            raise BadRow("the model's processor refuses the image", detail=first_line(error)) from None

    def _spelling(self, name: str) -> Spelling:
        return self._of_size(*pixels.size(files.read(name)))

    def _of_size_anew(self, width: int, height: int) -> Spelling:
        from PIL import Image

        ids = self.tensors([[Image.new("RGB", (width, height), "grey")]])["input_ids"][0].tolist()
        if not (tokens := ids.count(self.token_id)):
            raise UserError(f"{self.source.folder}: its processor gives an image no token. Use another base.")
        if tokens > (most := self.source.max_tokens or tokens):
            if width != height and self._of_size(1024, 1024):
                raise BadRow("the image is too narrow to fit `images.max_tokens`", detail=f"{width} by {height} pixels")
            raise UserError(f"images.max_tokens: the base gives an image {tokens:,} tokens, not {most:,}. Raise it.")
        return Spelling(self._processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False), tokens)

    @cached_property
    def _rewrites_text(self) -> bool:
        """Whether it does more to a prompt than to put each image's `Spelling` in its place, as Idefics2's does."""
        from PIL import Image

        asked, grey = "a {0}{0}b", Image.new("RGB", (SIDE, SIDE), "grey")
        own = self._processor(text=[asked.format(self.placeholder)], images=[[grey] * 2], add_special_tokens=False)
        spelt = asked.format(self._of_size(SIDE, SIDE).text)
        return list(map(int, own["input_ids"][0])) != self._processor.tokenizer.encode(spelt, add_special_tokens=False)

    def tokenized(self, text: str, names: list[str], encode: Callable[[str], list[int]]) -> list[int]:
        """Tokenize a rendered prompt that has these images, as the processor would, and give them their own ids."""
        spellings, pieces = list(map(self.spelling, names)), text.split(self.placeholder)
        if len(pieces) != len(names) + 1:
            detail = f"it writes {self.placeholder} {len(pieces) - 1} times for {len(names)}; set `template:`"
            raise BadRow("the chat template does not show each image once", detail=detail)
        if self._rewrites_text:
            raise UserError(f"{self.source.folder}: its processor rewrites the text round an image. Use another base.")
        ids = encode(pieces[0] + "".join(each.text + piece for each, piece in zip(spellings, pieces[1:], strict=True)))
        if ids.count(self.token_id) > sum(each.tokens for each in spellings):
            raise BadRow("the text spells out the token of images", detail="remove or respell it")
        return image_ids.marked(ids, self.token_id, zip(names, (each.tokens for each in spellings), strict=True))

    def marks(self, names: Iterable[str]) -> set[int]:
        """Return the tokens that the processor writes for these images. They are the base's, and no user's."""
        texts, tokenizer = {self.spelling(name).text for name in names}, self._processor.tokenizer
        return {each for text in texts for each in tokenizer.encode(text, add_special_tokens=False)}

    def as_text(self, ids: list[int], mark: str) -> str:
        """Decode a sequence, with `mark` in the place of each image and of the tokens that open and close it."""
        own = [self.token_id if each >= image_ids.IMAGE else each for each in ids]
        text = self._processor.tokenizer.decode(own, clean_up_tokenization_spaces=False)
        spellings = sorted({self.spelling(name).text for name in image_ids.names_in(ids)}, key=len, reverse=True)
        opens, closes = (re.escape(getattr(self._processor, f"vision_{end}_token", "")) for end in ("start", "end"))
        return re.sub(f"(?:{opens})?(?:{'|'.join(map(re.escape, spellings))})(?:{closes})?", lambda _: mark, text)
