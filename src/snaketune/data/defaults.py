"""Completes shaped rows: calls written into their text are read, and they get the dataset's `tools` and `system`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from snaketune.config.datasets import Dataset
from snaketune.data.json_values import parse
from snaketune.data.records import Row
from snaketune.data.rows import FUNCTIONS
from snaketune.data.tools import functions, in_text
from snaketune.data.tools.schemas import read_tools
from snaketune.errors import BadRow, UserError
from snaketune.terminal import count


class DatasetDefaults:
    """A dataset's `system` and `tools`, and a count of the rows that got them."""

    def __init__(self, name: str, dataset: Dataset) -> None:
        self.tally, self.first_unread = Counter[str](), ""
        at, files = f"datasets.{name}", dataset.files
        self.system = read_text(f"{at}.system", files["system"]).strip() if "system" in files else dataset.system
        self.functions = dataset.functions
        if self.functions:
            self.tools = functions.schemas(functions.load(self.functions))
        else:
            self.tools = [] if dataset.tools is None else load_tools(f"{at}.tools", dataset.tools)

    def complete(self, row: Row, place: str) -> Row:
        """Return the row with the tool tags of its text read, and with the `system` and `tools` that it lacks."""
        opening = next((key for key in ("messages", "prompt") if isinstance(row.get(key), list)), None)
        if opening is None:
            return row
        try:
            if (read := in_text.read(row, self.tools)) is not row and read != row:
                self.tally["read"] += 1
                row = read
        except BadRow as fault:
            self.tally["unread"] += 1
            self.first_unread = self.first_unread or f"{place}: {fault}"
        if self.system and [message["role"] for message in row[opening][:1]] != ["system"]:
            self.tally["system"] += 1
            row = row | {opening: [{"role": "system", "content": self.system}, *row[opening]]}
        if self.tools and "tools" not in row:
            self.tally["tools"] += 1
            row = row | {"tools": self.tools}
        if self.functions:
            origin = {"name": FUNCTIONS, "options": json.dumps({"names": self.functions}), "turns": True}
            own = {f"source_{key}": row[key] for key in ("environment", "episode") if key in row}
            row = row | own | {"environment": origin, "episode": {}}
        return row

    def notes(self) -> list[str]:
        found = [
            f"{count(self.tally[key], 'row')} got the dataset's `{key}`"
            if self.tally[key]
            else f"warning: no row got the dataset's `{key}`, which is for conversations that have none of their own"
            for key, given in (("system", self.system), ("tools", self.tools))
            if given
        ]
        if read := self.tally["read"]:
            found.append(f"{count(read, 'row')} had tools, calls or results in their text, and are read as such")
        if unread := self.tally["unread"]:
            found.append(
                f"warning: the tool tags of {count(unread, 'row')} stay plain text (first: {self.first_unread})"
            )
        return found


def load_tools(key: str, given: Any) -> list[dict[str, Any]]:
    """Read a setting's tool schemas: a list, or a JSON file with a list, one schema, or a request's `tools`."""
    try:
        value = parse(read_text(key, given)) if isinstance(given, str) else given
        tools = read_tools(value["tools"] if isinstance(value, dict) and "tools" in value else value, "")
    except BadRow as fault:
        place = given if isinstance(given, str) else key
        raise UserError(f'{place}: {fault}. Give a list such as [{{"name": ..., "parameters": ...}}].') from None
    if not tools:
        raise UserError(f"{key}: has no tool. Add one, or remove it.")
    return tools


def read_text(key: str, file: str) -> str:
    """Read the file that the setting `key` names."""
    try:
        text = Path(file).expanduser().read_text("utf-8-sig")
    except UnicodeError:
        raise UserError(f"{file}: not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"{key}: {file}: {error.strerror}. Name one file.") from None
    if not text.strip():
        raise UserError(f"{key}: {file} is empty. Fill it in, or remove the setting.")
    return text
