"""An Ollama Modelfile, by which a bare request gets the prompt, context and decoding that were measured."""

from pathlib import Path
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from snaketune.data.rows import read_rows
from snaketune.release import weights
from snaketune.release.gguf.files import begins_with_bos
from snaketune.release.ollama import go_template, known_tools, layout
from snaketune.release.ollama.known_tools import KnownTools
from snaketune.release.resolved import ResolvedRelease
from snaketune.system.files import read_json, write_text
from snaketune.tokens.loading import load_tokenizer
from snaketune.tokens.turns import Turns

GREEDY = {"temperature": 0, "top_k": 1, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0}
"""Ollama's /v1 puts a temperature of 1 in the place of the Modelfile's, and leaves `top_k` alone."""
NEWER = "Ollama 0.30 or later, which runs the chat template in the GGUF file"


class Modelfile(NamedTuple):
    text: str
    notes: list[str]
    """What Ollama cannot do for this model."""


def write(release: ResolvedRelease, gguf_file: str, system: str, out: Path) -> list[str]:
    """Write the Modelfile into an export, and return what Ollama cannot do for this model.

    Its tools are those of all training rows, replayed ones too.
    """
    tokenizer = load_tokenizer(out, release.model.trusts_code)
    rows = (row for data in release.model.datasets.values() for row in read_rows(data / "train.jsonl"))
    made = build(gguf_file, tokenizer, read_json(out / weights.GENERATION), known_tools.in_rows(rows), system)
    write_text(out / "Modelfile", made.text)
    return made.notes


def build(
    file: str, tokenizer: PreTrainedTokenizerBase, generation: dict[str, Any], known: KnownTools, system: str = ""
) -> Modelfile:
    """Compose it for the GGUF file of that name beside it, from the release's tokenizer and generation_config.json."""
    turns, notes = Turns(tokenizer), []
    if found := layout.read(turns, tokenizer.bos_token if begins_with_bos(tokenizer) else ""):
        think = (turns.marks.think.strip(), turns.marks.thought.strip()) if turns.thinks else None
        template = go_template.write(found, known, think)
        if known.total and not found.has_tools:
            notes.append(f"Requests with tools need {NEWER}. Older versions refuse them.")
        elif known.total > len(known.schemas):
            notes.append(
                f"Ollama spells the {known_tools.MOST} commonest of the {known.total:,} tools as training did. "
                "It sorts the others' parameters, and drops keys such as `default`."
            )
    else:
        template = go_template.failing(f"this model needs {NEWER}")
        notes.append(f"It needs {NEWER}. Older versions refuse each request.")
    lines = [f"FROM ./{file}", f"PARAMETER num_ctx {generation['max_length']}"]
    lines += [f"PARAMETER {name} {value}" for name, value in GREEDY.items()]
    lines += [
        f'PARAMETER stop "{stop}"' for stop in tokenizer.convert_ids_to_tokens(generation["eos_token_id"]) if stop
    ]
    if system and _can_be_quoted(system):  # for the architectures whose prompts Ollama writes by code of its own
        lines.append(f'SYSTEM """{system}"""')
    return Modelfile("\n".join([*lines, f'TEMPLATE """{template}"""', ""]), notes)


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes. The template holds the message too, whatever it is."""
    return '"""' not in text and not text.endswith('"') and text.replace("\n", "").isprintable()
