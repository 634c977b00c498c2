"""Sums up a run in words, for the terminal and the report. It imports no torch."""

import math
from pathlib import Path
from statistics import mean
from typing import Any

from snaketune.build import reasons, stamps
from snaketune.config.spelling import spell
from snaketune.config.training import BATCH, CHOSEN
from snaketune.rollouts import episode_stats
from snaketune.system.files import read_json


def chosen_in_words(chosen: dict[str, Any], tries_rates: bool) -> str:
    """Name the values that were chosen for a run, as a config would give them."""
    shown = {name: spell(value) for name, value in chosen.items() if (name, value) != (BATCH[1], 1)}
    if tries_rates:
        shown["learning_rate"] = f"by trials from {shown['learning_rate']}"
    return f"chosen: {', '.join(f'{name} {value}' for name, value in shown.items())}" if shown else ""


def settings(folder: Path) -> dict[str, Any]:
    """Give the settings of a stored model's key under dotted names, with the values that were chosen for it."""
    chosen = read_json(folder / "training.json").get("chosen", {})
    if BATCH[0] in chosen:
        chosen["rows_per_step"] = math.prod(chosen[name] for name in BATCH)
    keyed = reasons.flat((stamps.read(folder) or {})["settings"])
    found = {name: chosen.get(name.rpartition(".")[2], value) for name, value in keyed.items()}
    return {name: value for name, value in found.items() if value != CHOSEN}


def describe(training: dict[str, Any]) -> list[str]:
    """Sum up a run's training.json in a few lines."""
    curves = training["curves"]
    name, values = ("reward", curves["reward"]) if curves else ("loss", training["loss"])
    lines = [
        f"{name} {values[0]:.3f} -> {values[-1]:.3f} in {training['train_seconds']:.0f} s; "
        f"{training['tokens']:,} tokens, {training['tokens_computed']:,} computed"
    ]
    if "images" in training:
        lines[0] += f"; {training['images']:,} images, {training['images_encoded']:,} encoded"
    if trials := training.get("trials"):
        rates, rate = sorted(trial["learning_rate"] for trial in trials), training["learning_rate"]
        lines.append(
            f"learning rate {spell(rate)} did best in trials of {', '.join(map(spell, rates))}; the others "
            f"took {sum(trial['seconds'] for trial in trials if trial['learning_rate'] != rate):.0f} s more"
        )
    if stopping := training.get("early_stopping"):
        kept, steps = training["kept_step"], len(training["loss"])
        value = next(check["value"] for check in training["checks"] if check["step"] == kept)
        how = f"stopped early, after {steps:,} of {stopping['planned_steps']:,} steps; "
        lines.append(
            f"{how * (steps < stopping['planned_steps'])}kept step {kept:,}, "
            f"whose {training['held_out']} {stopping['metric']} of {value:.3f} was the best"
        )
    if curves:
        flat, clipped = mean(curves["flat groups"]), mean(curves["clipped replies"])
        lines.append(
            f"{'warning: ' if max(flat, clipped) > 0.5 else ''}{flat:.0%} of groups were flat; "
            f"{clipped:.0%} of replies were clipped at `max_completion_length`"
        )
    lines += [episode_stats.describe(training["episodes"])] if training.get("episodes") else []
    return lines + [f"warning: {cause}, for {n:,} of the replies" for cause, n in training["unscored"].items()]
