"""Translates which weights of a full model train, and at which rates an adapter's do."""

import re

from snaketune.importing.draft import Draft
from snaketune.importing.foreign_keys import ForeignKeys
from snaketune.importing.llama_factory_datasets import comma_list

EMBEDDINGS = re.compile("embed|lm_head|wte")
SOME_ROWS = re.compile(r".\[\d*(:\d*)?\]$")
"""Finds Axolotl's range of a weight's rows, as in `embed_tokens.weight$[:32000]`."""
MOST_LAYERS = 1000


def set_unfrozen(keys: ForeignKeys, draft: Draft) -> bool:
    """Translate Axolotl's `unfrozen_parameters`, and return whether it freezes anything."""
    name = "unfrozen_parameters"
    if not (patterns := keys.texts(name)):
        return False
    parts = {pattern.strip("^$.*") for pattern in patterns} - {"embed_tokens"}
    is_language_model = parts == {"model.language_model", "lm_head"}
    if keys.has("adapter") and is_language_model:
        how = "Axolotl finds no such names beside an adapter, and freezes everything."
        keys.differs(name, f"the adapter trains, on the language model alone. {how}")
    elif keys.has("adapter"):
        keys.refuse(name, "an adapter trains whole. Choose its layers with `lora_target_modules`.")
    elif is_language_model:
        keys.leave_out(name, "the whole language model trains, and nothing else.")
    elif keys.has("processor_type"):
        keys.refuse(name, "beside images it is translated only where it names the whole language model.")
    elif draft.method_spec.has_score_head:
        keys.refuse(name, "a reward model's score layer always trains. Import it without this, and set `train_only`.")
    elif any(map(SOME_ROWS.search, patterns)):
        keys.refuse(name, "a weight trains whole, not by a range of its rows.")
    else:
        draft.set("train_only", [_as_ours(pattern) for pattern in patterns], name)
    return True


def _as_ours(pattern: str) -> str:
    """Axolotl matches a name's beginning, and to it a dot is a wildcard only before `+`."""
    literal = re.sub(r"\.(?!\+)", r"\\.", pattern)
    if "|" in literal:
        return f"^(?:{literal}).*"
    return "^" + literal.removeprefix("^") + ("" if literal.endswith("$") else ".*")


def set_frozen(keys: ForeignKeys, draft: Draft) -> None:
    """Translate LLaMA-Factory's `finetuning_type: freeze`, which trains the last layers, or below 0 the first."""
    count = keys.number("freeze_trainable_layers", 2)
    if type(count) is not int or not 0 < abs(count) <= MOST_LAYERS:
        keys.refuse("freeze_trainable_layers", f"should be a number of layers other than 0, not {count}.")
        return
    layers = range(-count, 0) if count > 0 else range(-count)
    modules = comma_list(keys, "freeze_trainable_modules") or ["all"]
    parts = [""] if "all" in modules else [f".{re.escape(module)}.*" for module in modules]
    extra = [f".*{re.escape(module)}.*" for module in comma_list(keys, "freeze_extra_modules")]
    draft.set(
        "train_only", [*(f"layers.{layer}{part}" for layer in layers for part in parts), *extra], "finetuning_type"
    )


def set_lora_plus(keys: ForeignKeys, draft: Draft, has_adapter: bool) -> None:
    """Translate `loraplus_lr_ratio`, once the adapter is known."""
    name = "loraplus_lr_ratio"
    if (ratio := keys.number(name)) is None:
        return
    if not has_adapter:
        keys.refuse(name, "LoRA+ sets the rates of a LoRA adapter, and this config has none.")
    elif EMBEDDINGS.search(str(draft.model.get("lora", {}).get("target_modules"))):
        keys.refuse(name, "LoRA on embeddings gets no rate of its own here. Take them out of the targets.")
    else:
        draft.set(name, ratio, name)
