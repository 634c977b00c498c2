"""GGUF files of an exported model, by llama.cpp's own converter and quantizer."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from snaketune.config.releases import GGUF_TYPES as TYPES
from snaketune.errors import UserError, nearest
from snaketune.gguf import jinja, tools
from snaketune.stages.files import read_json
from snaketune.tokens.rendering import QUESTION
from snaketune.tokens.turns import Turns

TEMPLATE = "chat_template.jinja"


def exact_type(folder: Path) -> str:
    """The type that rounds no weight of an export."""
    return {"bfloat16": "BF16", "float16": "F16"}.get(read_json(folder / "config.json").get("dtype"), "F32")


def convert(folder: Path, file: Path, name: str) -> None:
    """With no weight rounded, as the source of `quantize`."""
    tools.require_architecture(folder)
    options = ["--outfile", file, "--outtype", exact_type(folder).lower(), "--model-name", name]
    alone = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
    try:
        with tempfile.TemporaryDirectory() as scratch:
            (view := Path(scratch, "model")).mkdir()  # the converter reads facts off its name
            for each in folder.iterdir():
                if each.name == TEMPLATE:
                    Path(view, TEMPLATE).write_text(jinja.respelt(each.read_text("utf-8")), "utf-8")
                elif each.name != "chat_template.json":  # a processor's, which has none of our preambles
                    Path(view, each.name).symlink_to(each.absolute())
            command = [sys.executable, tools.converter(), view, *options]
            tools.call("llama.cpp cannot convert the model", command, **alone)
    except UserError as error:
        file.unlink(missing_ok=True)
        if "pre-tokenizer was not recognized" in str(error):
            raise UserError(
                "llama.cpp does not know this model's tokenizer. Use another base, or do without GGUF."
            ) from None
        raise


def quantize(converted: Path, file: Path, kind: str, tokenizer: Any) -> None:
    """The file begins a prompt and ends a reply as the template does, whatever the base's tokenizer would."""
    if kind not in TYPES:
        raise UserError(f"'{kind}' is no type of GGUF file. {nearest(kind, TYPES)}")
    stop = tokenizer.convert_tokens_to_ids(Turns(tokenizer).stop)
    fields = [f"add_bos_token=bool:{str(begins_with_bos(tokenizer)).lower()}", f"eos_token_id=int:{stop}"]
    fields.append("add_eos_token=bool:false")
    options = [word for field in fields for word in ("--override-kv", f"tokenizer.ggml.{field}")]
    try:
        tools.call(f"llama.cpp cannot make {kind}", [tools.program("llama-quantize"), *options, converted, file, kind])
    except UserError:
        file.unlink(missing_ok=True)
        raise


def begins_with_bos(tokenizer: Any) -> bool:
    """A server then drops the template's, and adds its own. Where the token opens every turn, it is left alone."""
    bos, prompt = tokenizer.bos_token, Turns(tokenizer).render([QUESTION], None, True)
    return bool(bos) and prompt.startswith(bos) and prompt.count(bos) == 1
