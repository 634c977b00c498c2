"""An Ollama Modelfile. Ollama's templates are Go's, so one is read off what the model's own template renders."""

import json
import re
from typing import Any

from snaketune.errors import BadRow
from snaketune.gguf.files import begins_with_bos
from snaketune.tokens.turns import Turns

PARAMETERS = {
    "temperature": ("temperature", 1.0),
    "top_k": ("top_k", 0),
    "top_p": ("top_p", 1.0),
    "min_p": ("min_p", 0.0),
    "repetition_penalty": ("repeat_penalty", 1.0),
}
"""Ollama's name for each of transformers' settings, and the value that has no effect. Its own defaults do have one."""
TEMPLATE = (
    "{{ if .System }}{{ BEFORE_SYSTEM }}{{ .System }}{{ AFTER_SYSTEM }}{{ else }}{{ NO_SYSTEM }}{{ end }}"
    "{{ range $i, $m := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}{{ ASK }}{{ else }}{{ AFTER_QUESTION }}{{ end }}'
    '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}{{ AFTER_REPLY }}{{ end }}{{ end }}{{ end }}'
)
ROLES = {"s": "system", "u": "user", "a": "assistant"}


def text(file: str, tokenizer: Any, generation: dict[str, Any]) -> str:
    """For the GGUF file of that name beside it. `generation` is the release's generation_config.json."""
    turns, lines = Turns(tokenizer), [f"FROM ./{file}"]
    if parts := _parts(turns, tokenizer.bos_token if begins_with_bos(tokenizer) else ""):
        spelt = re.sub(r"\b[A-Z_]{3,}\b", lambda name: json.dumps(parts[name[0]], ensure_ascii=False), TEMPLATE)
        lines.append(f'TEMPLATE """{spelt}"""')
    else:
        lines.append("# The chat template has no fixed text between turns, so Ollama goes by the one in the file.")
    values = generation | ({} if generation.get("do_sample") else {"temperature": 0})
    lines += [f"PARAMETER {name} {values.get(ours, idle)}" for ours, (name, idle) in PARAMETERS.items()]
    lines += [f'PARAMETER stop "{stop}"' for stop in dict.fromkeys([turns.stop, turns.call_stop])]
    return "\n".join(lines) + "\n"


def _parts(turns: Turns, bos: str) -> dict[str, str] | None:
    """None unless the same text stands between the turns of short and long conversations."""

    def between(roles: str) -> list[str]:
        messages = [{"role": ROLES[role], "content": "probe-said"} for role in roles]
        try:
            return turns.render(messages, None, True).removeprefix(bos).split("probe-said")
        except BadRow:
            return []

    if len(found := between("uau")) != 4:
        return None
    start, question, reply, ask = found
    rest, system = [question, reply, question, reply, ask], between("suauau")
    if between("u") != [start, ask] or between("uauau") != [start, *rest] or (system and system[2:] != rest):
        return None
    before, after = system[:2] or (start, "\n\n")  # a template that takes no system message
    plain = {"NO_SYSTEM": start, "AFTER_QUESTION": question, "AFTER_REPLY": reply, "ASK": ask}
    return plain | {"BEFORE_SYSTEM": before, "AFTER_SYSTEM": after}
