"""A row's `chat_template_kwargs`: variables of the chat template for that row alone, such as `enable_thinking`."""

from typing import Any

from snaketune.data.json_values import parse
from snaketune.data.records import Row
from snaketune.errors import BadRow

COLUMN = "chat_template_kwargs"
RESERVED = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template")


def template_kwargs(row: Row) -> dict[str, Any]:
    """Return a row's variables. A table holds them as JSON text."""
    if not (given := row.get(COLUMN)) or (isinstance(given, str) and not given.strip()):
        return {}
    given = parse(given, COLUMN) if isinstance(given, str) else given
    if not isinstance(given, dict):
        raise BadRow("should be a JSON object", COLUMN, 'such as {"enable_thinking": false}')
    if name := next((name for name in given if name in RESERVED), None):
        raise BadRow("is not a row's to set", f"{COLUMN}.{name}", "remove it")
    return {name: value for name, value in given.items() if value is not None}


def beside_messages(row: Row) -> Row:
    """Return the columns that the template reads beside the messages, for a row that is made from this one."""
    return {key: row[key] for key in ("tools", COLUMN) if key in row}
