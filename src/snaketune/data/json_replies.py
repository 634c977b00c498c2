"""Reads a reply that a source gives as a JSON object or list, and tells it from a reply that is given as messages."""

from typing import Any

from snaketune.data.columns import Parts
from snaketune.data.conversations.reader import ROLES, is_conversation
from snaketune.data.json_values import structured
from snaketune.data.output.spec import dumps
from snaketune.data.records import fold
from snaketune.errors import BadRow

ALTERNATIVES = ("answers", "targets")
"""Columns whose lists hold several right replies, as in SQuAD, and are not one reply."""


class JsonText(str):
    """The text of a reply that is JSON, however much it looks like a conversation."""


def with_json_replies(values: dict[str, Any], fields: Parts, named: Parts) -> dict[str, Any]:
    """Turn the replies among a row's parts that are JSON into text. `named` is the dataset's `columns`."""
    for part in ("completion", "chosen", "rejected"):
        value = values.get(part)
        if not (isinstance(value, dict | list) or is_conversation(value)) or _holds_messages(value):
            continue
        if isinstance(value, list) and values.get("tools"):  # these are calls
            continue
        if fold(fields[part]) in ALTERNATIVES and part not in named:
            fix = f"if all of it is one reply, to be trained as JSON, write  columns: {{{part}: {fields[part]}}}"
            raise BadRow("is not text", fields[part], fix)
        values = values | {part: JsonText(value if isinstance(value, str) else json_text(value, fields[part]))}
    return values


def json_text(value: Any, field: str, sort_keys: bool = False) -> str:
    """Write a value as a reply. It raises `BadRow` for one that JSON cannot hold."""
    try:
        return dumps(value, sort_keys)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRow("a value cannot be written as JSON", field, str(error)) from None


def _holds_messages(value: Any) -> bool:
    """Tell messages from records that only share a key with them, such as a flight's `from` or a person's `role`."""
    try:
        items = structured(value, "")
        first = items[0] if isinstance(items, list) and items else items
        first = structured(first, "") if isinstance(first, str) and first.startswith("{") else first
    except BadRow:
        return True  # whose reader names the fault
    if not isinstance(first, dict):
        return False
    keys = {fold(str(key)): item for key, item in first.items()}
    if not is_conversation(first):  # a content part is not a reply of JSON either
        return keys.get("type") in ("text", "output_text") and "text" in keys
    if "messages" in keys:
        return is_conversation(keys["messages"])
    if keys.keys().isdisjoint({"role", "from"}):
        return "type" in keys
    role = ROLES.get(fold(str(keys.get("role", keys.get("from")))))
    has_content = not keys.keys().isdisjoint({"content", "value", "text", "parts"})
    return role == "assistant" or (has_content if role else keys.keys() == {"role", "content"})
