"""What a reader of an evaluation's scores must know."""

import operator
from typing import Any

import numpy as np

from snaketune import compat
from snaketune.config.references import user_function
from snaketune.data import leaks
from snaketune.data.records import Row
from snaketune.stages.lineage import Lineage
from snaketune.tasks.metric import NOT_APPLICABLE, NOT_FINITE

FIGURES = ("value", "low", "high", "n", "tokens", "baseline")


@compat.or_by_name
def find(model: Lineage, entries: list[Row], earlier: list[Row], metrics: dict[str, Any]) -> list[str]:
    """`earlier` are the entries of the model's start."""
    found = []
    for metric, entry in metrics.items():
        plain = (*FIGURES, NOT_FINITE, *([] if user_function(metric) else [NOT_APPLICABLE]))
        if apart := [f"{number:,} {cause}" for cause, number in entry.items() if cause not in plain]:
            found.append(f"{metric} could not score some rows: {', '.join(apart)}")
        if place := next((each["place"] for each in entries if each["scores"].get(metric) == NOT_FINITE), None):
            found.append(f"{metric} has no value: it returned NaN or an infinity for {place}")
    lengths = ([(each.get("prompt_tokens"), each.get("tokens")) for each in side] for side in (entries, earlier))
    if operator.ne(*lengths):
        found.append(
            "the model's start reads its `new_tokens` as several tokens each, so their losses per token do not compare"
            if model.spec.new_tokens
            else "the model and its start read the rows differently, as when only one of them has thinking on. "
            "Set the model's `template_options`, which then hold for both"
        )
    asked = np.array([entry["prompt_digest"] for entry in entries if "prompt_digest" in entry], dtype="<u8")
    for ancestor in model.ancestors:
        for data, folder in ancestor.datasets.items():
            if seen := np.isin(asked, leaks.trained_prompts(folder)).sum():
                who = "the model" if ancestor is model else f"its ancestor {ancestor.name}"
                found.append(f"leak: {who} trained on {seen:,} of the {len(asked):,} test prompts (dataset {data})")
    return found
