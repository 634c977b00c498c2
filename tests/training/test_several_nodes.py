"""Training on a real SLURM cluster of two hosts, whose GPUs are stand-ins: each is a process on the CPU."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import tiny
import yaml
from workspaces import model, wait_for

from snaketune.errors import UserError
from snaketune.training import run

PROJECT = Path(__file__).parents[2]
two_nodes = pytest.mark.parametrize("cluster", [2], indirect=True)
SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 4}
METHODS = {
    "sft": model(),
    "dpo": model(SGD, method="dpo", data="pairs"),
    "grpo": model(
        SGD | {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}, method="grpo", rewards=["word_count"]
    ),
}


def on_nodes(spec, strategy, gpu=1):
    return spec | {"resources": {"nodes": 2, "gpu": gpu, "strategy": strategy, "cpus": gpu, "mem_mb": 3000}}


def submit(workspace, cluster, *arguments, **changes):
    profile = yaml.safe_load((PROJECT / "profiles/slurm/config.yaml").read_text())
    Path("profile").mkdir(exist_ok=True)
    quick = {"slurm-init-seconds-before-status-checks": 1, "seconds-between-status-checks": 1}
    Path("profile/config.yaml").write_text(yaml.safe_dump(profile | quick | changes))
    return workspace.start(*cluster, "snakemake", *arguments, "--profile", "profile")


def losses(workspace, name):
    return workspace.read(f"models/{name}/training.json")["loss"]


def lose_second_node():
    """Kill its daemon and all that runs there, but for the process that holds its half of the network."""
    holder, there = int(Path(os.environ["SLURM_DIR"], "ns2.pid").read_text()), []
    for process in (each for each in psutil.process_iter() if each.pid != holder):
        with suppress(OSError):
            there += [process] * Path(f"/proc/{process.pid}/ns/uts").samefile(f"/proc/{holder}/ns/uts")
    for process in there:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.slow
@two_nodes
def test_a_lost_node_costs_only_the_steps_since_the_checkpoint_and_one_process_finishes(workspace, cluster):
    spec = model({"max_steps": 60, "logging_steps": 1, "learning_rate": 0.0003}, save_minutes=0.005)
    workspace.build(models={"m": spec})
    alone = losses(workspace, "m")
    shutil.rmtree("results/models")
    Path("snaketune.lock").unlink()
    driver = submit(workspace.write(models={"m": on_nodes(spec, "fsdp")}), cluster, "train_m", retries=0)
    try:
        wait_for(lambda: driver.poll() is not None or workspace.checkpoints("m"))
        assert driver.poll() is None, driver.communicate()[0]
        job = workspace.run(*cluster, "scontrol", "show", "job", "--oneliner")
        lose_second_node()
        wait_for(lambda: "RUNNING" not in workspace.run(*cluster, "squeue", "--format=%T"), seconds=60)
    finally:
        driver.kill()
    assert all(words in job for words in ("NumNodes=2", "TresPerNode=gres:gpu:1"))
    assert "2 processes on 2 nodes, with the model in 2 shards" in Path("logs/models/m.log").read_text()
    (saved,) = workspace.checkpoints("m")
    assert not list(saved.glob("*.safetensors"))

    workspace.build(models={"m": spec})
    assert workspace.read("models/m/training.json")["resumed_from_step"] == int(saved.name.partition("-")[2])
    assert losses(workspace, "m") == pytest.approx(alone, rel=1e-4)


@two_nodes
@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "gpu"), [("ddp", 1), ("fsdp", 2)])
@pytest.mark.parametrize("method", METHODS)
def test_two_nodes_give_the_losses_of_one_process(workspace, cluster, method, strategy, gpu):
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(32))
    workspace.config["datasets"]["pairs"] = {"source": "pairs.jsonl", "split": {"test": 0}}
    workspace.build(models={"m": METHODS[method]})
    alone = workspace.read("models/m/training.json")
    workspace.write(models={"m": on_nodes(METHODS[method], strategy, gpu)})
    driver = submit(workspace, cluster, "train_m", "-R", "train_m", retries=0)
    said = driver.communicate(timeout=400)[0]
    assert not driver.returncode, said
    found = workspace.read("models/m/training.json")
    assert found["processes"] == 2 * gpu
    assert ("in 2 shards on each node" in Path("logs/models/m.log").read_text()) == (strategy == "fsdp")
    assert found["loss"] == pytest.approx(alone["loss"], rel=1e-4, abs=1e-6)
    assert found["curves"] == alone["curves"]


@two_nodes
@pytest.mark.slow
def test_a_job_saves_at_the_warning_and_is_submitted_again_after_a_rank_dies(workspace, cluster):
    spec = on_nodes(model({"max_steps": 150, "logging_steps": 1}), "fsdp")
    workspace.write(models={"m": spec}).run("snaketune", "check")
    driver, log = submit(workspace, cluster, "train_m"), Path("logs/models/m.log")
    try:
        wait_for(lambda: driver.poll() is not None or log.exists() and "step 2:" in log.read_text())
        workspace.run(*cluster, "scancel", "--signal=USR1", workspace.run(*cluster, "squeue", "-ho", "%i").strip())
        wait_for(lambda: workspace.checkpoints("m"), seconds=30)
        ranks = (each for each in psutil.process_iter(["cmdline", "cwd"]) if each.info["cwd"] == str(Path.cwd()))
        next(each for each in ranks if each.info["cmdline"][3:4] == ["rank"]).kill()
        said = driver.communicate(timeout=400)[0]
    finally:
        driver.kill()
    assert (driver.returncode, "is submitted again" in said) == (0, True), said
    assert workspace.read("models/m/training.json")["resumed_from_step"] >= 2


@pytest.mark.parametrize(
    ("resources", "train", "words"),
    [
        ({"nodes": 2}, {}, "models.m.resources.nodes: 2 nodes need SLURM"),
        ({"nodes": 2, "gpu": 0}, {}, "Set `gpu` to 1 or more"),
        ({"gpu": 2, "strategy": "fsdp"}, {"optim": "adamw_8bit"}, "adamw_8bit cannot step FSDP's shards"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(workspace, monkeypatch, resources, train, words):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(UserError, match=words):
        workspace.build(models={"m": model(train, resources=resources)})


def test_ranks_that_would_cut_a_step_differently_stop(workspace, monkeypatch):
    def with_a_smaller_gpu(own):
        ((dtype, shards, tokens, checkpointing), _) = own[0]
        return [*own, ((dtype, shards, tokens // 2, checkpointing), "a small GPU")]

    monkeypatch.setattr(run, "gather_object", with_a_smaller_gpu)
    with pytest.raises(UserError, match="differ too much to train together: .*; a small GPU"):
        workspace.build(models={"m": model()})


@two_nodes
@pytest.mark.slow
def test_one_rank_of_all_nodes_merges_the_parents_adapter(workspace, cluster):
    models = {"first": model(lora={"r": 4}), "m": model(parent="first", lora={"r": 2})}
    workspace.build(models=models)
    alone = losses(workspace, "m")
    workspace.write(models=models | {"m": on_nodes(models["m"], "fsdp")})
    driver = submit(workspace, cluster, "train_m", "-R", "train_m", retries=0)
    said = driver.communicate(timeout=400)[0]
    assert not driver.returncode, said
    assert workspace.read("models/m/training.json")["processes"] == 2
    assert losses(workspace, "m") == pytest.approx(alone, rel=1e-4)


def test_check_names_the_layout_and_a_step_that_is_too_small_for_it(workspace, capsys):
    from snaketune.cli import main

    workspace.write(models={"m": on_nodes(model(), "fsdp", gpu=8)})
    assert main(["check", "--gpu-gb", "80"]) == 0
    said = capsys.readouterr().out
    assert "16 processes on 2 nodes, with the model in 8 shards on each node" in said
    assert "a step of 8 rows has too few rows for 16 processes" in said
