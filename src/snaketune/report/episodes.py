"""An eval's episodes in the report: the turns used, why they ended, and some whole transcripts."""

from collections.abc import Iterable
from typing import Any

from snaketune.data.records import Row
from snaketune.evaluation import formatting
from snaketune.evaluation.table import is_scored
from snaketune.rollouts import episode_stats

TRANSCRIPTS = 60
"""For an eval, among all its models."""
MOST_OF_A_MODEL, SHOWN_CHARACTERS = 12, 2000


def line(name: str, tally: episode_stats.Tally) -> dict[str, Any]:
    """Return one model's line in the table of episodes."""
    turns = sorted(tally["turns"].items(), key=lambda item: int(item[0]))
    return {
        "name": name,
        "mean": f"{episode_stats.mean_turns(tally):.1f}",
        "turns": ", ".join(f"{number:,} with {turns}" for turns, number in turns),
        "ended": episode_stats.listed(tally["ended"]).replace("`", ""),
        "noted": episode_stats.listed(tally["noted"]) or "none",
    }


def examples(entries: Iterable[Row], models: int) -> list[dict[str, Any]]:
    """Pick transcripts to show: one of each ending and first score in turn, so that the rare ones are among them."""
    most, kinds = max(2, min(MOST_OF_A_MODEL, TRANSCRIPTS // models)), dict[Any, list[Row]]()
    for entry in (entry for entry in entries if "transcript" in entry):
        scores = [entry["scores"][m] for m in entry["scores"] if m != "loss" and is_scored(entry, m)]
        alike = kinds.setdefault((entry["ended"], *(round(score, 1) for score in scores[:1])), [])
        alike += [entry] * (len(alike) < most)
    mixed = sorted(((rank, entry) for own in kinds.values() for rank, entry in enumerate(own)), key=lambda p: p[0])
    return [shown(entry, entry["prompt"]) for _, entry in mixed[:most]]


def shown(entry: Row, opening: list[dict[str, Any]]) -> dict[str, Any]:
    """Return an episode as the page shows it, with long messages cut."""
    texts = [(message["role"], episode_stats.said(message)) for message in (*opening, *entry["transcript"])]
    cut = [(role, formatting.shortened(text, SHOWN_CHARACTERS)) for role, text in texts]
    scores = {name: f"{score:.3f}" for name, score in entry.get("scores", {}).items() if not isinstance(score, str)}
    return {
        "place": entry.get("place", ""),
        "turns": entry["turns"],
        "ended": entry["ended"].replace("_", " "),
        "failure": entry.get("failure", ""),
        "scores": ", ".join(f"{name} {score}" for name, score in scores.items()),
        "messages": cut,
    }
