"""A tiny model of each class that the installed transformers generates text with, shrunk from its default config.

Settings are shrunk by their names, and each kind of layer is kept. `OWN` has what a family needs beyond that.
"""

import copy
import re

import tiny
import torch
import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

TASKS = ("CAUSAL_LM", "MULTIMODAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
NAMES = sorted({name for task in TASKS for name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").values()})
MOST_WEIGHTS = 30_000_000
ROWS = tiny.VOCABULARY + 32
WINDOW = 112
"""Longer than the rows of the trial at a run's start, so only rows in training reach it."""
DEPTH = (
    "num_hidden_layers|n_layers?|num_layers|layers|depth|(en|de)coder_layers|num_(en|de)coder_layers|num_blocks"
    "|conf_num_hidden_layers|decoder_num_layers|resampler_depth|num_layers_per_stack"
)
SIZES = {
    "(.*_)?(un)?(padded_)?vocab_size(_per_layer_input)?": ROWS,
    "(text_|out_|encoder_|decoder_|audio_|vision_|backbone_|thinker_|image_text_)?hidden_(size|dim)(_global)?"
    "|d_model|n_embd|emb(ed|edding)?_dim|(input_|output_)?embedding_size|word_embed_proj_dim|lru_width"
    "|(projector_|vision_)?output_dim|projection_dim|adapter_(in|out)_dim|adapter_input_size"
    "|(ple|shape|pronunciation)_embed_dim": 64,
    ".*intermediate_size.*|.*ffn_(dim|hidden_size)|dff|d_ff|dim_ff|d_inner|feed_forward_size|mlp_dim|share_expert_dim"
    "|(moe|projector|projection|merged|router)_hidden_(size|dim)|prompt_mid_dim": 32,
    "(swa_)?num_key_value_heads|num_kv_heads|num_query_groups|linear_num_key_heads|n_groups|o_groups": 2,
    ".*attention_heads|n_heads?|(linear_)?num_heads|linear_num_value_heads": 4,
    "index(er)?_n(um)?_heads": 32,  # with few, the scores of keys tie at zero, and the batch decides which are chosen
    "qk_(no|ro)pe_head_dim|rotary_dim|.*state_size|mamba_d_state|.*_rank|hc_lowrank|hidden_size_per_layer_input": 8,
    "mamba_n(um)?_heads": 8,
    ".*head_dim|d_head|dim_head|d_kv|kv_channels|mamba_d_head|(mamba_)?chunk_size|block_multiple_of": 16,
    "(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    "num_experts_per_tok(en)?|moe_(top)?k|top_k_experts|split_ngram_parts": 2,
    "n_group|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers": 1,
    "sliding_window(_size)?|(attention_)?window_size|attention_chunk_size|local_attention(_window_len)?"
    "|index_topk|indexer_budget|floor_scale|log_scaling_n_floor": WINDOW,
    "ngram_vocab_size_base|encoder_hash_byte_group_vocab|codebook_size|num_embeddings|position_embedding_size": 64,
    "base_channels|latent_channels|nemo_conv_channels|ext_pw_out_channel|depthwise_separable_out_channel"
    "|downsample_(hidden_size|channels)|conv_dim|output_channels": 32,
    "upsample_initial_channel|codebook_dim|vector_quantization_hidden_dimension": 64,
    "num_filters": 2,
}
"""No setting that matches is larger than this."""
RANDOM = ".*(dropout|pdrop|layerdrop|jitter|drop_path|noise).*"
WINDOWED = ["sliding_attention", "full_attention"]
ROTARY = {"rope_type": "default", "rope_theta": 10000.0}
THREE_AXES = {"rope_parameters": ROTARY | {"mrope_section": [3, 3, 2]}}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
SHARED_KEYS = {"num_hidden_layers": 4, "layer_types": WINDOWED * 2, "num_kv_shared_layers": 2}
DRAFTER = SHARED_KEYS | {"num_kv_shared_layers": 4, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
DRAFTER |= {"enable_moe_block": False}
PICTURE_TOKENS = {"<image>": ROWS - 1, "IMGIMGAZ": ROWS - 2, "<|extra_200|>": ROWS - 3}
OWN = {
    "apertus1p5": {"image_token_offset": ROWS, "audio_token_offset": ROWS + 64},
    "apertus1p5_text": {"vocab_size": ROWS + 128, "output_vocab_size": ROWS},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_size": [3, 4]},
    "chameleon": {"vocabulary_map": PICTURE_TOKENS},
    "cohere_asr_v2": {"alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 1}},
    "cohere_compass_text": {
        "layer_types": WINDOWED,
        "rope_parameters": dict.fromkeys(WINDOWED, THREE_AXES["rope_parameters"]),
    },
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": EXPERTS | {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v2": EXPERTS,
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": [*WINDOWED, "sliding_attention"]},
    "dots1": EXPERTS | {"first_k_dense_replace": 1},
    "dots3_note_text": {"per_layer_config": {}},
    "emu3": {"vocabulary_map": PICTURE_TOKENS},
    "ernie4_5_vl_moe_text": THREE_AXES,
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 16}},
    "gemma3n_text": SHARED_KEYS | {"intermediate_size": 32, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    "gemma4_assistant": {"text_config": DRAFTER | {"model_type": "gemma4_text"}},
    "gemma4_unified_assistant": {"text_config": SHARED_KEYS | {"num_kv_shared_layers": 4}},
    "gemma4_text": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "glm4v_moe_text": {"rope_parameters": ROTARY | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}},
    "glm4v_text": THREE_AXES,
    "glm_ocr_text": THREE_AXES,
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/7", "spatial_target_layers": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_vl_text": {"rope_parameters": ROTARY | {"mrope_section": [2, 2, 2, 2]}},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "num_hidden_layers": 3}
    | {"n_layers_per_attn_res_block": 1}
    | {"layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"kv_source_layers": [0, 1, 2], "index_layers": [2], "mlp_only_layers": [0], "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "mimi": {"upsample_groups": 64},
    "mistral_large4_text": {"kv_source_layers": ...},
    "mllama_text_model": {"num_hidden_layers": 3, "cross_attention_layers": [1]},
    "molmo2_adapter": {"vision_feature_layer": [1, 0]},
    "molmo3_adapter": {"vision_feature_layer": [1, 0]},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [8, 8, 8, 8]},
    "paddleocr_vl_text": THREE_AXES,
    "qwen2_5_omni_text": THREE_AXES,
    "qwen2_5_omni_thinker": {"vision_start_token_id": ROWS - 1},
    "qwen2_5_vl_text": THREE_AXES,
    "qwen2_vl_text": THREE_AXES,
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": ROWS - 1},
    "qwen4_exp_text": {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": WINDOW, "indexer_compress_ratio": 4},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local", "local"]},
    "step3p5": {"sliding_window": WINDOW},
    "unlimited_ocr_text": {"num_key_value_heads": 4},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2},
}
"""By `model_type`, mostly where the defaults are not a model that runs. `...` leaves a setting to the config."""


