"""The release stage: one folder that plain transformers or PEFT loads, proven to compute what was evaluated."""

import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snaketune import compat
from snaketune.errors import UserError
from snaketune.models import adapters, forward, hardware, loading, saving
from snaketune.release import card, screening
from snaketune.stages import stamps
from snaketune.stages.files import write_text
from snaketune.stages.keys import NOT_WEIGHTS
from snaketune.terminal import say
from snaketune.tokens.store import TokenRows, Tokens

CHECKED_TOKENS = 256
TOLERANCE = 2e-3
"""The mean difference in log-probability that fp32 rounding explains."""
HALF_TOLERANCE = 0.01
"""The share by which half precision may change the loss."""
TENSORS = re.compile(r"model.*\.safetensors(\.index\.json)?|config\.json")


@compat.or_by_name
def export(subject: card.Subject, out: Path) -> None:
    name, release, model_name, source = subject.name, subject.spec, subject.model.name, subject.model.folder
    weights, cpu = loading.trained_weights(subject.model), hardware.detect(bf16=False)
    if release.adapter and not weights.adapter:
        raise UserError(f"releases.{name}.adapter: '{model_name}' has no adapter. Remove this, or give it `lora:`.")
    model = loading.load(weights, cpu, torch.float32)
    sample = TokenRows(subject.model.tokens, "train")[0][-1].ids[-CHECKED_TOKENS:]
    expected = _scores(model, sample)
    rewritten = not release.adapter and (weights.adapter or release.dtype)
    if rewritten:
        model = adapters.merged(model) if weights.adapter else model
        loading.save(model.to(getattr(torch, release.dtype or "float32")), out, source=weights.folder)
    del model
    for file in (stamps.read(source) or {})["files"]:
        replaced = rewritten and (file.startswith("adapter_") or TENSORS.fullmatch(file))
        if not replaced and file not in NOT_WEIGHTS and not file.startswith(f"{loading.MERGED_START}/"):
            (out / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / file, out / file)
    saving.copy_side_files(weights.folder, out)
    whole = replace(weights, folder=out, adapter=None, quantized=False)
    found = _scores(
        loading.load(replace(weights, adapter=out) if release.adapter else whole, cpu, torch.float32), sample
    )
    if release.dtype in (None, "float32"):
        difference, allowed = (found - expected).abs().mean().item(), TOLERANCE
    else:
        difference, allowed = (found - expected).mean().abs().item(), HALF_TOLERANCE * expected.abs().mean().item()
    if not difference <= allowed:
        fix = "Remove `dtype`" if release.dtype else f"Use {source} as it is"
        raise UserError(f"releases.{name}: the export's scores differ from the model's by {difference:.2g}. {fix}.")
    write_text(out / "README.md", card.text(subject))
    screening.screen(name, out, pushed=release.hub is not None)
    say(f"exported {model_name}, and reloaded it to the same scores")


@torch.no_grad()
def _scores(model: Any, ids: np.ndarray) -> torch.Tensor:
    return forward.log_probs(model, [Tokens(ids, np.arange(len(ids)) > 0)], share=False).log_probs
