"""Tiny random checkpoints in the layouts of today's families, made offline: towers, experts, mixers and spare heads.

All speak ChatML with tiny.py's tokenizer, whose last ids stand in for the tokens of pictures and sound.
"""

import json
from pathlib import Path

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig

ROWS = tiny.VOCABULARY + 16
IMAGE, VIDEO, AUDIO, OPENS, CLOSES = range(ROWS - 5, ROWS)
TEXT = {
    "vocab_size": ROWS,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.08,
    "eos_token_id": 2,
    "bos_token_id": 3,
    "pad_token_id": 0,
}
HEADS = TEXT | {"head_dim": 16}
TIED = {"tie_word_embeddings": True}
EYE = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
PICTURE = {"image_size": 16, "patch_size": 8}
EXPERTS = {"num_experts_per_tok": 2}
WINDOWED = ["sliding_attention", "full_attention"]

DELTA_NET = HEADS | TIED
DELTA_NET |= {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
PER_LAYER_INPUTS = HEADS | {
    "num_hidden_layers": 4,
    "layer_types": WINDOWED * 2,
    "sliding_window": 24,
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": ROWS,
    "final_logit_softcapping": 30.0,
}
GEMMA4 = {
    "text_config": PER_LAYER_INPUTS,
    "vision_config": EYE
    | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16, "use_clipped_linears": True},
    "audio_config": {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "output_proj_dims": 32,
        "subsampling_conv_channels": [8, 4],
    },
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "audio_token_id": AUDIO,
}
LONG_ROPE = {"rope_type": "longrope", "partial_rotary_factor": 0.5, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}

FAMILIES = {
    "qwen3": ("Qwen3ForCausalLM", HEADS | TIED),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        HEADS | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32, "norm_topk_prob": True},
    ),
    "qwen35-text": ("Qwen3_5ForCausalLM", DELTA_NET),
    "qwen35": (
        "Qwen3_5ForConditionalGeneration",
        TIED
        | {
            "text_config": DELTA_NET,
            "vision_config": {
                "depth": 1,
                "num_heads": 2,
                "hidden_size": 32,
                "intermediate_size": 64,
                "out_hidden_size": 64,
                "patch_size": 4,
                "num_position_embeddings": 4,
            },
            "image_token_id": IMAGE,
            "video_token_id": VIDEO,
            "vision_start_token_id": OPENS,
            "vision_end_token_id": CLOSES,
        },
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": HEADS | {"layer_types": WINDOWED, "sliding_window": 24, "query_pre_attn_scalar": 16},
            "vision_config": EYE | PICTURE | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE,
            "boi_token_index": OPENS,
            "eoi_token_index": CLOSES,
        },
    ),
    "gemma4": ("Gemma4ForConditionalGeneration", GEMMA4),
    "gemma4-loud": ("Gemma4ForConditionalGeneration", GEMMA4),
    "gpt-oss": (
        "GptOssForCausalLM",
        HEADS | EXPERTS | {"num_local_experts": 4, "sliding_window": 24, "max_position_embeddings": 131072},
    ),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        {
            "text_config": HEADS | TIED | {"model_type": "ministral3", "max_position_embeddings": 262144},
            "vision_config": EYE | PICTURE | {"model_type": "pixtral"},
            "image_token_index": IMAGE,
        },
    ),
    "lfm2": ("Lfm2ForCausalLM", TEXT | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32}),
    "phi3": ("Phi3ForCausalLM", TEXT | {"sliding_window": 2047}),
    "phi4-mini": ("Phi3ForCausalLM", TEXT | TIED | {"rope_parameters": LONG_ROPE, "max_position_embeddings": 131072}),
    "bnb4": ("Qwen3ForCausalLM", HEADS | TIED),
}
"""The class that each family's checkpoints name, and the settings of its config."""


def save(folder, name, template=tiny.CHATML):
    """In bf16, as they are published; `bnb4` is published in 4 bits."""
    folder, (architecture, settings) = Path(folder), FAMILIES[name]
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = kind(AutoConfig.for_model(kind.config_class.model_type, **json.loads(json.dumps(settings))))
    if name == "gemma4-loud":  # so that logits grow as large as a trained model's, and meet the soft cap
        model.get_decoder().norm.weight.data *= 25
    model.generation_config = GenerationConfig(eos_token_id=2, do_sample=True, temperature=0.6)
    model.to(torch.bfloat16).save_pretrained(folder)
    if name == "bnb4":
        packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
        packed = AutoModelForCausalLM.from_pretrained(folder, quantization_config=packing, device_map="cpu")
        (folder / "model.safetensors").unlink()
        packed.save_pretrained(folder)
    if name == "qwen35":
        _add_second_token_head(folder / "model.safetensors")
    if "vision_config" in settings:
        (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True, "size": {"longest_edge": 16}}))
    tiny.tokenizer(template).save_pretrained(folder)
    return folder


def _add_second_token_head(file):
    """Tensors that servers use to draft a further token, and that no module of transformers holds."""
    shapes = {"fc": (64, 128), "norm": (64,), "layers.0.mlp.up_proj": (128, 64), "layers.0.self_attn.o_proj": (64, 64)}
    head = {f"mtp.{part}.weight": torch.randn(shape, dtype=torch.bfloat16) for part, shape in shapes.items()}
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | head, file, {"format": "pt"})
