"""Checks `train:` and `lora:`, which hold TRL's and PEFT's own names.

Every TRL setting is passed on, translated or refused. None is dropped.
"""

from fnmatch import fnmatchcase
from functools import cache
from typing import Annotated, Any

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from snaketune.config import foreign, methods, refusals
from snaketune.config.document import Problem
from snaketune.config.library_table import LORA, Fields, fields
from snaketune.config.section import Number, listed, not_a_switch, reject
from snaketune.config.spelling import as_text, plain
from snaketune.errors import nearest

SHARDED_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")
"""torch's own. Others hand a shard to kernels that want a whole tensor, or mix it with whole ones."""
NEED_TORCHAO = ("adamw_torch_4bit", "adamw_torch_8bit")

# Where snaketune's default is not TRL's. None means "decided from the model and the hardware".
DEFAULTS = {"bf16": True, "max_length": None, "activation_checkpointing": None, "seed": None}

BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")
CHOOSABLE = ("learning_rate", "warmup_steps", *BATCH, "lora_alpha")
"""Left out, these are chosen for the model. So a value that is written counts, even if it is TRL's default."""
CHOSEN = "chosen"
"""Stands for such a value in a model's key, which so outlasts a change of the rule that chooses."""
AUTO = "auto"
"""The `learning_rate` that is found by trials."""

RENAMED = {
    "warmup_ratio": "warmup_steps",
    "evaluation_strategy": "eval_strategy",
    "gradient_checkpointing": "activation_checkpointing",
    "gradient_checkpointing_kwargs": "activation_checkpointing_kwargs",
    "max_seq_length": "max_length",
}

# These change what is logged, saved on the way or held in memory, and not what is learnt.
_NOT_IN_KEY = (
    "log* disable_tqdm report_to run_name project trackio_* debug skip_memory_metrics ddp_* activation_checkpointing* "
    "num_completions_to_print vllm_server_* vllm_group_port vllm_gpu_memory_utilization vllm_enable_sleep_mode"
)
_SCHEDULE = "eval_* save_strategy save_steps"

SCHEDULED_BY_LOSS = ("reduce_lr_on_plateau", "greedy")
"""The schedulers that step after each evaluation, by its loss."""

_POSITIVE = (
    "learning_rate num_train_epochs per_device_train_batch_size gradient_accumulation_steps max_length "
    "save_steps eval_steps logging_steps save_total_limit r lora_alpha temperature top_p repetition_penalty "
    "max_prompt_length max_completion_length num_generations"
)
_NOT_NEGATIVE = "warmup_steps weight_decay max_grad_norm seed data_seed lora_dropout beta top_k min_p"
_MODULE_NAMES = "*_modules modules_to_save target_parameters layers_pattern"
_STEP_IN_BACKWARD = "*_layerwise lomo adalomo"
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


@cache
def _table(method: str) -> Fields:
    spec = methods.find(method)
    table = fields(spec.settings_class) | spec.own_fields
    table |= {name: table[name] | {"default": value} for name, value in spec.defaults.items()}
    return table | {name: table[name] | {"choices": words.split()} for name, words in spec.choices.items()}


def every_name() -> set[str]:
    """The keys that `train:` has under any method."""
    return {name for method in methods.names() for name in _table(method)} | set(RENAMED)


def default(name: str, method: str) -> Any:
    """Give a setting's default, or None if the method lacks the setting."""
    return DEFAULTS[name] if name in DEFAULTS else _table(method).get(name, {}).get("default")


def why_refused(name: str, method: str) -> str | None:
    refused = refusals.FOR_ALL | methods.find(method).refused
    return next((reason for patterns, reason in refused.items() if _among(name, patterns)), None)


def has_setting(name: str, method: str) -> bool:
    """Say whether `train:` takes a key under that method."""
    return name in _table(method) and not why_refused(name, method)


