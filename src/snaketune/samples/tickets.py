"""Support tickets. A model first learns to route them, and is then topped up to find their order number."""

import json
import random
from pathlib import Path

FOLDER = Path("data/tickets")
PROBLEMS = {
    "billing": ["I was charged twice for order {}.", "The invoice for order {} is wrong."],
    "shipping": ["Order {} has not arrived.", "The parcel of order {} went to my old address."],
    "repairs": ["The lamp from order {} is broken.", "The kettle from order {} does not switch on."],
}


def write(folder: Path = FOLDER) -> None:
    folder.mkdir(parents=True)
    draw = random.Random(0)
    for name, count in (("routing", 160), ("supplement", 96)):
        rows = []
        for order in draw.sample(range(100, 1000), count):
            team = draw.choice(list(PROBLEMS))
            ticket = draw.choice(PROBLEMS[team]).format(order)
            asked, answer = ("Team", team) if name == "routing" else ("Order", str(order))
            rows.append({"prompt": f"{ticket}\n{asked}?", "completion": answer})
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
