"""Translates what both tools take from transformers' `Trainer`: the base, steps, precision and the template."""

import re
from pathlib import Path

from snaketune.config.foreign.trainer import EAFT_METHOD
from snaketune.config.hub import hub_model
from snaketune.config.spelling import spell
from snaketune.config.training import NEED_TORCHAO
from snaketune.importing.draft import Draft
from snaketune.importing.foreign_keys import ForeignKeys

OTHER_QUANTIZATIONS = re.compile(r"(?<![a-z])(awq|gptq|aqlm)(?![a-z])", re.IGNORECASE)
WHOLE_PROJECTOR = "a projector without linear layers, as in Gemma 3, trains whole beside the adapter."


def set_base(keys: ForeignKeys, draft: Draft, name: str, revision: str) -> None:
    """Take the base from the key `name`, at the revision in the key `revision`."""
    keys.require(name)
    base = keys.text(name)
    if found := OTHER_QUANTIZATIONS.search(Path(base).name):
        keys.refuse(
            name, f"by its name it has {found[1].upper()} weights. Name the plain model, and load it in 4 bits."
        )
    if not hub_model(base):
        base = draft.path(base)
    elif pinned := keys.text(revision):
        base = f"{base}@{pinned}"
    draft.set("base", base, name)


def continue_adapter(keys: ForeignKeys, draft: Draft, name: str, base: str) -> None:
    """Start from the adapter in the key `name`, in place of the model in the key `base`."""
    adapter = keys.text(name)
    if "," in adapter:
        keys.refuse(name, "a model continues one adapter. Merge the others into the base first.")
    if draft.method_spec.has_reference:
        keys.refuse(name, "the reference would be the base with this adapter, not without it. Merge it first.")
    draft.set("base", adapter if hub_model(adapter) else draft.path(adapter), name)
    keys.leave_out(base, "the adapter names its own base.")


def set_steps(keys: ForeignKeys, draft: Draft, batch: str) -> None:
    """Translate the optimizer's arguments, and say what the key `batch` means here."""
    options = keys.take("optim_args")
    if isinstance(options, dict):
        options = ",".join(f"{name}={spell(value)}" for name, value in options.items())
    draft.set("train.optim_args", options, "optim_args")
    if draft.train.get("optim") in NEED_TORCHAO:
        name = "optimizer" if keys.has("optimizer") else "optim"
        keys.differs(name, "it needs torchao, which snaketune does not install. `adamw_8bit` needs nothing more.")
    keys.differs(
        batch, "there it is each GPU's, and here the whole step's. If you trained on N GPUs, multiply it by N."
    )


def set_precision(draft: Draft, bf16: bool, fp16: bool) -> None:
    """Write the precision of products, where it is not our default of bf16."""
    if not bf16:
        draft.set("train.bf16", False, "bf16")
        draft.set("train.fp16", fp16 or None, "fp16")


def set_length(keys: ForeignKeys, draft: Draft, name: str, default: int) -> None:
    draft.set("train.max_length", keys.number(name, default), name)
    keys.differs(
        name, "a longer row is never cut within a reply: it loses its oldest turns, or is left out and counted."
    )


def set_balance_loss(draft: Draft, weight: float, origin: str) -> None:
    """Write the weight of the experts' balance loss, which both tools add only on request, and we by default."""
    if draft.has_setting("router_aux_loss_coef"):
        draft.set("train.router_aux_loss_coef", weight, origin)


def set_eaft(keys: ForeignKeys, draft: Draft, name: str) -> bool:
    """Make SFT entropy-adaptive if the key `name` asks for that, and return whether it does."""
    if asked := keys.switch(name):
        draft.set_method(EAFT_METHOD, name)
        draft.set("train.eaft_alpha", keys.number("eaft_alpha"), "eaft_alpha")
    return asked


def set_template(keys: ForeignKeys, draft: Draft, key: str, name: str, ours: dict[str, str]) -> None:
    """Set our template for the tool's template `name`, or say that the base's own is used."""
    if name in ours:
        draft.set("template", ours[name], key)
    else:
        keys.differs(
            key,
            f"snaketune has no template '{name}'. Rows are shown in the base's own, or in `plain` if it has none, and "
            "that is saved with the model. For another wording, give the model's `template` a Jinja file.",
        )
