"""The model card's section on use: what a bare request gets, and which programs read the release right."""

import re
from pathlib import Path

from snaketune.release import folder, older_transformers
from snaketune.release.prompt import Defaults
from snaketune.system.files import read_json

VARIES = "Its training rows have different system messages, so it has no default one. Send one with each request."


def text(out: Path, defaults: Defaults, notes: list[str]) -> str:
    """Write the section for the export in `out`. `notes` are what else its users must know."""
    config = read_json(out / "config.json") if (out / "config.json").is_file() else {}
    lowest = config.get(older_transformers.LOWEST, older_transformers.installed())
    parts = ["## Use", f"Load it with transformers {lowest} or later. An older version may give other logits."]
    if (out / folder.GENERATION).is_file():
        if defaults.system:
            fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", defaults.system))])
            parts.append("A request with no system message gets the one of training, from the chat template:")
            parts.append(f"{fence}text\n{defaults.system}\n{fence}")
        parts += [VARIES] * defaults.varies
        parts.append(
            "It was evaluated with greedy decoding, which is its default. vLLM samples unless a request has "
            "`temperature: 0`."
        )
    if (out / "Modelfile").is_file():
        context = read_json(out / folder.GENERATION)["max_length"]
        parts.append(
            f"For Ollama, run `ollama create NAME` in this folder. Its context is {context:,} tokens, and Ollama cuts "
            "a longer prompt unless a request has `truncate: false` or a larger `num_ctx`. To sample there, set "
            "`top_k` beside `temperature`."
        )
    return "\n\n".join([*parts, *notes]) + "\n"
