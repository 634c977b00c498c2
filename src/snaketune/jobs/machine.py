"""On the rented machine: take up where the repo left off, run Snakemake, and send everything back as it is written."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from snaketune import workflow
from snaketune.errors import first_line
from snaketune.jobs.mirror import CHECKPOINTS, Mirror
from snaketune.stages import stamps, store
from snaketune.stages.files import LOGS, files_under, read_json
from snaketune.stages.graph import Stage
from snaketune.training import checkpoints

SECONDS_BETWEEN_LOOKS = 1
FAILURES_IN_A_ROW = 8


class Sender:
    def __init__(self, mirror: Mirror, stages: list[Stage]) -> None:
        self.mirror, self.stages = mirror, stages
        self.results = {stage.id: stamps.read(stage.result) for stage in stages}
        self.checkpoints = {stage.id: _newest(stage) for stage in stages}

    def send(self) -> None:
        for stage in self.stages:
            if (stamp := stamps.read(stage.result)) and stamp != self.results[stage.id]:
                self.mirror.put_result(stage)
                self.mirror.put({}, f"{CHECKPOINTS}/{stage.id}")
                self.results[stage.id] = stamp
            elif (checkpoint := _newest(stage)) and checkpoint != self.checkpoints[stage.id]:
                try:
                    best = read_json(checkpoint / "trainer_state.json").get("best_global_step")
                    self.mirror.put_checkpoint(stage, checkpoint, best and checkpoint.with_name(f"checkpoint-{best}"))
                except FileNotFoundError:
                    continue  # a newer one has just replaced it
                self.checkpoints[stage.id] = checkpoint
                self.mirror.forget_history()


def _newest(stage: Stage) -> Path | None:
    found = filter(None, map(checkpoints.newest, (store.WORK / stage.id).glob("*")))
    return next(found, None)


def main() -> int:
    mirror = Mirror(os.environ["SNAKETUNE_REPO"])
    mirror.refresh()
    stages = [stage for stage in workflow.plan().stages.values() if stage.does.returns]
    for stage in stages:
        mirror.get(str(stage.result), stage.result)
    plan = workflow.plan()
    for stage in plan.stale:
        identity = plan.verdicts[stage.id].identity
        mirror.get(f"{CHECKPOINTS}/{stage.id}/{identity.key}", store.work_folder(stage, identity.key))
    sender, failures = Sender(mirror, stages), 0
    gpus = max([1, *(stage.gpus for stage in stages)])
    options = ["--snakefile", workflow.snakefile(), "--keep-going", "--cores", "1", "--resources", f"gpu={gpus}"]
    run = subprocess.Popen([sys.executable, "-m", "snakemake", *options])
    signal.signal(signal.SIGTERM, lambda *_: run.terminate())
    while True:
        ended = run.poll() is not None
        try:
            sender.send()
            if ended:
                mirror.put({str(path): path for path in files_under(LOGS)}, str(LOGS))
                return run.returncode
            failures = 0
        except Exception as error:
            failures += 1
            print(f"warning: cannot write to {mirror.repo}: {first_line(error)}", flush=True)
            if failures >= FAILURES_IN_A_ROW:
                run.kill()
                sys.exit("error: stopping, since nothing more that this job makes could be kept.")
        time.sleep(SECONDS_BETWEEN_LOOKS * 2**failures)


if __name__ == "__main__":
    sys.exit(main())
