"""Counts the trained tool calls that break their tool's schema."""

from snaketune.data.messages import is_trained
from snaketune.data.records import Row
from snaketune.data.tools.validation import schema_violation
from snaketune.terminal import count


class InvalidCalls:
    def __init__(self) -> None:
        self.calls, self.first = 0, ""

    def add(self, row: Row, place: str) -> None:
        """Check a row's calls, but for those that are given as bad examples, which may well break their schema."""
        if "tools" not in row:
            return
        replies = row.get("messages") or row.get("chosen") or (row["completion"] if row.get("label") else [])
        for call in (call for reply in filter(is_trained, replies) for call in reply.get("tool_calls", ())):
            if violation := schema_violation(call, row["tools"]):
                self.calls += 1
                self.first = self.first or f"{place}: {violation}"

    def notes(self) -> list[str]:
        warning = (
            f"warning: the schemas of the tools do not allow {count(self.calls, 'call')}, which the model would "
            f"learn (first: {self.first}). Mend the calls or the schemas"
        )
        return [warning] if self.calls else []
