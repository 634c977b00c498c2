"""`snaketune doctor`, `make gpu-check`, and a GPU that torch cannot use."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import torch
from simulated_gpus import simulated
from workspaces import model

from snaketune import cli
from snaketune.cli import checkup
from snaketune.compute.fused import gate
from snaketune.errors import UserError
from snaketune.models import hardware

SMALL = (256, 600, 64)
CHECK = Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(checkup, "SIZES", dict.fromkeys(checkup.SIZES, SMALL))
    monkeypatch.setattr(checkup, "REPEATS", 1)


@pytest.fixture
def idle_gpu(tmp_path):
    """A machine whose driver shows a GPU that torch does not see."""
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    program.write_text('#!/bin/sh\n[ "$1" = -L ] && echo "GPU 0: Tesla T4" || echo 470.82.01\n')
    program.chmod(0o755)
    return os.pathsep.join([str(program.parent), str(Path(sys.executable).parent), os.environ["PATH"]])


def test_doctor_names_versions_and_times_each_path(capsys):
    assert cli.main(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["machine"]["torch"] == torch.__version__
    paths = {each["path"]: each for each in found["paths"]}
    assert paths.keys() >= {"fused norms", "fused MLPs", "fused LoRA", "shared prefixes", "generation in slots"}
    assert all(each["seconds"] > 0 < each["plain_seconds"] and not each["fault"] for each in paths.values())


def test_doctor_names_a_path_whose_gradient_is_wrong(monkeypatch, capsys):
    own = gate._backward
    monkeypatch.setattr(gate, "_backward", lambda *given: tuple(-each for each in own(*given)))
    assert cli.main(["doctor"]) == 1
    output = capsys.readouterr().out
    assert "fused MLPs: dropped, since its results or gradients differ" in output
    assert [line for line in output.splitlines() if line.startswith("fused norms") and "agrees" in line]


@pytest.mark.unit
def test_a_process_that_was_given_a_gpu_does_not_take_the_cpu(idle_gpu, monkeypatch):
    monkeypatch.setenv("PATH", idle_gpu)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    with pytest.raises(UserError, match=r"NVIDIA driver \(470.82.01\).*resources: \{gpu: 0\}"):
        hardware.detect()


@pytest.mark.slow
def test_a_job_that_was_given_a_gpu_does_not_train_on_the_cpu(workspace, idle_gpu):
    workspace.write(models={"m": model()})
    output = workspace.snakemake(fails=True, PATH=idle_gpu)
    assert "NVIDIA driver (470.82.01)" in output and "resources: {gpu: 0}" in output
    assert not Path("results/models/m").exists()


def test_doctor_says_why_a_gpu_is_idle(idle_gpu, monkeypatch, capsys):
    monkeypatch.setenv("PATH", idle_gpu)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert cli.main(["doctor"]) == 1
    assert "(470.82.01), but torch" in (output := capsys.readouterr().out)
    assert "built for CUDA 13.0" in output and "Update the driver" in output


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_gpu_check_refuses_a_machine_without_a_gpu(workspace):
    assert "no torch that can use a GPU" in workspace.run(sys.executable, str(CHECK), "--wheels=none", fails=True)


def test_gpu_check_compares_the_same_tokens_though_packing_takes_fewer_steps():
    ours = {"defaults": {"seconds": [9, 9, 1, 1], "tokens": [100] * 4}}
    packing, plain = {"seconds": [9, 9, 3], "tokens": [125, 125, 150]}, {"seconds": [9, 9, 3, 2], "tokens": [100] * 4}
    theirs = {"packing": packing, "4x4": plain, "16x1": {"error": "out of memory"}}
    found = runpy.run_path(str(CHECK))["compared"]({"snaketune": {"spider": ours}, "trl": {"spider": theirs}})["spider"]
    assert (found["beside"]["trl"], found["met"]) == ({"setting": "packing", "seconds": 2, "speed_up": 2}, False)


@pytest.mark.slow
def test_gpu_check_keeps_what_a_part_found_before_its_time_ran_out(workspace, simulator):
    Path("test_two.py").write_text("import time\n\ndef test_quick(): pass\n\ndef test_endless(): time.sleep(999)\n")
    options = ["--wheels=none", "--seconds=40", "--parts=tests", f"--tests={Path('test_two.py').resolve()}"]
    Path("sitecustomize.py").write_text("import simulation")
    variables = simulated(simulator, "H100")
    variables["PYTHONPATH"] += os.pathsep + str(workspace.folder)
    workspace.run(sys.executable, str(CHECK), *options, fails=True, **variables)
    found = json.loads(Path("gpu-check.json").read_text())
    assert (found["faults"], found["tests"]["passed"]) == (["tests: out of time"], 1)


@pytest.mark.slow
def test_gpu_check_writes_every_part_on_the_simulated_gpu(workspace, simulator):
    shrink = f"import simulation\nfrom snaketune.cli import checkup\ncheckup.SIZES['cuda'] = {SMALL}\n"
    Path("sitecustomize.py").write_text(shrink)
    variables = simulated(simulator, "H100")
    variables["PYTHONPATH"] += os.pathsep + str(workspace.folder)
    options = [
        "--wheels=none",
        "--shape=tiny",
        "--steps=1",
        "--prompts=8",
        "--seconds=850",
        "--tests=training/test_passes.py",
    ]
    options += ["--parts", "doctor", "tests", "speeds"]
    workspace.run(sys.executable, str(CHECK), *options, **variables)
    found = json.loads(Path("gpu-check.json").read_text())
    assert found["faults"] == [] and found["tests"]["passed"] > 0
    assert "simulated H100" in found["doctor"]["machine"]["device"]
    assert {work: [*speed["beside"]] for work, speed in found["speeds"].items()} == dict.fromkeys(
        ("unshared", "spider", "agent", "lora", "images"), ["trl"]
    ) | {"generation": ["generate"]}
    assert not [each for work in found["sides"]["trl"].values() for each in work.values() if "error" in each]
