"""The release stage: one folder that plain transformers loads, proven to compute what was evaluated."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snaketune.config import Config
from snaketune.errors import UserError
from snaketune.models import adapters, forward, hardware, loading
from snaketune.release import card
from snaketune.stages import stamps
from snaketune.stages.files import RESULTS, write_text
from snaketune.stages.keys import NOT_WEIGHTS
from snaketune.terminal import say
from snaketune.tokens.store import TokenRows, Tokens

CHECKED_TOKENS = 256
TOLERANCE = 2e-3
"""The mean difference in log-probability that fp32 rounding explains."""


def export(config: Config, name: str, out: Path) -> None:
    model_name = config.releases[name].model
    weights, cpu = loading.trained_weights(config, model_name), hardware.detect(bf16=False)
    source = RESULTS / "models" / model_name
    model = loading.load(weights, cpu, torch.float32)
    rows = TokenRows(RESULTS / "tokens" / model_name, "train")
    expected = _log_probs(model, rows)
    if weights.adapter:
        loading.save(adapters.merged(model), out)
    del model
    for file in (stamps.read(source) or {})["files"]:
        if file not in NOT_WEIGHTS and not file.startswith(("adapter_", f"{loading.MERGED_START}/")):
            (out / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / file, out / file)
    reloaded = loading.load(loading.Weights(out, trust_remote_code=weights.trust_remote_code), cpu, torch.float32)
    difference = (_log_probs(reloaded, rows) - expected).abs().mean().item()
    if not difference <= TOLERANCE:
        raise UserError(
            f"releases.{name}: the export's log-probabilities differ from the model's by {difference:.2g}, so it is "
            f"withheld. Use {source} as it is."
        )
    write_text(out / "README.md", card.text(config, name))
    say("exported, and reloaded to the same log-probabilities")


@torch.no_grad()
def _log_probs(model: Any, rows: TokenRows) -> torch.Tensor:
    ids = rows[0][-1].ids[-CHECKED_TOKENS:]
    return forward.log_probs(model, [Tokens(ids, np.arange(len(ids)) > 0)], share=False).log_probs
