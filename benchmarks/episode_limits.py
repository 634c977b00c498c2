"""Measures that episodes' scores do not depend on the load, and that large ones cost no more than their size.

Each case is a whole eval in a process of its own, of an endpoint whose replies are written down here.
"""

import argparse
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

RIGHT, EPISODES, QUERY_SECONDS = 28, 64, 0.25
COUNTING = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c WHERE n < {}) SELECT min(n) FROM c"
LARGE = """
class Large:
    def __init__(self, size):
        self.size = size

    def reset(self, seed):
        return {"prompt": f"Read file {seed}."}

    def step(self, episode, message):
        return "line of text\\n" * (self.size // 13) if len(episode["messages"]) < 3 else None

    def score(self, episode, reply):
        return 1
"""
STAGES = """
import resource
from snaketune import workflow
from snaketune.build import runner

plan = workflow.plan()
for stage in plan.stale:
    if stage.kind_name in ("datasets", "baselines", "evals"):
        runner.run(plan.config, stage)
    if stage.kind_name == "datasets":
        import openai, snaketune.evaluation.run
        before = resource.getrusage(resource.RUSAGE_SELF)
after = resource.getrusage(resource.RUSAGE_SELF)
print(sum(after[:2]) - sum(before[:2]), (after.ru_maxrss - before.ru_maxrss) * 1024)
"""


class Replies(BaseHTTPRequestHandler):
    """Answers with whatever follows `Say: ` in the last message."""

    def do_POST(self) -> None:
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        message = {"role": "assistant", "content": messages[-1]["content"].partition("Say: ")[2] or "yes"}
        body = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        """Say nothing."""


@contextmanager
def workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config").mkdir()
        yield Path(folder)


def evaluate(folder: Path, model: Any, dataset: Any, spec: Any) -> tuple[float, int, Path]:
    """Return the CPU seconds and the added peak memory of the eval's own process, and the eval's result."""
    config = {"datasets": {"d": dataset}, "models": {"m": model}, "evals": {"e": {"data": "d"} | spec}}
    (folder / "config/config.yaml").write_text(json.dumps(config))
    run = subprocess.run([sys.executable, "-c", STAGES], cwd=folder, capture_output=True, text=True)
    if run.returncode:
        sys.exit(run.stderr[-2000:])
    seconds, memory = run.stdout.split()[-2:]
    return float(seconds), int(memory), folder / "results/evals/e/m"


def slow_query() -> str:
    with closing(sqlite3.connect(":memory:")) as connection:
        began = time.process_time()
        connection.execute(COUNTING.format(10**6)).fetchall()
    return COUNTING.format(round(10**6 * QUERY_SECONDS / (time.process_time() - began)))


def load(model: Any, options: argparse.Namespace) -> None:
    right_query = slow_query()
    replies = [right_query] * RIGHT + [right_query.replace("min(n)", "max(n)")] * (EPISODES - RIGHT)
    rows = [{"db_id": "one", "question": f"{n}. Say: {sql}", "query": "SELECT 1"} for n, sql in enumerate(replies)]
    dataset = {"source": "q.jsonl", "environment": "sql_agent", "options": {"databases": "db"}, "split": {"test": 1}}
    for loops, at_once in ((loops, at_once) for loops in options.loops for at_once in options.at_once):
        with workspace() as folder, ExitStack() as stack:
            (folder / "q.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            (folder / "db/one").mkdir(parents=True)
            with closing(sqlite3.connect(folder / "db/one/one.sqlite")) as connection:
                connection.execute("CREATE TABLE t (n)")
            for _ in range(loops):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
            spec = {"metrics": "environment.correct", "episodes_at_once": at_once}
            lines = (evaluate(folder, model, dataset, spec)[2] / "predictions.jsonl").read_text().splitlines()
            right = sum(json.loads(line)["scores"]["environment.correct"] == 1 for line in lines)
            print(f"{loops} busy loops, {at_once} at once: {right} of {RIGHT} right queries score 1", flush=True)


def results(model: Any, options: argparse.Namespace) -> None:
    for size in options.sizes:
        with workspace() as folder:
            (folder / "large.py").write_text(LARGE)
            dataset = {"environment": "large.py:Large", "options": {"size": size}, "episodes": {"train": 1, "test": 4}}
            report(f"results of {size:,} characters", *evaluate(folder, model, dataset, {"metrics": "environment"}))


def turns(model: Any, options: argparse.Namespace) -> None:
    for count in options.turns:
        with workspace() as folder:
            said = [(role, f"{n} " + "word " * 20) for n in range(count) for role in ("user", "assistant")]
            row = {"messages": [{"role": role, "content": text} for role, text in said]}
            (folder / "c.jsonl").write_text(json.dumps(row) + "\n")
            dataset, spec = {"source": "c.jsonl", "split": {"test": 1}}, {"metrics": "exact_match", "turns": "all"}
            report(f"{count:,} turns", *evaluate(folder, model, dataset, spec))


def report(case: str, seconds: float, memory: int, result: Path) -> None:
    ended = json.loads((result / "summary.json").read_text()).get("episodes", {}).get("ended", "")
    size = (result / "predictions.jsonl").stat().st_size
    print(f"{case}: {seconds:.2f} s, +{memory / 1e6:.0f} MB, {size / 1e6:.3f} MB of predictions {ended}", flush=True)


def main() -> None:
    cases = {"load": load, "results": results, "turns": turns}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--model", type=os.path.abspath, help="a model's folder, in place of the endpoint")
    parser.add_argument("--loops", nargs="+", type=int, default=[0, os.cpu_count()], help="busy loops beside the eval")
    parser.add_argument("--at-once", nargs="+", type=int, default=[1, 8, 64])
    parser.add_argument("--sizes", nargs="+", type=int, default=[350_000, 3_500_000, 5_000_000])
    parser.add_argument("--turns", nargs="+", type=int, default=[40, 400])
    options = parser.parse_args()
    with ThreadingHTTPServer(("127.0.0.1", 0), Replies) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = {"url": f"http://127.0.0.1:{server.server_port}/v1", "model": "written"}
        cases[options.case]({"base": options.model} if options.model else {"endpoint": endpoint}, options)


if __name__ == "__main__":
    main()
