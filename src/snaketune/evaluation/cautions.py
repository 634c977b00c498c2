"""What a reader of an evaluation's scores must know."""

from typing import Any

import numpy as np

from snaketune.config import Config
from snaketune.data import leaks
from snaketune.data.records import Row
from snaketune.stages.files import RESULTS
from snaketune.tasks.metric import NOT_APPLICABLE

FIGURES = ("value", "low", "high", "n", "baseline", NOT_APPLICABLE)


def find(config: Config, name: str, entries: list[Row], metrics: dict[str, dict[str, Any]]) -> list[str]:
    found = []
    for metric, entry in metrics.items():
        if apart := [f"{number:,} {cause}" for cause, number in entry.items() if cause not in FIGURES]:
            found.append(f"{metric} could not score some rows: {', '.join(apart)}")
    asked = np.array([entry["prompt_digest"] for entry in entries if "prompt_digest" in entry], dtype="<u8")
    for ancestor in config.lineage(name):
        for data in config.models[ancestor].datasets:
            if seen := np.isin(asked, leaks.trained_prompts(RESULTS / "datasets" / data)).sum():
                who = "the model" if ancestor == name else f"its ancestor {ancestor}"
                found.append(f"leak: {who} trained on {seen:,} of the {len(asked):,} test prompts (dataset {data})")
    return found
