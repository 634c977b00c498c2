"""The tests that take whichever device is there, on simulated GPUs. Each GPU needs a process of its own."""

import sys

import pytest
from simulated_gpus import TESTS, simulated

ON_AN_H100 = ["compute/test_kernels.py", "parity/test_stock_sft.py", "training/test_passes.py"]
QUICK = [
    *(f"gpu/test_runs.py::test_it_trains_on_every_fast_path_and_says_so[{run}]" for run in ("qlora", "grpo")),
    "gpu/test_long_runs.py::test_every_graph_is_captured_in_one_pool",
    "gpu/test_images_on_a_gpu.py",
    "gpu/test_runs.py::test_half_precision_gives_the_gradients_of_fp32[mistral-changes1]",
    "gpu/test_runs.py::test_a_step_makes_one_attention_call_a_layer_and_waits_once[full]",
    "inference/test_generation.py::test_generation_gives_transformers_greedy_text[llama]",
]


def run_on(workspace, simulator, gpu, *chosen):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "simulation", f"--basetemp={workspace.folder / 'inner'}"]
    return workspace.run(*command, *chosen, **simulated(simulator, gpu))


@pytest.mark.parametrize(
    ("gpu", "tests"),
    [
        ("H100", QUICK),
        pytest.param("H100", ["gpu", "inference/test_generation.py"], marks=pytest.mark.slow),
        pytest.param("H100", ON_AN_H100, marks=pytest.mark.slow),
        pytest.param("T4", ["gpu"], marks=pytest.mark.slow),
        pytest.param("A100", ["gpu"], marks=pytest.mark.slow),
        pytest.param("T4", ["inference/test_generation.py", *ON_AN_H100], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_training_and_generation(workspace, simulator, gpu, tests):
    assert "needs a GPU" not in run_on(workspace, simulator, gpu, *(str(TESTS / each) for each in tests))


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "which"), [("H100", "not 10-200"), ("T4", "not 10-200"), ("H100", "10-200")])
def test_the_slow_tests_that_need_a_gpu(workspace, simulator, gpu, which):
    assert "needs a GPU" not in run_on(workspace, simulator, gpu, str(TESTS / "gpu"), "-m", "slow", "-k", which)
