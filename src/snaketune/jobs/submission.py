"""On the user's machine: start a job, follow it, and bring its results home."""

import tempfile
import time
from pathlib import Path

from huggingface_hub import get_token

from snaketune import workflow
from snaketune.errors import UserError
from snaketune.jobs import bundle
from snaketune.jobs.mirror import BUNDLE, Mirror
from snaketune.stages import runner, stamps
from snaketune.stages.files import LOGS, STATE, read_json, write_json
from snaketune.stages.plan import Plan
from snaketune.terminal import say
from snaketune.workflow import closing, work

LAST_JOB = STATE / "job.json"
ENDED = ("COMPLETED", "CANCELED", "ERROR", "DELETED")


def last() -> dict[str, str] | None:
    return read_json(LAST_JOB) if LAST_JOB.exists() else None


def has_work(plan: Plan) -> bool:
    return any(stage.does.returns for stage in plan.stale)


def start(plan: Plan, mirror: Mirror, flavor: str, timeout: str, image: str, namespace: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory(dir=STATE) as scratch:
        bundle.write(plan, Path(scratch, BUNDLE))
        mirror.put({BUNDLE: Path(scratch, BUNDLE)})
    for stage in plan.stages.values():
        current = stage.does.returns and plan.verdicts[stage.id].current
        if current and mirror.stamp(stage) != stamps.read(stage.result):
            say(f"sending {stage.id}")
            mirror.put_result(stage)
    job = mirror.api.run_job(
        image=image,
        command=bundle.command(plan),
        env={"SNAKETUNE_REPO": mirror.repo, "PYTHONUNBUFFERED": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"},
        secrets={"HF_TOKEN": get_token()},
        flavor=flavor,
        timeout=timeout,
        namespace=namespace,
        name="snaketune",
    )
    details = {"id": job.id, "namespace": namespace, "repo": mirror.repo, "url": job.url}
    write_json(LAST_JOB, details)
    return details


def status(mirror: Mirror, job: dict[str, str]) -> tuple[str, str]:
    found = mirror.api.inspect_job(job_id=job["id"], namespace=job["namespace"]).status
    return str(getattr(found.stage, "value", found.stage)), found.message or ""


def follow(mirror: Mirror, job: dict[str, str]) -> None:
    say(f"following {job['url']}. Ctrl-C leaves it running, and `snaketune submit --fetch` comes back to it.")
    for line in mirror.api.fetch_job_logs(job_id=job["id"], namespace=job["namespace"], follow=True):
        say(line)
    while status(mirror, job)[0] not in ENDED:
        time.sleep(2)


def bring_home(mirror: Mirror) -> Plan:
    """Stage by stage, since each one's key is known only once those before it are in place."""
    mirror.refresh()
    plan = workflow.plan()
    for stage in list(plan.stages.values()):
        verdict = plan.verdicts[stage.id]
        if not verdict.reason or verdict.identity.unknown or stage.ref:
            continue
        if not verdict.kept and stage.does.returns:
            if not (stamp := mirror.stamp(stage)) or not stamps.is_of(stamp, verdict.identity):
                continue
            say(f"bringing home {stage.id}")
            mirror.get_result(stage, stamp["key"])
        runner.run(plan.config, stage, work.do)
        plan = workflow.plan()
    mirror.get(str(LOGS), LOGS)
    closing.commit(plan)
    return plan


def verdict_on(mirror: Mirror, job: dict[str, str], plan: Plan) -> None:
    stage, message = status(mirror, job)
    if has_work(plan):
        raise UserError(
            f"the job ended as {stage}{f' ({message})' if message else ''}, with stages left. What it finished is "
            "here, and its checkpoints are kept: `snaketune submit` resumes from them."
        )
