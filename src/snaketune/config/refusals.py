"""TRL's settings that snaketune does not take, each with the reason and what to use instead.

A method adds its own in `refused`, for which the parts that several share are here.
"""

from typing import Any

OWN_BATCHES = "snaketune packs each step's rows itself, without padding. See `group_size` and `tokens_per_pass`."
PLAIN_FORWARD = "snaketune's forward pass computes plain log-probabilities, and has no such option."

FOR_ALL = {
    "output_dir overwrite_output_dir logging_dir": "results go to results/models/NAME and logs to logs/.",
    "push_to_hub hub_*": "training uploads nothing: give a release a `hub:`. Tokens come from `hf auth login` only.",
    "resume_from_checkpoint ignore_data_skip save_only_model enable_jit_checkpoint save_on_each_node "
    "restore_callback_states_from_checkpoint": "snaketune saves whole checkpoints and resumes by itself.",
    "packing packing_strategy eval_packing padding_free pad_to_multiple_of group_by_length "
    "length_column_name auto_find_batch_size dataloader_* per_device_eval_batch_size": OWN_BATCHES,
    "shuffle_dataset train_sampling_strategy": "rows are shuffled unless the model has `shuffle: false`.",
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
    "torch_empty_cache_steps": PLAIN_FORWARD,
}

WHOLE_ROWS = {
    "max_prompt_length max_completion_length": "`max_length` bounds a whole row, which loses its oldest turns first."
}
FIXED_REFERENCE = {"sync_ref_model ref_model_*": "the reference is always the model that training started from."}
SCORED_ONCE = FIXED_REFERENCE | {"precompute_ref_*": "reference scores are always computed once, beforehand."}

# Values of refused settings that ask for what snaketune does anyway.
ALREADY_SO: dict[str, Any] = {
    **dict.fromkeys(("assistant_only_loss", "completion_only_loss", "average_tokens_across_devices"), True),
    **dict.fromkeys(("enable_jit_checkpoint", "do_train", "precompute_ref_log_probs"), True),
    **dict.fromkeys(("push_to_hub", "packing", "padding_free", "use_liger_kernel", "torch_compile"), False),
    **dict.fromkeys(("dataloader_drop_last", "save_only_model", "use_cache", "group_by_length"), False),
    "sync_ref_model": False,
    "dataloader_num_workers": 0,
    "label_smoothing_factor": 0,
}
