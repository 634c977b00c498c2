"""Translates the model of a LLaMA-Factory config."""

from snaketune.config.foreign.llama_factory import STAGES
from snaketune.config.foreign.trainer import EIGHT_BITS, IMAGE_SIZE, PACKING
from snaketune.importing import llama_factory_datasets, low_rank, trained_weights, trainer
from snaketune.importing.draft import Draft
from snaketune.importing.foreign_keys import ForeignKeys
from snaketune.importing.llama_factory_datasets import comma_list

DEFAULTS = {
    "learning_rate": 5e-5,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 3,
    "lr_scheduler_type": "linear",
    "lora_rank": 8,
}
CUTOFF_LEN = 2048
LOSSES = ("sigmoid", "hinge", "ipo")
TEMPLATES = {"llama3": "llama3", "qwen": "qwen", "qwen3": "qwen3"}


def fill(keys: ForeignKeys, draft: Draft) -> None:
    """Translate the whole config."""
    for name, value in keys.values.items():
        if isinstance(value, str) and "${" in value:
            keys.refuse(name, "`${...}` is not filled in. Write the value out.")
    trainer.set_base(keys, draft, "model_name_or_path", "model_revision")
    draft.copy("", {})
    _steps(keys, draft)
    stage = _stage(keys, draft)
    _adapter(keys, draft)
    trained_weights.set_lora_plus(keys, draft, keys.values.get("finetuning_type") not in ("freeze", "full"))
    low_rank.set_optimizer(keys, draft)
    _text(keys, draft, stage)
    llama_factory_datasets.fill(keys, draft, stage)
    if keys.switch("disable_shuffling"):
        draft.set("shuffle", False, "disable_shuffling")
        if keys.number("val_size"):
            keys.differs("disable_shuffling", "the order is kept, where LLaMA-Factory's `val_size` shuffles once.")
    if any("images" in dataset["columns"] for dataset in draft.datasets.values()):
        _images(keys, draft)


def _steps(keys: ForeignKeys, draft: Draft) -> None:
    draft.copy("train", DEFAULTS)
    if keys.number("warmup_steps") or not keys.has("warmup_ratio"):
        draft.set("train.warmup_steps", keys.number("warmup_steps", 0), "warmup_steps")
    else:
        draft.set("train.warmup_ratio", keys.number("warmup_ratio"), "warmup_ratio")
    trainer.set_steps(keys, draft, "per_device_train_batch_size")
    trainer.set_length(keys, draft, "cutoff_len", CUTOFF_LEN)
    if is_pure := keys.switch("pure_bf16"):
        keys.differs("pure_bf16", "weights that train are fp32. The model's `stochastic_rounding` holds them in bf16.")
    trainer.set_precision(draft, keys.switch("bf16") or is_pure, keys.switch("fp16"))


def _stage(keys: ForeignKeys, draft: Draft) -> str:
    """Translate the stage and its loss, and return the stage."""
    if not keys.has("do_train"):
        keys.differs("do_train", "without it LLaMA-Factory trains nothing, but this config trains.")
    elif not keys.switch("do_train"):
        keys.refuse("do_train", "this config trains nothing. Here a model without `data` is only scored.")
    if (stage := keys.text("stage", "sft")) not in STAGES:
        keys.refuse("stage", f"snaketune has no method '{stage}'. Choose from: {', '.join(STAGES)}.")
        return "sft"
    draft.set_method(STAGES[stage], "stage")
    if stage == "sft":
        trainer.set_eaft(keys, draft, "use_eaft_loss")
    if draft.has_setting("beta"):
        draft.set("train.beta", keys.number("pref_beta", 0.1), "pref_beta")
    if stage == "dpo":
        if (loss := keys.text("pref_loss", "sigmoid")) in LOSSES:
            draft.set("train.loss_type", loss, "pref_loss")
        elif loss == "orpo":
            keys.refuse("pref_loss", "`method: orpo` is TRL's, which trains on the prompt too. See docs/methods.md.")
        else:
            keys.refuse("pref_loss", f"snaketune has no loss '{loss}'. Choose from: {', '.join(LOSSES)}.")
        draft.set("train.label_smoothing", keys.number("dpo_label_smoothing"), "dpo_label_smoothing")
    elif stage == "kto":
        draft.set("train.desirable_weight", keys.number("kto_chosen_weight"), "kto_chosen_weight")
        draft.set("train.undesirable_weight", keys.number("kto_rejected_weight"), "kto_rejected_weight")
    elif stage == "rm":
        draft.set("train.disable_dropout", False, "stage")
    elif stage == "pt" and not keys.has("packing"):
        keys.differs("packing", f"it is on by default for this stage. {PACKING.advice}")
    trainer.set_balance_loss(draft, keys.number("moe_aux_loss_coef", 0), "moe_aux_loss_coef")
    return stage


