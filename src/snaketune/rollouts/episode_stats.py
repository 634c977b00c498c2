"""Played episodes in figures and in words, for the terminal, the report and `diff`."""

import json
from collections import Counter
from collections.abc import Iterable
from typing import Any

from snaketune.data.images import content
from snaketune.data.messages import Message
from snaketune.rollouts import seed_check
from snaketune.rollouts.trajectory import FAILED, KILLED, Trajectory
from snaketune.terminal import count

Tally = dict[str, dict[str, int]]
"""Episodes by why they `ended` and by their `turns`, and what was `noted` in them, by kind."""


def tally(trajectories: Iterable[Trajectory], earlier: Tally | None = None) -> Tally:
    """Count the episodes among these, on top of an `earlier` tally. It is empty if there are none."""
    found = {key: Counter((earlier or {}).get(key, {})) for key in ("ended", "turns", "noted")}
    for played in (each for each in trajectories if each.is_episode):
        found["ended"][played.ended] += 1
        found["turns"][str(len(played.turns))] += 1
        found["noted"].update(kind for kind, _ in played.noted if kind != played.ended)
    return {key: dict(sorted(part.items())) for key, part in found.items()} if found["ended"] else {}


def mean_turns(found: Tally) -> float:
    return sum(int(turns) * number for turns, number in found["turns"].items()) / sum(found["turns"].values())


def listed(counts: dict[str, int]) -> str:
    """List one part of a tally in words, commonest first."""
    words = {"max_turns": "reached `max_turns`", "too_long": "grew too long"}
    words |= {seed_check.UNSEEDED: "not fixed by their seed", seed_check.ALIKE: "that look alike"}
    named = ((words.get(kind, kind.replace("_", " ")), number) for kind, number in Counter(counts).most_common())
    return ", ".join(
        count(number, name[:-1]) if name.endswith(("calls", "errors")) else f"{number:,} {name}"
        for name, number in named
    )


def describe(found: Tally) -> str:
    """Sum up a tally in one line, which is a warning if an episode failed."""
    has_fault = any(kind in found["ended"] for kind in (*FAILED, KILLED)) or bool(cautions(found))
    warning, noted = "warning: " * has_fault, listed(found["noted"])
    size = f"{count(sum(found['ended'].values()), 'episode')} of {mean_turns(found):.1f} turns on average"
    return f"{warning}{size}: {listed(found['ended'])}{noted and f'; {noted}'}"


def cautions(found: Tally) -> list[str]:
    """Say what the environment's use of its seed means for these episodes' scores."""
    return [words for kind, words in seed_check.CAUTIONS.items() if kind in found.get("noted", ())]


def entry(played: Trajectory) -> dict[str, Any]:
    """Return the fields that an episode adds to a line of predictions.jsonl or samples.jsonl."""
    if not played.is_episode:
        return {}
    failure = {"failure": played.noted[-1][1]} if played.failed else {}
    return {"transcript": played.transcript, "turns": len(played.turns), "ended": played.ended} | failure


def said(message: Message) -> str:
    """Write a message as text for people, with its reasoning and its calls."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    calls = (f"{each['name']}({json.dumps(each['arguments'], ensure_ascii=False)})" for each in functions)
    thought = message.get("reasoning_content") and f"<think>{message['reasoning_content']}</think>"
    return "\n".join(filter(None, (thought, content.as_text(message), *calls)))


def as_text(transcript: list[Message]) -> str:
    return "\n".join(f"{message['role']}: {said(message)}" for message in transcript)
