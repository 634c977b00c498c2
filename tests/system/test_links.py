"""Equal weights share their bytes."""

import os
from pathlib import Path

import pytest

from snaketune.system import links

pytestmark = pytest.mark.unit


def test_a_draft_that_a_killed_run_left_neither_spoils_its_weights_nor_becomes_the_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("new").write_bytes(b"new")
    Path("other").write_bytes(b"other")
    os.link("other", f".target.{os.getpid()}")
    assert links.share(Path("new"), Path("target"))
    assert (Path("target").read_bytes(), Path("other").read_bytes()) == (b"new", b"other")
