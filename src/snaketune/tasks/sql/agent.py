"""The `sql_agent` environment: the model is told no schema. It looks at the tables, tries queries, and then answers."""

import re
from contextlib import closing
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from snaketune.data.messages import Completion
from snaketune.errors import Unscorable, UserError
from snaketune.rollouts.trajectory import Trajectory
from snaketune.tasks.sql import database, questions
from snaketune.tasks.sql.execution import MAX_ROWS, check_rule, query_in, sql_execution

INSTRUCTION = "Look at the SQLite database, try a query, then answer with the query alone."
SHOWN_CHARACTERS = 600


class SqlAgent:
    """An environment whose tools look at a database. The model reads their docstrings, so changing one changes rows."""

    is_share = True
    scoring_version = 2
    """Scores of another version do not compare, so evals are made again. No model is."""

    def __init__(
        self,
        databases: str = "",
        instruction: str = INSTRUCTION,
        rows: int = 3,
        seconds: float = 5,
        rule: str = "spider",
    ) -> None:
        """Check the options. `rows` of a result are shown to the model."""
        questions.require_folder(databases)
        check_rule(rule)
        database.check_seconds(seconds)
        self.databases, self.instruction, self.rows, self.seconds = databases, instruction, rows, seconds
        self.rule = rule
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
            return self._shown(episode, sql)
        except database.OverLimit:
            raise  # the model is told, and it is counted and named as a tool's error
        except database.QueryFailed as error:
            return f"Error: {error}"

    def _shown(self, episode: dict[str, Any], sql: str) -> str:
        with closing(database.rows(Path(episode["database"]), sql, self.seconds)) as found:
            lines = [", ".join(str(value)[:SHOWN_CHARACTERS] for value in row) for row in islice(found, self.rows)]
            number = len(lines) + sum(1 for _ in islice(found, MAX_ROWS))
        more = f"\n({'at least ' * (number >= MAX_ROWS)}{min(number, MAX_ROWS):,} rows)" if number > self.rows else ""
        return "\n".join(lines)[:SHOWN_CHARACTERS].encode(errors="replace").decode() + more if number else "(no rows)"

    def score(self, episode: dict[str, Any], reply: str) -> dict[str, float]:
        """Score whether the query is `correct`, and whether it `runs`.

        That pays only for a query that reads a table which the right one reads, so `SELECT 1` earns nothing.
        """
        made = Trajectory({"database": episode["database"]}, episode["gold"]).with_reply(Completion(reply))
        correct, query = sql_execution(made, seconds=self.seconds, rule=self.rule), query_in(reply)
        related = set(_named(episode["database"], query)) & set(_named(episode["database"], episode["gold"]))
        return {"correct": correct, "runs": float(correct or (bool(related) and self._runs(episode, query)))}

    def _runs(self, episode: dict[str, Any], query: str) -> bool:
        try:
            self._shown(episode, query)
        except database.OverLimit as error:
            raise Unscorable(error.cause) from None
        except database.QueryFailed:
            return False
        return True

    def expert(self, episode: dict[str, Any]) -> dict[str, Any] | str:
        """Return the next reply of an agent that knows the right query, and so never has to correct itself."""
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
