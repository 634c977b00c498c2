"""Conversations of a shop's support agent, who looks an order up before acting on it."""

import json
import random
from pathlib import Path
from typing import Any

FOLDER = Path("data/agent")
TASKS = 60
# What is asked, the order's state in which it can be done, and the tool that does it.
REQUESTS = [
    (["Cancel order {}.", "I no longer want order {}."], "open", "cancel_order"),
    (["I want my money back for order {}.", "Refund order {}, please."], "delivered", "refund_order"),
    (["Where is order {}?", "When will order {} arrive?"], "shipped", "track_parcel"),
]


def write(folder: Path = FOLDER) -> None:
    folder.mkdir(parents=True)
    runs = (_conversation(random.Random(task), task) for task in range(TASKS))
    (folder / "conversations.jsonl").write_text("".join(json.dumps(run) + "\n" for run in runs))


def _conversation(draw: random.Random, task: int) -> dict[str, Any]:
    wordings, needed, tool = draw.choice(REQUESTS)
    order, state = 100 + task, draw.choice([needed, needed, "lost"])

    def call(name: str, result: str) -> list[dict[str, Any]]:
        function = {"name": name, "arguments": {"id": order}}
        return [{"role": "assistant", "tool_calls": [{"function": function}]}, {"role": "tool", "content": result}]

    messages = [
        {"role": "system", "content": "You help a shop's customers."},
        {"role": "user", "content": draw.choice(wordings).format(order)},
        *call("find_order", state),
        *call(tool if state == needed else "call_staff", "done"),
        {"role": "assistant", "content": "That is done."},
    ]
    return {"task_id": task, "messages": messages}