def _adapter(keys: ForeignKeys, draft: Draft) -> None:
    kind, bits = keys.text("finetuning_type", "lora"), keys.number("quantization_bit")
    if kind not in ("lora", "freeze", "full"):
        keys.refuse("finetuning_type", f"snaketune has no '{kind}'. It trains a LoRA adapter, some layers, or all.")
    elif bits and kind != "lora":
        keys.refuse("quantization_bit", "quantized weights cannot be trained themselves. Set `finetuning_type: lora`.")
    elif bits == 4:
        draft.set("quantize", "nf4", "quantization_bit")
    elif bits == 8:
        keys.differs("quantization_bit", EIGHT_BITS.advice)
    elif bits:
        keys.refuse("quantization_bit", "weights are quantized to 4 bits, or not at all.")
    if kind == "freeze":
        trained_weights.set_frozen(keys, draft)
    if kind != "lora":
        if kind in ("freeze", "full") and keys.has("adapter_name_or_path"):
            keys.refuse("adapter_name_or_path", "an adapter is continued as one. Set `finetuning_type: lora`.")
        return
    if keys.has("adapter_name_or_path"):
        trainer.continue_adapter(keys, draft, "adapter_name_or_path", "model_name_or_path")
        return
    draft.copy("lora", DEFAULTS)
    if not keys.number("lora_alpha"):
        draft.set("lora.lora_alpha", 2 * keys.number("lora_rank", DEFAULTS["lora_rank"]), "lora_alpha")
    if (targets := comma_list(keys, "lora_target")) not in ([], ["all"]):
        draft.set("lora.target_modules", targets, "lora_target")
    draft.set("lora.modules_to_save", comma_list(keys, "additional_target") or None, "additional_target")


def _text(keys: ForeignKeys, draft: Draft, stage: str) -> None:
    """Translate the template, the new tokens, and which tokens get a loss."""
    tokens = dict.fromkeys([*comma_list(keys, "add_tokens"), *comma_list(keys, "add_special_tokens")])
    draft.set("new_tokens", list(tokens) or None, "add_tokens")
    if stage == "pt":
        return
    if template := keys.text("template"):
        trainer.set_template(keys, draft, "template", template, TEMPLATES)
    if template == "qwen3" or (keys.has("enable_thinking") and not template.endswith("_nothink")):
        draft.set("template_options.enable_thinking", keys.switch("enable_thinking", True), "enable_thinking")
    if keys.switch("train_on_prompt"):
        draft.set("train_on", "all", "train_on_prompt")
    if keys.switch("mask_history"):
        draft.set("train_on", "last", "mask_history")


def _images(keys: ForeignKeys, draft: Draft) -> None:
    """Translate which parts train beside the language model. By default none does, as here."""
    if not keys.has("image_max_pixels"):
        keys.differs("image_max_pixels", f"its default of 768 x 768 does not hold: {IMAGE_SIZE.advice}")
    encoder = not keys.switch("freeze_vision_tower", True)
    projector = not keys.switch("freeze_multi_modal_projector", True)
    skips_projector = "lora" in draft.model and "target_modules" not in draft.model["lora"]
    if encoder and not projector:
        keys.refuse("freeze_vision_tower", "the encoder trains only with the projector. Unfreeze both, or neither.")
    elif projector and "train_only" in draft.model:
        keys.refuse("freeze_multi_modal_projector", "with `finetuning_type: freeze` only the language model trains.")
    elif projector and not encoder and skips_projector:
        keys.leave_out("freeze_multi_modal_projector", "without effect, since `lora_target: all` skips the projector.")
    elif projector:
        draft.set("images.train", "all" if encoder else "projector", "freeze_multi_modal_projector")
        if skips_projector:
            keys.differs("freeze_multi_modal_projector", "the projector trains, which `lora_target: all` skips.")
        elif "lora" in draft.model:
            keys.differs("freeze_multi_modal_projector", trainer.WHOLE_PROJECTOR)
