import os
import random
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from workspaces import model, wait_for

from snaketune import workflow
from snaketune.backends.dvc import dvc_file
from snaketune.training.checkpoints import step_of


def newest(workspace):
    return max(map(step_of, workspace.checkpoints("m")), default=0)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "kills"), [("sft", 20), ("grpo", 4)])
def test_a_run_killed_at_random_ends_with_the_bytes_of_an_unbroken_one(workspace, method, kills):
    spec = model({"max_steps": 25 * kills + 50, "save_steps": 2, "save_total_limit": 2}, lora={"lora_dropout": 0.1})
    if method == "grpo":
        spec |= {"method": method, "rewards": ["word_count"]}
        spec["train"] |= {"num_generations": 4, "max_completion_length": 6, "beta": 0.1}
    workspace.build(models={"whole": spec})
    whole = workspace.weights("whole")
    shutil.rmtree("results/models")
    workspace.write(models={"m": spec})
    draw, saving = random.Random(0), workspace.folder / ".snaketune/work/models/m"
    for number in range(kills):
        reached, driver = newest(workspace), workspace.start(*workspace.SNAKEMAKE)
        if number % 4 == 3:  # anywhere in starting up
            time.sleep(draw.uniform(0, 10))
        else:
            wait_for(lambda reached=reached: newest(workspace) > reached)
            time.sleep(draw.uniform(0, 0.1))
        if number % 2 == 0:
            wait_for(lambda: list(saving.glob("*/saving-*")))
        jobs = psutil.Process(driver.pid).children(recursive=True)
        if number % 2 == 0:
            os.killpg(driver.pid, signal.SIGKILL)
        else:
            driver.kill()
        assert driver.wait() == -signal.SIGKILL
        wait_for(lambda jobs=jobs: not any(job.is_running() and job.status() != "zombie" for job in jobs), seconds=5)
    reached = newest(workspace)
    workspace.snakemake()
    assert workspace.read("models/m/training.json")["resumed_from_step"] == reached > 0
    assert workspace.weights("m") == whole


def test_a_second_run_is_told_of_the_first_and_sigterm_saves(workspace):
    workspace.write(models={"m": model({"max_steps": 100_000, "logging_steps": 1})})
    driver, log = workspace.start(*workspace.SNAKEMAKE), workspace.folder / "logs/models/m.log"
    try:
        wait_for(lambda: log.exists() and "step 2:" in log.read_text())
        assert "another run is at work" in workspace.snakemake(fails=True)
        assert "train_m" in workspace.snakemake("-n")
        driver.terminate()
        said = driver.communicate(timeout=60)[0]
    finally:
        driver.kill()
    assert f"after saving step {newest(workspace)}" in said
    assert driver.returncode


def test_a_stop_inside_a_users_builder_is_not_taken_for_a_bad_row(workspace):
    stops = "import signal\n\ndef rows(row):\n    signal.raise_signal(signal.SIGTERM)\n    return row\n"
    Path("mine.py").write_text(stops)
    workspace.config["datasets"]["chat"] |= {"builder": "mine.py:rows", "skip_bad_rows": True}
    assert "stopped on request" in workspace.write().run("snaketune", "run", "datasets/chat", fails=True)
    assert not Path("results").exists()


def test_a_stage_dies_with_dvc(workspace):
    Path("slow.py").write_text("import time\n\ndef rows(row):\n    open('begun', 'w')\n    time.sleep(99)\n")
    workspace.config["datasets"]["chat"]["builder"] = "slow.py:rows"
    workspace.write().run("dvc", "init", "--no-scm")
    dvc_file.refresh(workflow.plan())
    driver = workspace.start("dvc", "repro")
    wait_for(Path("begun").exists)
    driver.kill()
    driver.communicate(timeout=5)  # returns once no process holds the pipe
    Path("slow.py").write_text("def rows(row):\n    return row\n")
    assert "48 rows read" in workspace.run("dvc", "repro")
