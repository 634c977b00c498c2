import sys
from dataclasses import replace
from pathlib import Path

import pytest
import stock
import tiny
import torch
from simulated_gpus import TESTS, simulated
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM
from workspaces import model

from snaketune import workflow
from snaketune.build import preflight
from snaketune.compute import divergence, head, self_check
from snaketune.compute.head import Logits
from snaketune.config import library_table
from snaketune.errors import UserError
from snaketune.models import hardware
from snaketune.models.resolved import ResolvedModel
from snaketune.tokens.store import TokenRows
from snaketune.training import memory

slow = pytest.mark.slow
TEACHER = {"teacher": {"base": "large"}}
LARGE = {"hidden_size": 96, "num_hidden_layers": 3, "initializer_range": 0.15}


@pytest.fixture
def workspace(workspace):
    tiny.save(Path("large"), **LARGE)
    return workspace


@pytest.fixture
def gkd():
    library_table.import_class("trl.experimental.gkd.GKDConfig")
    from trl.experimental import gkd

    return gkd


def student(train=None, **settings):
    return model(train, method="distill", teacher="teacher", **settings)


def by_trl(gkd, rows, train, lora=False):
    """GKDTrainer's loss takes a temperature, which the trainer itself leaves at 1."""

    class Trainer(gkd.GKDTrainer):
        def generalized_jsd_loss(self, **arguments):
            return super().generalized_jsd_loss(**arguments, temperature=train.get("temperature", 1.0))

    tiny.save(Path("base"), template=stock.TEMPLATE)
    teacher = AutoModelForCausalLM.from_pretrained("large")
    return stock.by_trl(Trainer, gkd.GKDConfig, rows, train | {"lmbda": 0}, lora, teacher_model=teacher)


@pytest.mark.parametrize(
    ("train", "lora", "teacher"),
    [
        ({}, False, {}),
        pytest.param({"beta": 0, "temperature": 0.9, "lmbda": 0}, True, {}, marks=slow),
        pytest.param(
            {"beta": 1, "temperature": 2}, False, {"family": "gemma2", "final_logit_softcapping": 3.0}, marks=slow
        ),
        pytest.param({"beta": 0.2}, True, {"family": "cohere"}, marks=slow),
    ],
    ids=["full", "lora", "capped", "scaled"],
)
def test_it_gives_trls_loss_and_updates(workspace, capsys, gkd, train, lora, teacher):
    tiny.save(Path("large"), **LARGE, **teacher)
    theirs, spec = by_trl(gkd, tiny.rows(6), train, lora), {"method": "distill", "teacher": "teacher"}
    stock.assert_same(workspace, capsys, theirs, tiny.rows(6), train, others=TEACHER, **spec)


@slow
@pytest.mark.parametrize("width", [64, 96], ids=["student", "teacher"])
def test_where_one_model_takes_no_tree_the_steps_are_padded(workspace, capsys, monkeypatch, gkd, width):
    monkeypatch.setattr(self_check, "obstacle", lambda config: "it is odd" if config.hidden_size == width else None)
    theirs, spec = by_trl(gkd, tiny.rows(6), {}), {"method": "distill", "teacher": "teacher"}
    stock.assert_same(workspace, capsys, theirs, tiny.rows(6), {}, ["tree"], TEACHER, shared=False, **spec)


@pytest.mark.parametrize("beta", [0, 0.3, 1])
@pytest.mark.parametrize(("words", "teachers_words"), [(700, 700), (720, 700), (700, 800)])
def test_slices_give_the_divergence_of_whole_logits(monkeypatch, gkd, beta, words, teachers_words):
    monkeypatch.setattr(head, "LOGITS_AT_ONCE", 1)
    torch.manual_seed(0)
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((9, 8), (words, 8), (words,))]
    teacher, upstream = Logits(torch.randn(9, 5), torch.randn(teachers_words, 5)), torch.randn(9)
    own = divergence.between(Logits(*leaves, cap=6.0), teacher, beta)
    whole = 6 * (torch.nn.functional.linear(*leaves) / 6).tanh(), teacher.hidden @ teacher.weight.T
    theirs = gkd.GKDTrainer.generalized_jsd_loss(*(each[:, :700] for each in whole), beta=beta, reduction="none")
    found = [[each, *torch.autograd.grad(each, leaves, upstream)] for each in (own, theirs.sum(1))]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@slow
