"""`train_only` and LoRA+, each beside TRL's trainer on the same model."""

import pytest
import stock
import tiny
import torch
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load, load_file
from trl import SFTConfig, SFTTrainer
from workspaces import model

from snaketune import workflow
from snaketune.config.models import Model
from snaketune.errors import UserError
from snaketune.models.resolved import ResolvedModel
from snaketune.training import model_size

SLOW = pytest.mark.slow
SOME = {"train_only": ["layers.-1.mlp", "lm_head"]}
PLUS = {"lora": {"r": 4}, "loraplus_lr_ratio": 8}


def assert_same_as(trainer, workspace, train, lora=False, **spec):
    tiny.save("base", template=stock.TEMPLATE)
    logs, before, after = stock.by_trl(trainer, SFTConfig, stock.one_turn_rows(), train, lora)
    tiny.write_rows(workspace.folder / "chat.jsonl", stock.one_turn_rows())
    models = {name: model(stock.SGD | train, **spec, **way) for name, way in stock.WAYS.items()}
    workspace.build(datasets={"chat": {"source": "chat.jsonl", "split": {"test": 0}}}, models=models)
    for name in models:
        training, weights = workspace.read(f"models/{name}/training.json"), load(workspace.weights(name))
        assert training["shared_prefixes"] == (name != "plain")
        assert training["loss"] == pytest.approx([entry["loss"] for entry in logs], rel=1e-4)
        for key, values in weights.items():  # so a frozen weight must keep its bytes
            assert (values - after[key]).norm() <= 1e-3 * (after[key] - before[key]).norm(), (name, key)


@SLOW
def test_named_weights_train_as_under_trl_and_the_rest_stay(workspace):
    class Frozen(SFTTrainer):
        def __init__(self, network, **others):
            for name, weight in network.named_parameters():
                weight.requires_grad_(name.startswith(("model.layers.1.mlp.", "lm_head.")))
            super().__init__(network, **others)

    assert_same_as(Frozen, workspace, {"weight_decay": 0.1, "activation_checkpointing": True}, **SOME)


@SLOW
def test_lora_plus_trains_as_pefts_optimizer_does(workspace):
    class Plus(SFTTrainer):
        def create_optimizer(self, *_):
            rates = {"lr": self.args.learning_rate, "loraplus_lr_ratio": 8, "loraplus_weight_decay": 0.1}
            self.optimizer = create_loraplus_optimizer(self.model, torch.optim.SGD, **rates)
            return self.optimizer

    train = {"weight_decay": 0.1, "lr_scheduler_type": "linear"}
    assert_same_as(Plus, workspace, train, lora=True, base="adapter", loraplus_lr_ratio=8)


@SLOW
@pytest.mark.parametrize("spec", [SOME, PLUS], ids=str)
def test_a_run_resumes(workspace, at_step, spec):
    earlier, later = stock.assert_resumes(workspace, at_step, {}, **spec)
    assert later < earlier


@SLOW
@pytest.mark.parametrize("spec", [SOME, PLUS], ids=str)
def test_fsdp_gives_one_processs_weights(workspace, spec):
    stock.assert_two_processes_agree(workspace, "fsdp", tiny.rows, {}, **spec)


@SLOW
def test_a_child_keeps_its_parents_other_weights_and_a_score_layer_trains(workspace):
    tiny.write_rows(workspace.folder / "pairs.jsonl", tiny.pairs())
    workspace.config["datasets"]["pairs"] = {"source": "pairs.jsonl"}
    child = {"parent": "first", "data": "pairs", "train_only": "layers.0.self_attn"}
    models = {"first": model(**SOME), "child": model(method="dpo", **child), "scorer": model(method="reward", **child)}
    workspace.build(models=models | {"slower": models["scorer"] | {"train": model({"max_steps": 1})["train"]}})
    first, second, scorer, slower = (load(workspace.weights(name)) for name in [*models, "slower"])
    attention = {f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkvo"}
    assert {name for name in first if not first[name].equal(second[name])} == attention
    assert {name for name in scorer if not scorer[name].equal(slower[name])} == attention | {"score.weight"}
    assert not first["lm_head.weight"].equal(load_file("base/model.safetensors")["lm_head.weight"])


def measured(workspace, **spec):
    workspace.write(models={"m": model(**spec)})
    resolved = ResolvedModel.from_config(workflow.plan().config, "m")
    return model_size.measure(workspace.folder / "base", resolved.spec.lora, False, trained=resolved)


def test_a_pattern_takes_whole_parts_and_only_their_weights_count_as_trained(workspace):
    tiny.save("base", num_hidden_layers=11, tie_word_embeddings=True)
    assert measured(workspace, train_only=["layers.1.mlp", "layers.-1.mlp"]).trainable == 2 * 3 * 64 * 128
    assert measured(workspace, train_only=["lm_head", "embed_tokens"]).trainable == 64 * tiny.VOCABULARY


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"train_only": ["mlp", "layers.-3"]}, "'layers.-3' matches no weight.* 0 to 1: .*model.layers.N.mlp.up_proj"),
        ({"train_only": "lm_head"}, "lm_head.weight is tied to model.embed_tokens.weight"),
        ({"train_only": "mlp", "new_tokens": ["<a>"]}, "leaves model.embed_tokens.weight frozen"),
        ({"train_only": "mlp("}, "is not a regular expression"),
        ({"train_only": "mlp", "lora": {}}, "train_only: is for full fine-tuning"),
        ({"train_only": "mlp", "images": {"train": "all"}}, "train_only: .*`images.train`"),
        ({"loraplus_lr_ratio": 8}, "loraplus_lr_ratio: .*has none"),
        (PLUS | {"lora": {"target_modules": ["embed_tokens"]}}, "no rate for LoRA on embeddings"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_any_weight_is_loaded(workspace, spec, words):
    tiny.save("base", tie_word_embeddings=True)
    with pytest.raises(UserError, match=words):
        measured(workspace, **spec)


@SLOW
def test_each_setting_trains_a_model_again_and_the_order_of_patterns_does_not(workspace):
    def trained(**spec):
        return "models/m" in workspace.build(models={"m": model({"max_steps": 2}, **spec)})

    assert trained() and trained(**SOME) and not trained(train_only=SOME["train_only"][::-1])
    assert trained(lora=PLUS["lora"]) and trained(**PLUS)
    assert not Model(base="base", data="chat", train_only=[]).changed("train_only", "loraplus_lr_ratio")
