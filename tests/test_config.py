import subprocess
import sys
from pathlib import Path

import pytest

from snaketune import config, tasks
from snaketune.config import library_table, manual
from snaketune.errors import UserError

DATA = "datasets:\n  chat: {source: chat.jsonl}\n"
MODEL = DATA + "models:\n  m:\n    base: a/b\n    data: chat\n"
EVAL = "evals:\n  e: {data: chat}\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text):
        Path("c.yaml").write_text(text)
        return config.load([Path("c.yaml")], tasks.catalog())[0]

    return read


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MODEL + "    lorra: {r: 8}\n", ["c.yaml:7", "models.m.lorra", "'lora'"]),
        (MODEL + "    train: {learning_rat: 1e-4}\n", ["c.yaml:7", "'learning_rate'"]),
        (MODEL + "    train: {max_steps: many}\n", ["c.yaml:7", "whole number"]),
        (MODEL + "    train: {max_steps: 0}\n", ["train nothing"]),
        (MODEL + "    train: {hub_token: x}\n", ["hf auth login"]),
        (MODEL + "    train: {max_prompt_length: 9}\n", ["`max_length`"]),
        (MODEL + "    lora: {rank: 8}\n", ["lora.rank", "LoraConfig"]),
        (MODEL.replace("a/b", "./b") + "    quantize: nf4\n", ["Add `lora:`"]),
        (MODEL + "    method: dpo\n    train: {f_divergence_type: forward}\n", ["c.yaml:8", "'forward_kl'"]),
        (MODEL + "    method: dpo\n    train: {loss_type: exo_pair}\n", ["c.yaml:8", "`label_smoothing`"]),
        (MODEL + "    data: chat\n", ["c.yaml:7", "given twice"]),
        (MODEL.replace("data: chat", "data: chta"), ["c.yaml:6", "'chat'"]),
        (MODEL + "evals:\n  e: {data: chat, metrics: [exact_mach]}\n", ["c.yaml:8", "'exact_match'"]),
        (DATA + "models:\n  a: {parent: b, data: chat}\n  b: {parent: a, data: chat}\n", ["cycle: a -> b -> a"]),
        (MODEL + "    method: grpo\n", ["models.m.rewards", "needs a reward"]),
        (MODEL + "    method: grpo\n    rewards: [lenght]\n", ["c.yaml:8", "'length'"]),
        (MODEL + "    method: dpo\n    train: {sync_ref_model: true}\n", ["c.yaml:8", "reference is always"]),
        (MODEL + "    matrix: {learning_rat: [1, 2]}\n", ["c.yaml:7", "'learning_rate'"]),
        (MODEL + EVAL + "releases:\n  r: {model: m, require: [{eval: e, metric: loss}]}\n", ["could never fail"]),
        (MODEL + EVAL + "releases:\n  r: {model: m, require: [{eval: e, metric: los, max: 1}]}\n", [":10", "'loss'"]),
        (MODEL + "releases:\n  r: {model: m, hub: {repo: a/b, token: x}}\n", ["c.yaml:8", "unknown key"]),
        (DATA + "model:\n  a: {}\n", ["c.yaml:3", "'models'"]),
        ("datasets:\n  ../up: {source: x}\n", ["becomes a folder"]),
        ("datasets:\n\tchat: x\n", ["c.yaml:2", "not valid YAML"]),
    ],
)
def test_a_mistake_is_named_with_its_place_and_fix(load, text, words):
    with pytest.raises(UserError) as error:
        load(text)
    assert all(word in str(error.value) for word in words), error.value


def test_every_mistake_is_reported_at_once(load):
    with pytest.raises(UserError) as error:
        load(MODEL + "    lorra: {}\n    train: {epochs: 1}\nreleases:\n  r: {model: n}\n")
    assert len(str(error.value).splitlines()) == 3


def test_a_number_in_scientific_notation_is_a_number(load):
    short, long = (load(MODEL + f"    train: {{learning_rate: {rate}}}\n") for rate in ("3e-5", "0.00003"))
    assert short == long
    assert short.models["m"].train == {"learning_rate": 3e-5}


def test_dropped_names_are_translated(load):
    train = load(MODEL + "    train: {warmup_ratio: 0.1, gradient_checkpointing: true}\n").models["m"].train
    assert train == {"warmup_steps": 0.1, "activation_checkpointing": True}


def test_a_sweep_over_many_settings_gets_names_that_fit(load):
    axes = ("learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "seed")
    names = load(MODEL + "    matrix:\n" + "".join(f"      train.{axis}: [1, 2]\n" for axis in axes)).models
    assert (len(names), max(map(len, names))) == (32, 100)


def test_the_table_of_settings_is_that_of_the_installed_libraries():
    for name, table in library_table.from_installed().items():
        assert table == library_table.stored(name), "run `make settings`"


def test_the_reference_is_that_of_the_schema():
    page = (Path(__file__).parents[1] / manual.PAGE).read_text()
    assert page.partition(manual.MARK)[2] == manual.tables(), "run `make settings`"
    for section in config.Config.model_json_schema()["$defs"].values():
        assert not [key for key in section["properties"] if f"{key}` |" not in page]


def test_planning_imports_nothing_heavy():
    heavy = "{'torch', 'transformers', 'numpy', 'huggingface_hub'}"
    code = "import sys, snaketune.workflow.driver, snaketune.cli, snaketune.tasks as t; t.catalog();"
    subprocess.run([sys.executable, "-c", f"{code} assert not {heavy} & sys.modules.keys()"], check=True)
