"""These tests need a GPU: a real one, or the simulated one through `pytest -p simulation`."""

import sys

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU; tests/e2e/test_simulated_gpus.py runs it on simulated ones")


@pytest.fixture
def simulated():
    """The simulated GPU's counters."""
    if "simulation" not in sys.modules:
        pytest.skip("only the simulated GPU counts operators and waits")
    return sys.modules["simulation"].device