def config_of(name):
    kind = getattr(transformers, name).config_class
    try:
        usual = kind()
    except Exception:  # it has no defaults for its parts
        usual = kind(**copy.deepcopy(OWN[kind.model_type]))
    config = kind(**_shrunk(kind, usual, iter(range(ROWS - 4, 0, -1))))
    config.architectures = [name]
    if name in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() and config.is_encoder_decoder:
        config.is_decoder, config.is_encoder_decoder = True, False  # the decoder alone, as this class saves it
    return config


def _shrunk(kind, config, spare_ids, is_tower=False):
    """What to give `kind` in place of its defaults."""
    values = config.to_dict()
    try:
        usual = kind().to_dict()
    except Exception:  # it has no defaults for its parts
        usual = {}
    found = {key: value for key, value in values.items() if value != usual.get(key) and key != "transformers_version"}
    found |= _layers(values)
    for key, value in values.items():
        if isinstance(part := vars(config).get(key), PreTrainedConfig):
            found[key] = _shrunk(type(part), part, spare_ids, key != "text_config") | {"model_type": part.model_type}
        elif re.fullmatch(RANDOM, key) and type(value) in (int, float):
            found[key] = type(value)(0)
        elif key in ("eos_token_id", "bos_token_id", "pad_token_id"):
            found[key] = {"e": 2, "b": 3, "p": 0}[key[0]]
        elif re.fullmatch(".*token_(id|index)", key) and type(value) is int:
            found[key] = next(spare_ids)
        elif re.fullmatch("logits?_scal(e|ing)|(lm_head|output)_multiplier", key) and value == 1:
            found[key] = 1.5
        elif key == "max_position_embeddings" and "vocab_size" in values and 0 < value < 4 * WINDOW:
            found[key] = 4 * WINDOW
        elif key == "vocab_size":
            found[key] = ROWS
        elif key in ("head_dim", "num_key_value_heads") and value is None:
            found[key] = 16 if key == "head_dim" else 2
        elif key == "is_decoder":
            found[key] = not values.get("is_encoder_decoder")
        elif limit := next((size for names, size in SIZES.items() if re.fullmatch(names, key)), None):
            value = found.get(key, value)
            if type(value) is int and value > limit:
                found[key] = limit
            elif isinstance(value, list):
                found[key] = [min(each, limit) for each in value]
    if is_tower and values.get("num_key_value_heads", 0) == values.get("num_attention_heads"):
        found["num_key_value_heads"] = 4
    if "kv_lora_rank" in values:  # latent attention has a key for each head, and turns only a part of it
        found["num_key_value_heads"] = found.get("num_attention_heads", 4)
        found |= {"head_dim": 8} if values.get("head_dim") == values.get("qk_rope_head_dim") else {}
    if "mrope_section" in (rope := values.get("rope_parameters") or {}):
        turned = int(found.get("qk_rope_head_dim", 16) // 2 * rope.get("partial_rotary_factor", 1))
        found["rope_parameters"] = rope | {"mrope_section": [turned - 2 * (turned // 3), turned // 3, turned // 3]}
    if "original_max_position_embeddings" in rope:
        found["rope_parameters"] = found.get("rope_parameters", rope) | {"original_max_position_embeddings": WINDOW}
    found.pop("per_layer_config", None)
    for key, value in copy.deepcopy(OWN.get(config.model_type, {})).items():
        found[key] = found.get(key, {}) | value if key.endswith("_config") else value
    return {key: value for key, value in found.items() if value is not ...}


def _layers(values):
    """The first layer of each kind, and at least two."""
    depths = {key: value for key, value in values.items() if re.fullmatch(DEPTH, key) and type(value) is int}
    depth = max(depths.values(), default=0)
    lists = {key: value for key, value in values.items() if isinstance(value, list | tuple) and len(value) == depth > 4}
    kinds = [
        str([each[layer] for key, each in lists.items() if "type" in key or "rope" in key]) for layer in range(depth)
    ]
    kept = sorted({0, 1, *map(kinds.index, kinds)})
    shorter = {key: [value[layer] for layer in kept] for key, value in lists.items()}
    return {key: min(value, len(kept)) for key, value in depths.items()} | shorter


def model(name, config=None):
    """No weight is left at zero or one, where a mistake in its use would not show."""
    kind, config = getattr(transformers, name), config or config_of(name)
    with torch.device("meta"):
        size = kind(copy.deepcopy(config)).num_parameters()
    assert size < MOST_WEIGHTS, f"{size} weights"
    torch.manual_seed(0)
    made = kind(config)
    for weight in made.parameters():
        if weight.is_floating_point():
            weight.data += 0.05 * torch.randn_like(weight)
    return made
