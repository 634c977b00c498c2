"""`snaketune init --from FILE` and one `snakemake`, with no edit between them."""

import csv
import json
import random
from collections import Counter

import pytest
import tiny
from huggingface_hub import constants
from workspaces import Workspace


def released(folder, file, *flags):
    """Runs the two commands, and returns the eval's metrics."""
    variables = {"HF_HOME": constants.HF_HOME}
    print(Workspace(folder).run("snaketune", "init", "tuned", "--from", file, *flags, **variables))
    print((space := Workspace(folder / "tuned")).snakemake(**variables).partition("\nEval ")[2])
    assert space.read("gates.json")["tuned"]["passed"]
    assert (space.folder / "results/releases/tuned/model.safetensors").exists()
    return space.read("evals/test/tuned/metrics.json")


@pytest.mark.parametrize("kind", ["labels", *(pytest.param(each, marks=pytest.mark.slow) for each in ("kto", "text"))])
def test_a_tiny_model_is_released(tmp_path, kind):
    tiny.save(tmp_path / "base")
    draw = random.Random(0)
    texts = [(" ".join([*draw.choices(tiny.WORDS[2:], k=3), *[tiny.WORDS[n % 2]] * 3]), n % 2) for n in range(120)]
    row = {
        "labels": lambda text, odd: {"Message": text, "Team": tiny.WORDS[odd]},
        "kto": lambda text, odd: {"prompt": text, "completion": tiny.WORDS[odd], "label": bool(odd)},
        "text": lambda text, odd: {"text": text},
    }[kind]
    tiny.write_rows(tmp_path / "my rows.jsonl", [row(*each) for each in texts])
    metrics = released(tmp_path, "my rows.jsonl", "--base", "base")
    assert ("label_accuracy" in metrics) == (kind == "labels")


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def banking77(data, folder):
    """Fifteen rows of each of the first ten labels."""
    with (data / "banking77/train.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    labels = list(Counter(label for _, label in rows))[:10]
    with (folder / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [header, *(row for label in labels for row in [r for r in rows if r[1] == label][:15])]
        )


def snips(data, folder):
    tiny.write_rows(folder / "rows.jsonl", lines(data / "snips/train.jsonl")[:70])


def glaive(data, folder):
    """The 52 shortest distinct conversations that have a call."""
    texts = {json.dumps(row) for row in json.loads((data / "glaive/conversations.json").read_text())}
    calling = sorted((text for text in texts if '"function_call"' in text), key=lambda text: (len(text), text))
    (folder / "rows.json").write_text(f"[{','.join(calling[:52])}]")


def oasst1(data, folder):
    """The messages of the 60 trees whose first prompt and ranked replies are shortest."""
    rows = lines(data / "oasst1/messages.jsonl")
    trees = {}
    for row in rows:
        if row["rank"] is not None and row["parent_id"] == row["message_tree_id"]:
            trees.setdefault(row["message_tree_id"], []).append(len(row["text"]))
    prompts = {row["message_id"]: len(row["text"]) for row in rows if row["message_id"] in trees}
    ranked = sorted((tree for tree in prompts if len(trees[tree]) > 1), key=lambda t: prompts[t] + 2 * max(trees[t]))
    tiny.write_rows(folder / "rows.jsonl", [row for row in rows if row["message_tree_id"] in ranked[:60]])


def vqa_rad(data, folder):
    """Two questions on each of 50 images."""
    by_image = {}
    for row in lines(data / "vqa_rad/train.jsonl"):
        by_image.setdefault(row["image"], []).append(row)
    (folder / "images").symlink_to(data / "vqa_rad/images")
    tiny.write_rows(folder / "rows.jsonl", [row for own in list(by_image.values())[:50] for row in own[:2]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cut", "metric"),
    [
        (banking77, "label_accuracy"),
        (snips, "field_f1"),
        (glaive, "tool_call_match"),
        (oasst1, "preference_accuracy"),
        (vqa_rad, "exact_match"),
    ],
)
def test_public_data_gives_a_gated_release(tmp_path, public_data, cut, metric):
    cut(public_data, tmp_path)
    figures = released(tmp_path, next(tmp_path.glob("rows.*")).name)[metric]
    assert figures["value"] >= figures["baseline"]
