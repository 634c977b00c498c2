"""A workspace to test in: built in this process, or through the real commands."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import tiny
import yaml

from snaketune import workflow
from snaketune.build import graph, runner, store
from snaketune.cli.init import SNAKEFILE

TRAIN = {"learning_rate": 0.003, "warmup_steps": 0, "max_steps": 4, "per_device_train_batch_size": 8, "bf16": False}


def model(train=None, **settings):
    start = {} if "parent" in settings else {"base": "base"}
    return start | {"data": "chat", "train": TRAIN | (train or {})} | settings


def crash(_):
    raise KeyboardInterrupt


def environment(**others):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    identity = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    return inherited | identity | {"PATH": path, "DVC_NO_ANALYTICS": "1", "OMP_NUM_THREADS": "1"} | others


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


class Workspace:
    SNAKEMAKE = ("snakemake", "--cores", "1", "--resources", "gpu=1")

    def __init__(self, folder):
        self.folder, self.by_key = folder, False
        self.config = {"datasets": {"chat": {"source": "chat.jsonl", "split": {"test": 0.25}}}, "models": {}}

    def fill(self):
        (self.folder / "config").mkdir(parents=True, exist_ok=True)
        tiny.save(self.folder / "base")
        tiny.write_rows(self.folder / "chat.jsonl", tiny.rows())
        if not (self.folder / "Snakefile").exists():
            (self.folder / "Snakefile").write_text(SNAKEFILE)
        return self

    def add_rules(self, text):
        (self.folder / "Snakefile").write_text(f"from snaketune.workflow import result\n{SNAKEFILE}\n\n{text}")

    def write(self, **sections):
        self.config |= sections
        (self.folder / "config/config.yaml").write_text(yaml.safe_dump(self.config, sort_keys=False))
        return self

    def build(self, **sections):
        """In this process, which must stand in the workspace. Returns the stages that did their work.

        Unless `by_key` is set, a model never takes another's result: tests compare two ways to the same weights.
        """
        self.write(**sections)
        plan, done = workflow.plan(), []

        def recorded(config, stage, out, key):
            done.append(stage.id)
            runner.do_work(config, stage, out, key)

        for stage in plan.stale:
            found = stage.kind.costly and store.Shelf().find(stage, runner.identify(plan.config, stage))
            another = bool(found) and store.owner(found) != stage.id
            runner.run(plan.config, stage, recorded, force=another and not self.by_key)
        return done

    def make(self, *stages, **sections):
        """Only these stages, in this process."""
        config = self.write(**sections) and workflow.plan().config
        for stage in stages:
            runner.run(config, graph.build(config)[stage])

    def start(self, *command, **variables):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(
            command, cwd=self.folder, env=environment(**variables), start_new_session=True, **output
        )

    def run(self, *command, fails=False, **variables):
        process = self.start(*command, **variables)
        try:
            output = process.communicate(timeout=2400)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        assert bool(process.returncode) == fails, output
        assert "Traceback" not in output, output
        return output

    def snakemake(self, *arguments, **options):
        return self.run("snakemake", *arguments, *self.SNAKEMAKE[1:], **options)

    def read(self, path):
        return json.loads((self.folder / "results" / path).read_text())

    def weights(self, name):
        return next((self.folder / "results/models" / name).glob("*.safetensors")).read_bytes()

    def checkpoints(self, name):
        return list(self.folder.glob(f".snaketune/work/models/{name}/*/checkpoint-*"))
