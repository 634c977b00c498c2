"""Configs of Axolotl and LLaMA-Factory become ours, and no key or default of theirs is lost unsaid."""

import json
from pathlib import Path

import pytest
import yaml

from snaketune import cli, config, tasks
from snaketune.config import foreign, weight_patterns
from snaketune.config.foreign.rules import Differs, Refused, Translated
from snaketune.errors import UserError
from snaketune.importing import translate

pytestmark = pytest.mark.unit

AXOLOTL = {"base_model": "o/m", "learning_rate": 2e-4, "datasets": [{"path": "o/chat", "type": "chat_template"}]}
LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 12, "lora_target_linear": True}
FACTORY = {"model_name_or_path": "o/m", "do_train": True, "dataset": "plain"}
GALORE = FACTORY | {"finetuning_type": "full", "use_galore": True, "galore_rank": 8}
IN_ORDER = AXOLOTL | {"curriculum_sampling": True, "datasets": 2 * AXOLOTL["datasets"]}
W4A8 = {"weight_dtype": "int4", "activation_dtype": "int8"}
FREEZE = {"finetuning_type": "freeze"}
SEEING = AXOLOTL | {"processor_type": "AutoProcessor"}
PHOTOS = FACTORY | {"dataset": "photos", "freeze_multi_modal_projector": False}
PAIR = {"chosen": "good", "rejected": "bad"}
INFO = {
    "plain": {"file_name": "plain.json"},
    "more": {"file_name": "more.json"},
    "chat": {"hf_hub_url": "o/chat", "subset": "en", "split": "train_sft", "formatting": "sharegpt"},
    "pairs": {"file_name": "p.json", "ranking": True, "formatting": "sharegpt", "columns": {"messages": "c", **PAIR}},
    "rated": {"file_name": "r.json", "columns": {"prompt": "q", "response": "a", "kto_tag": "ok"}},
    "books": {"file_name": "b.jsonl", "columns": {"prompt": "body"}},
    "photos": {"file_name": "i.json", "formatting": "sharegpt", "columns": {"messages": "m", "images": "i"}},
    "shots": {"file_name": "s.json", "ranking": True, "columns": {"prompt": "q", "images": "i", **PAIR}},
    "films": {"file_name": "f.json", "formatting": "sharegpt", "columns": {"messages": "m", "videos": "v"}},
    "odd": {"file_name": "o.json", "formatting": "sharegpt", "tags": {"user_tag": "customer"}, "num_samples": 5},
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INFO))


def written(values, name="m.yaml"):
    Path(name).write_text(values if isinstance(values, str) else yaml.safe_dump(values, sort_keys=False))
    return Path(name)


def imported(values):
    """The model, the whole config and the notes, of a translation that we load."""
    text, notes = translate(written(values))
    config.load([written(text, "ours.yaml")], tasks.catalog())
    ours = yaml.safe_load(text)
    return ours["models"]["m"], ours, "\n".join(notes)


def refused(values):
    with pytest.raises(UserError) as raised:
        translate(written(values))
    return [line.split(": ")[1] for line in str(raised.value).splitlines()[1:]]


def with_dataset(**keys):
    return AXOLOTL | {"datasets": [AXOLOTL["datasets"][0] | keys]}


