"""Tokens that the base lacks get rows, which train and go wherever the model goes."""

from pathlib import Path

import families
import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from weights import plain_loss
from workspaces import crash, model

from snaketune.errors import UserError
from snaketune.models import adapters, hardware, loading, vocabulary
from snaketune.models.loaded import LoadedModel
from snaketune.training import start

MODES = {"full": {}, "lora": {"lora": {"r": 4}}, "qlora": {"lora": {"r": 4}, "quantize": "nf4"}}
NF4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
STAGES = {"evals": {"e": {"data": "chat", "models": ["m"]}}, "releases": {"r": {"model": "m", "dtype": "float32"}}}
MODEL, RELEASE = Path("results/models/m"), Path("results/releases/r")
FIRST = tiny.VOCABULARY
SLOW = pytest.mark.slow


def fill_the_vocabulary():
    """So that the next token needs a new row."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<spare{number}>" for number in range(len(tokenizer), FIRST)])
    tokenizer.save_pretrained("base")


@pytest.fixture
def tagged_rows(workspace):
    fill_the_vocabulary()
    rows = tiny.rows()
    for row in rows:
        row["messages"][1]["content"] += "<ASK>"
        row["messages"][2]["content"] = f"<SAY>{row['messages'][2]['content']}<END>"
    tiny.write_rows(Path("chat.jsonl"), rows)


def assert_all_agree(workspace, mode):
    """Returns the release."""
    evaluated = pytest.approx(workspace.read("evals/e/m/metrics.json")["loss"]["value"], rel=2e-4)
    options = {"quantization_config": NF4, "device_map": "cpu"} if mode == "qlora" else {}
    auto = AutoModelForCausalLM if mode == "full" else AutoPeftModelForCausalLM
    assert plain_loss(auto.from_pretrained(MODEL, dtype=torch.float32, **options), MODEL) == evaluated
    released = AutoModelForCausalLM.from_pretrained(RELEASE)
    assert plain_loss(released, RELEASE) == evaluated
    return released


def moved_rows(released, rows):
    started = loading.Weights(Path("base"), new_ids=(rows - 1,))
    before = vocabulary.tables(loading.load(started, hardware.detect(bf16=False), torch.float32)).values()
    pairs = zip(before, vocabulary.tables(LoadedModel(released)).values(), strict=True)
    return [(old.weight.cpu() != new.weight).any(1).nonzero()[:, 0].tolist() for old, new in pairs]


@pytest.mark.parametrize(
    ("mode", "tied"),
    [
        ("full", True),
        ("lora", False),
        *(
            pytest.param(*each, marks=SLOW)
            for each in [("qlora", True), ("full", False), ("lora", True), ("qlora", False)]
        ),
    ],
)
def test_new_rows_train_resume_and_load_with_plain_libraries(workspace, tagged_rows, at_step, mode, tied):
    tiny.save(Path("base"), tie_word_embeddings=tied)
    fill_the_vocabulary()
    spec = model({"save_steps": 2}, new_tokens=["<ASK>", "<SAY>"], **MODES[mode])
    workspace.build(models={"whole": spec})
    at_step(4, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"whole": spec, "m": spec})
    workspace.build(**STAGES)
    assert workspace.read("models/m/training.json")["resumed_from_step"] == 2
    assert workspace.weights("m") == workspace.weights("whole")
    for moved in moved_rows(assert_all_agree(workspace, mode), FIRST + 2):
        assert moved[-2:] == [FIRST, FIRST + 1]
        assert mode == "full" or len(moved) == 2


@pytest.mark.parametrize(
    ("parent", "child"),
    [
        pytest.param({"r": 4}, None, marks=SLOW),
        ({"r": 4}, {"r": 2}),
        pytest.param(None, {"r": 2}, marks=SLOW),
        pytest.param({"r": 4, "modules_to_save": ["embed_tokens", "lm_head"]}, None, marks=SLOW),
    ],
)
def test_a_child_keeps_its_parents_rows_and_adds_its_own(workspace, tagged_rows, parent, child):
    models = {
        "first": model(lora=parent, new_tokens=["<SAY>"]),
        "m": model({"learning_rate": 1e-6}, parent="first", lora=child, new_tokens=["<END>", "<ASK>"]),
    }
    releases = STAGES["releases"] | {"first": {"model": "first", "dtype": "float32"}}
    workspace.build(models=models, evals=STAGES["evals"], releases=releases)
    released, earlier = (
        assert_all_agree(workspace, "lora"),
        AutoModelForCausalLM.from_pretrained("results/releases/first"),
    )
    for new, old in zip(*(vocabulary.tables(LoadedModel(each)).values() for each in (released, earlier)), strict=True):
        assert (len(old.weight), len(new.weight)) == (FIRST + 1, FIRST + 3)
        assert torch.allclose(new.weight[: FIRST + 1], old.weight, atol=1e-5)


@pytest.mark.parametrize("family", ["gemma4", pytest.param("qwen35", marks=SLOW)])
@pytest.mark.parametrize("mode", ["lora", pytest.param("full", marks=SLOW)])
def test_rows_grow_in_every_table_of_a_multimodal_model(workspace, tagged_rows, family, mode):
    families.save("base", family)
    fill_the_vocabulary()
    tokens = ["<ASK>", *(f"<unused{number}>" for number in range(families.ROWS - FIRST)), "<SAY>"]
    workspace.build(models={"m": model({"max_steps": 2}, new_tokens=tokens, **MODES[mode])}, **STAGES)
    moved = moved_rows(assert_all_agree(workspace, mode), families.ROWS + 2)
    assert len(moved) == (3 if family == "gemma4" else 2)
    assert all({FIRST, families.ROWS + 1} <= set(rows) for rows in moved)


def test_new_rows_start_apart_and_leave_the_old_tokens_their_probabilities(tmp_path):
    ids, cpu = torch.arange(20, 40)[None], hardware.detect(bf16=False)
    old, new = (
        loading.load(loading.Weights(tiny.save(tmp_path), new_ids=each), cpu, torch.float32).model
        for each in [(), (FIRST + 1,)]
    )
    before, after = (each(input_ids=ids.to(each.device)).logits.softmax(-1) for each in (old, new))
    assert (after[..., :FIRST] - before).abs().sum(-1).max() < 2 * 2 / FIRST
    assert not torch.equal(*new.get_input_embeddings().weight[FIRST:])


def test_half_of_a_tied_pair_cannot_be_saved_beside_new_tokens(tmp_path):
    tiny.save(tmp_path, tie_word_embeddings=True)
    with pytest.raises(UserError, match="List both of them, or neither"):
        adapters.add(loading.empty(tmp_path, False), {"modules_to_save": ["lm_head"]}, new_ids=[FIRST])
    both = adapters.add(
        loading.empty(tmp_path, False), {"modules_to_save": ["lm_head", "embed_tokens"]}, new_ids=[FIRST]
    )
    assert [len(each) for name, each in start.trainable(both.model).items() if "lora_" not in name] == [FIRST + 1] * 2


@SLOW
@pytest.mark.parametrize("lora", [None, {}])
@pytest.mark.parametrize("method", ["grpo", "dpo", "reward"])
def test_references_and_judges_know_the_new_tokens_too(workspace, tagged_rows, method, lora):
    train, more = {"max_steps": 2}, {}
    if method == "grpo":
        Path("mine.py").write_text(
            "def length(completion_ids, **_):\n    return [sum(ids) for ids in completion_ids]\n"
        )
        train, more = train | {"beta": 0.1, "max_completion_length": 4}, {"rewards": [{"name": "mine.py:length"}]}
    else:
        rows = tiny.pairs()
        for row in rows:
            row["chosen"][0]["content"] += "<ASK>"
        tiny.write_rows(Path("chat.jsonl"), rows)
    spec = model(train, method=method, lora=lora, new_tokens=["<ASK>", "apple"], **more)
    workspace.build(models={"m": spec}, releases=STAGES["releases"])
    assert workspace.read("releases/r/config.json")["vocab_size"] == FIRST + 1
