"""Run as a script under any version of transformers: what each folder reads as. It imports nothing of snaketune's."""

import json
import sys
from pathlib import Path

import torch
import transformers

MESSAGES = [{"role": "user", "content": " red  apple, 1234 Ünï 🙂\n" * 3}, {"role": "assistant", "content": "stone"}]


def read(folder):
    """None for an architecture that this version lacks."""
    config = json.loads(Path(folder, "config.json").read_text())
    kinds = [part["model_type"] for part in (config, config.get("text_config") or config)]
    if not hasattr(transformers, config["architectures"][0]) or any(
        k not in transformers.CONFIG_MAPPING for k in kinds
    ):
        return None
    kind, tokenizer = (
        getattr(transformers, config["architectures"][0]),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    inputs = tokenizer.apply_chat_template(MESSAGES, return_dict=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(input_ids=inputs["input_ids"]).logits
    sampling = model.generation_config
    return logits, {
        "inputs": {name: each.tolist() for name, each in inputs.items()},
        "plain": tokenizer(MESSAGES[0]["content"])["input_ids"],
        "text": tokenizer.decode(inputs["input_ids"][0], skip_special_tokens=True),
        "missing": sorted(report["missing_keys"]),
        "generation": [bool(sampling.do_sample), sampling.temperature or 1.0, sampling.eos_token_id],
    }


def tried(folder):
    try:
        return read(folder)
    except Exception as error:
        return repr(error)


if __name__ == "__main__":
    torch.save((transformers.__version__, {folder: tried(folder) for folder in sys.argv[2:]}), sys.argv[1])
