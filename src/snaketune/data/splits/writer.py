"""Writes the rows of one split of a prepared dataset. `data/rows.py` reads them."""

import json
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

from snaketune.data.images import content
from snaketune.data.messages import messages_of
from snaketune.data.records import MAX_ROW_CHARACTERS, Row, too_large
from snaketune.data.shapes import shape_of, uses_tools
from snaketune.data.splits import prompt_digest
from snaketune.errors import BadRow

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


class SplitWriter(ExitStack):
    """The open files of a split: its rows, their places in the source and, for `train`, their prompts' digests."""

    def __init__(self, folder: Path, split: str) -> None:
        super().__init__()
        kinds = ("jsonl", "places", "prompts") if split == "train" else ("jsonl", "places")
        self.files = {kind: self.enter_context((folder / f"{split}.{kind}").open("wb")) for kind in kinds}
        self.shapes: Counter[str] = Counter()
        self.features: set[str] = set()

    def add(self, place: str, row: Row, line: bytes | None = None) -> None:
        """Write a row. A caller that has encoded it already passes its `line` too."""
        line = line or as_line(row)
        self.files["jsonl"].write(line)
        self.files["places"].write(f"{place}\n".encode())
        if "prompts" in self.files:
            self.files["prompts"].write(prompt_digest(row).to_bytes(8, "little"))
        self.shapes[shape_of(row)] += 1
        self.features |= _features(row, line)

    @property
    def rows(self) -> int:
        return self.shapes.total()


def as_line(row: Row) -> bytes:
    """Encode a row as a line of JSON. It raises `BadRow` for one that is too long, or cannot be encoded."""
    try:
        text = _encode(row)
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_large()
        return f"{text}\n".encode()
    except UnicodeEncodeError:
        raise BadRow("the text holds half of a character", detail="often an emoji that was cut in two") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRow("a value cannot be written as JSON", detail=str(error)) from None


def _features(row: Row, line: bytes) -> set[str]:
    """Return what a chat template must be able to show of a row. A look at its line spares most rows the search."""
    found = {content.FEATURE} if b'"image"' in line and content.images_of(row) else set()
    if b'"tool' in line and uses_tools(row):
        found.add("tools")
        if any(
            len(reply.get("tool_calls", ())) > 1 and after["role"] == "tool" and "tool_call_id" not in after
            for reply, after in pairwise(messages_of(row))
        ):
            found.add("results_without_ids")
    if b"</think>" in line or b'"reasoning_content"' in line:
        replies = [message for message in messages_of(row) if message["role"] == "assistant"]
        if any("reasoning_content" in message or "</think>" in message["content"] for message in replies):
            found.add("reasoning")
    return found
