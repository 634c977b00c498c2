"""The code of earlier releases, from git's history."""

import subprocess
from pathlib import Path

import pytest


def source_of(release, folder):
    """Unpacks an earlier release's code."""
    archive = subprocess.run(["git", "archive", release, "src"], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {release}; `git fetch --unshallow` gets it")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder / "src"
