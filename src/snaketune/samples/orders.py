"""Orders in a customer's words, each with its fields as a JSON object, and the schema of those."""

import json
import random
from pathlib import Path
from typing import Any

from snaketune.samples.inbox import THINGS
from snaketune.system.files import write_json

FOLDER = Path("data/orders")
CITIES = ("Oslo", "Lima", "Cairo", "Perth", "Turin", "Quito", "Osaka", "Leeds")
WORDINGS = {
    "email": ["Please send {quantity} of the {item}{to}.", "I would like the {item}, {quantity} in all{to}."],
    "chat": ["{quantity} x {item}{to}", "need {item}, {quantity} pcs{to}"],
}
SCHEMA = {
    "type": "object",
    "properties": {
        "item": {"enum": THINGS},
        "quantity": {"type": "integer", "minimum": 1, "maximum": 99},
        "city": {"type": ["string", "null"], "maxLength": 40},
    },
    "required": ["item", "quantity", "city"],
    "additionalProperties": False,
}


def write(folder: Path = FOLDER) -> None:
    write_json(folder / "order.schema.json", SCHEMA)
    draw, rows = random.Random(0), dict[str, Any]()
    while len(rows) < 320:
        city, channel = draw.choice(CITIES) if draw.random() < 0.7 else None, draw.choice(list(WORDINGS))
        order = {"quantity": draw.randint(1, 20), "item": draw.choice(THINGS), "city": city}
        text = draw.choice(WORDINGS[channel]).format(**order, to=f" to {city}" if city else "")
        rows[text] = {"text": text, "channel": channel, "order": order}
    (folder / "orders.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows.values()))
