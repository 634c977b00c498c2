"""Axolotl's keys, as of its version 0.18."""

from snaketune.config.foreign import trainer
from snaketune.config.foreign.rules import Differs, LeftOut, Refused, Rule, Table, Translated, copied, no_such

TOOL = "Axolotl"
AS_PUBLISHED = Refused("snaketune loads the base as it is published. Save a changed copy, and name that.")
BY_A_BUILDER = Refused("here that takes a `builder`: see docs/data.md.")

_TRANSLATED: dict[str, Rule] = {
    "base_model": trainer.BASE,
    "revision_of_model model_revision": Translated("here it is part of a model's `base`, as in NAME@REV."),
    "lora_model_dir": trainer.ADAPTER,
    "adapter": Translated("here a model with `lora:` trains an adapter."),
    "load_in_4bit bnb_config_kwargs": Translated("here it is `quantize: nf4` on a model."),
    "lora_r": copied("lora.r"),
    "lora_target_modules": Translated("here it is a model's `lora.target_modules`."),
    "lora_target_linear": Translated("here `lora:` adapts all linear layers by default."),
    "lora_target_parameters": Translated("here it is a model's `lora.target_parameters`."),
    "lora_modules_to_save": copied("lora.modules_to_save"),
    "lora_fan_in_fan_out": copied("lora.fan_in_fan_out"),
    "lora_rank_pattern": copied("lora.rank_pattern"),
    "lora_alpha_pattern": copied("lora.alpha_pattern"),
    **{
        f"peft_{name}": copied(f"lora.{name}")
        for name in (
            *("use_dora", "use_rslora", "layers_to_transform", "layers_pattern", "layer_replication"),
            *("init_lora_weights", "trainable_token_indices", "ensure_weight_tying"),
        )
    },
    "micro_batch_size": copied("train.per_device_train_batch_size"),
    "num_epochs": copied("train.num_train_epochs"),
    "optimizer": copied("train.optim"),
    "lr_scheduler": copied("train.lr_scheduler_type"),
    "cosine_min_lr_ratio": Translated("here it is `train.lr_scheduler_type: cosine_with_min_lr` on a model."),
    "sequence_len": trainer.LENGTH,
    "train_on_inputs": trainer.ALL_TOKENS,
    "datasets": Translated("here `datasets:` stands at the top, and a model names its own in `data`."),
    "test_datasets": trainer.HELD_OUT_ROWS,
    "val_set_size": trainer.HELD_OUT_SHARE,
    "dataset_exact_deduplication": Translated("here it is a dataset's `deduplicate`."),
    "evals_per_epoch": Translated("here it is a model's `train.eval_strategy` and `train.eval_steps`."),
    "early_stopping_patience": trainer.PATIENCE,
    "chat_template chat_template_jinja": trainer.TEMPLATE,
    "chat_template_kwargs": copied("template_options"),
    "tokens special_tokens": trainer.NEW_TOKENS,
    "rl reward_model": Translated("here it is a model's `method`."),
    "rl_beta dpo_beta orpo_alpha": trainer.BETA,
    "trl": Translated("here TRL's settings are a model's `train:`."),
    "dpo_loss_type dpo_loss_weights": trainer.LOSS,
    "kto_desirable_weight kto_undesirable_weight": trainer.KTO_WEIGHTS,
    "center_rewards_coefficient": Translated("here it is in the `train:` of a model with `method: reward`."),
    "model_config overrides_of_model_config": Translated("here the base's config stays as it is published."),
    "model_type type_of_model": Translated(trainer.LOADING.advice),
    "unfrozen_parameters": trainer.TRAIN_ONLY,
    "processor_type freeze_mm_modules": Translated(
        "here a model's `images.train` says which parts train beside the language model."
    ),
    "bfloat16 float16": Translated("here it is a model's `train.bf16` or `train.fp16`."),
    "fsdp fsdp_config": Translated("here it is `resources: {gpu: N, strategy: fsdp}` on a model."),
    "plugins": Translated(trainer.KERNELS.advice),
    "qat": Translated("here it is a model's `qat`, with a `format`."),
    "use_eaft eaft_k": trainer.EAFT,
    "curriculum_sampling": trainer.IN_ORDER,
    "min_sample_len": Translated("here it is a model's `min_length`."),
}

