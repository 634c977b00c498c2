"""The tests that take whichever device is there, on simulated GPUs. Each GPU needs a process of its own."""

import os
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
ON_AN_H100 = ["test_kernels.py", "test_stock_sft.py", "test_passes.py"]


def simulated(simulator, gpu):
    paths = os.pathsep.join(filter(None, [str(simulator), str(TESTS), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": paths, "CARD": gpu, "HF_HUB_OFFLINE": "1"}


@pytest.mark.parametrize(
    ("gpu", "tests"),
    [
        ("H100", ["gpu", "test_generation.py"]),
        pytest.param("H100", ON_AN_H100, marks=pytest.mark.slow),
        pytest.param("T4", ["gpu"], marks=pytest.mark.slow),
        pytest.param("A100", ["gpu"], marks=pytest.mark.slow),
        pytest.param("T4", ["test_generation.py", *ON_AN_H100], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_training_and_generation(workspace, simulator, gpu, tests):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "simulation", *(str(TESTS / each) for each in tests)]
    output = workspace.run(*command, f"--basetemp={workspace.folder / 'inner'}", **simulated(simulator, gpu))
    assert "needs a GPU" not in output
