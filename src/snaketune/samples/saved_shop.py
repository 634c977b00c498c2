"""The shop's questions as `prompt` and `completion`, in a folder written by `save_to_disk`."""

from pathlib import Path

from snaketune.data import splits
from snaketune.data.rows import read_rows
from snaketune.samples import shop
from snaketune.tasks.sql import database

FOLDER = Path("data/shop-prompts")


def write(folder: Path = FOLDER) -> None:
    import datasets

    schema = database.schema(database.locate(str(shop.FOLDER / "database"), "shop"))
    sides: dict[str, list[dict[str, str]]] = {"train": [], "test": []}
    for row in read_rows(shop.FOLDER / "questions.jsonl"):
        prompt = f"{schema}\n\nWrite one SQLite query. {row['question']}"
        side = splits.split_at(splits.point_of(row["meaning"], seed=0), test=0.2, validation=0)
        sides[side].append({"prompt": prompt, "completion": row["query"], "db_id": row["db_id"]})
    datasets.disable_progress_bars()
    datasets.DatasetDict({side: datasets.Dataset.from_list(rows) for side, rows in sides.items()}).save_to_disk(folder)
