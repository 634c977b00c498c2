"""Adds a model's reply to each row of a file, for `predict`. Rows stream through, and the cache resumes a run."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from snaketune.data.messages import Completion
from snaketune.data.prompts.source import PromptSource
from snaketune.data.records import Record, Row
from snaketune.errors import BadRow
from snaketune.inference.client import ModelClient
from snaketune.inference.decision import ABSTAINED
from snaketune.inference.request import Request, SamplingParams
from snaketune.terminal import Progress, say

ROWS_AT_ONCE = 1024


def added_columns(column: str, has_labels: bool) -> list[str]:
    parts = [*["probability"] * has_labels, "reasoning", "tool_calls", "fault"]
    return [column, *(f"{column}_{part}" for part in parts)]


def completions(
    source: PromptSource, client: ModelClient, limit: int, params: SamplingParams
) -> Iterator[tuple[Record, Completion]]:
    """Yield each record with its reply. One that makes no prompt is marked as skipped."""
    remaining = iter(source)
    while part := list(islice(remaining, ROWS_AT_ONCE)):
        requests = [Request(prompt, limit) for _, prompt in part if not isinstance(prompt, BadRow)]
        replies = iter(client.generate(requests, params))
        for record, prompt in part:
            skipped = isinstance(prompt, BadRow)
            yield record, Completion(fault="skipped", detail=str(prompt)) if skipped else next(replies)


def with_replies(
    rows: Iterable[tuple[Record, Completion]], total: int, column: str, faults: Counter[str]
) -> Iterator[Row]:
    """Yield each row with its reply and whichever other `added_columns` it has. Count the `faults`."""
    progress = Progress("rows", total)
    for (place, row, _), reply in rows:
        fault = reply.fault + (reply.detail and f": {reply.detail}")
        probability = reply.probability and float(f"{reply.probability:.6g}")
        values = reply.content, probability, reply.reasoning, reply.tool_calls, fault
        parts = zip(added_columns(column, True), values, strict=True)
        if reply.fault not in ("", ABSTAINED) and not faults[reply.fault]:
            say(f"warning: {place}: {fault.replace('_', ' ', 1)}")
        faults.update([reply.fault] if reply.fault else [])
        yield row | {name: part for name, part in parts if part or name == column}
        progress.advance()