def test_both_models_read_the_tree_and_no_tensor_spans_tokens_and_vocabulary(workspace, at_step, monkeypatch):
    words, shapes, read = 4099, set(), {}

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            result = op(*arguments, **keywords or {})
            shapes.add(tuple(getattr(result, "shape", ())))
            return result

    def begin(trainer):
        for name, each in (("student", trainer.model), ("teacher", trainer.method.teacher.model)):
            each.get_input_embeddings().register_forward_hook(lambda _, ids, __, n=name: read.update({n: ids[0].shape}))
        trainer.run.held.enter_context(Watch())

    monkeypatch.setattr(head, "LOGITS_AT_ONCE", 1 << 13)
    tiny.save(Path("base"), vocab_size=words)
    tiny.save(Path("large"), vocab_size=words, **LARGE)
    at_step(1, begin)
    workspace.build(models=TEACHER | {"m": student({"max_steps": 1})})
    assert read["student"] == read["teacher"] == (1, workspace.read("models/m/training.json")["tokens_computed"])
    assert {shape for shape in shapes if words in shape} == {(words, 64)}


@slow
@pytest.mark.parametrize("settings", [{}, {"lora": {"r": 4}, "quantize": "nf4"}], ids=str)
def test_it_resumes_to_the_same_weights_and_test_loss(workspace, at_step, settings):
    earlier, later = stock.assert_resumes(workspace, at_step, TEACHER, method="distill", teacher="teacher", **settings)
    assert later != earlier


@slow
@pytest.mark.parametrize("way", ["several_passes", "plain"])
def test_the_test_loss_is_trls_loss_on_the_test_rows(workspace, gkd, way):
    held = tiny.rows(6, seed=1)
    logs, _, _ = by_trl(gkd, held, {"max_steps": 1})
    workspace.config["datasets"]["chat"] = {"source": {"train": "chat.jsonl", "test": "held.jsonl"}}
    tiny.write_rows(Path("held.jsonl"), held)
    train = {"eval_on_start": True, "max_steps": 1, "per_device_train_batch_size": 4}
    workspace.build(models=TEACHER | {"m": student(train, **stock.WAYS[way])})
    assert workspace.read("models/m/training.json")["test_loss"] == [
        {"step": 0, "loss": pytest.approx(logs[0]["loss"], rel=1e-4)}
    ]


@slow
@pytest.mark.parametrize("settings", [{}, {"lora": {"r": 8}, "new_tokens": ["<A>"]}], ids=["full", "lora"])
def test_a_teacher_that_is_trained_here_hands_on_what_it_learnt(workspace, settings):
    teacher = model({"max_steps": 24, "learning_rate": 0.01}, **settings)
    models = {"teacher": teacher, "m": student({"max_steps": 24, "beta": 0}, new_tokens=settings.get("new_tokens", []))}
    workspace.build(models=models, evals={"e": {"data": "chat", "models": ["m"], "metrics": ["loss"]}})
    loss = workspace.read("evals/e/m/metrics.json")["loss"]
    assert loss["value"] < loss["baseline"] - 1
    assert "models/m" in workspace.build(models=models | {"teacher": model({"max_steps": 2}, **settings)})


@slow
def test_a_changed_teacher_makes_the_student_stale(workspace):
    workspace.build(models=TEACHER | {"m": student({"max_steps": 1})})
    assert workflow.plan().stale == []
    tiny.save(Path("large"), **LARGE | {"initializer_range": 0.1})
    assert [stage.id for stage in workflow.plan().stale] == ["models/m", "report"]


@slow
@pytest.mark.parametrize(("strategy", "settings"), [("ddp", {"lora": {}}), ("fsdp", {})])
def test_two_processes_give_one_processs_weights(workspace, strategy, settings):
    spec = {"method": "distill", "teacher": "teacher"} | settings
    stock.assert_two_processes_agree(workspace, strategy, tiny.rows, TEACHER, **spec)


