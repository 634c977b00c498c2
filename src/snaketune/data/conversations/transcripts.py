"""Reads conversations that are written as one text: `Human: ... Assistant: ...`."""

import re
from typing import Any

from snaketune.data.messages import Message

FIRST_TURN = re.compile(r"\n\n(Human|Assistant):")


def whole_turns(value: Any) -> list[Message]:
    """Read one side of a preference pair as its turns, if it is a transcript like those of Anthropic's HH data."""
    return _split(value, "\n\n") if isinstance(value, str) and FIRST_TURN.match(value) else []


def prompt_turns(prompt: Any) -> list[Message]:
    """Read a prompt as its turns, if it is a transcript.

    One that ends with the assistant's words waits for no reply. It is a text to work on, and gives no turns.
    """
    if not isinstance(prompt, str) or not prompt[:20].lstrip().startswith("Human:"):
        return []
    gap = "\n\n" if "\n\nAssistant:" in prompt else "\n"
    turns = _split(gap + prompt.strip(), gap)
    if not any(turn["role"] == "assistant" for turn in turns):
        return []
    if turns[-1] == {"role": "assistant", "content": ""}:
        turns.pop()
    return turns if turns[-1]["role"] == "user" and all(turn["content"].strip() for turn in turns) else []


def _split(text: str, gap: str) -> list[Message]:
    pieces = re.split(f"{gap}(Human|Assistant): ?", text)
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": said}
        for speaker, said in zip(pieces[1::2], pieces[2::2], strict=True)
    ]
