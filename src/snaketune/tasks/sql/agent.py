"""The `sql_agent` environment: the model is told no schema. It looks at the tables, tries queries, and then answers."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from snaketune.errors import UserError
from snaketune.tasks.metric import Prediction
from snaketune.tasks.sql import database, questions
from snaketune.tasks.sql.execution import query_in, sql_execution

INSTRUCTION = "Look at the SQLite database, try a query, then answer with the query alone."
MAX_ROWS, SHOWN_CHARACTERS = 100_000, 600


class SqlAgent:
    def __init__(self, databases: str = "", instruction: str = INSTRUCTION, rows: int = 3, seconds: float = 5) -> None:
        """`rows` of a result are shown to the model."""
        questions.require_folder(databases)
        self.databases, self.instruction, self.rows, self.seconds = databases, instruction, rows, seconds
        self.tools = [self.tables, self.columns, self.run]

    def reset(self, seed: int, **row: Any) -> dict[str, Any]:
        if not row:
            raise UserError("sql_agent needs a `source` with db_id, question and query. Add one.")
        values = questions.values_of(row)
        prompt = [{"role": "system", "content": self.instruction}, {"role": "user", "content": values["question"]}]
        path = database.locate(self.databases, values["db_id"])
        return {"prompt": prompt, "database": path.as_posix(), "gold": values["query"]}

    def tables(self, episode: dict[str, Any]) -> str:
        """Lists the tables."""
        return ", ".join(_tables(episode["database"]))

    def columns(self, episode: dict[str, Any], tables: list[str]) -> str:
        """Lists their columns."""
        known = {name.casefold(): line for name, line in _tables(episode["database"]).items()}
        return "\n".join(known.get(name.casefold(), f"Error: no such table: {name}") for name in tables)

    def run(self, episode: dict[str, Any], sql: str) -> str:
        """Runs a read-only query."""
        try:
            found = database.run(Path(episode["database"]), sql, self.seconds, MAX_ROWS)
        except database.QueryFailed as error:
            return f"Error: {error}"
        shown = "\n".join(", ".join(map(str, row)) for row in found[: self.rows])[:SHOWN_CHARACTERS]
        more = f"\n({len(found):,} rows)" if len(found) > self.rows else ""
        return shown.encode(errors="replace").decode() + more if found else "(no rows)"

    def score(self, episode: dict[str, Any], reply: str) -> dict[str, float]:
        """`runs` pays for a query only if it reads a table that the right one reads, so `SELECT 1` earns nothing."""
        made = Prediction({"database": episode["database"]}, episode["gold"], reply)
        correct, query = sql_execution(made, seconds=self.seconds), query_in(reply)
        related = set(_named(episode["database"], query)) & set(_named(episode["database"], episode["gold"]))
        runs = bool(related) and not self.run(episode, query).startswith("Error: ")
        return {"correct": correct, "runs": float(correct or runs)}

    def expert(self, episode: dict[str, Any]) -> dict[str, Any] | str:
        """It knows the right query, and so never has to correct itself."""
        steps: list[dict[str, Any]] = [
            {"name": "tables", "arguments": {}},
            {"name": "columns", "arguments": {"tables": _named(episode["database"], episode["gold"])}},
            {"name": "run", "arguments": {"sql": episode["gold"]}},
        ]
        done = sum(message["role"] == "assistant" for message in episode["messages"])
        return {"tool_calls": [steps[done]]} if done < len(steps) else episode["gold"]


@cache
def _tables(path: str) -> dict[str, str]:
    return {line.partition("(")[0]: line for line in database.schema(Path(path)).splitlines()}


def _named(path: str, query: str) -> list[str]:
    read = r"\b(?:from|join)\s+[\"`\[]?{}(?!\w)"
    return [name for name in _tables(path) if re.search(read.format(re.escape(name)), query, re.IGNORECASE)]
