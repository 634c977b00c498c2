"""Makes 5% of Banking77's training labels wrong, and counts those among the 10% of rows that `audit` ranks worst."""

import argparse
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WRONG, TOP = 0.05, 0.1
CONFIG = "datasets: {intents: {source: rows.jsonl, columns: {prompt: text, completion: category}, output: labels}}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds banking77/")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with (options.data / "banking77/train.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    labels, draw = sorted({row["category"] for row in rows}), random.Random(options.seed)
    right = {index + 1: rows[index]["category"] for index in draw.sample(range(len(rows)), round(WRONG * len(rows)))}
    for line, label in right.items():
        rows[line - 1]["category"] = draw.choice([each for each in labels if each != label])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        Path(folder, "audit.yaml").write_text(CONFIG)
        command = [sys.executable, "-m", "snaketune", "audit", "intents", "--json", "--configfile", "audit.yaml"]
        began = time.perf_counter()
        entries = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)
    print(f"{len(entries):,} of {len(rows):,} rows are listed, in {time.perf_counter() - began:.0f} s")
    for share in (WRONG, TOP):
        found = [each for each in entries[: int(share * len(rows))] if each["line"] in right]
        mended = sum(each.get("suggested") == right[each["line"]] for each in found)
        print(
            f"the top {share:.0%} hold {len(found)} of the {len(right)} wrong labels ({len(found) / len(right):.1%}); "
            f"{mended} of those have the original label suggested"
        )


if __name__ == "__main__":
    main()
