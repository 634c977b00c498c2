"""Before paying for a GPU: config errors, rows, tokens, steps, memory, and what will run and why.

It prepares datasets and tokens, which a run then reuses, and loads no weights.
"""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from snaketune import workflow
from snaketune.config import Config
from snaketune.config.models import Model
from snaketune.errors import UserError
from snaketune.stages.files import RESULTS, read_json
from snaketune.terminal import count, table
from snaketune.workflow import early, preflight, work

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
    config = plan.config

    @contextmanager
    def noted(stage: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            errors[stage] = str(error)

    for name in (name for name in config.datasets if plan.verdicts[f"datasets/{name}"].current):
        summary = read_json(RESULTS / "datasets" / name / "summary.json")
        print("\n  ".join([f"Dataset {name}", *datasets.describe(summary)]))
    for name, model in config.models.items():
        if not model.data:
            print(f"Model {name}\n  has no `data`, so it is not trained, only evaluated")
        elif plan.verdicts[config.tokens_of(name)].current:
            lines = tokenized.describe(read_json(RESULTS / config.tokens_of(name) / "summary.json"))
            with noted(f"models/{name}"):
                lines += _training(config, name, options.gpu_gb)
            print("\n  ".join([f"Model {name}", *lines]))
    for name, spec in config.evals.items():
        with noted(f"evals/{name}"):
            if spec.data and plan.verdicts[f"datasets/{spec.data}"].current:
                work.require_test_rows(config, name)
    with noted("before training"):
        preflight.require(config, plan.stale, write_access=False)
    rows = [[f"  {stage.id}", plan.verdicts[stage.id].reason] for stage in plan.stale]
    print(f"Will run\n{table(rows)}" if rows else "Nothing will run: every result is current.")
    for stage in plan.withheld:
        print(f"warning: {stage.id} is withheld: {'; '.join(plan.verdicts[stage.id].withheld)}")
    for notice in plan.notices:
        print(f"notice: {notice}")
    early.raise_all(errors)


def _training(config: Config, name: str, card_gb: float | None) -> list[str]:
    import numpy as np
    import torch

    from snaketune.models import forward, hardware
    from snaketune.tokens.order import Schedule
    from snaketune.tokens.store import TokenRows
    from snaketune.training import memory, settings, summaries

    spec, folder = config.models[name], RESULTS / config.tokens_of(name)
    device = hardware.detect(spec.setting("bf16"), spec.setting("fp16"))
    if card_gb:
        dtype = torch.bfloat16 if spec.setting("bf16") or spec.setting("fp16") else torch.float32
        device = replace(device, device=torch.device("cuda"), dtype=dtype, name="a card", memory=int(card_gb * 1e9))
    schedule = Schedule(TokenRows(folder, "train"), spec, config.seed_of(name))
    estimate = memory.of_run(config, name, schedule.rows, device)
    with tempfile.TemporaryDirectory() as scratch:
        settings.for_trl(config, name, Path(scratch), len(TokenRows(folder, "test")), use_cpu=True, fp16=False)
    first = min(schedule.steps, schedule.steps_per_epoch)
    steps = [_units(spec, schedule, step) for step in np.unique(np.linspace(0, first - 1, SAMPLED_STEPS).astype(int))]
    size = estimate.padded_rows or estimate.tokens_per_pass
    cutting = not estimate.padded_rows, size, forward.rules_for(estimate.shape.config)
    computed = sum(n for step in steps for _, n in forward.passes_of_units(step, *cutting))
    ratio = sum(len(sequence.ids) for step in steps for unit in step for sequence in unit) / computed
    epochs = schedule.steps / schedule.steps_per_epoch
    return [
        f"{count(schedule.steps, 'step')} of {summaries.step_size(spec)} ({epochs:.2f} epochs); "
        f"tokens / tokens_computed about {ratio:.2f}x{', or more with shorter replies' * (spec.method == 'grpo')}",
        f"memory on {device}: {estimate}{', with activation checkpointing' if estimate.checkpointing else ''}",
        *([] if estimate.fits else [f"warning: that does not fit. {estimate.remedies()}"]),
        *([f"warning: {problem}"] if spec.resources.gpu and (problem := hardware.unusable_card()) else []),
    ]


def _units(model: Model, schedule: Any, step: int) -> list[list[Any]]:
    """What a step would hold. GRPO's replies are taken to be as long as they may be, and to share nothing."""
    from snaketune.tokens.store import Tokens

    rows = [schedule.rows[row] for row in schedule.rows_of(step)]
    if model.method == "grpo":
        replies = [
            [number] * model.setting("max_completion_length") for number in range(model.setting("num_generations"))
        ]
        return [[Tokens.joined(prompt.ids.tolist(), reply)] for (prompt,) in rows for reply in replies]
    return rows if model.method in ("dpo", "reward") else [[sequence] for row in rows for sequence in row]
