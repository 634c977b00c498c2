"""Tiny random models with a real tokenizer, made offline."""

import json
import random
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
]
WORDS = ["red", "green", "blue", "apple", "stone", "river", "cloud", "seven", "lamp", "horse", "bread", "window"]
VOCABULARY = 384


@cache
def _trained():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=alphabet)
    backend.train_from_iterator([" ".join(WORDS * 2), *WORDS, "system user assistant \n\n    yes Repeat"] * 9, trainer)
    return backend.to_str()


def tokenizer(template=CHATML, eos="<|im_end|>"):
    made = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_trained()), eos_token=eos, pad_token=eos, bos_token="<|begin_of_text|>"
    )
    made.chat_template = template
    return made


def model(family="llama", **changes):
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    others = {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512, "initializer_range": 0.08}
    tokens = {"vocab_size": VOCABULARY, "eos_token_id": 2, "bos_token_id": 3, "pad_token_id": None}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | others | tokens | changes))


def save(folder, family="llama", template=CHATML, eos="<|im_end|>", **changes):
    model(family, **changes).save_pretrained(folder)
    tokenizer(template, eos).save_pretrained(folder)
    return folder


def rows(count=48, seed=0):
    """Conversations under three long system messages, whose reply is the question's last word."""
    draw = random.Random(seed)
    systems = [" ".join(draw.choices(WORDS, k=24)) for _ in range(3)]
    made = []
    for number in range(count):
        words = draw.choices(WORDS, k=draw.randint(2, 6))
        turns = {"system": systems[number % 3], "user": f"{number} " + " ".join(words), "assistant": words[-1]}
        made.append({"messages": [{"role": role, "content": text} for role, text in turns.items()]})
    return made


def pairs(count=48, seed=0):
    """Preference pairs in which the chosen reply always starts with "yes"."""
    draw, made = random.Random(seed), []
    for row in rows(count, seed):
        replies = [" ".join([first, *draw.choices(WORDS, k=draw.randint(1, 4))]) for first in ("yes", "Repeat")]
        sides = zip(("chosen", "rejected"), replies, strict=True)
        made.append({"prompt": row["messages"][:2]} | {s: [{"role": "assistant", "content": r}] for s, r in sides})
    return made


def write_rows(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
