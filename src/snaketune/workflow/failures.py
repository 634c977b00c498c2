"""Shows a failed job's cause in place of Snakemake's report, and ends useless retries."""

import logging
import sys
from collections import Counter
from typing import Any

from snaketune.build import store
from snaketune.build.graph import Stage
from snaketune.system.files import read_json
from snaketune.training import checkpoints
from snaketune.workflow.frozen import FAILURES

ATTEMPTS_WITHOUT_PROGRESS = 3


class JobFailures(logging.Filter):
    def __init__(self, workflow: Any, stages: dict[str, Stage]) -> None:
        """`stages` are by the names of their rules."""
        super().__init__()
        self.workflow, self.by_rule = workflow, stages
        self.messages: dict[str, str] = {}
        self.attempts: Counter[tuple[str, Any]] = Counter()
        self.handled: set[tuple[str, int]] = set()
        self.any_error = self.users_failed = False
        self.real = False
        """Whether something has failed that is not a gate."""

    def filter(self, record: logging.LogRecord) -> bool:
        self.any_error |= record.levelno >= logging.ERROR
        if getattr(record, "event", None) != "job_error":
            return True
        if (stage := self.by_rule.get(rule := vars(record)["rule_name"])) is None:
            self.real = self.users_failed = True
        else:
            job = next(job for job in self.workflow.dag.jobs if job.rule.name == rule)
            if (stage.id, job.attempt) not in self.handled and stage.id not in self.messages:
                self.handled.add((stage.id, job.attempt))
                self._judge(stage, job, getattr(record, "rule_msg", None) or "")
        # A failed gate stops only what needs it: other releases and the report go on.
        self.workflow.scheduler.keepgoing = self.workflow.execution_settings.keep_going or not self.real
        return True

    def worth_showing(self, record: logging.LogRecord) -> bool:
        """Our jobs speak for themselves. Snakemake's account stays in its log file, and `--verbose` shows it."""
        if rule := getattr(record, "rule_name", None):
            return rule not in self.by_rule and (record.levelno >= logging.ERROR or _is_users(self.workflow, rule))
        if record.levelno >= logging.ERROR:
            return self.users_failed or not (self.messages or any(FAILURES.rglob("*.json")))
        from_executor = "snakemake_executor_plugin" in record.pathname
        return record.levelno >= logging.WARNING or from_executor or getattr(record, "event", None) == "shellcmd"

    def collect_the_rest(self) -> None:
        """After Ctrl-C, Snakemake reports no job."""
        for stage in self.by_rule.values():
            if (file := FAILURES / f"{stage.id}.json").exists():
                self.messages.setdefault(stage.id, read_json(file)["message"])
        self.real |= self.any_error and not self.messages

    def _judge(self, stage: Stage, job: Any, scheduler_said: str) -> None:
        file = FAILURES / f"{stage.id}.json"
        unexplained = (
            f"{stage.id}: {scheduler_said.strip() or 'the job was killed.'} If it ran out of memory or time, raise its "
            f"`resources`; `snaketune check` shows what it needs.\nIts log: {stage.log}"
        )
        failure: dict[str, Any] = read_json(file) if file.exists() else {"message": unexplained, "lasting": False}
        file.unlink(missing_ok=True)
        progress = tuple(checkpoints.newest(folder) for folder in sorted((store.WORK / stage.id).glob("*")))
        self.attempts[stage.id, progress] += 1
        stuck = self.attempts[stage.id, progress] >= ATTEMPTS_WITHOUT_PROGRESS
        if failure["lasting"] or stuck or job.attempt > job.restart_times:
            job.attempt = job.restart_times + 1
            self.messages[stage.id] = failure["message"]
            if not failure.get("withheld"):
                self.real = True
                print(f"[{stage.id}] failed", file=sys.stderr)
        else:
            print(f"[{stage.id}] was interrupted, and is submitted again", file=sys.stderr)


def _is_users(workflow: Any, name: str) -> bool:
    rule = workflow.get_rule(name)
    return not rule.norun and not any(file.startswith(str(FAILURES.parent)) for file in rule.output)
