"""The `sql_execution` metric: does the model's query give the gold query's rows?"""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from snaketune.data.records import cell
from snaketune.errors import BadRow
from snaketune.tasks.metric import Prediction, Unscorable
from snaketune.tasks.sql import database

FENCE = re.compile(r"```(?:sqlite|sql)?\s*(.*?)(?:```|\Z)", re.DOTALL | re.IGNORECASE)
NOT_CODE = re.compile(r"'[^']*'|\"[^\"]*\"|`[^`]*`|\[[^\]]*\]|--[^\n]*|/\*.*?\*/", re.DOTALL)


def query_in(reply: str) -> str:
    """The first fenced block if there is one, so that a chatty model is judged by its SQL."""
    reply = reply.rpartition("</think>")[2]
    return (fenced[1] if (fenced := FENCE.search(reply)) else reply).strip()


def orders_rows(query: str) -> bool:
    """Whether the outermost query has an ORDER BY. One in a subquery, a window or a string does not count."""
    code, nested = NOT_CODE.subn(" ", query)[0], 1
    while nested:
        code, nested = re.subn(r"\([^()]*\)", " ", code)
    return re.search(r"\border\s+by\b", code, re.IGNORECASE) is not None


def sql_execution(
    prediction: Prediction, databases: str | None = None, seconds: float = 5, max_rows: int = 100_000
) -> float:
    row = prediction.row
    if databases and cell(row, "db_id") is not None:
        path = database.locate(databases, str(cell(row, "db_id")))
    elif not (path := Path(str(row.get("database")))).is_file():
        fix = "build the rows with text2sql, or give them a db_id and set the eval's options.databases"
        raise BadRow("sql_execution does not know the row's database", detail=fix)

    def result(query: str) -> list[tuple[Any, ...]]:
        # Sums in another order differ in their last digits.
        rows = database.run(path, query, seconds, max_rows)
        return [tuple(float(f"{v:.12g}") if isinstance(v, float) and v % 1 else v for v in each) for each in rows]

    gold_query = query_in(prediction.reference or str(cell(row, "query") or ""))
    try:
        gold = result(gold_query)
    except database.QueryFailed:
        raise Unscorable("gold_failed") from None
    try:
        ours = result(query_in(prediction.reply))
    except database.QueryFailed:
        return 0.0
    return float(ours == gold if orders_rows(gold_query) else Counter(ours) == Counter(gold))
