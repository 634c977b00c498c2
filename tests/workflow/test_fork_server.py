"""A stage that is forked from the run's server behaves as one that starts by itself."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from workspaces import model, wait_for

from snaketune import workflow
from snaketune.backends.dvc import dvc_file

PROBE = """
import atexit, json, os, sys, time

never_closed = open(f"notes-{os.getpid()}.txt", "a")
atexit.register(never_closed.write, "at exit")

def rows(row):
    torch = sys.modules.get("torch")
    seen = {"pid": os.getpid(), "threads": torch and torch.get_num_threads(), "mine": os.environ.get("MINE")}
    open(f"seen-{os.getpid()}.json", "w").write(json.dumps(seen | {"kernels": os.environ.get("USE_HUB_KERNELS")}))
    print("from the builder")
    while os.path.exists("hold"):
        time.sleep(0.05)
    return row
"""
STARTS_CUDA = """
import os

if "PYTORCH_NVML_BASED_CUDA_CHECK" in os.environ:
    import torch

    torch.cuda.is_initialized = lambda: True
"""
ENGINES = {"snakemake": ("snakemake", "--cores", "1", "--resources", "gpu=1"), "dvc": ("dvc", "repro")}


@pytest.fixture
def probed(workspace):
    Path("probe.py").write_text(PROBE)
    workspace.config["datasets"]["chat"] |= {"builder": "probe.py:rows", "resources": {"cpus": 3}}
    return workspace.write(models={"m": model()})


def command(workspace, engine):
    if engine == "dvc":
        workspace.run("dvc", "init", "--no-scm")
        dvc_file.refresh(workflow.plan())
    return ENGINES[engine]


def seen():
    return next((json.loads(text) for file in Path().glob("seen-*.json") if (text := file.read_text())), None)


def left_behind():
    here = (each for each in psutil.process_iter(["cwd", "status"]) if each.info["cwd"] == str(Path.cwd()))
    return [each for each in here if "snaketune" in " ".join(each.cmdline()) and each.pid != os.getpid()]


@pytest.mark.parametrize("engine", ["snakemake", pytest.param("dvc", marks=pytest.mark.slow)])
def test_a_fork_has_the_libraries_and_its_own_settings_and_log_and_nothing_outlives_the_run(probed, engine):
    said = probed.run(*command(probed, engine), MINE="yes")
    assert seen() | {"pid": 0} == {"pid": 0, "threads": 3, "mine": "yes", "kernels": "NO"}
    assert "at exit" in Path(f"notes-{seen()['pid']}.txt").read_text()
    assert "from the builder" in Path("logs/datasets/chat.log").read_text()
    assert ("from the builder" in said, "[models/m] training on" in said) == (False, True)
    wait_for(lambda: not left_behind(), seconds=3)
    forked = probed.weights("m")
    probed.run("snaketune", "run", "--force", "models/m")
    assert probed.weights("m") == forked


@pytest.mark.parametrize(
    ("engine", "victim", "number"),
    [
        ("snakemake", "group", signal.SIGINT),
        *(
            pytest.param(engine, victim, number, marks=pytest.mark.slow)
            for engine in ENGINES
            for victim in ("command", "stage", "engine")
            for number in (signal.SIGKILL, signal.SIGTERM)
        ),
    ],
)
def test_a_signal_to_any_part_ends_the_stage_and_the_server(probed, engine, victim, number):
    Path("hold").touch()
    driver = probed.start(*command(probed, engine))
    stage = wait_for(seen, seconds=60)["pid"]
    (waiting,) = (each for each in psutil.Process(driver.pid).children(True) if each.cmdline()[-1] == "datasets/chat")
    assert waiting.pid != stage
    os.kill({"group": -driver.pid, "command": waiting.pid, "stage": stage, "engine": driver.pid}[victim], number)
    said = driver.communicate(timeout=30)[0]
    assert driver.returncode
    assert "Traceback" not in said
    assert "stopped on request" in said or number == signal.SIGKILL or (engine, victim) == ("dvc", "engine")
    wait_for(lambda: not left_behind(), seconds=3)


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["the switch", "CUDA"])
def test_without_a_server_each_stage_starts_by_itself(probed, cause):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(STARTS_CUDA)
    paths = os.pathsep.join(filter(None, [str(Path("site").resolve()), os.environ.get("PYTHONPATH")]))
    probed.snakemake(**({"PYTHONPATH": paths} if cause == "CUDA" else {"SNAKETUNE_FORK": "0"}))
    assert seen()["threads"] is None
    assert cause != "CUDA" or "an import has started CUDA" in Path("logs/fork_server.log").read_text()


@pytest.mark.slow
def test_no_import_of_the_server_asks_about_a_gpu():
    script = """
import importlib, torch
from snaketune.build.graph import kinds

def refuse(*_):
    raise SystemExit("an import started CUDA")

torch.cuda.is_available, torch.cuda._lazy_init, torch.cuda.get_device_properties = lambda: True, refuse, refuse
for kind in kinds().values():
    list(map(importlib.import_module, kind.imports))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
