"""Translates LLaMA-Factory's GaLore and APOLLO to transformers' optimizers of those names."""

import re
from typing import Any

from snaketune.config.spelling import spell
from snaketune.importing.draft import Draft
from snaketune.importing.foreign_keys import ForeignKeys
from snaketune.importing.llama_factory_datasets import comma_list

SHARED = {"rank": 16, "update_interval": 200, "proj_type": "std"}
DEFAULTS: dict[str, dict[str, Any]] = {
    "galore": SHARED | {"scale": 2.0},
    "apollo": SHARED | {"scale": 32.0, "proj": "random", "scale_type": "channel"},
}
RENAMED = {"update_interval": "update_proj_gap"}
ALL_BUT_THE_OUTPUT_LAYER = "(?!lm_head$).+"


def set_optimizer(keys: ForeignKeys, draft: Draft) -> None:
    """Translate whichever of the two is asked for, once the adapter is known."""
    for family in (family for family in DEFAULTS if keys.switch(f"use_{family}")):
        switch = f"use_{family}"
        if "lora" in draft.model or keys.has("adapter_name_or_path"):
            keys.refuse(switch, "it trains whole weights, and no adapter. Set `finetuning_type: full`.")
        elif draft.train.get("optim", "adamw_torch") not in ("adamw_torch", "adamw_torch_fused"):
            keys.refuse(switch, f"it is translated only over AdamW, not over {draft.train['optim']}.")
        else:
            _set_options(keys, draft, family)
            keys.differs(switch, f"it needs `pip install {family}-torch`, and weight decay reaches only its targets.")


def _set_options(keys: ForeignKeys, draft: Draft, family: str) -> None:
    options = []
    for name, default in DEFAULTS[family].items():
        value = (keys.text if isinstance(default, str) else keys.number)(f"{family}_{name}", default)
        options.append(f"{RENAMED.get(name, name)}={spell(value)}")
    targets = comma_list(keys, f"{family}_target")
    named = f".*(?:{'|'.join(map(re.escape, targets))}).*"
    draft.set("train.optim", f"{family}_adamw", f"use_{family}")
    draft.set("train.optim_args", ",".join(options), f"use_{family}")
    pattern = ALL_BUT_THE_OUTPUT_LAYER if targets in ([], ["all"]) else named
    draft.set("train.optim_target_modules", pattern, f"{family}_target")
    if keys.switch(layerwise := f"{family}_layerwise"):
        draft.set("train.max_grad_norm", 0, layerwise)
        keys.differs(layerwise, "all gradients are held until the step, which takes more memory. None is clipped.")
