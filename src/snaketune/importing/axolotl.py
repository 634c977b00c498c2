"""Translates the model of an Axolotl config."""

import re
from pathlib import Path

from snaketune.config.foreign import axolotl as tables
from snaketune.config.foreign.axolotl_methods import REWARD_MODEL, RL, SUPERVISED, Objective
from snaketune.config.foreign.trainer import KERNELS, LOADING
from snaketune.config.references import QAT_NOT_FOR_ADAPTERS
from snaketune.config.training import SHARDED_OPTIMIZERS
from snaketune.importing import axolotl_datasets, trained_weights, trainer
from snaketune.importing.draft import Draft
from snaketune.importing.foreign_keys import ForeignKeys

DEFAULTS = {
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "num_epochs": 1,
    "lr_scheduler": "cosine",
    "optimizer": "adamw_torch_fused",
}
SEQUENCE_LEN = 512
WARMUP_RATIO = 0.03
TEMPLATES = {"llama3": "llama3", "qwen_25": "qwen", "qwen3": "qwen3"}
QAT_FORMATS = {("nvfp4", "nvfp4"): "nvfp4", ("mxfp4", "mxfp4"): "mxfp4", ("int4", "int8"): "w4a8"}
"""By the types of weights and of activations."""
HARMLESS_PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel", "swanlab", "lm_eval")
"""Those of `axolotl.integrations` that change speed, memory or logs alone."""
MAY_REACH_IMAGES = re.compile(r"^\.[*+]|vis|projector|connector|merger")
"""Finds the patterns of LoRA's targets that can match a layer of the vision encoder or the projector."""
MASKED_WITH_IMAGES = (
    *("qwen2_vl", "qwen3_5", "gemma3", "gemma3n", "gemma4", "gemma4_unified"),
    *("llama3_2_vision", "llama4", "pixtral", "mistral_v7_tekken"),
)
"""The templates whose replies Axolotl finds in rows with images. Under any other it trains on the prompts too."""


def fill(keys: ForeignKeys, draft: Draft) -> None:
    """Translate the whole config."""
    revision = "revision_of_model" if keys.has("revision_of_model") else "model_revision"
    trainer.set_base(keys, draft, "base_model", revision)
    draft.copy("", {})
    _steps(keys, draft)
    objective = _objective(keys, draft)
    _adapter(keys, draft)
    _lora_plus(keys, draft)
    _loading(keys, draft)
    _images(keys, draft)
    _sharding(keys, draft)
    _qat(keys, draft)
    if objective:
        _template(keys, draft, axolotl_datasets.fill(keys, draft, objective))
        _order(keys, draft)


def _objective(keys: ForeignKeys, draft: Draft) -> Objective | None:
    """Translate the method and its loss. Return None if snaketune lacks it."""
    asked = keys.text("rl")
    if asked and asked not in RL:
        by_hand = "its rewards and rows are code that is written for Axolotl. See `method: grpo` in docs/methods.md."
        keys.refuse("rl", by_hand if asked == "grpo" else f"snaketune has no method '{asked}'.")
        return None
    objective = RL[asked] if asked else REWARD_MODEL if keys.switch("reward_model") else SUPERVISED
    draft.set_method(objective.method, "rl" if asked else "reward_model")
    if objective is SUPERVISED:
        draft.set("min_length", keys.number("min_sample_len") or None, "min_sample_len")
        if trainer.set_eaft(keys, draft, "use_eaft"):
            draft.set("train.eaft_k", keys.number("eaft_k"), "eaft_k")
            keys.differs("use_eaft", "the entropy is divided by ln(eaft_k), so losses and gradients are smaller.")
    elif keys.number("min_sample_len"):
        keys.refuse("min_sample_len", "it is translated for SFT only. See a model's `min_length`.")
    if asked:
        betas = (keys.child("trl", tables.TRL_KEYS).number("beta"), *map(keys.number, ("rl_beta", "dpo_beta")))
        given = (beta for beta in (*betas, keys.number("orpo_alpha")) if beta is not None)
        draft.set("train.beta", next(given, 0.1), "rl_beta")
    if draft.method_spec.takes_train_on and keys.switch("train_on_inputs"):
        draft.set("train_on", "all", "train_on_inputs")
    for setting, value in objective.fixed.items():
        draft.set(f"train.{setting}", value, "rl")
    for setting, name in objective.copied.items():
        draft.set(f"train.{setting}", keys.take(name) or None, name)  # to Axolotl, 0 means the default
    return objective


