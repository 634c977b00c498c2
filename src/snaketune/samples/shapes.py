"""Drawn pictures of one coloured shape each, with three questions about every picture."""

import csv
import random
from pathlib import Path

FOLDER = Path("data/shapes")
PICTURES, SIDE = 48, 128
COLOURS = {"red": "#d62828", "green": "#2a9d3f", "blue": "#1d5fd6", "yellow": "#f2c500"}
CORNERS = {"circle": 64, "square": 4, "triangle": 3}


def write(folder: Path = FOLDER, pictures: int = PICTURES, side: int = SIDE) -> None:
    from PIL import Image, ImageDraw

    (folder / "images").mkdir(parents=True)
    draw, rows = random.Random(0), []
    for number in range(pictures):
        colour, shape = list(COLOURS)[number % len(COLOURS)], list(CORNERS)[number % len(CORNERS)]
        circle = (draw.uniform(0.4, 0.6) * side, draw.uniform(0.4, 0.6) * side, draw.uniform(0.22, 0.36) * side)
        image = Image.new("RGB", (side, side), tuple(draw.randint(235, 255) for _ in range(3)))
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[shape], fill=COLOURS[colour])
        image.save(folder / (file := f"images/{number:03}.png"))
        guess = draw.choice([colour, draw.choice([other for other in COLOURS if other != colour])])
        rows += [
            (file, "What colour is the shape?", colour, "colour"),
            (file, "Which shape is it?", shape, "shape"),
            (file, f"Is the shape {guess}?", "yes" if guess == colour else "no", "check"),
        ]
    with (folder / "questions.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("image", "question", "answer", "kind"), *rows])
