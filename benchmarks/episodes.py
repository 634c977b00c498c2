"""Times whole GRPO steps on episodes of four turns, against TRL's own tool loop with the same environment class.

The model must call tools: take the `warm` one of `learning.py --check sql_agent`. Both sides also get a reward that
differs for nearly every episode, so that neither can skip a group.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import workloads
from speed import figures

from snaketune.data.rows import read_rows
from snaketune.models import hardware
from snaketune.rollouts import episode_stats
from snaketune.tasks.sql import agent, database
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows

HERE = Path(__file__).resolve().parent
BATCH, TURNS, REPLY = 16, 4, 96
TRAIN = {"learning_rate": 1e-6, "num_generations": 8, "temperature": 0.7}


def compare(options: argparse.Namespace, folder: Path) -> None:
    rows = [
        {
            "prompt": [{"role": "system", "content": agent.INSTRUCTION}, {"role": "user", "content": row["question"]}],
            "database": str(database.locate(str(options.data / "spider/database"), row["db_id"])),
        }
        for row in list(read_rows(options.data / "spider/train.jsonl"))[::10]
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    dataset = {"source": "rows.jsonl", "environment": f"{HERE / 'sql_tools.py'}:SqlTools", "split": {"test": 0}}
    train = TRAIN | {"max_steps": options.steps, "per_device_train_batch_size": BATCH, "max_completion_length": REPLY}
    model = {"base": str(options.model), "method": "grpo", "data": "rows", "train": train, "max_turns": TURNS}
    model["rewards"] = ["environment", f"{HERE / 'reward.py'}:arbitrary"]
    config = workloads.enter(folder, {"datasets": {"rows": dataset}, "models": {"m": model}}).config
    schedule = Schedule(TokenRows(Path("results/tokens/m"), "train"), config.models["m"], config.seed)
    assert len(schedule.rows) == len(rows)

    def run_trl(batch: int, steps: int) -> tuple[float, float]:
        settings = TRAIN | {"bf16": "bf16" in str(hardware.detect()), "activation_checkpointing": False}
        settings |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": BATCH // batch}
        # Its `max_completion_length` covers the whole episode, and it counts the turns after the first.
        settings |= {"max_completion_length": 2048, "generation_kwargs": {"max_new_tokens": REPLY}}
        settings |= {"max_tool_calling_iterations": TURNS - 1, "shuffle_dataset": False}
        chosen = [rows[row] for step in range(steps) for row in schedule.rows_of(step)]
        job = {"base": str(options.model), "rows": chosen, "steps": steps, "settings": settings, "method": "grpo"}
        Path("job.json").write_text(json.dumps(job | {"tools": True}))
        return figures(Path("stock_trl.json"), workloads.peak_of(str(HERE / "stock_trl.py"), "job.json"))

    print(f"on {hardware.detect()}", flush=True)
    trials = {batch: run_trl(batch, 1)[0] for batch in options.trl} if len(options.trl) > 1 else {}
    for batch, seconds in trials.items():
        print(f"  TRL in batches of {batch}, the first step: {seconds:.1f} s", flush=True)
    best, ratios = min(options.trl, key=lambda batch: trials.get(batch, 0)), []
    result = Path("results/models/m/training.json")
    for _ in range(options.repeats):
        ours, theirs = figures(result, workloads.run_stage("models/m", "--force")), run_trl(best, options.steps)
        ratios.append(theirs[0] / ours[0])
        print("  snaketune {:.1f} s, {:.2f} GB; TRL {} {:.1f} s, {:.2f} GB".format(*ours, best, *theirs), flush=True)
    own, trl = json.loads(result.read_text()), json.loads(Path("stock_trl.json").read_text())
    print(f"  median {statistics.median(ratios):.2f}x; {own['tokens']:,} tokens / {own['tokens_computed']:,} computed")
    written = statistics.mean(own["curves"]["reply tokens"])
    print(f"  snaketune: {episode_stats.describe(own['episodes'])}; {written:.0f} tokens each")
    print(f"  TRL: {trl['calls']:.1f} tool calls an episode; {trl['reply_tokens']:.0f} tokens each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="holds spider")
    parser.add_argument("model", type=lambda path: Path(path).resolve(), help="a model's folder")
    parser.add_argument("--trl", nargs="+", type=int, default=[1, 2, 4], help="TRL's batch sizes")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory() as folder:
        compare(parser.parse_args(), Path(folder))


if __name__ == "__main__":
    main()
