"""What TRL's own code would send to vLLM, which is not run here."""

from types import SimpleNamespace

import pytest
import tiny
import torch
import trl
from trl.generation.vllm_generation import VLLMGeneration
from trl.trainer import grpo_trainer
from workspaces import model

from snaketune.errors import UserError
from snaketune.models import adapters
from snaketune.training import vllm_weights


def unstarted(adapted):
    generation = object.__new__(VLLMGeneration)
    generation.model = adapted
    generation._dist = SimpleNamespace(is_fsdp=False, gather_params=lambda _: torch.no_grad())
    return generation


@pytest.mark.parametrize("tied", [True, False])
def test_trained_token_rows_are_sent_inside_their_tables(tied):
    adapted = adapters.add(tiny.model(tie_word_embeddings=tied), {"r": 2}, new_stop_id=2, new_ids=[9, 7])
    for weight in filter(lambda each: each.requires_grad, adapted.parameters()):
        weight.data += torch.randn_like(weight)
    generation = unstarted(adapted)
    assert any("trainable_tokens_delta" in name for name, _ in generation._iter_named_params())
    vllm_weights.install(generation)
    sent = {name: each.clone() for name, each in generation._iter_named_params()}
    torch.testing.assert_close(sent, dict(adapted.merge_and_unload().named_parameters()))


@pytest.mark.slow
def test_grpo_gives_vllm_the_models_trust_and_refuses_a_grown_vocabulary(workspace, monkeypatch):
    given = {}

    def made(model, **options):
        given.update(options, generation=unstarted(model))
        return given["generation"]

    def first_step(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(grpo_trainer, "VLLMGeneration", made)
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", first_step)
    train = {"use_vllm": True, "num_generations": 2, "max_completion_length": 2}
    spec = model(train, method="grpo", rewards=[{"name": "exact_match"}], lora={}, trust_remote_code=True)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"m": spec | {"lora": {"trainable_token_indices": [5]}}})
    assert given["trust_remote_code"] is True
    assert not [name for name, _ in given["generation"]._iter_named_params() if "token_adapter" in name]
    with pytest.raises(UserError, match="use_vllm: the model has more tokens"):
        workspace.build(models={"m": spec | {"new_tokens": [f"<new{number}>" for number in range(99)]}})
