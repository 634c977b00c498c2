"""The `sql_execution` metric: does the model's query give the gold query's rows?"""

import re
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

from snaketune.data.records import Row, cell
from snaketune.errors import BadRow, Unscorable, UserError
from snaketune.rollouts.trajectory import Trajectory
from snaketune.scoring.metric import TOO_LARGE
from snaketune.tasks.sql import database, results
from snaketune.terminal import say

RULES = ("spider", "bird")
MAX_ROWS = 100_000
CELLS_IN_A_ROW = 50
"""A gold result may have `max_rows` times as many values: 40 MB of hashes by default."""
FENCE = re.compile(r"```(?:sqlite|sql)?\s*(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)
ORDER_BY = re.compile(r"order\s+by", re.IGNORECASE)
THIS_YEAR = re.compile(r"year\s*\(\s*curdate\s*\(\s*\)\s*\)", re.IGNORECASE)


_say_once = cache(say)


def query_in(reply: str) -> str:
    """Return a reply's query: its first fenced block if there is one, so that a chatty model is judged by its SQL."""
    reply = reply.rpartition("</think>")[2]
    return (fenced[1] if (fenced := FENCE.search(reply)) else reply).strip()


def check_rule(rule: Any) -> None:
    if rule not in RULES:
        raise UserError(f"options.rule: should be {' or '.join(RULES)}, not {rule!r}.")


def sql_execution(
    trajectory: Trajectory,
    databases: str | None = None,
    seconds: float = 5,
    max_rows: int = MAX_ROWS,
    rule: str = "spider",
) -> float:
    """Give the verdict of Spider's evaluator, with DISTINCT kept, or of BIRD's."""
    check_rule(rule)
    database.check_seconds(seconds)
    if type(max_rows) not in (int, float) or not max_rows >= 1:
        raise UserError(f"options.max_rows: should be a number above 0, not {max_rows!r}.")
    paths = [_database_of(trajectory.row, databases)]
    gold_query, query = map(
        query_in, (trajectory.reference or str(cell(trajectory.row, "query") or ""), trajectory.reply)
    )
    if rule == "spider":
        paths, gold_query, query = _test_suite(paths[0]), _mended(gold_query), _mended(query)
    right, stopped = True, ""
    for path in paths:  # the gold query runs on each, so that `gold_failed` does not depend on the reply
        gold = _gold_result(path, gold_query, seconds, max_rows, trajectory.place)
        try:
            right = right and _gives(gold, path, query, seconds, rule, ordered=bool(ORDER_BY.search(gold_query)))
        except database.QueryFailed as error:
            right, stopped = False, error.cause if isinstance(error, database.OverLimit) else ""
    if stopped:
        raise Unscorable(stopped)
    return float(right)


def _database_of(row: Row, databases: str | None) -> Path:
    if databases and cell(row, "db_id") is not None:
        return database.locate(databases, str(cell(row, "db_id")))
    if not (path := Path(str(row.get("database")))).is_file():
        fix = "build the rows with text2sql, or give them a db_id and set the eval's options.databases"
        raise BadRow("sql_execution does not know the row's database", detail=fix)
    return path


def _test_suite(path: Path) -> list[Path]:
    """Return ID/ID.sqlite and the other databases of its folder, which is where Spider's test suites keep theirs."""
    return sorted({path, *path.parent.glob("*.sqlite")}) if path.name == f"{path.parent.name}.sqlite" else [path]


def _mended(query: str) -> str:
    """Mend what Spider's evaluator mends: `> =` and the like, and MySQL's present year, which for it is 2020."""
    return THIS_YEAR.sub("2020", re.sub(r"([<>!]) =", r"\1=", query))


def _gold_result(path: Path, query: str, seconds: float, max_rows: int, place: str) -> list[results.Row]:
    found: list[results.Row] = []
    try:
        with closing(database.rows(path, query, seconds)) as rows:
            for row in rows:
                found.append(results.hashed(row))
                if len(found) * max(len(row), CELLS_IN_A_ROW) > max_rows * CELLS_IN_A_ROW:
                    size = f"{max_rows:,} rows or {max_rows * CELLS_IN_A_ROW:,} values (`max_rows`)"
                    raise database.OverLimit(TOO_LARGE, f"the query gives over {size}")
    except database.QueryFailed as error:
        if isinstance(error, database.OverLimit):
            _say_once(f"warning: {place or path}: gold_failed: {error}")
        raise Unscorable("gold_failed") from None
    return found


def _gives(gold: list[results.Row], path: Path, query: str, seconds: float, rule: str, ordered: bool) -> bool:
    with closing(database.rows(path, query, seconds)) as rows:
        ours = map(results.hashed, rows)
        return results.same_for_bird(gold, ours) if rule == "bird" else results.same_for_spider(gold, ours, ordered)
