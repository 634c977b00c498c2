"""With images, a step's loss and gradients are stock TRL's, whichever parts train."""

import re
from pathlib import Path

import pictures
import pytest
import tiny
import torch
import transformers
import trl
from datasets import Dataset
from PIL import Image
from stock import SGD
from workspaces import model

from snaketune.hub import pins
from snaketune.system.files import read_json, write_json

FROZEN = {"none": r"vis|connector|projector|audio", "projector": r"vision_(tower|model)|visual\.(?!.*merger)|audio"}
QUICK = {
    ("smolvlm", "sft", "none"),
    ("qwen3-vl", "sft", "projector"),
    ("gemma3", "sft", "all"),
    ("qwen35", "dpo", "none"),
}
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for family in pictures.FAMILIES
    for case in ((family, method, parts) for method in ("sft", "dpo") for parts in ("none", "projector", "all"))
]


def for_trl(row):
    images = [Image.open(path) for path in row["images"]]
    turns = {
        key: [{"role": "assistant", "content": text}] for key, text in row.items() if key not in ("images", "prompt")
    }
    return {"images": images, "prompt": [{"role": "user", "content": row["prompt"]}]} | turns


def by_trl(method, rows, parts, train):
    """Its losses, and the weights before and after."""
    network = transformers.AutoModelForImageTextToText.from_pretrained("base", dtype=torch.float32)
    for name, weight in network.named_parameters():
        weight.requires_grad_(not re.search(FROZEN.get(parts, "audio"), name))
    before = {name: value.clone() for name, value in network.state_dict().items()}
    fixed = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    fixed |= {"max_length": None, "activation_checkpointing": False, "per_device_train_batch_size": len(rows)}
    trainer = type("Quiet", (getattr(trl, f"{method.upper()}Trainer"),), {"_send_telemetry": lambda _: None})
    theirs = trainer(
        network,
        args=getattr(trl, f"{method.upper()}Config")("trl", **train | fixed),
        train_dataset=Dataset.from_list(list(map(for_trl, rows))),
        processing_class=pictures.processor("base"),
    )
    theirs.train()
    return [entry["loss"] for entry in theirs.state.log_history if "loss" in entry], before, network.state_dict()


def assert_same(workspace, method, parts, rows, train, tolerance=1e-4):
    losses, before, after = by_trl(method, rows, parts, train)
    tiny.write_rows(Path("chat.jsonl"), rows)
    spec = model(train | {"per_device_train_batch_size": len(rows)}, method=method, images={"train": parts})
    workspace.build(datasets={"chat": {"source": "chat.jsonl", "split": {"test": 0}}}, models={"m": spec})
    training = workspace.read("models/m/training.json")
    assert training["loss"] == pytest.approx(losses, rel=tolerance)
    weights = dict(transformers.AutoModelForImageTextToText.from_pretrained("results/models/m").named_parameters())
    of_images = [name for name in weights if any(part in name for part in ("vis", "connector", "projector"))]
    for names in (of_images, sorted(weights.keys() - of_images)):
        own, expected = (torch.cat([(each[k] - before[k]).flatten() for k in names]) for each in (weights, after))
        assert (own - expected).norm() <= 10 * tolerance * expected.norm()
        assert bool(expected.norm()) == (names is not of_images or parts != "none")
    return training


def with_two_images(rows, method):
    """One row has two."""
    rows = pictures.as_pairs(rows) if method == "dpo" else rows
    paths = [[row["image"]] for row in rows[:-1]] + [[rows[-1]["image"], rows[0]["image"]]]
    return [
        {"images": own} | {k: v for k, v in row.items() if k != "image"} for row, own in zip(rows, paths, strict=True)
    ]


@pytest.mark.parametrize(("family", "method", "parts"), CASES)
def test_losses_and_updates_are_trls(workspace, family, method, parts):
    pictures.save("base", family)
    rows = with_two_images(pictures.rows(2, 3), method)
    training = assert_same(workspace, method, parts, rows, SGD | {"max_steps": 2, "learning_rate": 0.02})
    assert training["shared_prefixes"] == (family not in pictures.PADDED), training["fast_paths"]
    assert training["images"] == 2 * 7 * (1 + (method == "dpo"))
    assert training["images_encoded"] == (4 if parts == "all" else 2)
    assert family in pictures.PADDED or training["tokens"] > 1.3 * training["tokens_computed"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "parts"), [(method, parts) for method in ("sft", "dpo") for parts in ("none", "all")]
)
def test_the_real_smolvlm_too(workspace, method, parts):
    """At one tile an image, and with nothing after a stop token."""
    Path("base").rename("unused")
    Path("base").mkdir()
    for file in pins.base_folder("HuggingFaceTB/SmolVLM-256M-Instruct").iterdir():
        Path("base", file.name).symlink_to(file)
    changes = {"preprocessor_config.json": {"do_image_splitting": False, "size": {"longest_edge": 512}}}
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = read_json(Path("base", name))["chat_template"]
        changes[name] = {"chat_template": template.replace("<end_of_utterance>\n", "<end_of_utterance>")}
    for name, settings in changes.items():
        write_json(Path("base", name), read_json(Path("base", name)) | settings)
    rows = with_two_images(pictures.rows(1, 2), method)
    assert assert_same(workspace, method, parts, rows, SGD | {"max_steps": 1}, 1e-3)["shared_prefixes"]
