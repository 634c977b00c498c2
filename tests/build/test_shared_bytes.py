"""Equal weights are on disk once, and an edit through a link is noticed."""

import os
import shutil
from pathlib import Path

import llama
import pytest
import tiny
from dvc_workspaces import commit
from workspaces import model

from snaketune import workflow
from snaketune.backends.dvc import dvc_file
from snaketune.system import links
from snaketune.workflow import end_of_run

MODEL, RELEASE = (Path("results", each, "model.safetensors") for each in ("models/m", "releases/r"))


@pytest.fixture
def space(tracked):  # noqa: F811
    """Its weights are just large enough to be shared."""
    tiny.save("base", intermediate_size=768)
    Path("../one").write_text("1")
    if links.share(Path("../one"), Path("../two")) and not Path("../two").samefile("../one"):
        pytest.skip("this file system makes clones, which share bytes unseen")
    return tracked.write(models={"m": model({"max_steps": 1})}, releases={"r": {"model": "m"}})


def on_disk(*folders):
    files = (file.stat() for folder in folders for file in Path(folder).rglob("*") if file.is_file())
    return sum({each.st_ino: each.st_blocks * 512 for each in files}.values())


def edit_in_place(file):
    """As root can, without a change of mode that would make DVC look again."""
    mode = file.stat().st_mode
    file.chmod(0o644)
    with file.open("r+b") as opened:
        opened.seek(-4, os.SEEK_END)
        opened.write(b"edit")
    file.chmod(mode)


def edited_in_cache():
    return [file for file in Path(".dvc/cache").rglob("*") if file.is_file() and file.read_bytes().endswith(b"edit")]


def test_model_release_and_cache_are_one_file_and_an_edit_leaves_the_cache(space, capsys):
    space.build()
    end_of_run.commit(workflow.plan())
    status, weights = RELEASE.stat(), RELEASE.read_bytes()
    assert (MODEL.samefile(RELEASE), status.st_nlink, status.st_mode & 0o222) == (True, 3, 0)
    assert not workflow.plan().stale

    edit_in_place(RELEASE)
    assert edited_in_cache()
    assert "models/m" in space.build()
    assert "model.safetensors was edited in place" in capsys.readouterr().err
    assert (edited_in_cache(), RELEASE.read_bytes()) == ([], weights)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["snakemake", "dvc"])
def test_either_engine_shares_and_mends_and_pushes_no_edit(space, tmp_path, engine):
    def run():
        return space.snakemake() if engine == "snakemake" else space.run("dvc", "repro")

    space.write(models={"m": model({"max_steps": 1}, lora={})}, releases={name: {"model": "m"} for name in "rs"})
    dvc_file.refresh(workflow.plan())
    run()
    weights = RELEASE.read_bytes()
    assert RELEASE.stat().st_nlink == 3
    assert "releases_r" not in space.run("dvc", "status")
    commit(space)
    edit_in_place(RELEASE)
    said = run()
    assert ("was edited in place" in said, "training on" in said) == (True, False)
    assert (edited_in_cache(), RELEASE.read_bytes(), RELEASE.stat().st_nlink) == ([], weights, 3)
    space.run("sh", "-c", f"dvc remote add -q -d store {tmp_path}/store && dvc push")
    for folder in ("results", ".dvc/cache"):
        shutil.rmtree(folder)
    space.run("dvc", "pull")
    assert RELEASE.read_bytes() == weights


@pytest.mark.slow
def test_cache_type_copy_keeps_the_cache_apart_and_no_links_need_none(space, monkeypatch):
    space.run("dvc", "config", "cache.type", "copy")
    space.build()
    end_of_run.commit(workflow.plan())
    edit_in_place(RELEASE)
    assert not edited_in_cache()

    def refuse(*_):
        raise PermissionError

    space.run("dvc", "config", "--unset", "cache.type")
    monkeypatch.setattr(os, "link", refuse)
    space.build()
    end_of_run.commit(workflow.plan())
    assert (RELEASE.stat().st_nlink, workflow.plan().stale) == (1, [])


@pytest.mark.slow
def test_a_lora_run_and_its_release_take_little_more_than_the_model(space):
    train = {"max_steps": 1, "per_device_train_batch_size": 2}
    space.write(models={"m": model(train, base=llama.SMOL, lora={"r": 16})}).snakemake()
    size, used = 134_515_008 * 2, on_disk(".")
    print(f"{used / 1e6:.0f} MB for a model of {size / 1e6:.0f} MB: {used / size:.2f}")
    assert size < used < 1.3 * size
