"""On the user's machine: start a job, follow it, and bring its results home."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from huggingface_hub import get_token

from snaketune.backends.hf_jobs import bundle
from snaketune.backends.hf_jobs.bucket import Bucket
from snaketune.backends.hf_jobs.mirror import BUNDLE, Mirror, files_of
from snaketune.build import runner, stamps, store
from snaketune.build.plan import Plan
from snaketune.errors import UserError
from snaketune.hub import retries
from snaketune.system.files import LOGS, STATE, read_json, write_json
from snaketune.terminal import say

LAST_JOB = STATE / "job.json"
ENDED = ("COMPLETED", "CANCELED", "ERROR", "DELETED")


def last() -> dict[str, str] | None:
    """Return the job that was last submitted from this workspace."""
    return read_json(LAST_JOB) if LAST_JOB.exists() else None


def has_work(plan: Plan) -> bool:
    """Return whether a job would have anything to do."""
    return any(stage.kind.cacheable for stage in plan.stale)


def start(
    plan: Plan,
    mirror: Mirror,
    flavor: str,
    timeout: str,
    image: str,
    namespace: str,
    secrets: Mapping[str, str],
    packages: Sequence[str],
) -> dict[str, str]:
    """Upload the workspace and its current results, and start a job."""
    bucket = mirror.repo if any(stage.kind.costly for stage in plan.stale) and Bucket(mirror.repo).create() else ""
    with tempfile.TemporaryDirectory(dir=STATE) as scratch:
        bundle.write(plan, Path(scratch, BUNDLE))
        files, folders = {BUNDLE: Path(scratch, BUNDLE)}, []
        for stage in plan.stages.values():
            current = stage.kind.cacheable and plan.verdicts[stage.id].current
            if current and mirror.stamp(stage) != stamps.read(stage.result):
                say(f"sending {stage.id}")
                files |= files_of(stage)
                folders.append(str(stage.result))
        retries.patiently(partial(mirror.commit, files, folders, "submit"))
    retries.patiently(mirror.free_space)
    places = {"SNAKETUNE_REPO": mirror.repo, "SNAKETUNE_BUCKET": bucket}
    job = mirror.api.run_job(
        image=image,
        command=bundle.command(plan, packages),
        env=places | {"PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        secrets={"HF_TOKEN": get_token(), **secrets},
        flavor=flavor,
        timeout=timeout,
        namespace=namespace,
        name="snaketune",
    )
    details = {"id": job.id, "namespace": namespace, "repo": mirror.repo, "url": job.url}
    write_json(LAST_JOB, details)
    return details


def status(mirror: Mirror, job: dict[str, str]) -> tuple[str, str]:
    """Return a job's stage, such as RUNNING, and the Hub's message on it."""
    try:
        found = retries.patiently(lambda: mirror.api.inspect_job(job_id=job["id"], namespace=job["namespace"])).status
    except Exception as error:
        if retries.status(error) != 404:
            raise
        return "DELETED", "the Hub does not know it, or not for this token"
    return str(getattr(found.stage, "value", found.stage)), found.message or ""


def follow(mirror: Mirror, job: dict[str, str]) -> None:
    """Show a job's log until it ends."""
    if status(mirror, job)[0] == "DELETED":
        return
    say(f"following {job['url']}. Ctrl-C leaves it running, and `snaketune submit --fetch` comes back to it.")
    for line in mirror.api.fetch_job_logs(job_id=job["id"], namespace=job["namespace"], follow=True):
        say(line)
    while status(mirror, job)[0] not in ENDED:
        time.sleep(2)


def bring_home(mirror: Mirror, plan: Plan) -> Plan:
    """Download and put into place what jobs have made, and return the plan afterwards.

    It goes stage by stage, since each one's key is known only once those before it are in place.
    """
    retries.patiently(mirror.refresh)
    for stage in list(plan.stages.values()):
        verdict = plan.verdicts[stage.id]
        if not verdict.reason or verdict.identity.unknown or stage.ref:
            continue
        if not verdict.kept and stage.kind.cacheable:
            if not (stamp := mirror.stamp(stage)) or not store.is_same_work(stage.result, stamp, verdict.identity):
                continue
            say(f"bringing home {stage.id}")
            retries.patiently(partial(mirror.get_result, stage, stamp["key"]))
            if not store.Shelf().find(stage, verdict.identity):  # its files showed what its stamp did not
                continue
        runner.run(plan.config, stage)
        plan = plan.anew()
    mirror.get(str(LOGS), LOGS)
    return plan


def require_finished(mirror: Mirror, job: dict[str, str], plan: Plan) -> None:
    """Raise if the job ended with stages left."""
    stage, message = status(mirror, job)
    if has_work(plan):
        raise UserError(
            f"the job ended as {stage}{f' ({message})' if message else ''}, with stages left. What it finished is "
            "here, and its checkpoints are kept: `snaketune submit` resumes from them."
        )
