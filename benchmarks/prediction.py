"""Peak memory of `snaketune predict` with a tiny random model as the rows grow, and what a kill repeats."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
import tiny  # noqa: E402

COMMAND = ("-m", "snaketune", "predict", "m", "rows.csv", "--out", "out.csv", "--max-new-tokens", "4")


def replies_made() -> int:
    return sum(file.read_bytes().count(b"\n") for file in Path(".snaketune/replies").glob("*/*.lines"))


def measure(rows: int, kill: bool) -> dict[str, float]:
    workloads.enter(Path(tempfile.mkdtemp()), {"models": {"m": {"base": str(BASE)}}})
    Path("rows.csv").write_text("id,prompt\n" + "".join(f"{n},red {n}\n" for n in range(rows)))
    began, before = time.perf_counter(), 0
    if kill:
        process = subprocess.Popen([sys.executable, *COMMAND], stderr=subprocess.DEVNULL)
        while replies_made() < rows // 10 and process.poll() is None:
            time.sleep(1)
        process.kill()
        process.wait()
        before = replies_made()
    peak = workloads.peak_of(*COMMAND)
    with Path("out.csv").open(newline="") as file:
        in_order = [row["id"] for row in csv.DictReader(file)] == list(map(str, range(rows)))
    figures = {"peak_mb": round(peak / 1e6), "seconds": round(time.perf_counter() - began)}
    return {"rows": rows, "in_order": in_order, "before_the_kill": before, "replies_made": replies_made()} | figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    sizes = parser.parse_args().rows
    BASE = tiny.save(Path(tempfile.mkdtemp()))
    for size in sizes:
        print(json.dumps(measure(size, kill=size == sizes[-1])), flush=True)
