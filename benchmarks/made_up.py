"""Random weights in real models' shapes, and random words in rows shaped like real datasets'. Nothing is downloaded."""

import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

WORDS = [f"w{number}" for number in range(2000)]
MARKS = ["<pad>", "<stop>", "<system>", "<user>", "<assistant>"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {{ m.content }} <stop> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }} {% endfor %}{% endif %}"
)
EYES = {
    "400M": {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    | {"image_size": 378, "patch_size": 14},
    "tiny": {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    | {"image_size": 36, "patch_size": 4},
}


def _qwen3(hidden: int, inner: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    widths = {"hidden_size": hidden, "intermediate_size": inner, "head_dim": 128, "vocab_size": 151936}
    counts = {"num_hidden_layers": layers, "num_attention_heads": heads, "num_key_value_heads": 8}
    return {"model_type": "qwen3"} | widths | counts | others


SHAPES = {
    "1.7B": _qwen3(2048, 6144, 28, 16, tie_word_embeddings=True),
    "8B": _qwen3(4096, 12288, 36, 32),
    "tiny": _qwen3(32, 64, 1, 2, num_key_value_heads=1, head_dim=16, vocab_size=2048),
}


_SMALL = {"hidden_size": 512, "num_hidden_layers": 12, "vocab_size": 49152, "tie_word_embeddings": True}
LAYOUTS = {
    # Half as wide and deep as Qwen3.5-0.8B: three gated delta layers to each one of attention.
    "hybrid": _SMALL
    | {"model_type": "qwen3_5_text", "intermediate_size": 1792, "linear_num_key_heads": 8, "linear_num_value_heads": 8}
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256},
    # A quarter as wide and deep as Qwen3-30B-A3B, with a quarter of its experts, and half as many for a token.
    "experts": _SMALL
    | {"model_type": "qwen3_moe", "moe_intermediate_size": 192, "num_experts": 32, "num_experts_per_tok": 4}
    | {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128},
}


def save_layout(folder: Path, layout: str, tokenizer_of: str) -> None:
    """With a real model's tokenizer, for real rows."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    config = AutoConfig.for_model(**LAYOUTS[layout], eos_token_id=tokenizer.eos_token_id)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_base(folder: Path, shape: str, hollow: bool = False) -> None:
    """In bf16. A hollow base's weights are zeros that take no room on the disk."""
    config = AutoConfig.for_model(**SHAPES[shape], eos_token_id=1, pad_token_id=0, dtype="bfloat16")
    torch.manual_seed(0)
    with torch.device("meta" if hollow else "cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if hollow:
        config.architectures = [type(model).__name__]
        config.save_pretrained(folder)
        _save_hollow(model, folder / "model.safetensors")
    else:
        model.save_pretrained(folder)
    _tokenizer(TEMPLATE).save_pretrained(folder)


def _tokenizer(template: str) -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(MARKS + WORDS)}, MARKS[0]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": MARKS[0], "eos_token": MARKS[1], "chat_template": template}
    return PreTrainedTokenizerFast(tokenizer_object=words, **special)


def save_image_base(folder: Path, shape: str) -> None:
    """Laid out as SmolVLM is, at one tile an image. Beside all but the tiny shape, the encoder is SigLIP-400M's."""
    tokenizer = _tokenizer(TEMPLATE.replace("{{ m.content }}", PARTS))
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>"], special_tokens=True)
    eye = EYES["tiny" if shape == "tiny" else "400M"]
    text = SHAPES[shape] | {"eos_token_id": 1, "pad_token_id": 0}
    ids = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>"), "pad_token_id": 0}
    config = AutoConfig.for_model("idefics3", text_config=text, vision_config=eye, scale_factor=3, **ids)
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tile = {"longest_edge": eye["image_size"]}
    pixels = {"image_processor_type": "Idefics3ImageProcessor", "size": tile, "max_image_size": tile}
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels | {"do_image_splitting": False}))
    whole = {
        "processor_class": "Idefics3Processor",
        "image_seq_len": (eye["image_size"] // eye["patch_size"] // 3) ** 2,
    }
    (folder / "processor_config.json").write_text(json.dumps(whole))


def _save_hollow(model: Any, path: Path) -> None:
    places, end = {}, 0
    for name, weight in model.named_parameters():
        places[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [end, end := end + weight.nbytes]}
    header = json.dumps(places).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)


Turns = list[tuple[str, str]]


def text(draw: random.Random, median: float, spread: float = 0.0) -> str:
    return " ".join(draw.choices(WORDS, k=max(1, round(median * min(5.0, draw.lognormvariate(0, spread))))))


def unshared(draw: random.Random) -> Iterator[Turns]:
    """About 512 tokens, half of them trained."""
    while True:
        yield [("user", text(draw, 245, 0.3)), ("assistant", text(draw, 245, 0.3))]


def spider(draw: random.Random) -> Iterator[Turns]:
    """Questions about one schema each. Spider's rows have 227 tokens on average, 39 of them trained."""
    opening = text(draw, 14)
    while True:
        schema = ("system", f"{opening} {text(draw, 118, 0.7)}")
        for _ in range(4):
            yield [schema, ("user", text(draw, 19, 0.3)), ("assistant", text(draw, 33, 0.5))]


def agent(draw: random.Random) -> Iterator[Turns]:
    """The next action at four points of a transcript. tau-bench's rows have 1,262 tokens on average, 4 trained."""
    policy = ("system", text(draw, 105))
    while True:
        transcript = text(draw, 700, 0.65)
        for _ in range(4):
            yield [policy, ("user", transcript), ("assistant", text(draw, 3))]
            transcript += " " + text(draw, 140, 0.6)


WORK = {"unshared": unshared, "spider": spider, "agent": agent}


def save_rows(path: Path, work: Callable[[random.Random], Iterator[Turns]], count: int) -> None:
    rows = zip(range(count), work(random.Random(0)), strict=False)
    lines = ({"messages": [{"role": role, "content": words} for role, words in turns]} for _, turns in rows)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
