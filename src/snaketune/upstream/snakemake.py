"""What snaketune uses of Snakemake's internals: its workflow object, its log's events, and its SLURM plugin.

Snakemake promises nothing for these, so pyproject.toml allows only the minor version that the tests have run with.
"""

import logging
import os
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snakemake.common.configfile import load_configfile
from snakemake.logging import logger

LogFilter = Callable[[logging.LogRecord], bool]


@dataclass(frozen=True)
class LogEvent:
    """What one record of Snakemake's log says."""

    name: str
    """`workflow_started`, `run_info` once the jobs are known, `job_started`, `job_error`, `progress`, `shellcmd`."""
    rule: str
    """The rule that it is about, if any."""
    executor_said: str
    """For `job_error`, the executor's words on the failure."""
    is_all_done: bool
    """For `progress`, whether every job that is known so far has finished."""
    is_from_executor: bool


def event_in(record: logging.LogRecord) -> LogEvent:
    name, fields = str(getattr(record, "event", None) or ""), vars(record)
    return LogEvent(
        name=name,
        rule=fields.get("rule_name") or "",
        executor_said=fields.get("rule_msg") or "",
        is_all_done=name == "progress" and fields["done"] == fields["total"],
        is_from_executor="snakemake_executor_plugin" in record.pathname,
    )


def listen(listener: Callable[[logging.LogRecord], None]) -> None:
    """Call a function with each record, before any handler gets it. Unlike a hook, no Snakefile can replace it."""

    def passing_all(record: logging.LogRecord) -> bool:
        listener(record)
        return True

    logger.addFilter(passing_all)


def filter_terminal(is_shown: LogFilter) -> None:
    """Keep records off the terminal. The log file still gets them."""
    for handler in logger.handlers:
        if hasattr(handler, "stream") and not isinstance(handler, logging.FileHandler):
            handler.addFilter(is_shown)


class SnakemakeWorkflow:
    """A Snakefile's `workflow`."""

    def __init__(self, workflow: Any) -> None:
        self.workflow = workflow

    # As the Snakefile is read

    @property
    def is_main_process(self) -> bool:
        """False in a cluster job or a rule's `run:`, which read the Snakefile again."""
        return self.workflow.is_main_process

    @property
    def is_dry_run(self) -> bool:
        return self.workflow.output_settings.dryrun

    @property
    def is_verbose(self) -> bool:
        return self.workflow.output_settings.verbose

    @property
    def config(self) -> dict[str, Any]:
        """The Snakefile's `config`."""
        return self.workflow.config

    def config_sources(self, default: Path) -> tuple[list[Path], dict[str, Any]]:
        """Return the files of --configfile, and what --config or a `module`'s `config:` sets on top of them."""
        settings = self.workflow.config_settings
        paths, overrides = list(map(Path, settings.configfiles)), dict(settings.config)
        if self.workflow.modifier.skip_configfile:  # a `module` with a `config:`
            filed = {key: value for path in paths or [default] for key, value in load_configfile(path).items()}
            overrides |= {key: value for key, value in self.config.items() if filed.get(key) != value}
        return paths, overrides

    # From `workflow_started`

    def outputs(self) -> dict[str, list[str]]:
        """Return the output files of each rule that runs something, without those that hold a wildcard."""
        rules = (rule for rule in self.workflow.rules if not rule.norun)
        return {rule.name: [str(file) for file in rule.output if not file.contains_wildcard()] for rule in rules}

    def rules_with_wildcards(self) -> list[str]:
        return [rule.name for rule in self.workflow.rules if not rule.norun and rule.has_wildcards()]

    def can_make(self, rule: str, file: str) -> bool:
        """Return whether a file matches one of a rule's outputs."""
        return bool(self.workflow.get_rule(rule).is_producer(file))

    def runs_something(self, rule: str) -> bool:
        """Return whether a rule is more than a target."""
        return not self.workflow.get_rule(rule).norun

    def writes_into(self, rule: str, folder: Path) -> bool:
        return any(file.startswith(f"{folder}{os.sep}") for file in self.workflow.get_rule(rule).output)

    def outlive_kills(self) -> None:
        """Do without Snakemake's lock, which a kill would leave behind, and rerun the jobs that a kill cut short."""
        self.workflow.execution_settings.lock = False
        self.workflow.dag_settings.force_incomplete = True

    # From `run_info`

    @property
    def runs_jobs_here(self) -> bool:
        return self.workflow.local_exec

    def granted(self, resource: str) -> int | None:
        """Return how much of a resource --resources grants, or None if it sets no limit."""
        found = self.workflow.global_resources.get(resource)
        return None if found is None else found.value

    def rules_asked_for(self) -> set[str]:
        """Name the rules that the targets need, whether or not they will run."""
        return {job.rule.name for job in self.workflow.dag.jobs}

    def rules_to_run(self) -> set[str]:
        return {job.rule.name for job in self.workflow.dag.needrun_jobs()}

    def rules_forced(self) -> set[str]:
        """Name the rules of --forcerun and --forceall."""
        return {rule.name for rule in self.workflow.dag.forcerules}

    def slurm_executors(self) -> list[Any]:
        executors = {self.workflow.scheduler.get_executor(job) for job in self.workflow.dag.jobs}
        return [each for each in executors if type(each).__module__ == "snakemake_executor_plugin_slurm"]

    # At `job_error`

    def attempts(self, rule: str) -> tuple[int, int]:
        """Return which attempt of a rule's one job has just failed, and how many --retries allows in all."""
        job = self._job(rule)
        return job.attempt, job.restart_times + 1

    def end_retries(self, rule: str) -> None:
        job = self._job(rule)
        job.attempt = job.restart_times + 1

    def keep_going(self, wanted: bool) -> None:
        """Say whether the jobs that do not need the failed one go on. With --keep-going they do in any case."""
        self.workflow.scheduler.keepgoing = self.workflow.execution_settings.keep_going or wanted

    def _job(self, rule: str) -> Any:
        return next(job for job in self.workflow.dag.jobs if job.rule.name == rule)


def fail_slurm_jobs(executor: Any, failures: Callable[[str], Iterator[tuple[str, str]]]) -> None:
    """Have the SLURM plugin give up on further jobs, each time that it looks at the queue.

    `failures` gets the name that all jobs of this run have in SLURM, and yields the id of each such job with a message.
    """
    still_active = executor.check_active_jobs

    async def check(jobs: list[Any]) -> AsyncIterator[Any]:
        failed = dict(failures(executor.run_uuid)) if jobs else {}
        for job in (job for job in jobs if job.external_jobid in failed):
            executor.report_job_error(job, msg=failed[job.external_jobid])
        async for job in still_active([job for job in jobs if job.external_jobid not in failed]):
            yield job

    executor.check_active_jobs = check