_LEFT_OUT: dict[str, Rule] = {
    "sample_packing": trainer.PACKING,
    "sample_packing_* eval_sample_packing multipack_real_batches pad_to_sequence_len pad_to_multiple_of "
    "batch_flattening dpo_padding_free resize_token_embeddings_to_32x": trainer.PADDING,
    "attn_implementation flash_attention sdp_attention xformers_attention flex_attention eager_attention "
    "sage_attention flash_attn_* flash_optimum flex_attn_compile_kwargs gemma4_hybrid_attn_impl large_head_attention "
    "sdpa_varlen fused_attn_kernel experts_implementation use_kernels use_scattermoe use_sonicmoe use_dsv4_kernels "
    "lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel liger_* dpo_use_liger_kernel unsloth_* "
    "cut_cross_entropy chunked_cross_entropy* deepcompile": trainer.KERNELS,
    "activation_offloading layer_offloading selective_checkpointing tiled_mlp* gc_steps gc_collect_steps max_memory "
    "gpu_memory_limit lora_on_cpu qlora_sharded_model_loading experimental_skip_move_to_device eval_batch_size": (
        trainer.MEMORY
    ),
    "load_in_8bit": trainer.EIGHT_BITS,
    "quantize_moe_experts": Differs("`quantize` alone decides what is held in 4 bits. `snaketune check` has the size."),
    "model_quantization_config model_quantization_config_kwargs": LeftOut(
        "a base that is published in FP8 or MXFP4 is expanded when it loads."
    ),
    "float32 torch_dtype fp32_norms fp32_norm_classes embeddings_skip_upcast peft_autocast_adapter_dtype": (
        trainer.PRECISION
    ),
    "ddp device world_size fsdp_version fsdp_final_state_dict_type dp_shard_size dp_replicate_size "
    "tensor_parallel_size context_parallel_size expert_parallel_size sequence_parallel_degree heads_k_stride "
    "ring_attn_func": trainer.GPUS,
    "tokenizer_type tokenizer_use_fast tokenizer_save_jinja_files cls_model_config is_*_derived_model": trainer.LOADING,
    "tokenizer_legacy": Differs("the tokenizer stays as the base has it.", harmless=()),
    "tokenizer_use_mistral_common": Differs("rows go through the base's Jinja template, not through mistral-common."),
    "eot_tokens": LeftOut("the token that ends a turn is found in the template, and is trained."),
    "dataset_prepared_path skip_prepare_dataset dataset_processes dataset_num_proc dataset_keep_in_memory "
    "num_dataset_shards_to_save push_dataset_to_hub streaming_multipack_buffer_size": trainer.PREPARING,
    "shuffle_merged_datasets shuffle_before_merging_datasets": LeftOut("a model's `shuffle` decides the order."),
    "excess_length_strategy max_prompt_len": Differs("a row over `max_length` loses its oldest turns, or is left out."),
    "hf_use_auth_token": LeftOut("the token comes from `hf auth login`."),
    "saves_per_epoch save_first_step auto_resume_from_checkpoints dynamic_checkpoint": trainer.SAVING,
    "use_wandb wandb_* use_tensorboard use_mlflow mlflow_* hf_mlflow_log_artifacts use_comet comet_* use_trackio "
    "trackio_* use_otel_metrics otel_* include_tkps profiler_steps*": trainer.TRACKING,
    "eval_table_size eval_max_new_tokens eval_sequence_len do_causal_lm_eval eval_causal_lm_metrics do_bench_eval "
    "bench_* lm_eval_* generate_samples num_generation_samples generation_*": trainer.SCORING,
    "loss_watchdog_threshold loss_watchdog_patience": LeftOut("a run stops at a loss that is not finite."),
    "precompute_ref_log_probs": LeftOut("reference scores are always computed once, beforehand."),
    "merge_lora merge_method": LeftOut("a release has its adapter merged in."),
    "image_size image_resize_algorithm": trainer.IMAGE_SIZE,
    "strict": LeftOut("a config is always checked in full."),
    "eta_min full_finetune test_value": LeftOut("Axolotl does not read it either."),
    "lisa_step_interval lisa_layers_attribute relora_prune_* relora_cpu_offload ebft vllm cpo_alpha qgalore_* "
    "dion_* gradio_*": trainer.OF_A_REFUSED,
}

