"""Workspaces that earlier releases have built. Each is built once for the session, by whichever worker asks first."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml
from chat_server import KEY
from filelock import FileLock
from workspaces import Workspace

BUILD = """
import sys
from pathlib import Path
from snaketune import workflow
from snaketune.stages import dvc_file, runner
from snaketune.workflow import work

assert workflow.__file__.startswith(sys.argv[1])

def interrupt_halves():
    from snaketune.training.stepwise import Stepwise

    def training_step(trainer, *arguments, step=Stepwise.training_step):
        if trainer.args.max_grad_norm != 1 and trainer.state.global_step == 3:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    Stepwise.training_step = training_step

if workflow.plan().config.models:
    interrupt_halves()
for config in [*Path("config").glob("before.yaml"), Path("config/config.yaml")]:
    plan = workflow.plan([config])
    for stage in plan.stale:
        try:
            stage.kind == "report" or runner.run(plan.config, stage, work.do)
        except KeyboardInterrupt:
            pass
dvc_file.refresh(plan := workflow.plan())
dvc_file.write_fingerprints(plan)
"""
HALF = {"max_grad_norm": 1.0000001}
"""A model that trains with this is interrupted in its fourth step."""


def _once(tmp_path_factory, name, make):
    """Return the session's folder of this name, which `make` has filled."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / name
    with FileLock(f"{folder}.lock"):
        if not Path(f"{folder}.done").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            Path(f"{folder}.done").touch()
    return folder


def code_of(release, tmp_path_factory):
    """Return a folder with a release's src/, Snakefile and rules/, from git's history."""

    def unpack(folder):
        command = ["git", "archive", release, "src", "Snakefile", "rules"]
        archive = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True)
        if archive.returncode:
            pytest.skip(f"this checkout lacks the commit {release}; `git fetch --unshallow` gets it")
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)

    return _once(tmp_path_factory, f"code-{release}", unpack)


def copy_of_stored(release, write, tmp_path_factory, target):
    """Return a copy of the workspace that `write(space, release)` sets up and the release builds, but for its report.

    If there is a config/before.yaml, that is built first, so that its results are displaced. What `write` enters into
    `space.servers`, an ExitStack, stays up for the build.
    """

    def build(folder):
        (folder / "config").mkdir()
        source, space = str(code_of(release, tmp_path_factory) / "src"), Workspace(folder)
        with ExitStack() as space.servers:
            write(space, release)
            space.run(sys.executable, "-c", BUILD, source, PYTHONPATH=source, TEST_KEY=KEY)

    space = Workspace(shutil.copytree(_once(tmp_path_factory, f"{write.__name__}-{release}", build), target))
    space.config = yaml.safe_load((target / "config/config.yaml").read_text())
    return space
