"""`log_completions`: a step's replies as a table, in the stage's log, in a Parquet file and in the trackers."""

import importlib
import json
from typing import Any

import pandas

from snaketune.training.context import RunContext
from snaketune.upstream import trl_parts

TAKE_TABLES = ("wandb", "trackio")


def write(run: RunContext, table: dict[str, list[Any]], rewards: list[str]) -> None:
    """Log a table with the columns `prompt`, `completion`, `advantage`, one for each of `rewards`, and any others."""
    args, step, table = run.args, run.state.global_step, trl_parts.without_secrets(table)
    trl_parts.print_completions(table, rewards, step, args.num_completions_to_print)
    frame = pandas.DataFrame({"step": step} | table)
    (folder := run.trainee.work / "completions").mkdir(exist_ok=True)
    nested = frame.select_dtypes(["object", "string"]).columns  # Parquet would give all messages the same keys
    as_json = {name: frame[name].map(lambda cell: json.dumps(cell, default=str)) for name in nested}
    frame.assign(**as_json).to_parquet(folder / f"completions_{step:05d}.parquet")
    if args.log_unique_prompts:
        frame = frame[~frame["prompt"].astype(str).duplicated()]
    for tracker in (importlib.import_module(name) for name in TAKE_TABLES if name in args.report_to):
        tracker.log({"completions": tracker.Table(dataframe=frame)})