_REFUSED: dict[str, Rule] = {
    "quantization": Refused("this config quantizes a trained model. Here that is a release's `gguf`."),
    "use_onebitllms": no_such("training of ternary weights"),
    "gptq": no_such("training over GPTQ weights"),
    "dsv4_fp4_grouped_mode": no_such("training over NVFP4 weights"),
    "peft": no_such("LoftQ start, which changes the base's weights"),
    "relora relora_steps jagged_restart_*": no_such("ReLoRA, and no restarts of its schedule"),
    "lisa_n_layers": no_such("LISA"),
    "dpo_use_weighting": no_such("weighted DPO"),
    "diffusion": no_such("training by diffusion"),
    "llmcompressor": no_such("training that keeps a model sparse"),
    "process_reward_model": no_such("reward model for single steps"),
    "num_labels": Refused("a reward model gives one score. For labels, see docs/classifiers.md.", harmless=(1,)),
    "trainer_cls": no_such("trainer class to replace. CONTRIBUTING.md shows how to add a method"),
    "use_pose scaling_softmax": no_such("such way to lengthen the context"),
    "lr_quadratic_warmup cosine_constant_lr_ratio lr_div_factor": no_such("such schedule, only those of transformers"),
    "embedding_lr embedding_lr_scale lr_groups": trainer.ONE_RATE,
    "reinit_weights shrink_embeddings fix_untrained_tokens added_tokens_overrides base_model_config tokenizer_config "
    "model_kwargs overrides_of_model_kwargs processor_kwargs": AS_PUBLISHED,
    "llama4_linearized_experts": Refused("only Axolotl loads such a checkpoint. Name the original one."),
    "pretraining_dataset": Refused("datasets are read whole, not streamed. List a part as `type: completion`."),
    "dataset_shard_num dataset_shard_idx": BY_A_BUILDER,
    "role_boundaries": Refused("the template and a model's `train_on` decide which tokens are trained."),
    "default_system_message": Refused("the template is not edited. A dataset's `system` gives rows a system message."),
    "batch_size": Refused("it depends on the GPUs. Give `micro_batch_size` and `gradient_accumulation_steps`."),
}

KEYS = Table(TOOL, _TRANSLATED | trainer.SHARED | _LEFT_OUT | _REFUSED)

DATASET_KEYS = Table(
    TOOL,
    {
        "path data_files revision split": Translated("here it is part of `source`."),
        "name": Translated("here it is `subset`."),
        "ds_type": Translated("here it is `format`."),
        "type": Translated("here a row's shape is found from its columns, which `columns` can name."),
        "field field_messages field_tools field_chosen field_rejected": Translated("here it is in `columns`."),
        "message_property_mappings message_field_role message_field_content message_field_training field_thinking "
        "roles": Translated("here the usual spellings of a message's keys and roles need no setting."),
        "roles_to_train": Translated("here it is a model's `train_on`."),
        "chat_template chat_template_jinja": trainer.TEMPLATE,
        "split_thinking template_thinking_key": LeftOut("reasoning is found, and written as the template has it."),
        "preprocess_shards": trainer.PREPARING,
        "step_separator train_on_last_step_only max_completion_length": trainer.OF_A_REFUSED,
        "train_on_eos train_on_eot": Refused("each trained reply ends with its stop token.", harmless=("turn",)),
        "message_field_training_detail": Refused("a reply is trained whole or not at all."),
        "trust_remote_code": Refused("a dataset's loading script is never run."),
        "shards shards_idx drop_system_message input_transform": BY_A_BUILDER,
    },
)

TYPE_KEYS = Table(
    TOOL,
    {
        "field_system field_instruction field_input field_output field_prompt field_chosen field_rejected "
        "field_completion field_label": Translated("here it is in `columns`."),
        "system_prompt": Translated("here it is `system`."),
        "format no_input_format system_format prompt_format chosen_format rejected_format completion_format": Refused(
            "words round a column take a `builder` here, and the marks of turns a `template`.",
            harmless=(
                *("{instruction}", "{instruction} {input}", "{system}"),
                *("{prompt}", "{chosen}", "{rejected}", "{completion}"),
            ),
        ),
    },
)
"""Those of a dataset's `type`, where that is a mapping."""

SPECIAL_TOKEN_KEYS = Table(
    TOOL,
    {
        "additional_special_tokens": trainer.NEW_TOKENS,
        "pad_token": trainer.PADDING,
        "eos_token": Differs(
            "the template decides the stop token. `snaketune show MODEL` has the one that is trained."
        ),
        "bos_token unk_token": Differs("the tokenizer keeps the base's own."),
    },
)
MODEL_CONFIG_KEYS = Table(
    TOOL,
    {
        "output_router_logits router_aux_loss_coef": Translated("here it is a model's `train.router_aux_loss_coef`."),
        "use_cache": trainer.LOADING,
        "*": Refused(AS_PUBLISHED.advice, harmless=()),
    },
)
BITSANDBYTES_KEYS = Table(
    TOOL,
    {
        "bnb_4bit_quant_type": Refused("4-bit weights are NF4.", harmless=("nf4",)),
        "bnb_4bit_use_double_quant": trainer.DOUBLE_QUANTIZATION,
        "bnb_4bit_compute_dtype bnb_4bit_quant_storage llm_int8_has_fp16_weight": trainer.PRECISION,
    },
)
QAT_KEYS = Table(
    TOOL,
    {
        "weight_dtype activation_dtype": Translated("here they are a model's `qat.format`."),
        "group_size": Translated("here it is a model's `qat.group_size`."),
        "fake_quant_after_n_steps": Translated("here it is a model's `qat.after_steps`."),
        "quantize_embedding": Refused("embeddings are not rounded."),
    },
)
TRL_KEYS = Table(TOOL, {"beta": trainer.BETA, "*": LeftOut("Axolotl reads it only for methods that sample replies.")})
