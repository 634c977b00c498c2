"""Reads an export's facts back from its model card, which every release of snaketune wrote, and which outlives `gc`."""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from snaketune.config.document import LOADER

FILE = "README.md"
IN_4_BITS = "Load the base in 4-bit NF4 with double quantization, as it was in training."
DEFAULT_SYSTEM = "A request with no system message gets the one of training, from the chat template:"
VARIES = "Its training rows have different system messages, so it has no default one. Send one with each request."

Scores = dict[str, dict[str, float]]
"""By eval, then by metric."""


class CardFacts(NamedTuple):
    model: str
    """Its name in the config of that day."""
    scores: Scores
    system: str | None
    """The system message that a bare request gets, which may be empty. None where a request must bring its own."""
    quantized: bool
    is_reward_model: bool


def read(export: Path) -> CardFacts:
    """Read what the card of an export says. A part that its owner has edited away is left empty."""
    text = (export / FILE).read_text(encoding="utf-8", errors="replace") if (export / FILE).is_file() else ""
    lineage = re.findall(r"(?m)^\| (\S+) \|", text.partition("## Lineage")[2].partition("\n## ")[0])
    fenced = re.search(rf"{re.escape(DEFAULT_SYSTEM)}\n\n(`+)text\n(.*?)\n\1\n", text, re.DOTALL)
    is_reward_model = "\npipeline_tag: text-classification\n" in text
    system = None if is_reward_model or VARIES in text else fenced[2] if fenced else ""
    return CardFacts(lineage[-1] if lineage else "", _scores(text), system, IN_4_BITS in text, is_reward_model)


def _scores(text: str) -> Scores:
    with suppress(yaml.YAMLError, LookupError, TypeError):  # a model that was not evaluated has none
        results = yaml.load(text.partition("\n---\n")[0], LOADER)["model-index"][0]["results"]
        return {each["dataset"]["name"]: {m["type"]: m["value"] for m in each["metrics"]} for each in results}
    return {}
