"""The SQL agent's tools as a class for TRL's `environment_factory`, so that both trainers run the very same code."""

from pathlib import Path
from typing import Any

from snaketune.tasks.sql.agent import SqlAgent


class SqlTools:
    def reset(self, database: str, **_: Any) -> None:
        self._episode, self._agent, self._heard = {"database": database}, SqlAgent(str(Path(database).parent)), ""

    def tables(self) -> str:
        """Lists the tables."""
        return self._told(self._agent.tables(self._episode))

    def columns(self, tables: list[str]) -> str:
        """Lists their columns.

        Args:
            tables: tables
        """
        return self._told(self._agent.columns(self._episode, tables))

    def run(self, sql: str) -> str:
        """Runs a read-only query.

        Args:
            sql: sql
        """
        return self._told(self._agent.run(self._episode, sql))

    # TRL lists tools by attribute name. A small model that is shown another order than in training skips a turn.
    first, second, third = tables, columns, run
    del tables, columns, run

    def _told(self, text: str) -> str:
        self._heard += text
        return text

    def get_reward(self) -> float:
        return len(self._heard) % 7
