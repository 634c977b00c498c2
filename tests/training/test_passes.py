"""However a step is cut into passes, also by running out of memory, it gives the same weights."""

import itertools
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load
from workspaces import model

from snaketune.compute import forward
from snaketune.errors import UserError
from snaketune.training import memory
from snaketune.training.method import Method

SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 3}


def distance(workspace, one, other):
    """Between two models, as a share of how far the first is from the base."""
    states = [
        load(each) for each in (*map(workspace.weights, (one, other)), Path("base/model.safetensors").read_bytes())
    ]
    first, second, base = (torch.cat([state[key].flatten() for key in states[0]]) for state in states)
    return (first - second).norm() / (first - base).norm()


@pytest.fixture
def runs_out(monkeypatch):
    """A step's pass runs out of memory if `when` says so: half way back, when some gradients are already added."""

    def arrange(when):
        own = Method.forward

        def refuse(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        def scores(method, network, each):
            def watch(layer, inputs, output):
                if when(method.run, each):
                    output.register_hook(refuse)

            with method.run.model.model.layers[0].register_forward_hook(watch):
                return own(method, network, each)

        monkeypatch.setattr(Method, "forward", scores)

    return arrange


@pytest.mark.parametrize("share", [True, False])
def test_a_pass_that_runs_out_of_memory_is_cut_smaller_with_the_same_gradients(workspace, runs_out, share):
    workspace.build(models={"roomy": model(SGD, share_prefixes=share)})
    runs_out(lambda run, each: run.state.global_step > 0 and len(each.members) > 2)
    workspace.build(models={"tight": model(SGD, share_prefixes=share)})
    roomy, tight = (workspace.read(f"models/{name}/training.json") for name in ("roomy", "tight"))
    assert roomy["out_of_memory"] == 0 < tight["out_of_memory"]
    assert tight["loss"] == pytest.approx(roomy["loss"], rel=1e-5)
    assert tight["tokens"] == roomy["tokens"]
    assert distance(workspace, "roomy", "tight") < 1e-4


def test_a_single_row_that_runs_out_of_memory_turns_checkpointing_on(workspace, runs_out, capsys):
    workspace.build(models={"roomy": model(SGD)})
    runs_out(lambda run, _: not run.args.activation_checkpointing)
    workspace.build(models={"tight": model(SGD)})
    assert "activation checkpointing is on from here" in capsys.readouterr().err
    assert distance(workspace, "roomy", "tight") < 1e-4

    with pytest.raises(UserError, match="out of memory .* expected about"):
        workspace.build(models={"forbidden": model(SGD | {"activation_checkpointing": False})})


def test_neftunes_noise_does_not_depend_on_the_cut(workspace):
    quiet = SGD | {"per_device_train_batch_size": 64}  # every row in each step, however they are ordered
    noisy = quiet | {"neftune_noise_alpha": 15}
    ways = {"tree": {}, "cut": {"tokens_per_pass": 16}, "padded": {"share_prefixes": False}}
    workspace.build(models={"quiet": model(quiet)} | {name: model(noisy, **way) for name, way in ways.items()})
    assert distance(workspace, "tree", "quiet") > 0.1
    for one, other in itertools.combinations(ways, 2):
        assert distance(workspace, one, other) < 1e-4


def test_neftunes_noise_has_the_size_that_transformers_gives_a_padded_batch(workspace, at_step):
    seen = []

    def watch(trainer):
        def note(layer, inputs, output):
            seen.append((output - layer.weight[inputs[0]]).abs().max().item())

        trainer.model.get_input_embeddings().register_forward_hook(note)
        seen.append(max(len(sequence.ids) for sequence in trainer.run.schedule.sequences_of(2)))

    at_step(3, watch)
    workspace.build(models={"m": model(SGD | {"neftune_noise_alpha": 15})})
    longest, largest = seen
    assert largest == pytest.approx(15 / (longest * tiny.model().config.hidden_size) ** 0.5, rel=0.01)


def test_a_late_fall_back_to_padding_is_estimated_again(workspace, monkeypatch, capsys):
    monkeypatch.setattr(forward, "_scores", lambda inner, hidden, *_: hidden.sum(1))
    monkeypatch.setattr(memory.Estimate, "fits", property(lambda self: self.checkpointing or not self.padded_rows))
    workspace.build(models={"m": model(SGD)})
    said = capsys.readouterr().err
    assert said.index("prefixes are not shared") < said.index("activation checkpointing is on")
    assert "shared prefixes" in workspace.read("models/m/training.json")["fast_paths"]["dropped"]
