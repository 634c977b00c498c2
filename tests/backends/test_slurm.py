"""Against a real SLURM of one node, with the shipped profile unedited."""

import errno
import fcntl
import os
import re
import shutil
import threading
from pathlib import Path

import psutil
import pytest
from workspaces import model, wait_for

from snaketune.errors import UserError
from snaketune.system import locks

PROJECT = Path(__file__).parents[2]


def test_models_are_jobs_with_their_own_resources_and_an_interrupted_one_resumes(workspace, cluster):
    small = {"cpus": 1, "mem_mb": 2000}
    models = {
        "long": model({"max_steps": 600, "logging_steps": 1}, resources=small | {"runtime": 30, "partition": "gpu"}),
        "child": model(parent="long", resources=small | {"gpu_model": "fake", "mem_mb": 2100}),
        "other": model(resources={"gpu": 0, "cpus": 1, "mem_mb": 2200, "runtime": "1h"}),
        "same": model(resources=small | {"partition": "gpu"}),  # only once `other` has run is its work at hand
        "wrong": model(lora={"target_modules": ["nope"]}, resources=small),
    }
    workspace.write(models=models).run("snaketune", "check", fails=True)
    shutil.copytree(PROJECT / "profiles", "profiles")
    driver, log = workspace.start(*cluster, "snakemake", "--profile", "profiles/slurm"), Path("logs/models/long.log")

    def jobs(rule):
        shown = workspace.run(*cluster, "scontrol", "show", "job", "--oneliner").splitlines()
        return [line for line in shown if f"Comment=rule_{rule} " in line]

    try:
        wait_for(lambda: driver.poll() is not None or log.exists() and "step 2:" in log.read_text())
        job = re.match(r"JobId=(\d+)", jobs("train_long")[0])[1]
        workspace.write(models={})  # queued jobs keep the plan of the start
        workspace.run(*cluster, "scancel", "--signal=USR1", job)
        wait_for(lambda: workspace.checkpoints("long"), seconds=30)
        workspace.run(*cluster, "scancel", job)
        said = driver.communicate(timeout=400)[0]
    finally:
        driver.kill()
    assert driver.returncode
    assert "'nope' matches no layer" in said
    assert [len(jobs(f"train_{name}")) for name in models] == [2, 1, 1, 1, 1], said
    assert workspace.read("models/long/training.json")["resumed_from_step"] >= 2
    expected = {
        "long": ["Partition=gpu", "TimeLimit=00:30:00", "MinMemoryNode=2000M", "TresPerJob=gres:gpu:1"],
        "child": ["Partition=cpu", "TimeLimit=04:00:00", "MinMemoryNode=2100M", "gres:gpu:fake:1"],
        "other": ["TimeLimit=01:00:00", "MinMemoryNode=2200M"],
    }
    for name, words in expected.items():
        assert all(word in jobs(f"train_{name}")[-1] for word in [*words, "JobState=COMPLETED"]), jobs(f"train_{name}")
    assert "gres" not in jobs("train_other")[0] + jobs("train_same")[0]
    assert ("Partition=cpu" in jobs("train_same")[0], workspace.weights("same")) == (True, workspace.weights("other"))


@pytest.mark.slow
def test_a_job_saves_when_only_its_first_process_is_told_and_outlives_a_preemption_that_cancels(workspace, cluster):
    with Path(os.environ["SLURM_DIR"], "slurm.conf").open("a") as settings:
        settings.write("PreemptType=preempt/partition_prio\nPreemptMode=CANCEL\n")
        settings.write("PartitionName=urgent Nodes=ALL State=UP PriorityTier=9\n")
    workspace.run(*cluster, "scontrol", "reconfigure")
    small = {"cpus": 1, "mem_mb": 2000}
    long = model({"max_steps": 600, "logging_steps": 1}, resources=small)
    workspace.write(models={"long": long, "pair": model(parent="long", resources=small | {"gpu": 2})})
    workspace.run("snaketune", "check")
    shutil.copytree(PROJECT / "profiles", "profiles")
    driver = workspace.start(*cluster, "snakemake", "models", "--verbose", "--profile", "profiles/slurm")
    log, said = Path("logs/models/long.log"), []
    reader = threading.Thread(target=lambda: said.extend(driver.stdout))
    reader.start()

    def training():
        seen = log.read_text().count("step ") if log.exists() else 0
        wait_for(lambda: driver.poll() is not None or log.exists() and log.read_text().count("step ") > seen)
        assert driver.poll() is None, "".join(said)

    try:
        training()
        listed = workspace.run(*cluster, "scontrol", "listpids").splitlines()[1:]
        (first,) = (int(pid) for pid, _, step, task, _ in map(str.split, listed) if (step, task) == ("0", "0"))
        psutil.Process(first).terminate()  # as proctrack/cgroup does
        wait_for(lambda: workspace.checkpoints("long"), seconds=30)
        wait_for(lambda: not psutil.pid_exists(first), seconds=60)
        (saved,) = workspace.checkpoints("long")
        training()
        workspace.run(*cluster, "sbatch", "--partition=urgent", "--gpus=2", "--mem=10", "--wait", "--wrap=true")
        driver.wait(timeout=600)
    finally:
        driver.kill()
        reader.join()
    assert not driver.returncode, "".join(said)
    assert "PREEMPTED" in workspace.run(*cluster, "squeue", "--states=all", "--format=%T")
    assert workspace.read("models/long/training.json")["resumed_from_step"] >= int(saved.name.partition("-")[2])
    (submitted,) = (line for line in said if "sbatch call" in line and "rule_train_pair" in line)
    assert {"--nodes=1", "--gpus=2"} <= set(submitted.split())


@pytest.mark.slow
def test_a_gpu_that_the_plugin_cannot_name_is_refused_before_any_job(workspace, cluster):
    workspace.write(models={"m": model(resources={"gpu_model": "a100-80gb"})})
    shutil.copytree(PROJECT / "profiles", "profiles")
    words = "models/m: resources.gpu_model: Snakemake's SLURM plugin"
    assert f"warning: {words}" in workspace.snakemake("-n")
    assert f"error: {words}" in workspace.run(*cluster, "snakemake", "--profile", "profiles/slurm", fails=True)
    assert not workspace.run(*cluster, "squeue", "--states=all", "--noheader")
    workspace.snakemake("models")


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
@pytest.mark.unit
def test_a_file_system_without_locks_is_named(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(UserError, match="has no file locks.*Lustre"):
        locks.hold_workspace()
