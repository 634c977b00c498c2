"""Sends what a job writes, at a pace that the Hub allows. A failure is tried again later, and holds up nothing else."""

import math
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from snaketune.backends.hf_jobs import tracking
from snaketune.backends.hf_jobs.mirror import CHECKPOINTS, Mirror, files_of
from snaketune.build import stamps, store
from snaketune.build.graph import Stage
from snaketune.hub import retries
from snaketune.system.files import LOGS, STATE, files_under, read_json
from snaketune.terminal import say
from snaketune.training import checkpoints

SECONDS_BETWEEN_COMMITS = 120
"""Results, squashes, and checkpoints where there is no bucket then make 90 an hour. The Hub may stop at 128."""
SECONDS_BETWEEN_LOGS = 300
LONGEST_BACKOFF = 300


class Lane:
    """One kind of upload, with a clock of its own."""

    def __init__(self, what: str, spacing: float) -> None:
        self.what, self.spacing = what, spacing
        self.failures = self.refusals = 0
        """In a row. A refusal is a failure that waiting does not mend."""
        self.sent = self.blocked_until = -math.inf

    def run(self, send: Callable[[], bool], hurry: bool) -> bool:
        """Call `send` if it is due, and return whether nothing is left. `send` says whether it had anything to send."""
        if time.monotonic() < max(self.blocked_until, -math.inf if hurry else self.sent + self.spacing):
            return False
        try:
            if send():
                self.sent = time.monotonic()
        except Exception as error:
            self.failures += 1
            self.refusals = 0 if retries.passing(error) else self.refusals + 1
            pause = retries.asked_pause(error)
            pause = min(2**self.failures, LONGEST_BACKOFF) if pause is None else pause
            self.blocked_until = time.monotonic() + pause
            cure = f" {retries.FULL}." if retries.is_full(error) else ""
            say(f"warning: cannot send {self.what}: {retries.problem(error)}.{cure} Trying again in {pause} s.")
            return False
        self.failures = self.refusals = 0
        return True


class Sender:
    """The uploads of one job: results, logs and checkpoints that are newer than what the repo has."""

    def __init__(self, mirror: Mirror, stages: list[Stage]) -> None:
        self.mirror, self.stages = mirror, stages
        self.results = {stage.id: stamps.read(stage.result) for stage in stages}
        self.checkpoints = {stage.id: _newest(stage) for stage in stages}
        self.logs, self.logs_sent = _logs(), time.monotonic()
        self.finished: list[Stage] = []
        """Their results are sent, and their checkpoints are still to be deleted."""
        self.for_results = Lane(f"results to {mirror.repo}", SECONDS_BETWEEN_COMMITS)
        self.for_checkpoints = Lane("a checkpoint", 0 if mirror.bucket else SECONDS_BETWEEN_COMMITS)
        self.for_history = Lane(f"a squash of {mirror.repo}", SECONDS_BETWEEN_COMMITS)

    def send(self, last: bool = False) -> bool:
        """Send what is due, and return whether all is sent."""
        done = self.for_results.run(lambda: self._send_results(last), last)
        done &= self.for_checkpoints.run(self._send_checkpoints, last)
        self.for_history.run(self.mirror.free_space, last and done)  # not worth keeping a machine for
        return done

    def _send_results(self, last: bool) -> bool:
        """Send all results that are new, and the logs, in one commit."""
        now = {stage: stamp for stage in self.stages if (stamp := stamps.read(stage.result))}
        new, logs = [stage for stage in now if now[stage] != self.results[stage.id]], _logs()
        if not new and not (logs != self.logs and (last or time.monotonic() > self.logs_sent + SECONDS_BETWEEN_LOGS)):
            return False
        with tempfile.TemporaryDirectory(dir=STATE) as scratch:
            files = tracking.still_copies(Path(scratch))
            files |= {name: path for stage in new for name, path in files_of(stage).items()}
            folders = [folder for stage in new for folder in (str(stage.result), f"{CHECKPOINTS}/{stage.id}")]
            self.mirror.commit(files, folders, "results")
        self.results |= {stage.id: now[stage] for stage in new}
        self.logs, self.logs_sent = logs, time.monotonic()
        self.finished += [stage for stage in new if stage.kind.costly]
        return True

    def _send_checkpoints(self) -> bool:
        while self.finished and self.mirror.bucket:
            self.mirror.bucket.put({}, f"{CHECKPOINTS}/{self.finished[-1].id}")
            self.finished.pop()
        sent = False
        for stage in self.stages:
            if (checkpoint := _newest(stage)) and checkpoint != self.checkpoints[stage.id]:
                try:
                    best = read_json(checkpoint / "trainer_state.json").get("best_global_step")
                    self.mirror.put_checkpoint(stage, checkpoint, best and checkpoint.with_name(f"checkpoint-{best}"))
                except FileNotFoundError:
                    if checkpoint.exists():
                        raise
                    continue  # a newer one has just replaced it
                self.checkpoints[stage.id], sent = checkpoint, True
        return sent


def _newest(stage: Stage) -> Path | None:
    found = filter(None, map(checkpoints.newest, (store.WORK / stage.id).glob("*")))
    return next(found, None)


def _logs() -> dict[Path, int]:
    return {path: state.st_mtime_ns for path in files_under(LOGS) if (state := tracking.state_of(path))}
