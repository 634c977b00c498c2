"""LLaMA-Factory's keys, as of its version 0.9.6."""

from snaketune.config.foreign import trainer
from snaketune.config.foreign.rules import Differs, LeftOut, Refused, Rule, Table, Translated, copied, no_such

TOOL = "LLaMA-Factory"
FIRST_ROWS = Translated("here a dataset has `builder: first_rows` and `options: {rows: N}`.")
NO_MEDIA = Refused("audio and video are not trained.")
OTHER_HUBS = LeftOut("datasets come from files and the Hugging Face Hub.")
SAME_NAME = "per_device_train_batch_size num_train_epochs lr_scheduler_type optim data_seed full_determinism"
STAGES = {"pt": "sft", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
"""Our method for each `stage`."""

_TRANSLATED: dict[str, Rule] = {
    **{name: copied(f"train.{name}") for name in SAME_NAME.split()},
    "model_name_or_path": trainer.BASE,
    "model_revision": Translated("here it is part of a model's `base`, as in NAME@REV."),
    "adapter_name_or_path": trainer.ADAPTER,
    "stage": Translated("here it is a model's `method`."),
    "do_train": Translated("here a model with `data` is trained."),
    "finetuning_type": Translated("here a model with `lora:` trains an adapter, and one without it every weight."),
    "freeze_trainable_layers freeze_trainable_modules freeze_extra_modules": trainer.TRAIN_ONLY,
    "lora_rank": copied("lora.r"),
    "use_rslora": copied("lora.use_rslora"),
    "use_dora": copied("lora.use_dora"),
    "lora_target": Translated("here it is a model's `lora.target_modules`, which by default is all linear layers."),
    "additional_target": Translated("here it is a model's `lora.modules_to_save`."),
    "quantization_bit": Translated("here it is `quantize: nf4` on a model."),
    "pure_bf16": Translated("here it is `stochastic_rounding: true` on a model."),
    "dataset dataset_dir": Translated("here each dataset has a `source` under `datasets:`, and `data` names it."),
    "mix_strategy interleave_probs": Translated("here a model has `data: {NAME: WEIGHT}`."),
    "eval_dataset": trainer.HELD_OUT_ROWS,
    "val_size": trainer.HELD_OUT_SHARE,
    "max_samples": FIRST_ROWS,
    "cutoff_len": trainer.LENGTH,
    "template": trainer.TEMPLATE,
    "enable_thinking": Translated("here it is in a model's `template_options`."),
    "default_system": Translated("here it is a dataset's `system`."),
    "train_on_prompt": trainer.ALL_TOKENS,
    "mask_history": Translated("here it is `train_on: last` on a model."),
    "add_tokens add_special_tokens": trainer.NEW_TOKENS,
    "early_stopping_steps": trainer.PATIENCE,
    "pref_beta": trainer.BETA,
    "pref_loss": trainer.LOSS,
    "kto_chosen_weight kto_rejected_weight": trainer.KTO_WEIGHTS,
    "moe_aux_loss_coef": Translated("here it is a model's `train.router_aux_loss_coef`."),
    "freeze_vision_tower freeze_multi_modal_projector": Translated("here it is a model's `images.train`."),
    "use_eaft_loss": trainer.EAFT,
    "disable_shuffling": trainer.IN_ORDER,
    "use_galore use_apollo galore_* apollo_*": Translated(
        "here it is a model's `train.optim`, galore_adamw or apollo_adamw, with `optim_args`."
    ),
}

_LEFT_OUT: dict[str, Rule] = {
    "packing neat_packing": trainer.PACKING,
    "flash_attn enable_liger_kernel use_unsloth use_v1_kernels": trainer.KERNELS,
    "use_unsloth_gc use_reentrant_gc disable_gradient_checkpointing per_device_eval_batch_size "
    "eval_accumulation_steps offload_folder quantization_device_map": trainer.MEMORY,
    "upcast_layernorm upcast_lmhead_output bf16_full_eval fp16_full_eval": trainer.PRECISION,
    "double_quantization": trainer.DOUBLE_QUANTIZATION,
    "fsdp fsdp_config use_kt kt_* use_mca use_megatron_bridge megatron_bridge_args use_hyper_parallel "
    "hyper_parallel_* master_addr master_port": trainer.GPUS,
    "use_fast_tokenizer cache_dir": trainer.LOADING,
    "resize_vocab": LeftOut("the embeddings grow where `new_tokens` need it."),
    "hf_hub_token ms_hub_token om_hub_token": LeftOut("the token comes from `hf auth login`."),
    "overwrite_cache preprocessing_* buffer_size data_shared_file_system": trainer.PREPARING,
    "tokenized_path": Differs("the rows come from `dataset`, never from saved tokens, and the model is trained."),
    "tool_format": Differs("the template decides how tools are written."),
    "media_dir": Differs("an image's path is relative to its source's file, or to the workspace. Link them there."),
    "image_max_pixels image_min_pixels": trainer.IMAGE_SIZE,
    "video_* audio_sampling_rate use_audio_in_video": LeftOut("a row with audio or video is refused when it is read."),
    "report_to run_name project trackio_* plot_loss logging_* log_level disable_tqdm print_param_status "
    "include_num_input_tokens_seen include_effective_tokens_per_second enable_torch_profiler profiler_* "
    "profile_modules": trainer.TRACKING,
    "do_eval eval_on_start eval_delay eval_on_each_dataset eval_num_beams compute_accuracy predict_with_generate "
    "do_sample temperature top_p top_k num_beams max_new_tokens repetition_penalty length_penalty": trainer.SCORING,
    "badam_* oft_* module_dropout pissa_iter pissa_convert asft_alpha ppo_* reward_model*": trainer.OF_A_REFUSED,
}

_REFUSED: dict[str, Rule] = {
    "apollo_scale_front": Refused("transformers' APOLLO has no such option."),
    "use_badam": no_such("BAdam"),
    "use_adam_mini": no_such("Adam-mini"),
    "use_muon": no_such("Muon"),
    "use_llama_pro": no_such("LLaMA Pro"),
    "mixture_of_depths": no_such("mixture of depths"),
    "shift_attn": no_such("shifted attention"),
    "pissa_init": no_such("PiSSA start, which changes the base's weights"),
    "use_dft_loss use_asft_loss label_smoothing_factor pref_ftx pref_bco_weight ld_alpha": no_such(
        "such term in its losses"
    ),
    "ref_model ref_model_*": Refused("the reference is always the model that training started from."),
    "create_new_adapter adapter_folder": Refused("a saved adapter is continued from its own folder. Merge it first."),
    "train_from_scratch new_special_tokens_config split_special_tokens": Refused(
        "snaketune loads the base as it is published. Save a changed copy, and name that."
    ),
    "init_special_tokens": Refused("a new token starts near the mean embedding.", harmless=("noise_init",)),
    "quantization_method": Refused("weights are quantized by bitsandbytes.", harmless=("bnb", "bitsandbytes")),
    "quantization_type": Refused("4-bit weights are NF4.", harmless=("nf4",)),
    "freeze_language_model": Refused("the language model always trains."),
    "image_do_pan_and_scan crop_to_patches": Refused("images are cut up only as the base's processor has it."),
    "preserve_thinking": Refused("the template decides whether earlier turns keep their reasoning."),
    "ignore_pad_token_for_loss": Refused("padding never gets a loss.", harmless=(True,)),
    "do_predict": Refused("this config predicts. Here that is `snaketune predict`, or an eval."),
    "export_* infer_* vllm_* sglang_*": Refused("this config exports or serves. See docs/releases.md."),
}

KEYS = Table(TOOL, _TRANSLATED | trainer.SHARED | _LEFT_OUT | _REFUSED)

DATASET_KEYS = Table(
    TOOL,
    {
        "file_name hf_hub_url split folder": Translated("here it is part of `source`."),
        "subset": Translated("here it is `subset`."),
        "formatting ranking columns": Translated("here a row's shape is found from its columns. See `columns`."),
        "tags": Translated("here the usual spellings of a message's keys and roles need no setting."),
        "ms_hub_url om_hub_url script_url cloud_file_name": OTHER_HUBS,
        "num_samples": Refused("rows are not drawn at random. Cut the file, or give the model's `data` weights."),
    },
)
"""Those of an entry of dataset_info.json."""

COLUMN_KEYS = Table(
    TOOL,
    {
        "prompt query response history messages system tools images chosen rejected kto_tag": Translated(
            "here it is in `columns`."
        ),
        "videos audios": NO_MEDIA,
    },
)
TAG_KEYS = Table(
    TOOL,
    {
        "role_tag content_tag user_tag assistant_tag observation_tag function_tag system_tag": Translated(
            "here the usual spellings of a message's keys and roles need no setting."
        )
    },
)
