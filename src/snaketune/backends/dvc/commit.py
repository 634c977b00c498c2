"""Hands finished results to DVC."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from snaketune.backends.dvc import dvc_file
from snaketune.build import dvc_cache
from snaketune.build.graph import Stage
from snaketune.build.plan import Plan
from snaketune.build.store import UNCOMMITTED
from snaketune.errors import UserError
from snaketune.system.files import LOGS

LOG = LOGS / "dvc.log"


def commit_results(plan: Plan) -> None:
    """Commit the current stages to DVC. A stale one is left out, or DVC would skip it."""
    UNCOMMITTED.touch()
    dvc_file.write_fingerprints(plan)
    done = [stage for stage in dvc_file.stored(plan) if not plan.verdicts[stage.id].reason]
    LOG.parent.mkdir(exist_ok=True)
    with LOG.open("w") as log, _folders_for(plan.withheld):
        command = [sys.executable, "-m", "dvc", "commit", "--force", "--no-relink", dvc_file.GUARD]
        command += [stage.dvc_name for stage in done]
        failed = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False).returncode
    # DVC reports a file that it could not copy, and still ends with 0.
    if failed or dvc_cache.lacking(done):
        said = LOG.read_text(errors="replace").splitlines()
        cause = next((line for line in said if line.startswith("ERROR")), "its cache lacks files; is its disk full?")
        raise UserError(
            f"the results are whole, but DVC could not record them, so `dvc push` would leave them out: {cause} "
            f"See {LOG}. The next run tries again."
        )
    dvc_cache.share(done)
    UNCOMMITTED.unlink(missing_ok=True)


@contextmanager
def _folders_for(withheld: list[Stage]) -> Iterator[None]:
    """Stand an empty folder in for each withheld stage, since `dvc pull` fails for one with nothing on record."""
    for stage in withheld:
        stage.result.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        remove_empty(withheld)


def remove_empty(withheld: list[Stage]) -> None:
    """Remove the empty folders that stood in for withheld stages."""
    for stage in withheld:
        with suppress(OSError):  # it holds an earlier result
            stage.result.rmdir()
