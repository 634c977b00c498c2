"""Customers' messages, each with the channel that it came by and the team that should get it."""

import csv
import random
from itertools import product
from pathlib import Path

FOLDER = Path("data/inbox")
THINGS = ("lamp", "kettle", "desk", "radio", "toaster", "mirror", "heater", "clock")
MESSAGES = {
    "billing": ["I was charged twice for the {}.", "The invoice for my {} is wrong.", "Why did the {} cost so much?"],
    "delivery": ["My {} has not arrived.", "Where is the parcel with my {}?", "The {} went to my old address."],
    "repairs": ["The {} is broken.", "My {} stopped working today.", "Can you mend a crack in the {}?"],
    "returns": ["I want to send the {} back.", "Can I swap the {} for another?", "I no longer need the {}."],
}
CHANNELS = {"email": ["Dear team, {}", "Hello. {} Kind regards"], "chat": ["{}", "hi {} thx"]}


def write(folder: Path = FOLDER) -> None:
    folder.mkdir(parents=True)
    rows = [
        (frame.format(message.format(thing)), channel, team)
        for team, channel, thing in product(MESSAGES, CHANNELS, THINGS)
        for message, frame in product(MESSAGES[team], CHANNELS[channel])
    ]
    random.Random(0).shuffle(rows)
    with (folder / "messages.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "channel", "team"), *rows])
