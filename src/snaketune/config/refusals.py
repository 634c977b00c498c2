"""TRL's settings that snaketune does not take, each with the reason and what to use instead."""

from typing import Any

_BATCHES = "snaketune packs each step's rows itself, without padding. See `group_size` and `tokens_per_pass`."
_PLAIN = "snaketune's forward pass computes plain log-probabilities, and has no such option."
_FIXED_REFERENCE = {"sync_ref_model ref_model_*": "the reference is always the model that training started from."}

FOR_ALL = {
    "output_dir overwrite_output_dir logging_dir": "results go to results/models/NAME and logs to logs/.",
    "push_to_hub hub_*": "training uploads nothing: give a release a `hub:`. Tokens come from `hf auth login` only.",
    "resume_from_checkpoint ignore_data_skip save_only_model enable_jit_checkpoint save_on_each_node "
    "restore_callback_states_from_checkpoint": "snaketune saves whole checkpoints and resumes by itself.",
    "packing packing_strategy eval_packing padding_free pad_to_multiple_of group_by_length train_sampling_strategy "
    "length_column_name auto_find_batch_size shuffle_dataset dataloader_* per_device_eval_batch_size": _BATCHES,
    "truncation_mode": "`max_length` bounds a whole row, which loses its oldest turns first.",
    "assistant_only_loss completion_only_loss": "only replies are trained unless you set the model's `train_on`.",
    "chat_template_path eos_token pad_token tokenizer": "set the model's `template`; it decides the stop token.",
    "chat_template_kwargs": "set the model's `template_options`, which are saved with it.",
    "dataset_* remove_unused_columns label_names": "rows are prepared under `datasets:`; see `columns`.",
    "model_init_kwargs torch_dtype dtype use_cache *_full_eval": "snaketune loads the model; see `bf16`, `quantize`.",
    "trust_remote_code": "set `trust_remote_code` on the model, beside `base`.",
    "use_cpu local_rank fsdp fsdp_config deepspeed parallelism_config accelerator_config ddp_static_graph": (
        "set `resources: {gpu: N, strategy: ddp or fsdp}` on the model."
    ),
    "average_tokens_across_devices": "the loss is always divided by the whole step's trained tokens.",
    "logging_nan_inf_filter": "a loss that is not finite always stops the stage.",
    "include_num_input_tokens_seen": "training.json always has the token counts.",
    "do_train do_eval do_predict prediction_loss_only eval_do_concat_batches eval_use_gather_object "
    "eval_accumulation_steps include_for_metrics batch_eval_metrics": "use `eval_strategy`, or the `evals:` section.",
    "label_smoothing_factor use_liger_kernel liger_kernel_config torch_compile* activation_offloading "
    "torch_empty_cache_steps": _PLAIN,
}

_PAIRS = {
    "max_prompt_length max_completion_length": "`max_length` bounds a whole row, which loses its oldest turns first."
}
_REFERENCE = _PAIRS | _FIXED_REFERENCE | {"precompute_ref_*": "reference scores are always computed once, beforehand."}

BY_METHOD = {
    "sft": _PAIRS | {"loss_type": _PLAIN},
    "reward": _PAIRS,
    "dpo": _REFERENCE | {"ld_alpha use_weighting": _PLAIN},
    "kto": _REFERENCE,
    "orpo": _PAIRS
    | {
        "padding_value": _BATCHES,
        "is_encoder_decoder": "snaketune trains causal language models only.",
        "generate_during_eval": "name a metric of replies under `evals:`.",
    },
    "distill": _PAIRS
    | {
        "lmbda seq_kd max_new_tokens top_p top_k min_p repetition_penalty generation_kwargs use_vllm vllm_*": (
            "distill learns on the rows' own replies, and samples none. For the student's or the teacher's replies, "
            "train on a `generate` dataset."
        ),
        "teacher_*": "name a model of this config in `teacher`, beside `method`.",
        "loss_type": "`beta` chooses the divergence: 0 is forward KL, 1 reverse KL, and between them Jensen-Shannon.",
        "router_aux_loss_coef": "as in TRL, distillation has no balance loss.",
    },
    "grpo": _FIXED_REFERENCE
    | {
        "max_length": "set `max_prompt_length` and `max_completion_length`.",
        "reward_weights": "give each of the model's `rewards` its `weight`.",
        "num_iterations steps_per_generation generation_batch_size": "each step trains once on its own replies.",
        "top_entropy_quantile *entropy_coef* use_adaptive_entropy entropy_target cast_lm_head_to_fp32": _PLAIN,
        "generation_kwargs cache_implementation *transformers_* ds3_*": (
            "snaketune generates; see `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty`."
        ),
        "max_tool_calling_iterations": "set the model's `max_turns`, beside `method`.",
        "log_completions_hub_repo": "training uploads nothing; sample replies are in the report.",
        "eval_* num_generations_eval load_best_model_at_end metric_for_best_model": (
            "GRPO has no test loss. Name its rewards as metrics under `evals:`."
        ),
    },
}

# Values of refused settings that ask for what snaketune does anyway.
ALREADY_SO: list[tuple[str, Any]] = [
    *((name, True) for name in ("assistant_only_loss", "completion_only_loss", "average_tokens_across_devices")),
    *((name, True) for name in ("enable_jit_checkpoint", "do_train", "precompute_ref_log_probs")),
    *((name, False) for name in ("push_to_hub", "packing", "padding_free", "use_liger_kernel", "torch_compile")),
    *((name, False) for name in ("dataloader_drop_last", "save_only_model", "use_cache", "group_by_length")),
    ("sync_ref_model", False),
    ("dataloader_num_workers", 0),
    ("label_smoothing_factor", 0),
    ("loss_type", "nll"),
    ("num_iterations", 1),
    ("lmbda", 0),
    *((name, False) for name in ("seq_kd", "generate_during_eval", "is_encoder_decoder")),
    ("eval_strategy", "no"),
]
