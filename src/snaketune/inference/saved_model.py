"""Makes clients of a model's saved weights, behind the tokenizer and the template that it was trained with."""

from pathlib import Path
from typing import TYPE_CHECKING

from snaketune.data.images import content
from snaketune.hub import pins
from snaketune.inference.cache import ReplyCache
from snaketune.inference.decision import Decision
from snaketune.inference.local import LocalClient
from snaketune.inference.torch_model import TorchModel
from snaketune.models import hardware, loading
from snaketune.models.resolved import ResolvedModel
from snaketune.system import hashes
from snaketune.tokens import added, templates
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.image_processor import ImageProcessor
from snaketune.tokens.loading import context_length, load_tokenizer
from snaketune.tokens.replies import ReplyParser

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DECIDING = ("*.safetensors", "*.bin", "*.py", "config.json", "adapter_config.json")


def cached_client(
    model: ResolvedModel, trained: bool, features: list[str], weights: loading.Weights | None = None
) -> LocalClient:
    """Make the client that evals use. It cuts prompts as training did, and loads nothing until a reply is uncached.

    Without `trained`, it is the model's start. `weights`, such as a release's, take the place of its own.
    """
    weights = weights or weights_for(model, trained)
    reader = reader_for(model, trained, features, weights, model.spec.setting("max_length"))
    files = [_file_hashes(folder) for folder in (weights.folder, weights.adapter) if folder]
    identity, device = [files, weights.quantized, reader.stops], hardware.for_evaluation()
    cache = ReplyCache([*identity, device.device.type, str(device.dtype)])
    cache.take_over(identity)
    decision = Decision.read(model.calibration) if trained else None
    return LocalClient(TorchModel(weights), reader, context_for(weights), cache, decision=decision)


def uncached_client(model: ResolvedModel, features: list[str], weights: loading.Weights, on: TorchModel) -> LocalClient:
    """Make a client for `chat` and `serve`. It writes nothing to disk, and a prompt may fill the whole context."""
    reader = reader_for(model, bool(model.spec.data), features, weights)
    return LocalClient(on, reader, context_for(weights), decision=Decision.read(model.calibration))


def weights_for(model: ResolvedModel, trained: bool) -> loading.Weights:
    """Find the model's own weights, or without `trained` those that it starts from."""
    return loading.trained_weights(model) if trained else loading.starting_weights(model)


def context_for(weights: loading.Weights) -> int:
    """Return the most tokens that a prompt and its reply can have together."""
    return context_length(weights.folder) or 2**31


def reader_for(
    model: ResolvedModel, trained: bool, features: list[str], weights: loading.Weights, max_length: int | None = None
) -> ReplyParser:
    """Make the parser of the model's replies, with the encoder of its prompts."""
    tokenizer, reserved = tokenizer_for(model, trained, features), added.reserved_by(weights.folder)
    images = ImageProcessor(weights.processor_files)
    encoder = Encoder(tokenizer, max_length or context_for(weights), model.spec.train_on, reserved, images)
    return ReplyParser(encoder, loading.stops_of(weights))


def tokenizer_for(model: ResolvedModel, trained: bool, features: list[str]) -> "PreTrainedTokenizerBase":
    """Load the model's tokenizer, with a template that can show the rows' `features`.

    The model's start is given the template that the model chose, so both read the same prompts.
    """
    spec, saved = model.spec, model if trained else model.parent
    tokenizer = load_tokenizer(saved.folder if saved else pins.tokenizer_folder(model.base), model.trusts_code)
    if not trained:  # it has no embedding for a token that is really new, and reads that as its letters
        known = {token.content for token in tokenizer.added_tokens_decoder.values()}
        added.add(tokenizer, model.name, [token for token in spec.new_tokens if token in known], ())
    if content.FEATURE in features and not spec.template:
        templates.showing_images(tokenizer, ImageProcessor(model.processor_files()), [])
    if not trained and (not spec.parent or spec.template or spec.template_options):
        reasons = "reasoning" in features
        tokenizer.chat_template = templates.choose(tokenizer, spec.template, spec.template_options, reasons, [])
    tokenizer.chat_template = templates.covering(tokenizer, tokenizer.chat_template, features, [])
    return tokenizer


def _file_hashes(folder: Path) -> dict[str, str]:
    """Hash the files that decide a model's replies. The Hub's cache names each by its hash already."""
    files = {file.name: file.resolve() for pattern in DECIDING for file in folder.glob(pattern)}
    return {name: file.name if file.parent.name == "blobs" else hashes.of_file(file) for name, file in files.items()}
