"""What TRL's own code would send to vLLM, which is not run here."""

import inspect
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import tiny
import torch
from packaging.version import Version
from trl.generation import vllm_generation
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration
from workspaces import crash, model

from snaketune.errors import UserError
from snaketune.models import adapters
from snaketune.models.loaded import LoadedModel
from snaketune.training import vllm
from snaketune.upstream import trl_parts


def unstarted(adapted):
    generation = object.__new__(VLLMGeneration)
    generation.model = adapted
    generation._dist = SimpleNamespace(is_fsdp=False, gather_params=lambda _: torch.no_grad())
    return generation


@pytest.mark.parametrize("tied", [True, False])
def test_trained_token_rows_are_sent_inside_their_tables(tied):
    adapted = adapters.add(
        LoadedModel(tiny.model(tie_word_embeddings=tied)), {"r": 2}, new_stop_id=2, new_ids=[9, 7]
    ).model
    for weight in filter(lambda each: each.requires_grad, adapted.parameters()):
        weight.data += torch.randn_like(weight)
    generation = unstarted(adapted)
    assert any("trainable_tokens_delta" in name for name, _ in generation._iter_named_params())
    trl_parts.rewrite_sent_weights(generation, partial(vllm.with_token_rows, adapted))
    sent = {name: each.clone() for name, each in generation._iter_named_params()}
    torch.testing.assert_close(sent, dict(adapted.merge_and_unload().named_parameters()))


def test_grpo_starts_vllm_as_trl_would_and_refuses_a_grown_vocabulary(workspace, monkeypatch):
    given, known = {}, inspect.signature(VLLMGeneration)

    def made(**options):
        known.bind(**options)
        given.update(options, generation=unstarted(options["model"]))
        given["generation"].sync_weights = lambda: crash(None)
        return given["generation"]

    monkeypatch.setattr(vllm_generation, "VLLMGeneration", made)
    train = {"use_vllm": True, "num_generations": 2, "max_completion_length": 2, "vllm_max_model_length": 99}
    spec = model(train, method="grpo", rewards=[{"name": "exact_match"}], lora={}, trust_remote_code=True)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"m": spec | {"lora": {"trainable_token_indices": [5]}}})
    assert set(known.parameters) - set(given) == {"return_sampling_mask"}
    assert (given["trust_remote_code"], given["max_model_length"], given["max_num_seqs"]) == (True, 99, 8)
    assert 2 in given["generation_kwargs"]["stop_token_ids"]
    assert not [name for name, _ in given["generation"]._iter_named_params() if "token_adapter" in name]
    with pytest.raises(UserError, match="use_vllm: the model has more tokens"):
        workspace.build(models={"m": spec | {"new_tokens": [f"<new{number}>" for number in range(99)]}})


def test_a_server_says_how_it_gives_log_probabilities():
    client = mock.create_autospec(VLLMClient, instance=True)
    client.get_server_info.return_value = {"model_config": {"logprobs_mode": "raw_logprobs"}}
    assert trl_parts.server_logprobs_mode(SimpleNamespace(vllm_client=client)) == "raw_logprobs"


@pytest.mark.slow
def test_the_extra_resolves_in_python_3_13(tmp_path):
    """By uv, since pip resolves only for the Python that runs it."""
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", tmp_path, "uv"], check=True)
    command = [tmp_path / "bin/uv", "pip", "compile", "--quiet", "--python-version=3.13", "--extra=vllm"]
    pins = subprocess.check_output([*command, Path(__file__).parents[2] / "pyproject.toml"], text=True)
    versions = dict(line.split("==") for line in pins.splitlines() if re.match(r"\w\S*==", line))
    print({name: versions[name] for name in ("vllm", "torch", "transformers")})
    assert Version(versions["vllm"]) >= Version("0.28")
