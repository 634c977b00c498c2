"""The example configs of Axolotl and LLaMA-Factory load or are refused by key, and some of them train."""

import json
import re
from pathlib import Path

import pictures
import pytest
import tiny
import yaml

from snaketune import cli, config, tasks
from snaketune.errors import UserError
from snaketune.importing import translate

IMPORTED = 137


@pytest.mark.unit
def test_each_example_loads_or_is_refused_by_key(public_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files, loaded, catalog = sorted(public_data.glob("configs/*/*.y*ml")), 0, tasks.catalog()
    for file in files:
        try:
            Path("ours.yaml").write_text(translate(file).text)
        except UserError as error:
            refusals = str(error).splitlines()[1:]
            assert refusals and all(re.match(r"\S+: [\w.-]+: ", line) for line in refusals), error
            print(file.name, *(line.split(": ")[1] for line in refusals))
        else:
            config.load([Path("ours.yaml")], catalog)
            (model,) = yaml.safe_load(Path("ours.yaml").read_text())["models"].values()
            assert model["train"].keys() >= {"learning_rate", "per_device_train_batch_size"}, file
            assert model["train"].keys() & {"warmup_steps", "warmup_ratio"}, file
            assert "lora" not in model or "lora_alpha" in model["lora"], file
            loaded += 1
    print(f"{loaded} of {len(files)} load")
    assert loaded == IMPORTED, "docs/migrating.md gives this figure"


def alpaca():
    turns = (row["messages"] for row in tiny.rows(200))
    return [{"instruction": "Repeat", "input": user["content"], "output": reply["content"]} for _, user, reply in turns]


def sharegpt():
    names = {"system": "system", "user": "human", "assistant": "gpt"}
    talks = (row["messages"] for row in tiny.rows(300))
    return [{"conversations": [{"from": names[m["role"]], "value": m["content"]} for m in talk]} for talk in talks]


def pairs():
    rows = tiny.pairs(100)
    return [{"conversation": row["prompt"], "chosen": row["chosen"][0], "rejected": row["rejected"][0]} for row in rows]


def rated():
    return [row | {"label": number % 2 == 0} for number, row in enumerate(tiny.rows())]


def photos():
    """As in the Hub's llava-instruct-mix-vsft, where an empty part marks the place of the image."""
    return [
        {
            "messages": [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": row["prompt"]}]},
                {"role": "assistant", "content": [{"type": "text", "text": row["completion"]}]},
            ],
            "images": [row["image"]],
        }
        for row in pictures.rows(4, 8) * 25
    ]


def marked_photos():
    """As in LLaMA-Factory's mllm_demo."""
    return [
        {
            "messages": [
                {"role": "user", "content": f"<image>{row['prompt']}"},
                {"role": "assistant", "content": row["completion"]},
            ],
            "images": [row["image"]],
        }
        for row in pictures.rows()
    ]


def photo_pairs():
    """As in the Hub's RLHF-V."""
    return [
        {"conversations": [{"from": "human", "value": f"<image>{row['prompt']}"}], "images": [row["image"]]}
        | {side: {"from": "gpt", "value": row[side]} for side in ("chosen", "rejected")}
        for row in pictures.as_pairs(pictures.rows())
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("axolotl/llama-3--lora-1b.yml", alpaca),
        ("axolotl/cohere--command-r-7b-qlora.yml", sharegpt),
        ("axolotl/llama-3--instruct-dpo-lora-8b.yml", pairs),
        ("axolotl/llama-3--3b-qat-nvfp4.yaml", alpaca),
        ("llamafactory/extras--apollo--llama3_full_sft.yaml", alpaca),
        ("llamafactory/extras--eaft--qwen25_05b_eaft_full.yaml", alpaca),
        ("llamafactory/train_lora--qwen3_lora_sft.yaml", alpaca),
        ("llamafactory/train_lora--qwen3_lora_kto.yaml", rated),
        ("axolotl/smolvlm2--smolvlm2-2B-lora.yaml", photos),
        ("llamafactory/train_full--qwen3vl_full_sft.yaml", marked_photos),
        ("llamafactory/train_lora--qwen3vl_lora_dpo.yaml", photo_pairs),
    ],
)
def test_an_example_trains_with_a_tiny_base_and_a_few_rows(public_data, workspace, name, rows):
    ours = yaml.safe_load(translate(public_data / "configs" / name).text)
    for dataset in ours["datasets"].values():
        made = rows if "images" in dataset["columns"] or rows is not marked_photos else alpaca
        dataset["source"] = str(tiny.write_rows(Path(f"{made.__name__}.jsonl"), made()))
    ((name, model),) = ours["models"].items()
    model["base"] = "base"
    if has_images := rows in (photos, marked_photos, photo_pairs):
        pictures.save("seeing")
        model["base"] = "seeing"
    model["train"] |= {"max_steps": 4, "max_length": 512}
    workspace.build(**ours)
    training = workspace.read(f"models/{name}/training.json")
    assert len(training["loss"]) == 4 and training["weights_changed"] > 0
    assert bool(training.get("images")) == has_images


@pytest.mark.slow
@pytest.mark.parametrize("choosing", [{"early_stopping_steps": 2}, {"load_best_model_at_end": True}])
def test_init_from_a_config_gives_a_workspace_that_builds(workspace, monkeypatch, choosing):
    tiny.write_rows(Path("data/rows.jsonl"), alpaca()[:40])
    tiny.write_rows(Path("data/later.jsonl"), alpaca()[40:50])
    info = {name: {"file_name": f"{name}.jsonl"} for name in ("rows", "later")}
    Path("data/dataset_info.json").write_text(json.dumps(info))
    theirs = {"model_name_or_path": "base", "dataset": "rows", "eval_dataset": "later", "cutoff_len": 256}
    Path("sft.yaml").write_text(
        yaml.safe_dump(theirs | {"max_steps": 4, "eval_strategy": "steps", "eval_steps": 2} | choosing)
    )
    assert cli.main(["init", "../made", "--from", "sft.yaml"]) == 0
    made = type(workspace)(Path("../made").resolve())
    monkeypatch.chdir(made.folder)
    assert "models/sft" in made.build(**yaml.safe_load(Path("config/config.yaml").read_text()))
    assert made.read("models/sft/training.json")["held_out"] == "validation"


@pytest.mark.slow
def test_init_says_how_to_go_on_where_the_rows_are_missing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    theirs = {"base_model": "o/m", "learning_rate": 1e-4, "datasets": [{"path": "gone.jsonl", "type": "alpaca"}]}
    Path("sft.yaml").write_text(yaml.safe_dump(theirs))
    assert cli.main(["init", "ws", "--from", "sft.yaml"]) == 1
    error = capsys.readouterr().err
    assert f"there is no file '{tmp_path / 'gone.jsonl'}'" in error and "ws is made" in error
    assert Path("ws/config/config.yaml").is_file()
