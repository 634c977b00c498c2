"""Tiny random models that read images, each with its family's real processor; and images and rows to give them."""

import copy
import io
import json
import random
from pathlib import Path

import families
import numpy as np
import tiny
import torch
import transformers
from PIL import Image
from transformers import AutoConfig

from snaketune.system.files import read_json, write_json
from snaketune.upstream import transformers_processors

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'PLACE' }}{% endfor %}{% endif %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""Nothing follows a stop token, which TRL would train too."""
IMAGE, VIDEO, AUDIO, OPENS, CLOSES = range(tiny.VOCABULARY, tiny.VOCABULARY + 5)
"""The ids of each family's first five tokens."""
QWEN_IDS = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": OPENS}
QWEN = {
    "tokens": ["<|image_pad|>", "<|video_pad|>", "<|audio_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "place": "<|vision_start|><|image_pad|><|vision_end|>",
    "processor": ("Qwen3VLProcessor", {}),
    "pixels": ("Qwen2VL", {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 1600}}),
}
QWEN_EYE = families.FAMILIES["qwen35"][1]["vision_config"] | {"num_position_embeddings": 16}
AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}}
GEMMA4 = {
    "tokens": ["<|image|>", "<|video|>", "<|audio|>", "<|image>", "<image|>", "<|audio>", "<audio|>"],
    "named": {"image_token": 0, "audio_token": 2, "boi_token": 3, "eoi_token": 4, "boa_token": 5, "eoa_token": 6},
    "place": "<|image|>",
    "processor": ("Gemma4Processor", {}),
    "pixels": ("Gemma4", {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
    "model": "Gemma4ForConditionalGeneration",
    "config": families.GEMMA4
    | {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
    | {"audio_config": None}  # TRL's DPO cannot copy a model that has one
    | {
        "vision_config": families.GEMMA4["vision_config"]
        | {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 64}
    },
}
FAMILIES = {
    "smolvlm": {
        "tokens": ["<image>", "<global-img>", "<end_of_utterance>", "<fake_token_around_image>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        "place": "<image>",
        "processor": ("Idefics3Processor", {"image_seq_len": 4}),
        "pixels": ("Idefics3", {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}),
        "model": "Idefics3ForConditionalGeneration",
        "config": {
            "text_config": families.HEADS | {"model_type": "llama"},
            "vision_config": families.EYE | {"image_size": 16, "patch_size": 4},
            "scale_factor": 2,
            "image_token_id": IMAGE,
            "pad_token_id": 0,
        },
    },
    "qwen35": QWEN
    | {"model": "Qwen3_5ForConditionalGeneration"}
    | {"config": families.FAMILIES["qwen35"][1] | QWEN_IDS | {"vision_config": QWEN_EYE}},
    "qwen3-vl": QWEN
    | {"model": "Qwen3VLForConditionalGeneration"}
    | {
        "config": QWEN_IDS
        | {"text_config": families.HEADS | AXES}
        | {"vision_config": QWEN_EYE | {"depth": 2, "deepstack_visual_indexes": [0, 1]}}
    },
    "gemma3": {
        "tokens": ["<image_soft_token>", "<video>", "<audio>", "<start_of_image>", "<end_of_image>"],
        "named": {"image_token": 0, "boi_token": 3, "eoi_token": 4},
        "place": "<start_of_image>",
        "processor": ("Gemma3Processor", {"image_seq_length": 4}),
        "pixels": ("Gemma3", {"size": {"height": 16, "width": 16}}),
        "model": "Gemma3ForConditionalGeneration",
        "config": families.FAMILIES["gemma3"][1]
        | {"image_token_index": IMAGE, "boi_token_index": OPENS, "eoi_token_index": CLOSES},
    },
    "gemma4": GEMMA4,
    "gemma4-both-ways": GEMMA4
    | {
        "config": GEMMA4["config"]
        | {"text_config": families.PER_LAYER_INPUTS | {"use_bidirectional_attention": "vision"}}
    },
    "mistral3": {
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "place": "[IMG]",
        "processor": ("PixtralProcessor", {"patch_size": 4, "spatial_merge_size": 2}),
        "pixels": ("Pixtral", {"patch_size": 4, "size": {"longest_edge": 32}}),
        "model": "Mistral3ForConditionalGeneration",
        "config": families.FAMILIES["mistral3"][1]
        | {"image_token_index": IMAGE}
        | {"vision_config": families.EYE | {"model_type": "pixtral", "image_size": 32, "patch_size": 4}},
    },
}
PADDED = {"gemma3", "gemma4-both-ways"}
"""They attend both ways within an image."""


def save(folder, name="smolvlm"):
    """In fp32. No weight is left at zero, as Gemma's projector would be."""
    folder, family = Path(folder), FAMILIES[name]
    kind = getattr(transformers, family["model"])
    torch.manual_seed(0)
    model = kind(AutoConfig.for_model(kind.config_class.model_type, **copy.deepcopy(family["config"])))
    for weight in model.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    model.generation_config = transformers.GenerationConfig(eos_token_id=2)
    model.save_pretrained(folder)
    tokenizer = tiny.tokenizer(TEMPLATE.replace("PLACE", family["place"]))
    tokenizer.add_tokens([f"<|unused {number}|>" for number in range(len(tokenizer), IMAGE)])
    tokenizer.add_tokens(family["tokens"], special_tokens=True)
    tokenizer.pad_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    named = {role: family["tokens"][at] for role, at in family.get("named", {}).items()}
    saved = json.loads((folder / "tokenizer_config.json").read_text())
    write_json(folder / "tokenizer_config.json", saved | named | {"model_specific_special_tokens": named})
    (whole, settings), (part, pixels) = family["processor"], family["pixels"]
    write_json(folder / "processor_config.json", settings | {"processor_class": whole})
    write_json(folder / "preprocessor_config.json", pixels | {"image_processor_type": f"{part}ImageProcessor"})
    return folder


def save_with_smolvlms_processor(folder):
    """Its tokenizer is one that llama.cpp's converter knows."""
    real = transformers.AutoProcessor.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
    real.image_seq_len, real.image_processor.max_image_size = 4, {"longest_edge": 16}
    real.save_pretrained(folder)
    shape = copy.deepcopy(FAMILIES["smolvlm"]["config"]) | {"image_token_id": real.image_token_id}
    shape["text_config"] |= {"vocab_size": len(real.tokenizer), "architectures": ["LlamaForCausalLM"]}
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(transformers.Idefics3Config(**shape)).save_pretrained(folder)


def processor(folder):
    """transformers' own, but for the parts that need torchvision."""
    kind = transformers_processors.processor_class(read_json(Path(folder, "processor_config.json"))["processor_class"])
    parts = transformers.AutoImageProcessor, transformers.AutoTokenizer
    return transformers_processors.for_images_alone(kind, folder, *(each.from_pretrained(folder) for each in parts))


def image(seed, size=None):
    """Blocks of colour, in a size that follows from the seed."""
    draw = np.random.default_rng(seed)
    blocks = Image.fromarray(draw.integers(0, 256, (3, 3, 3), np.uint8))
    return blocks.resize(size or tuple(draw.integers(3, 6, 2) * 8), Image.Resampling.NEAREST)


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def rows(images=4, questions=4, folder=Path("photos")):
    """Questions about images, which it writes. A reply follows from the image alone."""
    draw, made = random.Random(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(images):
        image(number).save(file := folder / f"{number}.png")
        for question in range(questions):
            asked = " ".join([tiny.WORDS[question], *draw.choices(tiny.WORDS, k=draw.randint(1, 3))])
            made.append({"image": str(file), "prompt": asked, "completion": tiny.WORDS[number % len(tiny.WORDS)]})
    return made


def as_pairs(made):
    return [
        {"image": row["image"], "prompt": row["prompt"], "chosen": row["completion"], "rejected": "yes yes"}
        for row in made
    ]


def plain_reply(folder, picture, question, limit=6):
    """The greedy reply of transformers' own `generate`, from the pixels."""
    model, reader = (
        transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32),
        processor(folder),
    )
    content = [{"type": "image", "image": picture}, {"type": "text", "text": question}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = reader.apply_chat_template([{"role": "user", "content": content}], **options)
    made = model.generate(**inputs, max_new_tokens=limit, do_sample=False)[0, inputs["input_ids"].shape[1] :].tolist()
    return reader.tokenizer.decode(made[:-1] if made[-1] in np.ravel(model.generation_config.eos_token_id) else made)
