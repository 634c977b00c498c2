"""Ranked replies in OpenAssistant's flat layout. The ranks are by rule: a direct answer, a padded one, then none."""

import json
from pathlib import Path
from typing import Any

FOLDER = Path("data/rankings")
PADDING = "That is a really great question, and thank you for asking it."


def write(folder: Path = FOLDER) -> None:
    folder.mkdir(parents=True)
    messages: list[dict[str, Any]] = []
    for first, second in ((first, second) for first in range(2, 10) for second in range(2, 10)):
        tree, answer = f"{first}-{second}", f"It is {first + second}."
        messages.append(
            {"message_id": tree, "parent_id": None, "text": f"What is {first} plus {second}?", "lang": "en"}
        )
        for rank, text in enumerate((answer, f"{PADDING} {answer}", f"{PADDING} It depends.")):
            messages.append(
                {"message_id": f"{tree}-{rank}", "parent_id": tree, "text": text, "lang": "en", "rank": rank}
            )
    (folder / "messages.jsonl").write_text("".join(json.dumps(message) + "\n" for message in messages))
