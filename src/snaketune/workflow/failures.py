"""Watches Snakemake's log for failed jobs: shows their cause in place of its own report, and ends useless retries."""

import logging
import sys
from collections import Counter
from typing import Any

from snaketune.stages import store
from snaketune.stages.files import read_json
from snaketune.stages.graph import Stage
from snaketune.training import checkpoints
from snaketune.workflow.frozen import FAILURES

ATTEMPTS_WITHOUT_PROGRESS = 3
SHOWN = ("Nothing to be done", "has been submitted with SLURM jobid", "Will exit after")
HIDDEN = ("CalledProcessError", "Exiting because a job", "At least one job did not", "SLURM account")


class Failures(logging.Filter):
    def __init__(self, workflow: Any, stages: dict[str, Stage]) -> None:
        super().__init__()
        self.workflow, self.by_rule = workflow, {stage.rule: stage for stage in stages.values()}
        self.messages: dict[str, str] = {}
        self.attempts: Counter[tuple[str, Any]] = Counter()
        self.handled: set[tuple[str, int]] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        stage = self.by_rule.get(getattr(record, "rule_name", ""))
        if stage and getattr(record, "event", None) == "job_error":
            job = next(job for job in self.workflow.dag.jobs if job.rule.name == stage.rule)
            if (stage.id, job.attempt) not in self.handled and stage.id not in self.messages:
                self.handled.add((stage.id, job.attempt))
                self._judge(stage, job, getattr(record, "rule_msg", None) or "")
        return True

    def collect_the_rest(self) -> None:
        """After Ctrl-C, Snakemake reports no job."""
        for stage in self.by_rule.values():
            if (file := FAILURES / f"{stage.id}.json").exists():
                self.messages.setdefault(stage.id, read_json(file)["message"])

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
            print(f"[{stage.id}] failed", file=sys.stderr)
        else:
            print(f"[{stage.id}] was interrupted, and is submitted again", file=sys.stderr)


def worth_showing(record: logging.LogRecord) -> bool:
    """Jobs speak for themselves. Snakemake's own account of them stays in its log file, and `--verbose` shows it."""
    text = record.getMessage()
    if record.levelno < logging.WARNING:
        return any(words in text for words in SHOWN)
    return getattr(record, "event", None) != "job_error" and not any(words in text for words in HIDDEN)
