"""SQLite files, opened so that a query can read them and do nothing else."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from snaketune.errors import BadRow

READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
MAX_VALUE_BYTES = 1_000_000
MAX_RESULT_BYTES = 200_000_000


class QueryFailed(Exception):
    pass


def locate(databases: str, name: str) -> Path:
    path = Path(databases, name, f"{name}.sqlite")
    if Path(name).name != name or not path.is_file():
        raise BadRow("its database is missing", "db_id", f"there is no {path}")
    return path


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)
    connection.text_factory = lambda raw: raw.decode(errors="surrogateescape")
    return connection


def schema(path: Path) -> str:
    """A line for each table: its columns, with the tables that they refer to."""
    lines = []
    try:
        with closing(_connect(path)) as connection:
            tables = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'"
            for (table,) in connection.execute(tables).fetchall():
                keys = connection.execute('SELECT "from", "table" FROM pragma_foreign_key_list(?)', (table,))
                targets = {column: f" -> {target}" for column, target in keys}
                columns = connection.execute("SELECT name FROM pragma_table_info(?)", (table,))
                lines.append(f"{table}({', '.join(name + targets.get(name, '') for (name,) in columns)})")
    except sqlite3.Error as error:
        raise BadRow("its database cannot be read", "db_id", f"{path}: {error}") from None
    return "\n".join(lines)


def run(path: Path, query: str, seconds: float, max_rows: int) -> list[tuple[Any, ...]]:
    def authorize(action: int, _: str | None, function: str | None, *__: str | None) -> int:
        return sqlite3.SQLITE_OK if action in READING and function != "load_extension" else sqlite3.SQLITE_DENY

    deadline = time.monotonic() + seconds
    rows, held = [], 0
    try:
        with closing(_connect(path)) as connection:
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
            connection.set_authorizer(authorize)
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 100)
            cursor = connection.execute(query)
            if cursor.description is None:
                raise QueryFailed("not a query")
            for row in cursor:
                rows.append(row)
                held += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
                if len(rows) > max_rows or held > MAX_RESULT_BYTES:
                    raise QueryFailed(f"more than {max_rows:,} rows or {MAX_RESULT_BYTES:,} bytes")
    except (sqlite3.Error, sqlite3.Warning, ValueError, MemoryError) as error:
        raise QueryFailed(f"took over {seconds:g} s" if time.monotonic() > deadline else str(error)) from None
    return rows
