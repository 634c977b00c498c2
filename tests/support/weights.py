"""Saved models, measured from outside."""

from pathlib import Path

import torch
from safetensors.torch import load
from transformers import AutoTokenizer

from snaketune.data.rows import read_rows


def plain_loss(loaded, folder):
    """As a user would measure it, with no code of ours."""
    tokenizer, total, count = AutoTokenizer.from_pretrained(folder), 0.0, 0
    for module in loaded.modules():
        module.support_avx512bf16_for_cpu = False
    for row in read_rows(Path("results/datasets/chat/test.jsonl")):
        prompt = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"]
        reply = tokenizer(row["messages"][-1]["content"] + "<|im_end|>")["input_ids"]
        ids, labels = torch.tensor([prompt + reply]), torch.tensor([[-100] * len(prompt) + reply])
        total, count = total + loaded(input_ids=ids, labels=labels).loss.item() * len(reply), count + len(reply)
    return total / count


def distance(workspace, first, second):
    ours, theirs = load(workspace.weights(first)), load(workspace.weights(second))
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)