def _steps(keys: ForeignKeys, draft: Draft) -> None:
    keys.require("learning_rate")
    draft.copy("train", DEFAULTS)
    if keys.has("warmup_steps"):
        steps = keys.number("warmup_steps")
        draft.set("train.warmup_steps", 2 if steps == 1 else steps, "warmup_steps")  # as Axolotl does
    else:
        draft.set("train.warmup_ratio", keys.number("warmup_ratio", WARMUP_RATIO), "warmup_ratio")
        if not keys.has("warmup_ratio"):
            keys.differs("warmup_ratio", "Axolotl's default of 3% ends at step 100 at the latest, and this does not.")
    if draft.train["lr_scheduler_type"] == "cosine" and (floor := keys.number("cosine_min_lr_ratio")):
        draft.set("train.lr_scheduler_type", "cosine_with_min_lr", "cosine_min_lr_ratio")
        draft.set("train.lr_scheduler_kwargs", {"min_lr_rate": floor}, "cosine_min_lr_ratio")
    trainer.set_steps(keys, draft, "micro_batch_size")
    trainer.set_length(keys, draft, "sequence_len", SEQUENCE_LEN)
    fp16 = keys.switch("fp16") | keys.switch("float16")
    bf16 = not fp16 if keys.take("bf16", "auto") == "auto" else keys.switch("bf16")
    trainer.set_precision(draft, keys.switch("bfloat16") or bf16, fp16)


def _adapter(keys: ForeignKeys, draft: Draft) -> None:
    adapter, in_4_bits = keys.text("adapter"), keys.switch("load_in_4bit")
    if adapter not in ("lora", "qlora"):
        if adapter:
            keys.refuse("adapter", f"snaketune has no '{adapter}' adapters, only LoRA.")
        elif in_4_bits:
            keys.refuse("load_in_4bit", "4-bit weights cannot be trained themselves. Add `adapter: qlora`.")
        return
    if adapter == "qlora":
        draft.set("quantize", "nf4", "adapter")
        keys.child("bnb_config_kwargs", tables.BITSANDBYTES_KEYS)
    elif in_4_bits:
        keys.leave_out("load_in_4bit", "Axolotl reads it only with `adapter: qlora`, which is `quantize: nf4` here.")
    if keys.has("lora_model_dir"):
        trainer.continue_adapter(keys, draft, "lora_model_dir", "base_model")
        return
    keys.require("lora_r", "lora_alpha")
    draft.copy("lora", {})
    draft.set("lora.target_parameters", keys.texts("lora_target_parameters") or None, "lora_target_parameters")
    if keys.switch("lora_target_linear"):
        if any(map(trained_weights.EMBEDDINGS.search, keys.texts("lora_target_modules"))):
            keys.refuse("lora_target_modules", "adds embeddings to all linear layers. List every target by its name.")
        elif keys.has("lora_target_modules"):
            keys.leave_out("lora_target_modules", "all linear layers get LoRA, as `lora_target_linear` asks.")
    elif keys.has("lora_target_modules") or keys.has("lora_target_parameters"):
        draft.set("lora.target_modules", keys.take("lora_target_modules", []), "lora_target_modules")
    else:
        keys.refuse("lora_target_modules", "no layer is named. List some, or set `lora_target_linear: true`.")


def _lora_plus(keys: ForeignKeys, draft: Draft) -> None:
    trained_weights.set_lora_plus(keys, draft, keys.has("adapter"))
    if "loraplus_lr_ratio" in draft.model and draft.train.pop("weight_decay", 0):
        keys.leave_out("weight_decay", "Axolotl applies none with LoRA+.")


def _qat(keys: ForeignKeys, draft: Draft) -> None:
    if not keys.has("qat"):
        return
    if keys.has("adapter"):
        keys.refuse("qat", QAT_NOT_FOR_ADAPTERS)
        return
    given = keys.child("qat", tables.QAT_KEYS)
    weights = given.text("weight_dtype", "int8")
    types = weights, given.text("activation_dtype", weights)
    if not (name := QAT_FORMATS.get(types)):
        given.refuse("weight_dtype", "snaketune rounds both sides to nvfp4 or to mxfp4, or to int4 with int8 inputs.")
        return
    draft.set("qat.format", name, "qat")
    draft.set("qat.group_size", given.number("group_size"), "qat")
    draft.set("qat.after_steps", given.number("fake_quant_after_n_steps"), "qat")
    inputs = ", and the layers' inputs are, whatever `activation_dtype` says" if name != "w4a8" else ""
    keys.differs("qat", f"the output layer is not rounded{inputs}. docs/training.md has each format's grid.")


def _order(keys: ForeignKeys, draft: Draft) -> None:
    """Keep the rows' order where Axolotl does, once the datasets are known."""
    if not keys.switch(name := "curriculum_sampling"):
        return
    are_several = isinstance(draft.model.get("data"), list)
    if keys.has("rl"):
        keys.leave_out(name, "Axolotl does not read it with `rl`. To keep the rows' order, set `shuffle: false`.")
    elif are_several and keys.switch("shuffle_merged_datasets", True):
        keys.differs(name, "Axolotl still shuffles several datasets, once, and here they are shuffled each epoch.")
    elif are_several and keys.switch("shuffle_before_merging_datasets"):
        keys.refuse(name, "datasets are not shuffled each by itself. Shuffle their files.")
    else:
        draft.set("shuffle", False, name)


