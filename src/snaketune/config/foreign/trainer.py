"""The keys and reasons that both tools share, most of them from transformers' `TrainingArguments`."""

from snaketune.config.foreign.rules import Differs, LeftOut, Refused, Rule, Translated, copied, no_such

BASE = Translated("here it is a model's `base`. `snaketune import FILE` translates a whole config.")
ADAPTER = Translated("here a saved adapter is a model's `base`, and a model of this config its `parent`.")
HELD_OUT_SHARE = Translated("here it is a dataset's `split.test` or `split.validation`.")
HELD_OUT_ROWS = Translated("here it is a dataset's `source.test` or `source.validation`.")
LENGTH = Translated("here it is a model's `train.max_length`.")
PATIENCE = Translated("here it is a model's `early_stopping.patience`.")
ALL_TOKENS = Translated("here it is `train_on: all` on a model.")
NEW_TOKENS = Translated("here they are a model's `new_tokens`.")
TEMPLATE = Translated("here it is a model's `template`, which by default is the base's own.")
BETA = Translated("here it is a model's `train.beta`.")
LOSS = Translated("here it is a model's `train.loss_type`, with `method: dpo`.")
SMOOTHING = Translated("here it is a model's `train.label_smoothing`, with `method: dpo`.")
KTO_WEIGHTS = Translated("here they are a model's `train.desirable_weight` and `train.undesirable_weight`.")

KERNELS = LeftOut("snaketune chooses its own kernels, and checks each against the plain path.")
MEMORY = LeftOut("snaketune fits each pass to the memory, and checkpoints activations where it must.")
GPUS = LeftOut("set `resources: {gpu: N}` on the model, with `strategy: fsdp` to shard it.")
TRACKING = LeftOut("each run writes training.json and a report. For live tracking, set the model's `train.report_to`.")
PREPARING = LeftOut("datasets are read whole, once, and kept under results/.")
LOADING = LeftOut("the base loads as its own class, with its own tokenizer.")
PRECISION = LeftOut("weights that train are fp32, and products are bf16 where the device has it.")
SCORING = LeftOut("models are scored under `evals:`.")
SAVING = LeftOut("snaketune saves every `save_minutes`, and resumes by itself.")
PADDING = LeftOut("snaketune arranges each step's rows itself, without padding.")
OF_A_REFUSED = LeftOut("it is an option of a feature that snaketune lacks.")
PACKING = Differs(
    "snaketune packs each step itself, and its batch size counts rows, where that tool's counts packed sequences. "
    "So a step holds fewer tokens: to match, multiply the batch size by the rows that fit in `max_length`."
)
EIGHT_BITS = Differs("the frozen weights are not rounded to 8 bits, and take twice the memory. See `quantize: nf4`.")
DOUBLE_QUANTIZATION = Differs("the scales of 4-bit weights are always quantized too.", harmless=(True,))
IMAGE_SIZE = Differs("images get the processor's own size. To bound it, set the model's `images.max_tokens`.")
TRAIN_ONLY = Translated("here a model's `train_only` names the weights that train.")
ONE_RATE = Refused("all weights train at one learning rate, but for LoRA+.")
IN_ORDER = Translated("here it is `shuffle: false` on a model.")
EAFT_METHOD = "eaft"
EAFT = Translated("here it is `method: eaft`, with `eaft_alpha` and `eaft_k` in its `train:`.")

SAME_NAME = (
    "learning_rate gradient_accumulation_steps max_steps weight_decay max_grad_norm adam_beta1 adam_beta2 "
    "adam_epsilon neftune_noise_alpha lr_scheduler_kwargs optim_target_modules logging_steps"
)

SHARED: dict[str, Rule] = {
    **{name: copied(f"train.{name}") for name in SAME_NAME.split()},
    "lora_alpha": copied("lora.lora_alpha"),
    "lora_dropout": copied("lora.lora_dropout"),
    "trust_remote_code": copied("trust_remote_code"),
    "seed": Translated("here it stands at the top of the config."),
    "warmup_steps warmup_ratio bf16 fp16 optim_args eval_steps eval_strategy evaluation_strategy "
    "load_best_model_at_end metric_for_best_model greater_is_better": Translated("here it is in a model's `train:`."),
    "dpo_label_smoothing": SMOOTHING,
    "output_dir overwrite_output_dir logging_dir": LeftOut("results go to results/models/NAME, and logs to logs/."),
    "push_to_hub hub_*": LeftOut("training uploads nothing: give a release a `hub:`."),
    "save_steps save_strategy save_total_limit save_only_model save_safetensors": SAVING,
    "resume_from_checkpoint": Differs(
        "only snaketune's own runs resume. To go on from those weights, make them `base`."
    ),
    "gradient_checkpointing gradient_checkpointing_kwargs auto_find_batch_size torch_empty_cache_steps "
    "low_cpu_mem_usage": MEMORY,
    "torch_compile torch_compile_*": KERNELS,
    "tf32 fp8_*": PRECISION,
    "fp8": Differs("products are bf16, never FP8."),
    "ddp_* local_rank device_map accelerator_config use_ray ray_* resources_per_worker": GPUS,
    "deepspeed": Differs(
        "set `resources: {gpu: N, strategy: fsdp}` on the model. DeepSpeed's file is not read: "
        "if it names an optimizer or a scheduler, set that in `train:`."
    ),
    "dataloader_drop_last": Differs("an epoch's last rows are trained too."),
    "dataloader_* remove_unused_columns": PREPARING,
    "streaming": Differs("a dataset is read whole and shuffled whole. To take its beginning, see `first_rows`."),
    "group_by_length": Differs("a step's rows are not chosen by length, since nothing is padded."),
    "use_swanlab swanlab_* include_tokens_per_second debug": TRACKING,
    "loraplus_lr_ratio": Translated("here it is a model's `loraplus_lr_ratio`, beside `lora`."),
    "eaft_alpha": EAFT,
    "loraplus_lr_embedding simpo_gamma": OF_A_REFUSED,
    "rope_scaling": no_such("setting that changes the base's rotary scaling"),
}
