"""Before paying for a GPU: config errors, rows, tokens, steps, memory, and what will run and why.

It prepares datasets and tokens, which a run then reuses, and loads no weights.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from snaketune import workflow
from snaketune.config import Config
from snaketune.errors import UserError
from snaketune.stages.files import RESULTS, read_json
from snaketune.terminal import count, table
from snaketune.workflow import early, work

SAMPLED_STEPS = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")
    parser.add_argument("--gpu-gb", type=float, metavar="GB", help="estimate for a card of this size, not this machine")


def main(options: argparse.Namespace) -> None:
    from snaketune.data import prepare as datasets
    from snaketune.tokens import prepare as tokenized

    plan = workflow.plan(options.configfile)
    wanted = [stage.id for stage in plan.stages.values() if stage.kind in ("datasets", "tokens")]
    plan, errors = early.build(options.configfile, plan, wanted)
    for stage in (plan.stages[stage_id] for stage_id in wanted if not plan.verdicts[stage_id].reason):
        summary = read_json(stage.result / "summary.json")
        lines = datasets.describe(summary) if stage.kind == "datasets" else tokenized.describe(summary)
        try:
            lines += _training(plan.config, stage.name, options.gpu_gb) if stage.kind == "tokens" else []
        except UserError as error:
            errors[f"models/{stage.name}"] = str(error)
        print("\n  ".join([f"{'Dataset' if stage.kind == 'datasets' else 'Model'} {stage.name}", *lines]))
    for name, spec in plan.config.evals.items():
        try:
            if not plan.verdicts[f"datasets/{spec.data}"].reason:
                work.require_test_rows(plan.config, name)
        except UserError as error:
            errors[f"evals/{name}"] = str(error)
    rows = [[f"  {stage.id}", plan.verdicts[stage.id].reason] for stage in plan.stale]
    print(f"Will run\n{table(rows)}" if rows else "Nothing will run: every result is current.")
    for notice in plan.notices:
        print(f"notice: {notice}")
    early.raise_all(errors)


def _training(config: Config, name: str, card_gb: float | None) -> list[str]:
    import numpy as np
    import torch

    from snaketune.models import forward, hardware, loading
    from snaketune.tokens.order import Schedule
    from snaketune.tokens.store import TokenRows
    from snaketune.training import memory, settings

    spec, folder = config.models[name], RESULTS / "tokens" / name
    device = hardware.detect(spec.setting("bf16"), spec.setting("fp16"))
    if card_gb:
        dtype = torch.bfloat16 if spec.setting("bf16") or spec.setting("fp16") else torch.float32
        device = replace(device, device=torch.device("cuda"), dtype=dtype, name="a card", memory=int(card_gb * 1e9))
    schedule = Schedule(TokenRows(folder, "train"), spec, config.seed_of(name))
    base = loading.base_weights(config, name, download=False).folder
    estimate = memory.estimate(config, name, base, int(schedule.rows.lengths.max()), device)
    with tempfile.TemporaryDirectory() as scratch:
        settings.for_trl(config, name, Path(scratch), len(TokenRows(folder, "test")), use_cpu=True, fp16=False)
    first = min(schedule.steps, schedule.steps_per_epoch)
    steps = [schedule.sequences_of(step) for step in np.unique(np.linspace(0, first - 1, SAMPLED_STEPS).astype(int))]
    size = estimate.padded_rows or estimate.tokens_per_pass
    computed = sum(n for step in steps for _, n in forward.passes(step, not estimate.padded_rows, size))
    ratio = sum(len(sequence.ids) for step in steps for sequence in step) / computed
    epochs = schedule.steps / schedule.steps_per_epoch
    return [
        f"{count(schedule.steps, 'step')} of {count(spec.rows_per_step, 'row')} ({epochs:.2f} epochs); "
        f"tokens / tokens_computed about {ratio:.2f}x",
        f"memory on {device}: {estimate}{', with activation checkpointing' if estimate.checkpointing else ''}",
        *([] if estimate.fits else [f"warning: that does not fit. {estimate.remedies()}"]),
    ]
