"""Checks `train:` and `lora:`, which hold TRL's and PEFT's own names.

Every TRL setting is passed on, translated or refused. None is dropped.
"""

from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from snaketune.config.document import Problem
from snaketune.config.library_table import stored
from snaketune.config.section import Number, not_a_switch, reject
from snaketune.errors import nearest

# Where snaketune's default is not TRL's. None means "decided from the model and the hardware".
DEFAULTS = {"bf16": True, "max_length": None, "activation_checkpointing": None, "seed": None}

RENAMED = {
    "warmup_ratio": "warmup_steps",
    "evaluation_strategy": "eval_strategy",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "max_seq_length": "max_length",
}

_BATCHES = "snaketune packs each step's rows itself, without padding. See `group_size` and `tokens_per_pass`."
_REFUSALS = {
    "output_dir overwrite_output_dir logging_dir": "results go to results/models/NAME and logs to logs/.",
    "push_to_hub hub_*": "training uploads nothing, and tokens come from `hf auth login` only.",
    "resume_from_checkpoint ignore_data_skip save_only_model enable_jit_checkpoint save_on_each_node "
    "restore_callback_states_from_checkpoint": "snaketune saves whole checkpoints and resumes by itself.",
    "packing packing_strategy eval_packing padding_free pad_to_multiple_of group_by_length train_sampling_strategy "
    "length_column_name auto_find_batch_size shuffle_dataset dataloader_* per_device_eval_batch_size": _BATCHES,
    "max_prompt_length truncation_mode": "`max_length` bounds a whole row, which loses its oldest turns first.",
    "assistant_only_loss completion_only_loss": "only replies are trained unless you set the model's `train_on`.",
    "chat_template_path eos_token pad_token tokenizer": "set the model's `template`; it decides the stop token.",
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
    "label_smoothing_factor loss_type use_liger_kernel liger_kernel_config torch_compile* activation_offloading "
    "torch_empty_cache_steps": "snaketune's forward pass computes plain cross-entropy, and has no such option.",
}

# These change what is logged, saved on the way or held in memory, and not what is learnt.
_NOT_IN_KEY = (
    "log* disable_tqdm report_to run_name project trackio_* debug skip_memory_metrics ddp_* activation_checkpointing*"
)
_SCHEDULE = "eval_* save_strategy save_steps"

_POSITIVE = (
    "learning_rate num_train_epochs per_device_train_batch_size gradient_accumulation_steps max_length "
    "save_steps eval_steps logging_steps save_total_limit r lora_alpha"
)
_NOT_NEGATIVE = "warmup_steps weight_decay max_grad_norm seed data_seed lora_dropout"
_SET_BY_US = "task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode"
# These starts rewrite the base's weights, so the saved adapter would not fit the base that it names.
_LORA_STARTS = (True, False, "gaussian", "orthogonal")

_READERS: dict[str, tuple[Any, str]] = {
    "int": (Annotated[int, BeforeValidator(not_a_switch)], "a whole number"),
    "float": (Number, "a number"),
    "bool": (bool, "true or false"),
    "str": (str, "text"),
    "list": (list, "a list"),
    "dict": (dict, "a mapping"),
}
_ADAPTERS = {kind: TypeAdapter(reader) for kind, (reader, _) in _READERS.items()}


def _among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def known() -> list[str]:
    return list(stored("sft"))


def default(name: str) -> Any:
    return DEFAULTS[name] if name in DEFAULTS else stored("sft")[name]["default"]