def _loading(keys: ForeignKeys, draft: Draft) -> None:
    for name in filter(keys.has, ("model_type", "type_of_model")):
        if keys.text(name).endswith("Classification") and not draft.method_spec.has_score_head:
            keys.refuse(name, "only a reward model has a score layer. For labels, see docs/classifiers.md.")
        else:
            keys.leave_out(name, LOADING.advice)
    plugins = keys.texts("plugins")
    harmless = tuple(f"axolotl.integrations.{name}." for name in HARMLESS_PLUGINS)
    if others := [plugin for plugin in plugins if not plugin.startswith(harmless)]:
        keys.refuse("plugins", f"snaketune has nothing in place of {', '.join(others)}.")
    elif plugins:
        keys.leave_out("plugins", KERNELS.advice)
    name = "model_config" if keys.has("model_config") else "overrides_of_model_config"
    overrides = keys.child(name, tables.MODEL_CONFIG_KEYS)
    if not overrides.switch("output_router_logits"):
        trainer.set_balance_loss(draft, 0, name)
    elif not draft.has_setting("router_aux_loss_coef"):
        overrides.refuse("output_router_logits", f"`method: {draft.method}` has no setting for the balance loss.")
    else:
        trainer.set_balance_loss(draft, overrides.number("router_aux_loss_coef"), name)
    special = keys.child("special_tokens", tables.SPECIAL_TOKEN_KEYS)
    tokens = dict.fromkeys([*keys.texts("tokens"), *special.texts("additional_special_tokens")])
    draft.set("new_tokens", list(tokens) or None, "tokens")


def _images(keys: ForeignKeys, draft: Draft) -> None:
    """Say whether the vision encoder trains. In Axolotl it does, unless it is frozen or LoRA's targets miss it."""
    is_frozen = keys.switch("freeze_mm_modules") | trained_weights.set_unfrozen(keys, draft)
    if not keys.text("processor_type"):
        return
    if not draft.method_spec.takes_images:
        keys.refuse("processor_type", f"`method: {draft.method}` reads no images.")
        return
    keys.differs("processor_type", "images are found in the rows, and a row with audio or video is refused.")
    is_masked = keys.values.get("chat_template") in MASKED_WITH_IMAGES
    if draft.method_spec.takes_train_on and not is_masked and "train_on" not in draft.model:
        how = "only replies are trained. With images and this template Axolotl trains prompts too: see `train_on: all`."
        keys.differs("train_on_inputs", how)
    if keys.switch("freeze_mm_modules") and not keys.has("adapter"):
        keys.differs("freeze_mm_modules", "the projector is frozen too where Axolotl misses its name, as in SmolVLM.")
    targets = draft.model.get("lora", {}).get("target_modules")
    misses = targets == [] or (isinstance(targets, str) and not MAY_REACH_IMAGES.search(targets))
    if not is_frozen and not misses and not keys.has("lora_model_dir"):
        draft.set("images.train", "all", "processor_type")
        if "lora" in draft.model:
            keys.differs("processor_type", trainer.WHOLE_PROJECTOR)


def _sharding(keys: ForeignKeys, draft: Draft) -> None:
    for name in filter(keys.has, ("fsdp", "fsdp_config")):
        if "images" in draft.model:
            keys.leave_out(name, "a vision encoder does not train under FSDP. Set `resources: {gpu: N}` on the model.")
            continue
        draft.set("resources.strategy", "fsdp", name)
        how = "FSDP needs no options, and offloads nothing. Set the model's `resources.gpu` to the number of GPUs"
        optimizer = "" if draft.train["optim"] in SHARDED_OPTIMIZERS else ", and `train.optim` to adamw_torch_fused"
        keys.differs(name, f"{how}{optimizer}.")


def _template(keys: ForeignKeys, draft: Draft, entries: list[ForeignKeys]) -> None:
    """Translate the one template that all datasets ask for, each by its own keys or else by the config's."""
    asked: dict[tuple[str, str], ForeignKeys] = {}
    for entry in entries:
        owner = entry if entry.has("chat_template") or entry.has("chat_template_jinja") else keys
        jinja = owner.text("chat_template_jinja")
        asked.setdefault((owner.text("chat_template", "jinja" if jinja else "tokenizer_default"), jinja), owner)
    for (name, jinja), owner in asked.items():
        if len(asked) > 1:
            owner.refuse("chat_template", "a model has one template, and the datasets ask for several.")
        elif name != "jinja":
            if name != "tokenizer_default":
                trainer.set_template(owner, draft, "chat_template", name, TEMPLATES)
        elif "{" in jinja or not jinja or not Path(jinja).is_file():
            owner.refuse("chat_template_jinja", "names no file. Save the template as one, and give its path here.")
        else:
            draft.set("template", draft.path(jinja), "chat_template_jinja")
