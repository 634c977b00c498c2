"""Real DVC behaves as upstream/dvc.py says."""

from pathlib import Path

import yaml
from workspaces import Workspace

from snaketune.upstream import dvc


def test_a_file_is_found_in_the_cache_wherever_that_lies_and_its_type_is_read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("file").write_text("bytes")
    Workspace(tmp_path).run("dvc", "init", "-q", "--no-scm")
    assert not dvc.cache_is_copies()
    with Path(".dvc/config").open("a") as settings:
        settings.write("[cache]\n    dir = ../elsewhere\n    type = copy\n")
    Workspace(tmp_path).run("dvc", "add", "-q", "file")
    with dvc.cache_paths() as locate:
        cached = locate(yaml.safe_load(Path("file.dvc").read_text())["outs"][0]["md5"])
    assert (cached.read_text(), "elsewhere" in cached.parts, dvc.cache_is_copies()) == ("bytes", True, True)
