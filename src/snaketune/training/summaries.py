"""Sums up a run in words, for the terminal and the report. It imports no torch."""

from statistics import mean
from typing import Any

from snaketune.rollouts import episode_stats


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
