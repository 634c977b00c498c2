"""Every row of a source again, with a model's reply. Rows stream through, and the cache of replies resumes a run."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from snaketune.config.datasets import Dataset
from snaketune.data import sources
from snaketune.data.columns import UNKNOWN_SHAPE
from snaketune.data.defaults import Additions
from snaketune.data.messages import Completion
from snaketune.data.prompts.from_columns import Prompts
from snaketune.data.records import Record, Row, fold
from snaketune.data.template_kwargs import COLUMN, template_kwargs
from snaketune.data.tracked_keys import UnreadKeys
from snaketune.data.unread_keys import listening
from snaketune.errors import BadRow, LeftOut, UserError
from snaketune.inference.client import ModelClient
from snaketune.inference.request import Request, SamplingParams
from snaketune.terminal import Progress, say

ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class PromptSource:
    dataset: Dataset
    prompts: Prompts
    files: list[sources.File]
    variables: dict[str, Any] = field(default_factory=dict)
    """Of the chat template, as all training rows set them. A row's own win."""

    def records(self, note: Callable[[str], None] = lambda _: None) -> Iterator[Record]:
        for file in self.files:
            yield from sources.read(file, self.dataset, self.prompts.is_header, note, whole=True)


@dataclass(frozen=True)
class Survey:
    rows: int
    columns: list[str]
    features: list[str]
    read: dict[str, str]
    """Each column that reaches a prompt, with its part there."""


def survey(source: PromptSource, added: list[str]) -> Survey:
    """A first pass, so that a row which could not be written back stops the run before any reply is made."""
    rows, columns, additions, features = 0, dict[str, None](), Additions("predict", source.dataset), set[str]()
    read: dict[str, str] = {}
    unread = UnreadKeys()
    for place, row, fault in source.records(say):
        if fault and not isinstance(fault, LeftOut):
            raise UserError(f"{place}: {fault}. Mend it: a row that cannot be read cannot be written back.")
        rows += 1
        columns |= dict.fromkeys(row)
        try:
            read |= {column: part for part, column in source.prompts.parts(tuple(source.prompts.opened(row))).items()}
            with listening(source.dataset.ignore) as paths:
                asked = additions.to(source.prompts.of(row), place)
            unread.add(paths, place)
            features |= {"tools"} if asked.get("tools") or any(m["role"] == "tool" for m in asked["prompt"]) else set()
        except BadRow as bad:
            if bad.cause == UNKNOWN_SHAPE and rows == 1:
                raise UserError(f"{place}: {bad}") from None
    if not rows:
        raise UserError(f"{', '.join(source.dataset.source.train)}: has no rows. Check the file.")
    if taken := next((column for column in columns if fold(column) in map(fold, added)), None):
        raise UserError(f"the rows have a column '{taken}' already. Name another for the reply, with --column.")
    if named := unread.describe():
        say(f"warning: these keys are not read (with their numbers of rows): {named}")
    return Survey(rows, list(columns), sorted(features), read)


def added_columns(column: str) -> list[str]:
    return [column, *(f"{column}_{part}" for part in ("reasoning", "tool_calls", "fault"))]


def answered(
    source: PromptSource, client: ModelClient, limit: int, params: SamplingParams
) -> Iterator[tuple[Record, Completion]]:
    records, additions = source.records(), Additions("predict", source.dataset)
    while part := list(islice(records, ROWS_AT_ONCE)):
        requests, faults = [], {}
        for number, (place, row, unfit) in enumerate(part):
            try:
                if unfit:
                    raise unfit
                with listening(source.dataset.ignore):
                    asked = additions.to(source.prompts.of(row), place)
                asked |= {COLUMN: source.variables | template_kwargs(asked)} if source.variables else {}
                requests.append(Request(asked, limit))
            except BadRow as fault:
                faults[number] = Completion(fault="skipped", detail=str(fault))
        replies = iter(client.generate(requests, params))
        yield from ((record, faults.get(number) or next(replies)) for number, record in enumerate(part))


def with_replies(
    rows: Iterable[tuple[Record, Completion]], total: int, column: str, faults: Counter[str]
) -> Iterator[Row]:
    """Adds to each row its reply, and its reasoning, calls and fault if it has any. The faults are counted."""
    progress = Progress("rows", total)
    for (place, row, _), reply in rows:
        fault = reply.fault + (reply.detail and f": {reply.detail}")
        parts = zip(added_columns(column), (reply.content, reply.reasoning, reply.tool_calls, fault), strict=True)
        if reply.fault and not faults[reply.fault]:
            say(f"warning: {place}: {fault.replace('_', ' ', 1)}")
        faults.update([reply.fault] if reply.fault else [])
        yield row | {name: part for name, part in parts if part or name == column}
        progress.advance()
