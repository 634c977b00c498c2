"""What DVC's own commands say and do."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from dvc_workspaces import commit
from workspaces import model

from snaketune import workflow
from snaketune.backends.dvc import dvc_file
from snaketune.errors import UserError
from snaketune.workflow import end_of_run

OWN = """
  # my comment
  rows:
    cmd: head -n 30 chat.jsonl > made.jsonl
    deps: [chat.jsonl]
    outs: [made.jsonl]
"""


@pytest.mark.slow
def test_a_cache_that_cannot_take_the_results_is_an_error_until_it_can(tracked):
    tracked.build()
    blocked = [Path(f".dvc/cache/files/md5/{number:02x}") for number in range(256)]
    end_of_run.commit(workflow.plan())
    listing = yaml.safe_load(Path("dvc.lock").read_text())["stages"]["datasets_chat"]["outs"][0]["md5"]
    shutil.rmtree(".dvc/cache")
    blocked[0].parent.mkdir(parents=True)
    for path in (path for path in blocked if path.name != listing[:2]):
        path.symlink_to("nowhere")
    tracked.add_rules('onsuccess:\n    print("own success")\n')
    said = tracked.snakemake("-R", "report", fails=True)
    assert ("DVC could not record them" in said, "own success" in said) == (True, False), said
    assert "DVC could not record them" in tracked.snakemake(fails=True)
    for path in filter(Path.is_symlink, blocked):
        path.unlink()
    tracked.snakemake()
    shutil.rmtree("results")
    tracked.run("dvc", "checkout")
    assert not workflow.plan().stale


@pytest.mark.slow
def test_settings_raw_files_and_a_withheld_release_through_experiments_and_a_pull(tracked, tmp_path):
    gate = {"eval": "e", "metric": "loss", "max": 0.1}
    tracked.build(models={"v1.5": model()}, evals={"e": {"data": "chat"}}, releases={"r": {"model": "v1.5"}})
    shutil.rmtree("results/releases")
    tracked.write(releases={"r": {"model": "v1.5", "require": [gate]}})
    with Path("config/config.yaml").open("a") as file:
        file.write("user: {day: 2026-01-31}\n")
    assert "cannot read 2026-01-31. Put quotes" in tracked.snakemake(fails=True)
    assert {"chat.jsonl", "base"} <= {
        dep for each in dvc_file.read()["stages"].values() for dep in each.get("deps", [])
    }
    commit(tracked)
    tracked.run(
        "sh", "-c", f"dvc remote add -q --local -d store {tmp_path}/store && dvc push && git clone -q . ../clone"
    )
    tracked.run("sh", "-c", "cp .dvc/config.local ../clone/.dvc && cd ../clone && dvc pull")
    assert (tmp_path / "clone/results/models/v1.5/model.safetensors").read_bytes() == tracked.weights("v1.5")

    setting = "config/config.yaml:releases.r.require.0.max=0.2"
    assert "releases/r is withheld" in tracked.run("dvc", "exp", "run", "--name", "looser", "-S", setting)
    Path("config/config.yaml").write_text(Path("config/config.yaml").read_text().replace("0.003", "0.001"))
    changes = json.loads(tracked.run("dvc", "params", "diff", "--json"))["config/config.yaml"]
    assert changes["models.v1.5.train.learning_rate"]["new"] == 0.001
    heading, *rows = tracked.run("dvc", "exp", "show", "--csv", "--drop", "results/|.snaketune/").splitlines()
    assert ("learning_rate" in heading, "loss.value" in heading, "fingerprints" in heading) == (True, True, False)
    assert any(row.startswith("looser,") for row in rows)


def test_a_users_own_stage_is_kept_and_may_make_a_source(tracked):
    Path("dvc.yaml").write_text(f"stages:{OWN}metrics:\n- mine.json\n")
    tracked.write(datasets={"chat": {"source": "made.jsonl"}})
    dvc_file.refresh(workflow.plan(lenient=True))
    assert "30 rows read" in tracked.run("dvc", "repro")
    tracked.write(datasets={})
    dvc_file.refresh(workflow.plan())
    text = Path("dvc.yaml").read_text()
    assert (OWN in text, "mine.json" in text, "datasets_chat" in text) == (True, True, False)
    Path("dvc.yaml").write_text(f"stages:{OWN.replace('rows:', 'report:')}")
    with pytest.raises(UserError, match="your stage 'report'"):
        dvc_file.refresh(workflow.plan())


@pytest.mark.slow
def test_a_moved_file_asks_for_a_second_repro_and_repeats_nothing(tracked):
    tracked.build()
    dvc_file.refresh(workflow.plan())
    Path("chat.jsonl").rename("moved.jsonl")
    tracked.config["datasets"]["chat"]["source"] = "moved.jsonl"
    assert "Run `dvc repro` again" in tracked.write().run("dvc", "repro", fails=True)
    assert "running:" not in tracked.run("dvc", "repro", "datasets_chat")


def test_a_result_made_outside_a_run_is_committed_by_the_next(tracked):
    for seed in (1, 2):
        tracked.build(seed=seed)
        end_of_run.commit(workflow.plan())
    assert "datasets_chat" not in tracked.run("dvc", "status")


def test_a_listing_that_is_cut_off_is_named(tracked):
    tracked.build(models={"m": model()})
    end_of_run.commit(workflow.plan())
    digest = yaml.safe_load(Path("dvc.lock").read_text())["stages"]["models_m"]["outs"][0]["md5"]
    listing = Path(".dvc/cache/files/md5", digest[:2], digest[2:])
    listing.chmod(0o644)
    listing.write_text(listing.read_text()[:30])
    shutil.rmtree("results/models")
    with pytest.raises(UserError, match="listing of results/models/m is damaged"):
        tracked.build()