def check_train(given: dict[str, Any], method: str) -> dict[str, Any]:
    """Check `train:`, and return its settings under today's names, typed, and without those left at their default."""
    spec, table, settings = methods.find(method), _table(method), {}
    problems: list[Problem] = []
    for written, value in given.items():
        name = RENAMED.get(written, written)
        try:
            if name != written and name in given:
                raise ValueError(f"is the earlier name of `{name}`, which is also set. Remove one.")
            if reason := why_refused(name, method):
                if (name, value) in (refusals.ALREADY_SO | spec.already_so).items():
                    continue
                raise ValueError(f"cannot be set: {reason}")
            if name not in table:
                class_name = spec.settings_class.rpartition(".")[2]
                raise ValueError(f"not a setting of TRL's {class_name}. {foreign.hint(name, [*table, *RENAMED])}")
            if value is None and name in CHOOSABLE:
                continue
            if name == "learning_rate" and str(value).strip().casefold() == AUTO:
                settings[name] = AUTO
                continue
            value = _typed(name, value, table[name])
            if written == "warmup_ratio" and value >= 1:
                raise ValueError("should be below 1. For a number of steps, use `warmup_steps`.")
            if name == "optim" and _among(value, _STEP_IN_BACKWARD):
                raise ValueError(
                    f"{value} updates weights in each backward pass, and a step has several. Choose another."
                )
            if name == "max_steps" and value == 0:
                raise ValueError("0 steps would train nothing. Give 1 or more, or remove it.")
            # Written out, the default interval of 500 steps still asks for checkpoints by step.
            if value != default(name, method) or name in ("save_steps", "save_strategy", *CHOOSABLE):
                settings[name] = value
        except ValueError as error:
            problems.append(((written,), str(error)))
    if given.get("bf16") is True and settings.get("fp16"):
        problems.append((("fp16",), "`bf16` is set too. Choose one."))
    if "eval_steps" in settings and settings.get("eval_strategy") != "steps":
        problems.append((("eval_steps",), "has no effect without `eval_strategy: steps`. Add that, or remove this."))
    reject([*problems, *spec.check_settings(settings)])
    return settings


def check_lora(given: dict[str, Any]) -> dict[str, Any]:
    """Check `lora:`, and return its settings typed, and without those left at their default."""
    table, settings = fields(LORA), {}
    problems: list[Problem] = []
    for name, value in given.items():
        try:
            if name not in table:
                raise ValueError("not a setting of PEFT's LoraConfig. " + foreign.hint(name, table))
            if (name, value) in [
                ("task_type", "CAUSAL_LM"),
                ("task_type", "SEQ_CLS"),
                ("target_modules", "all-linear"),
            ]:
                continue
            if _among(name, _SET_BY_US):
                raise ValueError("snaketune sets this itself. Remove it.")
            if value is None and name in CHOOSABLE:
                continue
            value = _typed(name, value, table[name])
            if name == "init_lora_weights" and value not in _LORA_STARTS:
                raise ValueError("this start changes the base's weights too. Use true, gaussian or orthogonal.")
            if value != table[name]["default"] or name in CHOOSABLE:
                settings[name] = sorted(map(str, value)) if name == "target_modules" and type(value) is list else value
        except ValueError as error:
            problems.append(((name,), str(error)))
    reject(problems)
    return settings


def _typed(name: str, value: Any, entry: dict[str, Any]) -> Any:
    if value is None:
        return DEFAULTS.get(name, entry["default"])
    if choices := entry.get("choices"):
        if isinstance(entry["default"], list):
            return [_chosen(name, each, choices) for each in listed(value) or [""]]
        return _chosen(name, value, choices)
    kinds = [kind for kind in _READERS if kind in entry["kinds"]]
    value = as_text(value) if kinds == ["str"] or _among(name, _MODULE_NAMES) else plain(value, text="")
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
    wanted = [_READERS[kind][1] for kind in kinds] + [f"`{AUTO}`"] * (name == "learning_rate")
    raise ValueError(f"should be {' or '.join(wanted)}, not {value!r:.60}.")


def _chosen(name: str, value: Any, choices: list[str]) -> str:
    switches = {"True": "group", "False": "none"} if name == "scale_rewards" else {"False": "no"}
    word = switches.get(str(value), str(value))
    if word not in choices:
        raise ValueError(f"'{word}' is not a choice. " + nearest(word, choices))
    return word


def optimizer_package(train: dict[str, Any]) -> str | None:
    """Name the package that GaLore, APOLLO or one of torchao's optimizers comes from."""
    if (optimizer := train.get("optim", "")) in NEED_TORCHAO:
        return "torchao"
    family = optimizer.partition("_")[0]
    return f"{family}_torch" if family in ("galore", "apollo") else None


def steered_by_test_loss(train: dict[str, Any]) -> bool:
    """Say whether the loss on held-out rows decides which weights come out."""
    by_schedule = train.get("lr_scheduler_type") in SCHEDULED_BY_LOSS
    return by_schedule or bool(train.get("load_best_model_at_end") or train.get("metric_for_best_model"))


def learning_settings(train: dict[str, Any], method: str) -> dict[str, Any]:
    """Select the part of `train:` that goes into a model's key as it stands."""
    train = {name: value for name, value in train.items() if name not in CHOOSABLE or value != default(name, method)}
    apart = "save_total_limit max_length max_prompt_length seed per_device_train_batch_size gradient_accumulation_steps"
    unkeyed = f"{_NOT_IN_KEY} {apart} {'' if steered_by_test_loss(train) else _SCHEDULE}"
    return {name: value for name, value in train.items() if not _among(name, unkeyed)}


def adapter_settings(lora: dict[str, Any]) -> dict[str, Any]:
    """Select the part of `lora:` that is not PEFT's default, by which adapters are told apart."""
    return {name: value for name, value in lora.items() if value != fields(LORA)[name]["default"]}
