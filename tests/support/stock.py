"""A method beside one of TRL's trainers, and a run beside its resumed self. With SGD, updates show gradients."""

import ast
import re
from pathlib import Path

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load
from transformers import AutoModelForCausalLM, AutoTokenizer
from workspaces import crash, model

SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 3, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
WAYS = {"tree": {}, "several_passes": {"tokens_per_pass": 16}, "plain": {"share_prefixes": False}}
TEMPLATE = "{{ bos_token }}" + tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>")
"""TRL also trains whatever follows the stop token, and its ORPO adds a BOS where there is none."""


def one_turn_rows():
    return [{"prompt": row["messages"][:2], "completion": row["messages"][2:]} for row in tiny.rows(8)]


def by_trl(trainer, settings, rows, train, lora=False, **arguments):
    """From `base` or a new `adapter` on it, with all rows in each step. Its logs, and weights before and after."""

    def weights():
        state = get_peft_model_state_dict(network) if lora else network.state_dict()
        return {name: value.clone() for name, value in state.items()}

    network = AutoModelForCausalLM.from_pretrained("base")
    if lora:
        adapter = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
        get_peft_model(network, adapter).save_pretrained("adapter")
        network = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("base"), "adapter", is_trainable=True)
    fixed = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    before, quiet = weights(), type("Quiet", (trainer,), {"_send_telemetry": lambda _: None})
    theirs = quiet(
        network,
        args=settings("trl", per_device_train_batch_size=len(rows), **SGD | train | fixed),
        train_dataset=Dataset.from_list(rows),
        processing_class=AutoTokenizer.from_pretrained("base", pad_token="<|endoftext|>"),
        **arguments,
    )
    theirs.train()
    return [entry for entry in theirs.state.log_history if "loss" in entry], before, weights()


def assert_same(workspace, capsys, theirs, rows, train, ways=WAYS, others=None, shared=True, by_logs=True, **spec):
    (logs, before, after), _ = theirs, capsys.readouterr()
    tiny.write_rows(Path("chat.jsonl"), rows)
    shape = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": len(rows) // 2, "logging_steps": 1}
    spec |= {"base": "adapter"} if Path("adapter").exists() else {}
    models = {name: model(SGD | train | shape, **spec, **WAYS[name]) for name in ways}
    workspace.build(datasets={"chat": {"source": "chat.jsonl", "split": {"test": 0}}}, models=models | (others or {}))
    for name in ways:
        training, weights = workspace.read(f"models/{name}/training.json"), load(workspace.weights(name))
        if "base" not in spec:  # experts have other names in a file
            weights = AutoModelForCausalLM.from_pretrained(f"results/models/{name}").state_dict()
        assert training["shared_prefixes"] == (shared and name != "plain")
        assert training["loss"] == pytest.approx([entry["loss"] for entry in logs], rel=1e-4), name
        own, expected = (torch.cat([(each[k] - before[k]).flatten() for k in weights]) for each in (weights, after))
        assert (own - expected).norm() < 1e-4 * expected.norm(), name
        assert name != "tree" or not shared or training["tokens"] > 1.3 * training["tokens_computed"]
    if not by_logs:
        return
    logged = [ast.literal_eval(each) for each in re.findall(r"step \d: (\{'loss.*)", capsys.readouterr().out)]
    for own, expected in zip(logged, logs * len(ways), strict=True):
        names = [name for name in expected if not re.match("logits/|step|epoch|grad_norm", name)]
        assert [own[name] for name in names] == pytest.approx([expected[name] for name in names], rel=1e-3, abs=1e-4)


def assert_resumes(workspace, at_step, others, train=None, **spec):
    """Returns the test losses, of steps 2 and 4."""
    spec = model({"save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "bf16": True} | (train or {}), **spec)
    workspace.build(models=others | {"whole": spec})
    at_step(4, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models=others | {"whole": spec, "broken": spec})
    workspace.build()
    whole, broken = (workspace.read(f"models/{name}/training.json") for name in ("whole", "broken"))
    assert (broken["resumed_from_step"], broken["test_loss"]) == (2, whole["test_loss"])
    assert workspace.weights("whole") == workspace.weights("broken")
    return [entry["loss"] for entry in whole["test_loss"]]


def assert_two_processes_agree(workspace, strategy, rows, others, **spec):
    """The epoch's last step holds one row, which leaves a rank idle."""
    tiny.write_rows(Path("chat.jsonl"), rows(9))
    tiny.write_rows(Path("held.jsonl"), rows(5, seed=1))
    workspace.config["datasets"]["chat"] = {"source": {"train": "chat.jsonl", "test": "held.jsonl"}}
    train = SGD | {"eval_strategy": "steps", "eval_steps": 3}
    workspace.build(models=others | {"one": model(train, **spec)})
    workspace.write(models=others | {"two": model(train, resources={"gpu": 2, "strategy": strategy}, **spec)})
    workspace.run("snaketune", "run", "tokens/two")
    workspace.run("snaketune", "run", "--force", "models/two")
    one, two = (workspace.read(f"models/{name}/training.json") for name in ("one", "two"))
    assert (two["processes"], two["shared_prefixes"]) == (2, True)
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-4)
    assert two["test_loss"][0]["loss"] == pytest.approx(one["test_loss"][0]["loss"], rel=1e-4)
    one, two = load(workspace.weights("one")), load(workspace.weights("two"))
    assert max((one[name] - two[name]).abs().max() for name in one) < 1e-5
