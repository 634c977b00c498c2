import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from snaketune import config, tasks
from snaketune.config import library_table, manual
from snaketune.errors import UserError

DATA = "datasets:\n  chat: {source: chat.jsonl}\n"
MODEL = DATA + "models:\n  m:\n    base: a/b\n    data: chat\n"
EVAL = "evals:\n  e: {data: chat}\n"
ROOT = Path(__file__).parents[2]
MERGES = "user:\n  a0: &a0 {x: 1}\n" + "".join(f"  a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(11))
NUMERALS = """
datasets:
  TEXT:
    source: TEXT
    sheet: TEXT
    system: TEXT
    columns: {prompt: TEXT}
    split: {group_by: TEXT}
models:
  TEXT: {base: TEXT, data: TEXT, method: reward, new_tokens: [TEXT], lora: {modules_to_save: [TEXT]}}
  child: {parent: TEXT, data: [{name: TEXT}], method: reward, train: {run_name: TEXT}, resources: {account: TEXT}}
  sweep: {data: TEXT, method: grpo, rewards: [TEXT], matrix: {base: [TEXT]}}
evals:
  TEXT: {data: TEXT, models: [TEXT]}
releases:
  r: {model: TEXT, require: {eval: TEXT, metric: loss, max: 1}, hub: {repo: a/b, tag: TEXT, message: TEXT}}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text):
        """Also checks that a job, which gets the config as JSON, gets the same one."""
        Path("c.yaml").write_text(text, encoding="utf-8")
        loaded = config.load([Path("c.yaml")], tasks.catalog())[0]
        sent = json.loads(json.dumps(loaded.model_dump(mode="json", exclude_unset=True)))
        assert config.Config.model_validate(sent) == loaded
        assert yaml.safe_dump(config.Config.model_validate(sent).model_dump()) == yaml.safe_dump(loaded.model_dump())
        return loaded

    return read


@pytest.mark.unit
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
        ("datasets:\n\tchat: x\n", ["c.yaml:2", "not valid YAML", "with a tab"]),
        ("```yaml\nseed: 1\n```\n", ["c.yaml:1: this line is the fence"]),
        ("seed:\xa01\nmodels: {}\n", ["c.yaml:1: this line has a no-break"]),
        ("datasets:\n  chat:\n    source:\xa0x\n", ["c.yaml:3: this line has a no-break"]),
        ("datasets:\n\xa0\xa0chat: {source: x}\n", ["c.yaml:2: this line has a no-break"]),
        ("user: {size:\u30001}\n", ["c.yaml:1: this line has a no-break"]),
        (DATA + "bucket: s3\n", ["c.yaml:3", "under `user:`"]),
        ("user: [a]\n", ["c.yaml:1: user", "`key: value`"]),
        (MODEL + "    new_tokens: [a, True]\n", ["c.yaml:7", "put quotes round it"]),
        (MODEL + "    train: {learning_rate: 1e999}\n", ["c.yaml:7", "should be a number"]),
        ("user:\n  a: &a {sed: 1}\n  b: &b {sed: 2}\n<<: [*a, *b]\n", ["c.yaml:2: sed"]),
        (MERGES, ["c.yaml:", "500,000 values", "alias"]),
        ("&a {<<: {<<: *a}}", ["c.yaml:1", "another mapping"]),
        ("user: &a {x: *a}", ["c.yaml:1", "32 deep"]),
        (f"user:\n  a: &a {'x' * 10**6}\n  b: [{'*a, ' * 60}]", ["c.yaml:2", "alias"]),
        (f"user:\n  a: &a\n    ? {'x' * 10**6}\n    : 1\n  b: [{'*a, ' * 60}]", ["alias"]),
        (MODEL + f"    new_tokens: {list(range(600))}\n    matrix: {{seed: {list(range(900))}}}\n", [":8", "500,000"]),
        ("seed: " + "1" * 5000, ["c.yaml:1", "100 digits"]),
    ],
    ids=lambda given: given[-60:] if isinstance(given, str) else "",
)
def test_a_mistake_is_named_with_its_place_and_fix(load, text, words):
    with pytest.raises(UserError) as error:
        load(text)
    assert all(word in str(error.value) for word in words), error.value


@pytest.mark.unit
def test_every_mistake_is_reported_at_once(load):
    with pytest.raises(UserError) as error:
        load(MODEL + "    lorra: {}\n    train: {epochs: 1}\nreleases:\n  r: {model: n}\n")
    assert len(str(error.value).splitlines()) == 3


@pytest.mark.unit
def test_a_number_in_scientific_notation_is_a_number(load):
    short, long = (load(MODEL + f"    train: {{learning_rate: {rate}}}\n") for rate in ("3e-5", "0.00003"))
    assert short == long
    assert short.models["m"].train == {"learning_rate": 3e-5}


@pytest.mark.unit
@pytest.mark.parametrize("text", ["1.10", "007", "2024", "1e3", "1234e567", "2024_001", "3.0"])
def test_text_that_looks_like_a_number_stays_as_typed(load, text):
    found = load(NUMERALS.replace("TEXT", text))
    assert found == load(NUMERALS.replace("TEXT", f'"{text}"'))
    assert (found.releases["r"].hub.tag, found.models["child"].train) == (text, {"run_name": text})
    assert found.models[f"sweep-base-{text}"].base == text


@pytest.mark.unit
def test_numbers_stay_numbers_however_they_are_written(load):
    grpo = "    method: grpo\n    rewards: [{name: length, weight: 0.50, options: {target: 1_000}}]\n"
    settings = "    train: {temperature: 0.70, max_steps: 010}\n    lora: {layers_to_transform: [08, 09]}\n"
    found = load(MODEL + grpo + settings + "    matrix: {learning_rate: [0.00020], seed: [01]}\n")
    model = found.models["m-learning_rate-2e-4-seed-1"]
    assert model.train == {"temperature": 0.7, "max_steps": 10, "learning_rate": 2e-4, "seed": 1}
    assert model.lora == {"layers_to_transform": [8, 9]}
    assert (model.rewards[0].weight, model.rewards[0].options) == (0.5, {"target": 1000})


@pytest.mark.unit
def test_where_no_type_is_declared_a_padded_number_is_text(load):
    given = "[007, 1.10, 2e-5, 1.0, 7, 1e999]"
    dataset = f"datasets:\n  chat: {{source: x, builder: a.py:f, options: {{a: {given}}}, where: {{a: {given}}}}}\n"
    template = "    template_options: {a: 007, b: 1.10, c: 1.0, d: 7}\n"
    found = load(MODEL.replace(DATA, dataset) + template + f"user: {{a: {given}}}\n")
    assert found.user == found.datasets["chat"].options == {"a": ["007", 1.1, 2e-5, 1.0, 7, "1e999"]}
    assert found.datasets["chat"].where == {"a": ["007", "1.10", 2e-5, 1.0, 7, "1e999"]}
    assert found.models["m"].template_options == {"a": "007", "b": "1.10", "c": "1.0", "d": 7}


@pytest.mark.unit
@pytest.mark.parametrize("file", sorted((ROOT / "config").rglob("*.yaml")), ids=lambda file: file.stem)
def test_a_job_gets_each_recipe_as_it_was_read(load, file):
    assert load(file.read_text()).models


@pytest.mark.unit
def test_a_job_gets_settings_that_are_switched_off_or_empty_as_they_were_read(load):
    found = load("seed:\n" + MODEL + "    lora: false\n    template:\n    train: {max_length: , report_to: []}\n")
    assert (found.seed, found.models["m"].lora) == (42, None)


@pytest.mark.unit
def test_a_mappings_own_keys_win_and_then_those_of_the_first_anchor(load):
    found = load("user:\n  a: &a {x: 1, y: 1}\n  b: &b {z: 2, y: 2}\n  c: {x: 3, <<: [*a, *b]}\n")
    assert list(found.user["c"].items()) == [("z", 2), ("y", 1), ("x", 3)]


@pytest.mark.unit
def test_a_no_break_space_inside_text_is_kept(load):
    assert load("user:\n  note: |\n    Note:\xa0oui\n").user == {"note": "Note:\xa0oui\n"}


@pytest.mark.unit
def test_the_users_own_settings_are_in_no_key(workspace):
    workspace.build(user={"bucket": "a"})
    assert workspace.build(user={"bucket": "b", "models": [1]}) == []


@pytest.mark.unit
def test_dropped_names_are_translated(load):
    train = load(MODEL + "    train: {warmup_ratio: 0.1, gradient_checkpointing: true}\n").models["m"].train
    assert train == {"warmup_steps": 0.1, "activation_checkpointing": True}


@pytest.mark.unit
def test_a_sweep_over_many_settings_gets_names_that_fit(load):
    axes = ("learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "seed")
    names = load(MODEL + "    matrix:\n" + "".join(f"      train.{axis}: [1, 2]\n" for axis in axes)).models
    assert (len(names), max(map(len, names))) == (32, 100)


def test_the_table_of_settings_is_that_of_the_installed_libraries():
    assert library_table.from_installed() == library_table.stored(), "run `make settings`"


@pytest.mark.unit
def test_the_reference_is_that_of_the_schema():
    page = (ROOT / manual.PAGE).read_text()
    assert page.partition(manual.MARK)[2] == manual.tables(), "run `make settings`"
    for section in config.Config.model_json_schema()["$defs"].values():
        assert not [key for key in section["properties"] if f"{key}` |" not in page]


def test_planning_imports_nothing_heavy():
    heavy = "{'torch', 'transformers', 'numpy', 'scipy', 'matplotlib', 'huggingface_hub'}"
    code = "import sys, snaketune.workflow.driver, snaketune.cli, snaketune.tasks as t; t.catalog();"
    subprocess.run([sys.executable, "-c", f"{code} assert not {heavy} & sys.modules.keys()"], check=True)
