"""Makes GGUF files of an exported model, by llama.cpp's own converter and quantizer."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from snaketune.config.releases import GGUF_TYPES
from snaketune.errors import UserError, nearest
from snaketune.inference.llama_cpp import programs
from snaketune.inference.llama_cpp.projector import Projector, sizing
from snaketune.models.saving import PROCESSORS_TEMPLATE
from snaketune.release import chat_template
from snaketune.release.gguf import jinja
from snaketune.system.files import read_json, write_json
from snaketune.tokens.image_limits import OWN, WHOLE
from snaketune.tokens.probes import QUESTION
from snaketune.tokens.turns import Turns

GREEDY = ("temp=float:0", "top_k=int:0", "top_p=float:1", "min_p=float:0", "penalty_repeat=float:1")
"""llama.cpp's defaults for the file. A request that sets a temperature alone then samples from all tokens."""


def exact_type(folder: Path) -> str:
    """Return the type that rounds no weight of an export."""
    return {"bfloat16": "BF16", "float16": "F16"}.get(read_json(folder / "config.json").get("dtype"), "F32")


def convert(folder: Path, file: Path, name: str) -> None:
    """Convert an export to GGUF with no weight rounded, as the source of `quantize`."""
    programs.require_architecture(folder)
    _convert(folder, file, ["--model-name", name])


def convert_projector(folder: Path, file: Path, name: str) -> Projector:
    """Convert an export's vision encoder and projector, with no weight rounded."""
    programs.require_architecture(folder, sees=True)
    _convert(folder, file, ["--model-name", name, "--mmproj"])
    return Projector(file, sizing(folder))


def _untiled(settings: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp cuts SmolVLM's images into tiles whatever `do_image_splitting` says, but for an edge of 0."""
    if isinstance(own := settings.get("image_processor"), dict):
        return settings | {"image_processor": _untiled(own)}
    is_whole = "max_image_size" in settings and settings.get("do_image_splitting") is False
    return settings | {"size": {"longest_edge": 0}} if is_whole else settings


def _convert(folder: Path, file: Path, options: list[str]) -> None:
    options = ["--outfile", str(file), "--outtype", exact_type(folder).lower(), *options]
    alone = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            (view := Path(scratch, "model")).mkdir()  # the converter reads facts off its name
            for each in folder.iterdir():
                if each.name == chat_template.FILE:
                    Path(view, chat_template.FILE).write_text(jinja.respelt(each.read_text("utf-8")), "utf-8")
                elif each.name in (WHOLE, OWN):
                    write_json(view / each.name, _untiled(read_json(each)))
                elif each.name != PROCESSORS_TEMPLATE:  # a processor's, which has none of our preambles
                    Path(view, each.name).symlink_to(each.absolute())
            command = [sys.executable, programs.converter(), view, *options]
            programs.call("llama.cpp cannot convert the model", command, **alone)
    except UserError as error:
        file.unlink(missing_ok=True)
        if "pre-tokenizer was not recognized" in str(error):
            raise UserError(
                "llama.cpp does not know this model's tokenizer. Use another base, or do without GGUF."
            ) from None
        raise


def quantize(
    converted: Path, file: Path, kind: str, tokenizer: PreTrainedTokenizerBase, stops: Sequence[int] = ()
) -> None:
    """Make a file that decodes greedily, and begins a prompt and ends a reply as the template does.

    `stops` are the release's stop tokens. A file has room for two beside the template's.
    """
    if kind not in GGUF_TYPES:
        raise UserError(f"'{kind}' is no type of GGUF file. {nearest(kind, GGUF_TYPES)}")
    turns = Turns(tokenizer)
    ends = dict.fromkeys([*tokenizer.convert_tokens_to_ids([turns.stop, turns.call_stop]), *stops])
    fields = [f"{name}_token_id=int:{token}" for name, token in zip(("eos", "eom", "eot"), ends, strict=False)]
    fields += [f"add_bos_token=bool:{str(begins_with_bos(tokenizer)).lower()}", "add_eos_token=bool:false"]
    overrides = [*(f"tokenizer.ggml.{field}" for field in fields), *(f"general.sampling.{each}" for each in GREEDY)]
    options = [word for override in overrides for word in ("--override-kv", override)]
    try:
        programs.call(
            f"llama.cpp cannot make {kind}", [programs.program("llama-quantize"), *options, converted, file, kind]
        )
    except UserError:
        file.unlink(missing_ok=True)
        raise


def begins_with_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether a prompt opens with the one BOS token, which a server then drops from the template and adds itself.

    Where the token opens every turn, it is left alone.
    """
    bos, prompt = tokenizer.bos_token, Turns(tokenizer).render([QUESTION], None, True)
    return bool(bos) and prompt.startswith(bos) and prompt.count(bos) == 1
