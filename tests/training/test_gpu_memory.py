"""The memory estimate against the simulated GPU's peak, for whole runs of full-size models without values."""

import json
import sys
from pathlib import Path

import pytest
from simulated_gpus import simulated

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu_memory.py"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "case"),
    [
        *(("H100", case) for case in ("replies", "full", "8B-lora", "8B-qlora", "short", "padded")),
        ("T4", "small-gpu"),
        ("A100", "8B-qlora"),
    ],
)
def test_the_estimate_is_never_low_and_at_most_15_percent_high(workspace, simulator, gpu, case):
    output = workspace.run(sys.executable, str(SCRIPT), case, **simulated(simulator, gpu))
    found = json.loads(output.splitlines()[-1])
    assert found["peak_bytes"] <= found["estimated_bytes"] <= 1.15 * found["peak_bytes"]