def test_the_defaults_of_axolotl_are_written_out():
    model, ours, notes = imported(AXOLOTL)
    assert model["train"] == {
        **{"learning_rate": 2e-4, "lr_scheduler_type": "cosine", "warmup_ratio": 0.03, "num_train_epochs": 1},
        **{"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "max_length": 512},
        **{"optim": "adamw_torch_fused", "router_aux_loss_coef": 0},
    }
    source = {"source": "hf://datasets/o/chat/train", "columns": {"messages": "messages"}}
    assert ours["datasets"] == {"chat": source | {"deduplicate": False, "split": {"test": 0}}}
    assert "lora" not in model and "evals" not in ours
    assert "micro_batch_size: differs" in notes and "warmup_ratio: differs" in notes


def test_the_defaults_of_llama_factory_are_written_out():
    model, ours, _ = imported(FACTORY)
    assert model["lora"] == {"r": 8, "lora_alpha": 16}
    assert model["train"] == {
        **{"learning_rate": 5e-5, "lr_scheduler_type": "linear", "warmup_steps": 0, "num_train_epochs": 3},
        **{"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "max_length": 2048},
        **{"bf16": False, "router_aux_loss_coef": 0},
    }
    columns = {"prompt": "instruction", "input": "input", "completion": "output"}
    assert ours["datasets"] == {
        "plain": {"source": "data/plain.json", "columns": columns, "deduplicate": False, "split": {"test": 0}}
    }


@pytest.mark.parametrize(
    ("theirs", "setting", "value"),
    [
        (AXOLOTL | LORA | {"adapter": "qlora", "load_in_4bit": True}, "quantize", "nf4"),
        (AXOLOTL | LORA | {"peft_use_dora": True}, "lora", {"r": 4, "lora_alpha": 12, "use_dora": True}),
        (AXOLOTL | LORA | {"lora_model_dir": "o/adapter"}, "base", "o/adapter"),
        (AXOLOTL | {"revision_of_model": "0123456"}, "base", "o/m@0123456"),
        (AXOLOTL | {"train_on_inputs": True}, "train_on", "all"),
        (AXOLOTL | {"chat_template": "qwen_25"}, "template", "qwen"),
        (
            AXOLOTL | {"tokens": ["<a>"], "special_tokens": {"additional_special_tokens": ["<b>"]}},
            "new_tokens",
            ["<a>", "<b>"],
        ),
        (AXOLOTL | {"cosine_min_lr_ratio": 0.1}, "train.lr_scheduler_kwargs", {"min_lr_rate": 0.1}),
        (AXOLOTL | {"warmup_steps": 7, "warmup_ratio": 0.5}, "train.warmup_steps", 7),
        (AXOLOTL | {"fp16": True}, "train.fp16", True),
        (AXOLOTL | {"model_config": {"output_router_logits": True}}, "train.router_aux_loss_coef", None),
        (AXOLOTL | {"val_set_size": 0.1, "evals_per_epoch": 2, "num_epochs": 2}, "train.eval_steps", 0.25),
        (AXOLOTL | {"fsdp_config": {"offload_params": True}}, "resources", {"strategy": "fsdp"}),
        (AXOLOTL | LORA | {"load_in_4bit": True}, "quantize", None),
        (SEEING, "images", {"train": "all"}),
        (SEEING | LORA, "images", {"train": "all"}),
        (SEEING | {"freeze_mm_modules": True}, "images", None),
        (SEEING | LORA | {"lora_target_linear": False, "lora_target_modules": "model.text_model.*"}, "images", None),
        (FACTORY | {"dataset": "photos"}, "images", None),
        (PHOTOS, "images", None),
        (PHOTOS | {"finetuning_type": "full"}, "images", {"train": "projector"}),
        (PHOTOS | {"freeze_vision_tower": False}, "images", {"train": "all"}),
        (with_dataset(type="chat_template.default") | {"rl": "ipo"}, "train.loss_type", "ipo"),
        (with_dataset(type="chat_template.argilla") | {"rl": "orpo", "orpo_alpha": 0.3}, "train.beta", 0.3),
        (with_dataset(type="bradley_terry.chat_template") | {"reward_model": True}, "method", "reward"),
        (AXOLOTL | LORA | {"loraplus_lr_ratio": 16}, "loraplus_lr_ratio", 16),
        (AXOLOTL | LORA | {"loraplus_lr_ratio": 16, "weight_decay": 0.1}, "train.weight_decay", None),
        (FACTORY | {"loraplus_lr_ratio": 16, "weight_decay": 0.1}, "train.weight_decay", 0.1),
        (AXOLOTL | {"qat": W4A8 | {"fake_quant_after_n_steps": 9}}, "qat", {"format": "w4a8", "after_steps": 9}),
        (AXOLOTL | {"use_eaft": True, "eaft_k": 10}, "train.eaft_k", 10),
        (AXOLOTL | {"min_sample_len": 100}, "min_length", 100),
        (AXOLOTL | {"curriculum_sampling": True}, "shuffle", False),
        (SEEING | LORA | {"unfrozen_parameters": ["^model.language_model.*", "^lm_head.*"]}, "images", None),
        (IN_ORDER, "shuffle", None),
        (IN_ORDER | {"shuffle_merged_datasets": False}, "shuffle", False),
        (AXOLOTL | {"qat": {"weight_dtype": "nvfp4"}}, "qat.format", "nvfp4"),
        (FACTORY | {"dataset": "plain,more", "disable_shuffling": True}, "shuffle", False),
        (FACTORY | {"use_eaft_loss": True}, "method", "eaft"),
        (GALORE, "train.optim_args", "rank=8,update_proj_gap=200,proj_type=std,scale=2"),
        (GALORE | {"galore_layerwise": True}, "train.max_grad_norm", 0),
        (GALORE | {"galore_target": "mlp, q_proj"}, "train.optim_target_modules", ".*(?:mlp|q_proj).*"),
        (FACTORY | {"lora_rank": 32}, "lora.lora_alpha", 64),
        (FACTORY | {"lora_target": "q_proj, v_proj"}, "lora.target_modules", ["q_proj", "v_proj"]),
        (FACTORY | {"finetuning_type": "full", "lora_rank": 4}, "lora", None),
        (FACTORY | {"quantization_bit": 4}, "quantize", "nf4"),
        (FACTORY | {"warmup_steps": 0, "warmup_ratio": 0.1}, "train.warmup_ratio", 0.1),
        (FACTORY | {"mask_history": True}, "train_on", "last"),
        (FACTORY | {"template": "qwen3"}, "template_options", {"enable_thinking": True}),
        (FACTORY | {"stage": "dpo", "dataset": "pairs", "pref_beta": 0.2}, "train.beta", 0.2),
        (FACTORY | {"stage": "rm", "dataset": "pairs"}, "train.disable_dropout", False),
        (FACTORY | {"stage": "kto", "dataset": "rated", "kto_chosen_weight": 2}, "train.desirable_weight", 2),
        (
            FACTORY | {"dataset": "plain,chat", "mix_strategy": "interleave_over", "interleave_probs": "0.7,0.3"},
            "data",
            {"plain": 0.7, "chat": 0.3},
        ),
    ],
)
def test_a_setting_of_the_model(theirs, setting, value):
    found = imported(theirs)[0]
    for name in setting.split("."):
        found = found.get(name)
    assert found == value


@pytest.mark.parametrize(
    ("theirs", "settings"),
    [
        (with_dataset(split="train[:20%]"), {"builder": "first_rows", "options": {"share": 0.2}}),
        (
            with_dataset(split="dev[:50]", revision="v1"),
            {"source": "hf://datasets/o/chat@v1/dev", "options": {"rows": 50}},
        ),
        (
            with_dataset(path="data/a.jsonl", type="completion", field="b"),
            {"source": "data/a.jsonl", "columns": {"text": "b"}},
        ),
        (with_dataset(path="json", data_files=["a.json", "b.json"]), {"source": ["a.json", "b.json"]}),
        (with_dataset(type={"field_instruction": "q", "system_prompt": "Hi"}), {"system": "Hi"}),
        (AXOLOTL | {"val_set_size": 0.05}, {"split": {"test": 0.05}}),
        (AXOLOTL | {"val_set_size": 0.05, "early_stopping_patience": 2}, {"split": {"test": 0, "validation": 0.05}}),
        (FACTORY | {"max_samples": 9, "default_system": "Hi"}, {"options": {"rows": 9}, "system": "Hi"}),
        (FACTORY | {"dataset": "chat"}, {"source": "hf://datasets/o/chat/train_sft", "subset": "en"}),
        (FACTORY | {"dataset": "books", "stage": "pt"}, {"columns": {"text": "body"}}),
        (FACTORY | {"dataset": "pairs", "stage": "dpo"}, {"columns": {"prompt": "c", **PAIR}}),
        (FACTORY | {"eval_dataset": "more"}, {"source": {"train": "data/plain.json", "test": ["data/more.json"]}}),
    ],
)
def test_the_settings_of_a_dataset(theirs, settings):
    (dataset,) = imported(theirs)[1]["datasets"].values()
    assert {name: dataset[name] for name in settings} == settings


def test_held_out_rows_of_another_form_are_scored_after_training():
    model, ours, notes = imported(FACTORY | {"eval_dataset": "chat", "eval_strategy": "epoch"})
    assert (model["data"], ours["datasets"]["chat"]["split"], list(ours["evals"])) == ("plain", {"test": 1}, ["chat"])
    assert "eval_strategy: left out" in notes


@pytest.mark.parametrize(
    ("theirs", "keys"),
    [
        (
            AXOLOTL | {"diffusion": {"a": 1}, "optimizer": "muon", "who_knows": 1, "relora": False},
            ["diffusion", "optimizer", "who_knows"],
        ),
        (AXOLOTL | {"adapter": "lora"}, ["lora_r", "lora_alpha", "lora_target_modules"]),
        (AXOLOTL | LORA | {"peft_init_lora_weights": "pissa"}, ["peft_init_lora_weights"]),
        (AXOLOTL | {"rl": "ebft"}, ["rl"]),
        (AXOLOTL | {"plugins": ["mine.Plugin"], "val_set_size": 100}, ["plugins", "val_set_size"]),
        (AXOLOTL | {"model_config": {"rope_theta": 1}}, ["model_config.rope_theta"]),
        (AXOLOTL | LORA | {"unfrozen_parameters": ["lm_head"]}, ["unfrozen_parameters"]),
        (SEEING | {"unfrozen_parameters": [".+mlp"]}, ["unfrozen_parameters"]),
        (AXOLOTL | {"unfrozen_parameters": ["^lm_head.weight$[:32000]"]}, ["unfrozen_parameters"]),
        (
            AXOLOTL | {"unfrozen_parameters": ["mlp("], "loraplus_lr_ratio": 4},
            ["unfrozen_parameters", "loraplus_lr_ratio"],
        ),
        (FACTORY | {"loraplus_lr_ratio": 4, "lora_target": "embed_tokens"}, ["loraplus_lr_ratio"]),
        (PHOTOS | FREEZE, ["freeze_multi_modal_projector"]),
        (
            FACTORY | FREEZE | {"freeze_trainable_layers": 0, "quantization_bit": 4},
            ["freeze_trainable_layers", "quantization_bit"],
        ),
        (AXOLOTL | {"chat_template_jinja": "{{ messages }}"}, ["chat_template_jinja"]),
        (with_dataset(split="train[10:]", roles={"user": ["gpt"]}), ["datasets.0.split", "datasets.0.roles"]),
        (
            with_dataset(roles_to_train=["user"], train_on_eos="none"),
            ["datasets.0.roles_to_train", "datasets.0.train_on_eos"],
        ),
        (with_dataset(type={"format": "Say {instruction}"}), ["datasets.0.type.format"]),
        (
            FACTORY | {"use_badam": True, "badam_mode": "layer", "finetuning_type": "oft"},
            ["use_badam", "finetuning_type"],
        ),
        (GALORE | {"use_apollo": True}, ["use_apollo"]),
        (GALORE | {"finetuning_type": "lora"}, ["use_galore"]),
        (
            AXOLOTL | {"qat": {"weight_dtype": "fp8", "quantize_embedding": True}},
            ["qat.weight_dtype", "qat.quantize_embedding"],
        ),
        (AXOLOTL | LORA | {"qat": W4A8}, ["qat"]),
        (
            IN_ORDER | {"shuffle_merged_datasets": False, "shuffle_before_merging_datasets": True},
            ["curriculum_sampling"],
        ),
        (FACTORY | {"model_name_or_path": "o/m-AWQ", "stage": "ppo"}, ["model_name_or_path", "stage"]),
        (
            FACTORY | {"dataset": "films,odd"},
            ["dataset.films.columns.videos", "dataset.odd.tags.user_tag", "dataset.odd.num_samples"],
        ),
        (FACTORY | {"dataset": "shots", "stage": "rm"}, ["dataset.shots.columns.images"]),
        (FACTORY | {"dataset": "photos", "freeze_vision_tower": False}, ["freeze_vision_tower"]),
        (
            with_dataset(type="bradley_terry.chat_template") | {"reward_model": True, "processor_type": "Auto"},
            ["processor_type"],
        ),
        (FACTORY | {"dataset": "plian"}, ["dataset.plian"]),
        (FACTORY | {"dataset_dir": "elsewhere"}, ["dataset_dir"]),
        (FACTORY | {"stage": "dpo", "dataset": "pairs", "pref_loss": "orpo"}, ["pref_loss"]),
        (FACTORY | {"stage": "dpo", "dataset": "pairs", "adapter_name_or_path": "a"}, ["adapter_name_or_path"]),
        (FACTORY | {"output_dir": "${oc.env:OUT}"}, ["output_dir"]),
    ],
)
def test_all_refusals_come_at_once_by_key(theirs, keys):
    assert sorted(refused(theirs)) == sorted(keys)


@pytest.mark.parametrize(
    ("start", "table"), [(AXOLOTL | LORA, foreign.axolotl.KEYS), (FACTORY, foreign.llama_factory.KEYS)]
)
def test_every_key_with_a_value_of_any_type_is_named_or_changes_the_config(start, table):
    before = yaml.safe_load(translate(written(start)).text)
    for name, rule in table.names.items():
        for value in (7, "word", [{"a": 1}]) if isinstance(rule, Translated) else (7,):
            key = name.replace("*", "x")
            try:
                text, notes = translate(written(json.dumps(start | {key: value})))
            except UserError as error:
                assert key in str(error)
            else:
                assert not isinstance(rule, Refused), key
                named = [note for note in notes if key in note.split(": ")[1].split(", ")]
                assert named or yaml.safe_load(text) != before, (key, value)
                assert not isinstance(rule, Differs) or ": differs: " in named[0], key


@pytest.mark.parametrize(
    ("theirs", "key"),
    [
        (AXOLOTL | LORA | {"load_in_8bit": True}, "load_in_8bit"),
        (AXOLOTL | {"sample_packing": True}, "sample_packing"),
        (AXOLOTL | {"chat_template": "chatml"}, "chat_template"),
        (AXOLOTL | {"special_tokens": {"eos_token": "<end>"}}, "special_tokens.eos_token"),
        (SEEING, "train_on_inputs"),
        (FACTORY | {"quantization_bit": 8}, "quantization_bit"),
        (FACTORY | {"double_quantization": False}, "double_quantization"),
        (PHOTOS, "image_max_pixels"),
    ],
)
def test_what_changes_the_model_is_said_to_differ_last_and_in_the_config(theirs, key):
    text, notes = translate(written(theirs | {"output_dir": "out"}))
    assert any(f"{key}: differs: " in note for note in notes)
    assert ": left out: " in notes[0] and ": differs: " in notes[-1]
    assert key in text.partition("\nseed:")[0]


@pytest.mark.parametrize(
    ("theirs", "trained"),
    [
        (AXOLOTL | {"unfrozen_parameters": ["model.layers.1"]}, "1.mlp 1.self_attn 10.mlp 10.self_attn"),
        (AXOLOTL | {"unfrozen_parameters": ["^model.layers.[01].mlp", "^lm_head.weight$"]}, "0.mlp 1.mlp lm_head"),
        (AXOLOTL | {"unfrozen_parameters": ["layers.0|.+0.self_attn"]}, "0.self_attn 10.self_attn"),
        (FACTORY | FREEZE, "9.mlp 9.self_attn 10.mlp 10.self_attn"),
        (FACTORY | FREEZE | {"freeze_trainable_layers": -2, "freeze_trainable_modules": "mlp"}, "0.mlp 1.mlp"),
        (
            FACTORY | FREEZE | {"freeze_trainable_layers": 1, "freeze_extra_modules": "lm_head"},
            "10.mlp 10.self_attn lm_head",
        ),
    ],
)
def test_the_weights_that_the_tool_would_train_are_named(theirs, trained):
    parts = [f"{layer}.{part}" for layer in range(11) for part in ("mlp", "self_attn")]
    weights = {part: f"model.layers.{part}.proj.weight" for part in parts} | {"lm_head": "lm_head.weight"}
    rules = [weight_patterns.matcher(pattern, 11) for pattern in imported(theirs)[0]["train_only"]]
    assert [part for part, name in weights.items() if any(rule.fullmatch(name) for rule in rules)] == trained.split()


@pytest.mark.parametrize(
    "theirs",
    [
        AXOLOTL | LORA,
        AXOLOTL | LORA | {"warmup_steps": 0, "micro_batch_size": 8, "lora_alpha": 8},
        AXOLOTL | LORA | {"warmup_ratio": 0, "micro_batch_size": None},
        FACTORY,
        FACTORY | {"warmup_ratio": 0, "lora_rank": 4},
        FACTORY | dict.fromkeys(["learning_rate", "warmup_steps", "lora_alpha", "per_device_train_batch_size"]),
    ],
)
def test_nothing_that_snaketune_would_choose_is_left_open(theirs):
    model = imported(theirs)[0]
    assert model["train"].keys() >= {"learning_rate", "per_device_train_batch_size", "gradient_accumulation_steps"}
    assert model["train"].keys() & {"warmup_steps", "warmup_ratio"} and "lora_alpha" in model["lora"]


def test_replies_beside_images_do_not_differ_under_a_template_that_axolotl_masks():
    assert "train_on_inputs" not in imported(SEEING | {"chat_template": "gemma3"})[2]


def test_words_of_yaml_1_1_are_switches():
    model, _, notes = imported(yaml.safe_dump(AXOLOTL) + "train_on_inputs: yes\nrelora: off\nsample_packing: no\n")
    assert model["train_on"] == "all"
    assert "relora, sample_packing: left out: the value asks for what snaketune does anyway" in notes


def test_dataset_info_may_lie_beside_the_config_and_paths_hold_in_the_workspace(tmp_path):
    Path("data").rename("theirs")
    text, _ = translate(written(FACTORY, "theirs/m.yaml"), Path("ws"))
    assert yaml.safe_load(text)["datasets"]["plain"]["source"] == str(tmp_path / "theirs/plain.json")


def test_the_command_prints_the_config_and_apart_from_it_the_notes(capsys):
    assert cli.main(["import", str(written(FACTORY | {"hf_hub_token": "hf_secret"}))]) == 0
    out, err = capsys.readouterr()
    assert yaml.safe_load(out)["models"]["m"]["base"] == "o/m"
    assert "m.yaml:4: hf_hub_token: left out: " in err and "hf_secret" not in out + err
    assert cli.main(["import", str(written(FACTORY | {"use_badam": True}))]) == 1
    out, err = capsys.readouterr()
    assert not out and "m.yaml:4: use_badam: snaketune has no BAdam." in err


@pytest.mark.parametrize("name", ["rows.csv", "rows.json"])
def test_data_is_sent_on_to_init(capsys, name):
    assert cli.main(["import", str(written("[]", name))]) == 1
    assert "looks like data" in capsys.readouterr().err


def test_another_base_takes_the_place_of_the_configs_own_and_of_its_revision():
    text, _ = translate(written(FACTORY | {"model_revision": "v1"}), base="small/one")
    assert yaml.safe_load(text)["models"]["m"]["base"] == "small/one"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", json.dumps(FACTORY | {"use_badam": True}), "use_badam"),
        ("trl.yaml", "model_name_or_path: a\ndataset_name: b\n", "config of TRL"),
        ("ours.yaml", "models: {}\n", "has neither"),
    ],
)
def test_init_makes_nothing_of_a_file_that_it_cannot_translate(capsys, name, text, message):
    assert cli.main(["init", "ws", "--from", str(written(text, name))]) == 1
    assert message in capsys.readouterr().err and not Path("ws").exists()
    assert cli.main(["import", name]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "hint"),
    [
        ({"lora_r": 8}, "It is a key of Axolotl: here it is a model's `lora.r`."),
        ({"lora": {"lora_r": 8}}, "`lora.r`"),
        ({"lora": {"lora_rank": 8}}, "It is a key of LLaMA-Factory"),
        ({"train": {"num_epochs": 2}}, "`train.num_train_epochs`"),
        ({"train": {"cutoff_len": 9}}, "`train.max_length`"),
        ({"liger_rope": True}, "its own kernels"),
        ({"train": {"logging_step": 1}}, "Did you mean 'logging_steps'?"),
    ],
)
def test_such_a_key_in_our_config_gets_the_hint_of_the_table(model, hint):
    ours = {"datasets": {"d": {"source": "a.csv"}}, "models": {"m": {"base": "o/m", "data": "d"} | model}}
    with pytest.raises(UserError) as raised:
        config.load([written(ours)], tasks.catalog())
    assert hint in str(raised.value)


def test_a_dataset_gets_such_a_hint_and_an_eval_does_not():
    ours = {"datasets": {"d": {"source": "a.csv", "ds_type": "csv"}}, "evals": {"e": {"data": "d", "max_samples": 9}}}
    with pytest.raises(UserError) as raised:
        config.load([written(ours)], tasks.catalog())
    assert "here it is `format`" in str(raised.value) and "first_rows" not in str(raised.value)