def check_train(given: dict[str, Any]) -> dict[str, Any]:
    """The settings under today's names, typed, and without those left at their default."""
    table, settings = stored("sft"), {}
    problems: list[Problem] = []
    for written, value in given.items():
        name = RENAMED.get(written, written)
        reason = next((reason for patterns, reason in _REFUSALS.items() if _among(name, patterns)), None)
        try:
            if name != written and name in given:
                raise ValueError(f"is the earlier name of `{name}`, which is also set. Remove one.")
            if reason:
                if (name, value) in _ALREADY_SO:
                    continue
                raise ValueError(f"cannot be set: {reason}")
            if name not in table:
                raise ValueError("not a setting of TRL's SFTConfig. " + nearest(name, [*table, *RENAMED]))
            value = _typed(name, value, table[name])
            if written == "warmup_ratio" and value >= 1:
                raise ValueError("should be below 1. For a number of steps, use `warmup_steps`.")
            if name == "max_steps" and value == 0:
                raise ValueError("0 steps would train nothing. Give 1 or more, or remove it.")
            # Written out, the default interval of 500 steps still asks for checkpoints by step.
            if value != default(name) or name in ("save_steps", "save_strategy"):
                settings[name] = value
        except ValueError as error:
            problems.append(((written,), str(error)))
    if given.get("bf16") is True and settings.get("fp16"):
        problems.append((("fp16",), "`bf16` is set too. Choose one."))
    if "eval_steps" in settings and settings.get("eval_strategy") != "steps":
        problems.append((("eval_steps",), "has no effect without `eval_strategy: steps`. Add that, or remove this."))
    reject(problems)
    return settings


# Values of refused settings that ask for what snaketune does anyway.
_ALREADY_SO = [
    *((name, True) for name in ("assistant_only_loss", "completion_only_loss", "average_tokens_across_devices")),
    *((name, True) for name in ("enable_jit_checkpoint", "do_train")),
    *((name, False) for name in ("push_to_hub", "packing", "padding_free", "use_liger_kernel", "torch_compile")),
    *((name, False) for name in ("dataloader_drop_last", "save_only_model", "use_cache", "group_by_length")),
    ("dataloader_num_workers", 0),
    ("label_smoothing_factor", 0),
    ("loss_type", "nll"),
]


def check_lora(given: dict[str, Any]) -> dict[str, Any]:
    table, settings = stored("lora"), {}
    problems: list[Problem] = []
    for name, value in given.items():
        try:
            if name not in table:
                raise ValueError("not a setting of PEFT's LoraConfig. " + nearest(name, table))
            if (name, value) in [("task_type", "CAUSAL_LM"), ("target_modules", "all-linear")]:
                continue
            if _among(name, _SET_BY_US):
                raise ValueError("snaketune sets this itself. Remove it.")
            value = _typed(name, value, table[name])
            if name == "init_lora_weights" and value not in _LORA_STARTS:
                raise ValueError("this start changes the base's weights too. Use true, gaussian or orthogonal.")
            if value != table[name]["default"]:
                settings[name] = sorted(map(str, value)) if name == "target_modules" and type(value) is list else value
        except ValueError as error:
            problems.append(((name,), str(error)))
    reject(problems)
    return settings


def _typed(name: str, value: Any, entry: dict[str, Any]) -> Any:
    if value is None:
        return DEFAULTS.get(name, entry["default"])
    if "choices" in entry:
        word = "no" if value is False else str(value)
        if word not in entry["choices"]:
            raise ValueError(f"'{word}' is not a choice. " + nearest(word, entry["choices"]))
        return word
    kinds = [kind for kind in _READERS if kind in entry["kinds"]]
    for kind in kinds:
        try:
            typed = _ADAPTERS[kind].validate_python(value)
        except ValidationError:
            continue
        if _among(name, _POSITIVE) and typed <= 0:
            raise ValueError(f"should be above 0, not {value}.")
        if _among(name, _NOT_NEGATIVE) and typed < 0:
            raise ValueError(f"should be 0 or more, not {value}.")
        return typed
    raise ValueError(f"should be {' or '.join(_READERS[kind][1] for kind in kinds)}, not {value!r:.60}.")


def steered_by_test_loss(train: dict[str, Any]) -> bool:
    """Whether the test loss measured during training decides which weights come out."""
    return bool(train.get("load_best_model_at_end") or train.get("metric_for_best_model"))


def learning_settings(train: dict[str, Any]) -> dict[str, Any]:
    """The part of `train:` that goes into a model's key as it stands."""
    apart = "save_total_limit max_length seed per_device_train_batch_size gradient_accumulation_steps"
    unkeyed = f"{_NOT_IN_KEY} {apart} {'' if steered_by_test_loss(train) else _SCHEDULE}"
    return {name: value for name, value in train.items() if not _among(name, unkeyed)}
