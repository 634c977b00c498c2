"""What a model was trained and measured with beside a question, and so what a bare request must get."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, read_rows
from snaketune.data.template_kwargs import COLUMN, template_kwargs
from snaketune.evaluation.table import ResultTable
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import read_json

LEAST_CONTEXT = 16_384
"""Ollama allocates its whole context at once, and a base's own can take many times the memory of its weights."""
BYTES_PER_TOKEN = 3


@dataclass(frozen=True)
class RequestDefaults:
    """The system message and template variables that a request gets unless it has its own."""

    system: str = ""
    variables: dict[str, Any] = field(default_factory=dict)
    """Of the chat template."""
    varies: bool = False
    """Every training row has a system message, but not the same, so no bare request was trained."""

    def added_to(self, row: Row) -> Row:
        """Return the row's prompt as the release's template reads it. An empty system message asks for none."""
        messages = before_last_reply(row)
        if messages and messages[0]["role"] == "system":
            messages = messages if messages[0]["content"] else messages[1:]
        elif self.system:
            messages = [{"role": "system", "content": self.system}, *messages]
        return {"prompt": messages, "tools": row.get("tools"), COLUMN: self.variables | template_kwargs(row)}


def training_rows(model: ResolvedModel) -> Iterator[Row]:
    """Yield the rows of the model's own datasets, or else its parent's. Replayed ones are left out."""
    model = next((each for each in model.ancestors if each.spec.data), model)
    for name in model.spec.data:
        yield from read_rows(model.datasets[name] / "train.jsonl")


def defaults_of(rows: Iterable[Row]) -> RequestDefaults:
    """Find the system message and the template's variables that all conversations among the rows share."""
    systems: set[str] = set()
    variables: dict[str, Any] | None = None
    for row in rows:
        if not (messages := before_last_reply(row)):  # plain text
            continue
        system, own = messages[0]["content"] if messages[0]["role"] == "system" else "", template_kwargs(row)
        if len(systems) < 2 or not system:
            systems.add(system)
        variables = own if variables is None else {key: each for key, each in variables.items() if own.get(key) == each}
    shared = next(iter(systems)) if len(systems) == 1 else ""
    return RequestDefaults(shared, variables or {}, len(systems) > 1 and "" not in systems)


def context_for(model: ResolvedModel, evaluated: Iterable[Path], limit: int | None) -> int:
    """Size a context for twice the longest row of training and of these evals. `limit` is the base's context."""
    lengths = [_length(entry) for folder in evaluated for entry in ResultTable(folder).rows().values()]
    if model.spec.data:
        longest = read_json(model.tokens / "summary.json")["train"]["length_percentiles"]["100"]
        lengths.append(longest + (model.spec.setting("max_completion_length") or 0))
    wanted = max(LEAST_CONTEXT, model.spec.setting("max_length") or 0, 2 * max(lengths, default=0))
    return min(limit or 2**31, -(-wanted // 1024) * 1024)


def _length(entry: Row) -> int:
    transcript = json.dumps(entry.get("transcript", ""), ensure_ascii=False).encode(errors="replace")
    return entry.get("prompt_tokens", 0) + max(entry.get("reply_tokens", 0), len(transcript) // BYTES_PER_TOKEN)
