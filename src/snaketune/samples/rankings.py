"""Ranked replies in OpenAssistant's flat layout.

The ranks are by rule: a direct answer, a padded one, then a padded evasion or a direct answer to another question. So a
reward model must read the question, and no fixed reply is the best.
"""

import json
import random
from pathlib import Path
from typing import Any

FOLDER = Path("data/rankings")
PADDING = "That is a really great question, and thank you for asking it."


def write(folder: Path = FOLDER) -> None:
    folder.mkdir(parents=True)
    messages: list[dict[str, Any]] = []
    sums, draw = [(first, second) for first in range(1, 10) for second in range(1, 10)], random.Random(0)
    for first, second in sums:
        tree, answer = f"{first}-{second}", _answer(first, second)
        other = draw.choice([each for each in sums if not {first, second} & set(each)])
        worst = f"{PADDING} It depends." if draw.random() < 0.25 else _answer(*other)
        messages.append(
            {"message_id": tree, "parent_id": None, "text": f"What is {first} plus {second}?", "lang": "en"}
        )
        for rank, text in enumerate((answer, f"{PADDING} {answer}", worst)):
            messages.append(
                {"message_id": f"{tree}-{rank}", "parent_id": tree, "text": text, "lang": "en", "rank": rank}
            )
    (folder / "messages.jsonl").write_text("".join(json.dumps(message) + "\n" for message in messages))


def _answer(first: int, second: int) -> str:
    return f"{first} plus {second} is {first + second}."
