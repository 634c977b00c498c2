"""A task that no single reply can solve: notes lead from box to box, and only the last box holds the code."""

import random
from typing import Any

COLOURS = ["red", "blue", "green", "black", "white", "pink", "gold", "grey", "brown", "orange"]
NOTES = [
    "Go to {on}, not {off}.",
    "Not {off}: go to {on}.",
    "{off} is wrong, and {on} is right.",
    "Try {on}; skip {off}.",
]


class Boxes:
    def reset(self, seed: int) -> dict[str, Any]:
        draw = random.Random(seed)
        path, code = draw.sample(COLOURS, draw.choice((2, 3))), draw.randrange(10, 100)
        wrong = (draw.choice([colour for colour in COLOURS if colour != on]) for on in path)
        notes = [draw.choice(NOTES).format(on=on, off=off) for on, off in zip(path, wrong, strict=True)]
        rules = {"role": "system", "content": "Follow the notes. Reply `open COLOUR`, and at the end `code NUMBER`."}
        return {
            "prompt": [rules, {"role": "user", "content": notes[0]}],
            "right": [*(f"open {colour}" for colour in path), f"code {code}"],
            "notes": [*notes[1:], f"The code is {code}."],
            "done": 0,
        }

    def step(self, episode: dict[str, Any], message: dict[str, Any]) -> str | None:
        if message["content"].strip() != episode["right"][episode["done"]]:
            return None
        episode["done"] += 1
        return episode["notes"][episode["done"] - 1] if episode["done"] < len(episode["right"]) else None

    def score(self, episode: dict[str, Any], reply: str) -> dict[str, float]:
        share = episode["done"] / len(episode["right"])
        return {"solved": float(share == 1), "progress": share}

    def expert(self, episode: dict[str, Any]) -> str:
        return episode["right"][episode["done"]]
