"""Training and generation pass their tests at both ends of the range of transformers that pyproject.toml allows."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from workspaces import environment

PROJECT = Path(__file__).parents[2]
TESTS = [
    "tests/training/test_training.py",
    "tests/training/test_grpo.py",
    "tests/training/test_preferences.py",
    "tests/parity/test_same_as_trl.py",
    "tests/parity/test_stock_sft.py",
    "tests/inference/test_generation.py",
    "tests/inference/test_dialogues.py",
    "tests/upstream",
]
DEPENDENCIES = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
ALLOWED = next(each for each in map(Requirement, DEPENDENCIES) if each.name == "transformers")
OLDEST = next(bound.version for bound in ALLOWED.specifier if bound.operator == ">=")


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [f"transformers=={OLDEST}", str(ALLOWED)], ids=["oldest", "newest"])
def test_training_and_generation(tmp_path, wanted):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", tmp_path / "site", wanted], check=True)
    paths = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    options = {"cwd": PROJECT, "env": environment(PYTHONPATH=paths), "text": True}
    loaded = subprocess.check_output([sys.executable, "-c", "import transformers as t; print(t.__file__)"], **options)
    assert loaded.startswith(str(tmp_path))

    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--basetemp={tmp_path / 'inner'}", *TESTS]
    done = subprocess.run(command, stdout=subprocess.PIPE, **options)
    print(done.stdout)
    assert done.returncode == 0
