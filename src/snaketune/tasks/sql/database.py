"""SQLite files, opened so that a query can read them and do nothing else."""

import sqlite3
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from snaketune.errors import BadRow, UserError
from snaketune.scoring.metric import TIMED_OUT, TOO_LARGE

READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
MAX_VALUE_BYTES = 1_000_000
MAX_HEAP_BYTES = 32_000_000
"""For all of SQLite in this process. It bounds one row; large sorts and indexes spill to temporary files."""


class QueryFailed(Exception):
    """SQLite refused the query, or could not finish it."""


class OverLimit(QueryFailed):
    """The query was stopped, and might have been right."""

    def __init__(self, cause: str, words: str) -> None:
        super().__init__(words)
        self.cause = cause


def locate(databases: str, name: str) -> Path:
    """Return DATABASES/NAME/NAME.sqlite, if it is there."""
    path = Path(databases, name, f"{name}.sqlite")
    if Path(name).name != name or not path.is_file():
        raise BadRow("its database is missing", "db_id", f"there is no {path}")
    return path


def _connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro&immutable=1", uri=True)
    connection.text_factory = lambda raw: raw.decode(errors="surrogateescape")
    return connection


def schema(path: Path) -> str:
    """Return a line for each table: its columns, with the tables that they refer to."""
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


def check_seconds(seconds: Any) -> None:
    if type(seconds) not in (int, float) or not seconds > 0:
        raise UserError(f"options.seconds: should be a number above 0, not {seconds!r}.")


def rows(path: Path, query: str, seconds: float) -> Generator[tuple[Any, ...], None, None]:
    """Run a query, and yield its rows one by one. `seconds` are of this thread's CPU time, whatever the load."""

    def authorize(action: int, _: str | None, function: str | None, *__: str | None) -> int:
        return sqlite3.SQLITE_OK if action in READING and function != "load_extension" else sqlite3.SQLITE_DENY

    deadline = time.thread_time() + seconds
    try:
        with closing(_connect(path)) as connection:
            connection.execute(f"PRAGMA hard_heap_limit = {MAX_HEAP_BYTES}")
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
            connection.set_authorizer(authorize)
            connection.set_progress_handler(lambda: time.thread_time() > deadline, 500)
            cursor = connection.execute(query)
            if cursor.description is None:
                raise QueryFailed("not a query")
            for row in cursor:
                paused = time.thread_time()
                yield row
                deadline += time.thread_time() - paused  # what the caller does with a row is not the query's time
    except MemoryError:
        raise OverLimit(TOO_LARGE, f"the query needs over {MAX_HEAP_BYTES:,} bytes of memory") from None
    except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
        code = getattr(error, "sqlite_errorcode", None)
        if code == sqlite3.SQLITE_INTERRUPT:
            raise OverLimit(TIMED_OUT, f"the query took over {seconds:g} s of CPU time") from None
        if code == sqlite3.SQLITE_TOOBIG:
            raise OverLimit(TOO_LARGE, f"the query has a value of over {MAX_VALUE_BYTES:,} bytes") from None
        raise QueryFailed(str(error)) from None