@slow
@pytest.mark.parametrize("gpu", ["H100", "T4"])
def test_it_and_orpo_train_on_a_simulated_gpu(workspace, simulator, gpu):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "simulation",
        "-m",
        "slow",
        TESTS / "gpu/test_every_method.py",
    ]
    output = workspace.run(*command, f"--basetemp={workspace.folder / 'inner'}", **simulated(simulator, gpu))
    assert "skipped" not in output


def test_the_estimate_holds_the_teacher(workspace):
    tiny.model(hidden_size=512).config.save_pretrained("large")
    workspace.write(models=TEACHER | {"m": student(), "sft": model()})
    workspace.make("datasets/chat", "tokens/m")
    config, rows = workflow.plan().config, TokenRows(Path("results/tokens/m"), "train")
    gpu = replace(hardware.detect(), device=torch.device("cuda"), dtype=torch.bfloat16)
    taught, alone = (memory.estimate_run(ResolvedModel.from_config(config, name), rows, gpu) for name in ("m", "sft"))
    weights = 2 * tiny.model(hidden_size=512).num_parameters()
    assert weights < taught.total - alone.total == pytest.approx(taught.parts["teacher"])
    assert taught.parts["teacher"] < 2 * weights


@pytest.mark.parametrize(
    ("teacher", "own", "words"),
    [
        ({"base": "other"}, {}, "'<B>' is token 3.. there, and no token here"),
        ({"base": "large"}, {"new_tokens": ["<A>"]}, "'<A>' is no token there"),
        (model(new_tokens=["<A>", "<B>"]), {"new_tokens": ["<B>", "<A>"]}, "'<A>' is token 3.. there, and token 3"),
    ],
    ids=["base", "new_tokens", "order"],
)
def test_another_vocabulary_is_refused_before_any_training(workspace, teacher, own, words):
    tiny.save(Path("other"))
    other = tiny.tokenizer()
    other.add_tokens(["<B>"])
    other.save_pretrained("other")
    workspace.write(models={"teacher": teacher, "m": student(**own)})
    plan = workflow.plan()
    with pytest.raises(UserError, match=f"models.m.teacher: 'teacher' has another vocab.*{words}.*`generate` dataset"):
        preflight.require(plan.config, plan.stale)


@slow
def test_the_commands_refuse_another_vocabulary_before_the_teacher_trains(workspace):
    workspace.write(models={"teacher": model(), "m": student(new_tokens=["<A>"])})
    assert "has another vocabulary" in workspace.run("snaketune", "check", fails=True)
    assert "has another vocabulary" in workspace.snakemake(fails=True)
    assert not Path("results/models/teacher/training.json").exists()


def test_rows_that_the_teacher_cannot_read_are_refused(workspace):
    tiny.save(Path("large"), max_position_embeddings=16)
    with pytest.raises(UserError, match="models.m.train.max_length: the teacher 'teacher' takes 16 tokens"):
        workspace.build(models=TEACHER | {"m": student()})


@pytest.mark.parametrize(
    ("train", "words"),
    [
        ({"lmbda": 0.5}, "lmbda: cannot be set: .*`generate` dataset"),
        ({"seq_kd": True}, "seq_kd: cannot be set: .*`generate` dataset"),
        ({"max_new_tokens": 128}, "max_new_tokens: cannot be set"),
        ({"teacher_model_name_or_path": "a/b"}, "teacher_model_name_or_path: cannot be set: .*`teacher`"),
        ({"loss_type": "nll"}, "loss_type: cannot be set: `beta`"),
        ({"router_aux_loss_coef": 0.1}, "router_aux_loss_coef: cannot be set"),
        ({"beta": 1.5}, "beta: should be from 0"),
        ({"temperature": 0}, "temperature: should be above 0"),
    ],
    ids=str,
)
def test_no_setting_is_ignored(workspace, train, words):
    with pytest.raises(UserError, match=f"models.m.train.{words}"):
        workspace.build(models=TEACHER | {"m": student(train)})
