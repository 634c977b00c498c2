"""On the rented machine: take up where the repo left off, run Snakemake, and send everything back as it is written."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

from snaketune import config, tasks
from snaketune.backends.hf_jobs import tracking
from snaketune.backends.hf_jobs.mirror import Mirror
from snaketune.backends.hf_jobs.sender import Sender
from snaketune.build.graph import Stage
from snaketune.build.plan import Plan
from snaketune.hub import retries
from snaketune.installation import BUNDLED
from snaketune.system.files import LOGS

SECONDS_BETWEEN_LOOKS = 1
FAILURES_IN_A_ROW = 8
"""Of those that waiting does not mend, such as a token that was revoked."""


def take_up(mirror: Mirror) -> list[Stage]:
    """Download the results and checkpoints of earlier jobs, and return the stages whose results are to be sent."""
    retries.patiently(mirror.refresh)
    plan = Plan(*config.load([config.DEFAULT_CONFIG], tasks.catalog()))
    stages = [stage for stage in plan.stages.values() if stage.kind.cacheable]
    for folder in (LOGS, *(stage.result for stage in stages)):
        retries.patiently(partial(mirror.get, str(folder), folder))
    plan = plan.anew()
    for stage in (stage for stage in plan.stale if stage.kind.costly):
        retries.patiently(partial(mirror.get_checkpoints, stage, plan.verdicts[stage.id].identity))
    return stages


def watch(run: subprocess.Popen[bytes], sender: Sender) -> int:
    """Send what the run writes until it has ended and all is sent, and return its exit status.

    A Hub that is slow, busy or away never stops the run. After the run, only the job's timeout ends the wait.
    """
    while True:
        ended = run.poll() is not None
        if sender.send(last=ended) and ended:
            return run.returncode
        if sender.for_results.refusals >= FAILURES_IN_A_ROW:
            run.kill()
            sys.exit("error: stopping, since the Hub refuses what this job makes.")
        if ended and not sender.for_results.failures and sender.for_checkpoints.refusals >= FAILURES_IN_A_ROW:
            sys.exit("error: the results are sent, but the Hub refuses to change the checkpoints.")
        time.sleep(SECONDS_BETWEEN_LOOKS)


def main() -> int:
    mirror = Mirror(os.environ["SNAKETUNE_REPO"], os.environ.get("SNAKETUNE_BUCKET", ""))
    try:
        stages = take_up(mirror)
    except Exception as error:
        if not retries.is_the_hubs(error):
            raise
        sys.exit(f"error: cannot read {mirror.repo}: {retries.problem(error)}. Submit again.")
    sender = Sender(mirror, stages)
    os.environ.setdefault("TRACKIO_DIR", str(tracking.TRACKIO.absolute()))
    gpus = max([1, *(stage.gpus for stage in stages)])
    options = ["--snakefile", str(BUNDLED / "Snakefile"), "--keep-going", "--cores", "1", "--resources", f"gpu={gpus}"]
    run = subprocess.Popen([sys.executable, "-m", "snakemake", *options])
    signal.signal(signal.SIGTERM, lambda *_: run.terminate())
    return watch(run, sender)


if __name__ == "__main__":
    sys.exit(main())
