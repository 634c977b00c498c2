"""Shows a failed job's cause in place of Snakemake's report, and ends useless retries."""

import logging
import sys
from collections import Counter
from typing import Any

from snaketune.build import store
from snaketune.build.graph import Stage
from snaketune.system.files import STATE, read_json
from snaketune.training import checkpoints
from snaketune.upstream import snakemake
from snaketune.workflow.frozen_config import FAILURES

ATTEMPTS_WITHOUT_PROGRESS = 3


class JobFailures:
    """The jobs of a run that have failed, each with its message."""

    def __init__(self, workflow: snakemake.SnakemakeWorkflow, stages: dict[str, Stage]) -> None:
        """`stages` are by the names of their rules."""
        self.workflow, self.by_rule = workflow, stages
        self.messages: dict[str, str] = {}
        self.attempts: Counter[tuple[str, Any]] = Counter()
        self.handled: set[tuple[str, int]] = set()
        self.any_error = self.users_failed = False
        self.real = False
        """Whether something has failed that is not a gate."""

    def follow(self, record: logging.LogRecord) -> None:
        """Note a failure that Snakemake logs, and decide whether its job is tried again and the others go on."""
        self.any_error |= record.levelno >= logging.ERROR
        if (event := snakemake.event_in(record)).name != "job_error":
            return
        if (stage := self.by_rule.get(event.rule)) is None:
            self.real = self.users_failed = True
        else:
            attempt, _ = self.workflow.attempts(event.rule)
            if (stage.id, attempt) not in self.handled and stage.id not in self.messages:
                self.handled.add((stage.id, attempt))
                self._judge(stage, event)
        # A failed gate stops only what needs it: other releases and the report go on.
        self.workflow.keep_going(not self.real)

    def worth_showing(self, record: logging.LogRecord) -> bool:
        """Return whether the terminal gets a record. Our jobs speak for themselves, unless with `--verbose`."""
        event, is_error = snakemake.event_in(record), record.levelno >= logging.ERROR
        if event.rule:
            return event.rule not in self.by_rule and (is_error or self._is_users_work(event.rule))
        if is_error:
            return self.users_failed or not (self.messages or any(FAILURES.rglob("*.json")))
        return record.levelno >= logging.WARNING or event.is_from_executor or event.name == "shellcmd"

    def collect_the_rest(self) -> None:
        """Read the failures that no event told of. After Ctrl-C, Snakemake reports no job."""
        for stage in self.by_rule.values():
            if (file := FAILURES / f"{stage.id}.json").exists():
                self.messages.setdefault(stage.id, read_json(file)["message"])
        self.real |= self.any_error and not self.messages

    def _judge(self, stage: Stage, event: snakemake.LogEvent) -> None:
        file = FAILURES / f"{stage.id}.json"
        unexplained = (
            f"{stage.id}: {event.executor_said.strip() or 'the job was killed.'} If it ran out of memory or time, "
            f"raise its `resources`; `snaketune check` shows what it needs.\nIts log: {stage.log}"
        )
        failure: dict[str, Any] = read_json(file) if file.exists() else {"message": unexplained, "lasting": False}
        file.unlink(missing_ok=True)
        progress = tuple(checkpoints.newest(folder) for folder in sorted((store.WORK / stage.id).glob("*")))
        self.attempts[stage.id, progress] += 1
        stuck = self.attempts[stage.id, progress] >= ATTEMPTS_WITHOUT_PROGRESS
        attempt, allowed = self.workflow.attempts(event.rule)
        if failure["lasting"] or stuck or attempt >= allowed:
            self.workflow.end_retries(event.rule)
            self.messages[stage.id] = failure["message"]
            if not failure.get("withheld"):
                self.real = True
                print(f"[{stage.id}] failed", file=sys.stderr)
        else:
            print(f"[{stage.id}] was interrupted, and is submitted again", file=sys.stderr)

    def _is_users_work(self, rule: str) -> bool:
        """Return whether a rule is neither a mere target nor the checkpoint behind `result()`."""
        return self.workflow.runs_something(rule) and not self.workflow.writes_into(rule, STATE)
