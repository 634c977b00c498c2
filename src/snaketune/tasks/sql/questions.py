"""The `text2sql` builder."""

from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

from snaketune.data.json_values import text_of
from snaketune.data.records import Record, Row, cell, each, fold
from snaketune.errors import BadRow, UserError
from snaketune.tasks.sql import database

INSTRUCTION = "Answer with one SQLite query for this database."


def text2sql(records: Iterable[Record], databases: str = "", instruction: str = INSTRUCTION) -> Iterator[Record]:
    """Make conversations from rows of `db_id`, `question` and `query`, beside DATABASES/ID/ID.sqlite.

    The schema comes before the question, so that one database's rows share it as a prefix.
    """
    require_folder(databases)
    schema = cache(database.schema)

    def rows(row: Row) -> Iterator[Row]:
        values = values_of(row)
        path = database.locate(databases, values["db_id"])
        messages = [
            {"role": "system", "content": f"{instruction}\n\n{schema(path)}"},
            {"role": "user", "content": values["question"]},
            {"role": "assistant", "content": values["query"]},
        ]
        others = {name: value for name, value in row.items() if fold(name) not in values}
        yield others | {"messages": messages, "db_id": values["db_id"], "database": path.as_posix()}

    return each(records, rows)


def require_folder(databases: str) -> None:
    if not databases or not Path(str(databases)).is_dir():
        raise UserError(f"options.databases: there is no folder '{databases}'. Name the one that holds ID/ID.sqlite.")


def values_of(row: Row) -> dict[str, str]:
    """Return a row's `db_id`, `question` and `query`, none of which may be empty."""
    values = {name: text_of(cell(row, name), name).strip() for name in ("db_id", "question", "query")}
    if not values["query"] and isinstance(cell(row, "sql"), str):
        values["query"] = cell(row, "sql").strip()
    if missing := next((name for name, value in values.items() if not value), None):
        raise BadRow("is missing or empty", missing, "a row needs db_id, question and query")
    return values
