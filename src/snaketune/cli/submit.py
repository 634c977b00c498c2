"""Run what is stale on Hugging Face Jobs, and bring the results home.

Submitting again resumes from the last checkpoint. While a job is still running, it follows that job instead.
"""

import argparse
import re
from pathlib import Path

from snaketune import workflow
from snaketune.backends.hf_jobs import extras
from snaketune.build import preflight
from snaketune.errors import UserError
from snaketune.hub import retries
from snaketune.system import locks
from snaketune.terminal import say
from snaketune.workflow import early_stages, end_of_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--flavor", default="a10g-large", help="from `hf jobs hardware` (default: a10g-large)")
    parser.add_argument("--timeout", default="4h", help="such as 90m or 4h (default: 4h)")
    parser.add_argument("--repo", help="a private dataset repo for this workspace (default: YOU/snaketune-FOLDER)")
    parser.add_argument("--namespace", help="the user or organisation that pays (default: you)")
    parser.add_argument("--image", default="python:3.12", help="any image with Python 3.11 or later and pip")
    parser.add_argument(
        "--secret", action="append", default=[], metavar="NAME[=VALUE]", help="a variable for the job; may be repeated"
    )
    parser.add_argument(
        "--with", action="append", default=[], dest="packages", metavar="PACKAGE", help="one more package to install"
    )
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--detach", action="store_true", help="return once the job is started")
    choice.add_argument("--fetch", action="store_true", help="start nothing: wait for the last job and get its results")


def main(options: argparse.Namespace) -> None:
    from huggingface_hub import get_token

    if not re.fullmatch(r"[1-9]\d*(\.\d+)?[smhd]|[1-9]\d*", options.timeout):
        raise UserError(f"--timeout: '{options.timeout}' is not a time. Write it as 90m, 4h or 2d.")
    if not get_token():
        raise UserError("you are not logged in to the Hub. Run `hf auth login` with a token that may write.")
    secrets = extras.secrets(options.secret)
    packages = extras.packages(options.packages)
    try:
        _submit(options, secrets, packages)
    except Exception as error:
        if isinstance(error, UserError) or not retries.is_the_hubs(error):
            raise
        fix = "Check the token's rights, the options and the network"
        fix = retries.FULL if retries.is_full(error) else "Run again later" if retries.busy(error) else fix
        raise UserError(f"the Hub: {retries.problem(error)}. {fix}.") from None


def _submit(options: argparse.Namespace, secrets: dict[str, str], packages: list[str]) -> None:
    from huggingface_hub import HfApi

    from snaketune.backends.hf_jobs import bundle, submission, tracking
    from snaketune.backends.hf_jobs.mirror import Mirror

    plan, job = workflow.plan(), submission.last()
    if options.fetch and not job:
        raise UserError("no job was submitted from this workspace. Leave out --fetch.")
    running = job and submission.status(Mirror(job["repo"]), job)[0] not in submission.ENDED
    if not running and not options.fetch:
        bundle.user_files(plan)
        # A fault in the data is found here, before a GPU is paid for.
        plan, errors = early_stages.build([], plan, early_stages.stages(plan))
        early_stages.raise_all(errors)
        preflight.require_nodes(plan, plan.stale)
        preflight.require(plan.config, plan.stale)
        user = retries.patiently(HfApi().whoami)["name"]
        folder = re.sub(r"[^A-Za-z0-9]+", "-", Path.cwd().name).strip("-")[:80] or "workspace"
        mirror = Mirror(options.repo or (job["repo"] if job else f"{user}/snaketune-{folder}"))
        mirror.create()
        with locks.hold_workspace():
            end_of_run.commit(plan := submission.bring_home(mirror, workflow.plan()))
            if not submission.has_work(plan):
                say(f"Nothing to submit: every result is current.\n{end_of_run.summary(plan)}")
                end_of_run.require_released(plan)
                return
            for notice in dict.fromkeys(tracking.notices(plan, secrets, user)):
                say(notice)
            machine = options.flavor, options.timeout, options.image, options.namespace or user
            job = submission.start(plan, mirror, *machine, secrets, packages)
    assert job
    if options.detach:
        say(
            f"{job['url']} is {'still running' if running else 'started'}. `snaketune submit --fetch` gets its results."
        )
        return
    mirror = Mirror(job["repo"])
    submission.follow(mirror, job)
    with locks.hold_workspace():
        end_of_run.commit(plan := submission.bring_home(mirror, workflow.plan()))
    submission.require_finished(mirror, job, plan)
    say(end_of_run.summary(plan))
    end_of_run.require_released(plan)
