"""Today's families take the fast paths, and give the numbers of plain transformers on them."""

from argparse import Namespace
from pathlib import Path

import architectures
import families
import numpy as np
import pytest
import tiny
import torch
import transformers
from comparing import CPU, alone, assert_same, load, random_rows, shared, takes_trees
from workspaces import model

from snaketune.cli import check
from snaketune.compute import no_grad
from snaketune.compute.runner import ModelRunner
from snaketune.errors import UserError
from snaketune.inference import engine
from snaketune.models import loading
from snaketune.models.loaded import LoadedModel
from snaketune.tokens.store import TokenRows

STOP = 2


def ours_and_plain(folder, family):
    kind = getattr(transformers, families.FAMILIES[family][0])
    ours = loading.load(loading.Weights(families.save(folder, family)), CPU, torch.float32)
    plain = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    LoadedModel(plain, ours.probe).freeze_unreached()
    return ModelRunner(ours), plain


@pytest.mark.parametrize("family", [name for name in families.FAMILIES if name != "bnb4"])
def test_a_family_trains_scores_and_generates_many_rows_a_pass(tmp_path, family):
    (ours, plain), rows = ours_and_plain(tmp_path, family), random_rows(3, count=6)
    assert max(len(row.ids) for row in rows) > 24  # the windows
    assert ours.probe.output_head, "the trial without weights failed"
    expected = alone(plain, rows)
    assert takes_trees(ours, rows, CPU)
    ours.model.train()
    assert_same(shared(ours, rows), expected, 1e-3 if "loud" in family else 1e-4)

    passes = []
    ours.model.eval().get_input_embeddings().register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
    assert -no_grad.summed_log_probs(ours, rows).sum() == pytest.approx(expected[0], rel=1e-4)
    assert len(passes) == 1

    prompts, greedy = [row.ids.tolist() for row in rows], {"do_sample": False, "eos_token_id": STOP}
    replies = [plain.generate(torch.tensor([ids]), max_new_tokens=4, **greedy)[0, len(ids) :] for ids in prompts]
    assert engine.generate(ours, prompts, [4] * len(rows), [STOP]) == [each.tolist() for each in replies]
    assert max(passes) >= len(rows) - 1  # one may have stopped at once


def test_a_soft_cap_in_the_texts_config_is_met_in_check_training_and_evaluation(workspace):
    ours, plain = ours_and_plain(Path("family"), "gemma4-loud")
    assert ours.output_head == (1.0, 30.0, None)
    evals = {"e": {"data": "chat", "models": ["m"], "metrics": ["exact_match"], "limit": 2}}
    workspace.write(
        models={"m": model({"max_steps": 1, "per_device_train_batch_size": 64}, base="family")}, evals=evals
    )
    check.main(Namespace(configfile=[], gpu_gb=None, json=False))
    workspace.build()
    stored = TokenRows(Path("results/tokens/m"), "train")
    rows = [stored[row][0] for row in range(len(stored))]
    targets, (loss,) = (
        sum(np.count_nonzero(row.trained) for row in rows),
        workspace.read("models/m/training.json")["loss"],
    )
    assert loss == pytest.approx(alone(plain, rows)[0] / targets, rel=1e-4)
    plain.config.text_config.final_logit_softcapping = None
    assert loss != pytest.approx(alone(plain, rows)[0] / targets, rel=1e-2)


@pytest.mark.parametrize("share", [True, False])
def test_short_and_long_rows_in_one_pass_each_get_their_own_rotary_frequencies(tmp_path, share):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    ours = load(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=20)
    plain, rows = transformers.Phi3ForCausalLM.from_pretrained(tmp_path), random_rows(3)
    assert {len(row.ids) > 20 for row in rows} == {True, False}
    assert ours.probe.output_head is not None
    assert takes_trees(ours, rows)
    ours.shares_prefixes = share
    assert_same(shared(ours, rows, size=4096), alone(plain, rows))


def test_a_dense_model_of_a_family_with_experts_has_no_balance_loss(workspace):
    layers = {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 4, "mamba_chunk_size": 16}
    sizes = {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_d_state": 4, "shared_intermediate_size": 32}
    tiny.save(Path("base"), family="granitemoehybrid", router_aux_loss_coef=0.01, **layers, **sizes)
    train = {"max_steps": 1, "per_device_train_batch_size": 2}
    workspace.build(models={"m": model(train, share_prefixes=False)})
    assert workspace.read("models/m/training.json")["loss"] == [pytest.approx(np.log(tiny.VOCABULARY), abs=1)]
    with pytest.raises(UserError, match="models.m.train.router_aux_loss_coef: the base has no experts"):
        workspace.build(models={"m": model(train | {"router_aux_loss_coef": 0.1})})


def test_the_balance_loss_is_the_whole_steps_however_the_step_is_cut(workspace):
    _, plain = ours_and_plain(Path("family"), "qwen3-moe")
    train = {"max_steps": 1, "per_device_train_batch_size": 64, "router_aux_loss_coef": 1.0, "optim": "sgd"}
    train |= {"learning_rate": 1.0, "max_grad_norm": 0, "warmup_steps": 0}
    workspace.build(models={"m": model(train, base="family", tokens_per_pass=128)})
    stored = TokenRows(Path("results/tokens/m"), "train")
    ids, trained = (
        torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(stored[row][0][part].astype(int)) for row in range(len(stored))], True, -1
        )
        for part in range(2)
    )
    inputs = {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0, "labels": ids.masked_fill(trained != 1, -100)}
    plain.router_aux_loss_coef = plain.config.router_aux_loss_coef = 1.0
    output, report = plain(**inputs, output_router_logits=True), workspace.read("models/m/training.json")
    output.loss.backward()
    assert 3 * 128 < report["tokens_computed"] < report["tokens"]
    assert report["loss"] == [pytest.approx(output.loss.item(), rel=1e-5)]
    after = dict(type(plain).from_pretrained("results/models/m").named_parameters())
    for name, weight in plain.named_parameters():
        assert (weight - after[name] - weight.grad).norm() <= 1e-3 * weight.grad.norm(), name


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("GraniteForCausalLM", (pytest.approx(1 / 1.5), None, None)),
        ("HyperCLOVAXForCausalLM", (1.5, None, None)),
        ("RecurrentGemmaForCausalLM", (1.0, 30.0, None)),
        ("BertLMHeadModel", (1.0, None, "it has further layers before its output layer")),
    ],
)
def test_what_a_model_does_to_its_logits_is_found_whatever_its_config_calls_it(tmp_path, name, form):
    architectures.config_of(name).save_pretrained(tmp_path)
    assert loading.empty(tmp_path, False).output_head == form


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (transformers.BertConfig(num_hidden_layers=1), "a token sees the tokens after it"),
        (tiny.model("gemma3_text", use_bidirectional_attention=True).config, "a token sees the tokens after it"),
        (transformers.BartConfig(), "it is an encoder-decoder"),
        (transformers.XmodConfig(num_hidden_layers=1, is_decoder=True), r"text alone \(Input language unknown"),
    ],
)
def test_a_checkpoint_that_a_causal_class_would_take_but_not_continue_is_refused(tmp_path, config, words):
    config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=words):
        loading.empty(tmp_path, False)
