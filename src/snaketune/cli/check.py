"""Before paying for a GPU: config errors, rows, tokens, steps, memory, and what will run and why.

It prepares datasets and tokens, which a run then reuses, and loads no weights.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from snaketune import workflow
from snaketune.build import preflight
from snaketune.build.plan import Plan
from snaketune.data.splits import drawn_validation
from snaketune.errors import UserError
from snaketune.evaluation import row_selection
from snaketune.kinds import baselines, validation_rows
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import RESULTS, read_json
from snaketune.terminal import count, table
from snaketune.workflow import early_stages

BUSY_ENOUGH = 0.75
SAMPLED_STEPS = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")
    parser.add_argument("--gpu-gb", type=float, metavar="GB", help="estimate for a GPU of this size, not this machine")
    parser.add_argument("--json", action="store_true", help="print the same as one JSON object, for a program")


def main(options: argparse.Namespace) -> None:
    try:
        plan = workflow.plan(options.configfile)
    except UserError as error:
        if options.json:
            print(json.dumps({"errors": {"config": str(error)}}, indent=2))
        raise
    plan, errors = early_stages.build(options.configfile, plan, early_stages.stages(plan))
    found = _findings(plan, options.gpu_gb, errors)
    print(json.dumps(found, indent=2) if options.json else "\n".join(_in_words(found)))
    early_stages.raise_all(errors)


def _findings(plan: Plan, gpu_gb: float | None, errors: dict[str, str]) -> dict[str, Any]:
    """Gather all that the command prints. Further faults that this finds are added to `errors`."""
    from snaketune.data import prepare
    from snaketune.tokens import prepare as tokenized

    @contextmanager
    def noted(stage: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            errors[stage] = str(error)

    config, datasets, models = plan.config, {}, dict[str, Any]()
    for name in (name for name in config.datasets if plan.verdicts[f"datasets/{name}"].current):
        summary = read_json(RESULTS / "datasets" / name / "summary.json")
        datasets[name] = {"summary": summary, "lines": prepare.describe(summary)}
    for name, model in config.models.items():
        if not model.data:
            words = "is an endpoint" if model.endpoint else "has no `data`, so it is not trained, only evaluated"
            models[name] = {"lines": [words]}
        elif not plan.verdicts[config.tokens_of(name)].current:
            if any(
                config.datasets[data].generate
                for each in config.ancestry(name)
                for data in config.models[each].datasets
            ):
                models[name] = {"lines": ["its rows wait for a dataset that is still to be generated"]}
        else:
            summary = read_json(RESULTS / config.tokens_of(name) / "summary.json")
            models[name] = {"tokens": summary, "lines": tokenized.describe(summary)}
            with noted(f"models/{name}"):
                figures, lines = _held_out_and_trained(plan, name, gpu_gb)
                models[name] |= figures | {"lines": models[name]["lines"] + lines}
    for name, spec in config.evals.items():
        with noted(f"evals/{name}"):
            if spec.data in datasets:
                row_selection.for_run(baselines.setup(config, name, config.models_of(name)[0]))
    calls: dict[str, dict[str, Any]] = {}
    with noted("counting calls"):
        calls = {} if errors else _calls(plan)
    for name, each in calls.items():
        models[name]["lines"].append(_calls_in_words(each))
    with noted("before training"):
        preflight.require(config, plan.stale, write_access=False)
    return {
        "plan": {stage.id: plan.verdicts[stage.id].reason for stage in plan.stale},
        "withheld": {stage.id: plan.verdicts[stage.id].withheld for stage in plan.withheld},
        "datasets": datasets,
        "models": models,
        "calls": calls,
        "notices": plan.notices,
        "errors": errors,
    }


def _calls(plan: Plan) -> dict[str, dict[str, Any]]:
    """Count each endpoint's calls: those that are `certain`, and how many there are `at_most`, if that is known."""
    built = {stage for stage, verdict in plan.verdicts.items() if verdict.current}
    working = [stage for stage in plan.stale if not plan.verdicts[stage.id].kept]
    asked, found = [each for stage in working for each in stage.kind.calls(plan.config, stage, built)], {}
    for name in filter(plan.config.is_endpoint, plan.config.models):
        certain = len({request for each in asked if each.model == name for request in each.certain})
        more = [each.possible for each in asked if each.model == name]
        found[name] = {"certain": certain, "at_most": None if None in more else certain + sum(filter(None, more))}
    return found


def _calls_in_words(calls: dict[str, Any]) -> str:
    certain, most = calls["certain"], calls["at_most"]
    if most is None:
        return f"{count(certain, 'call')} to come, and more that depend on rows still to be generated"
    more = f", and up to {most - certain:,} more as a judge, less those in the cache" if most > certain else ""
    return f"{count(certain, 'call')} to come{more}"


def _in_words(found: dict[str, Any]) -> Iterator[str]:
    for noun, entries in (("Dataset", found["datasets"]), ("Model", found["models"])):
        yield from ("\n  ".join([f"{noun} {name}", *entry["lines"]]) for name, entry in entries.items())
    rows = [[f"  {stage}", reason] for stage, reason in found["plan"].items()]
    yield f"Will run\n{table(rows)}" if rows else "Nothing will run: every result is current."
    yield from (f"warning: {stage} is withheld: {'; '.join(gates)}" for stage, gates in found["withheld"].items())
    yield from (f"notice: {notice}" for notice in found["notices"])


def _held_out_and_trained(plan: Plan, name: str, gpu_gb: float | None) -> tuple[dict[str, Any], list[str]]:
    """Describe a model's run, without the rows that it will hold out to be chosen by, or that it did."""
    model, hold_out = ResolvedModel.from_config(plan.config, name), validation_rows.hold_out(plan.config, name)
    if plan.verdicts[f"models/{name}"].current:
        inputs = drawn_validation.held_out_by(model.folder)
    else:
        inputs = hold_out.inputs() if all(plan.verdicts[need].current for need in hold_out.needs) else set()
    with hold_out.applied(model, inputs) as (model, rows):
        figures, lines = _training(model, gpu_gb, plan.verdicts[f"models/{name}"].current)
    if rows:
        lines.insert(0, f"{count(rows, 'row')} of those held out to choose by, for want of validation rows")
    return figures, lines


def _training(model: ResolvedModel, gpu_gb: float | None, is_trained: bool) -> tuple[dict[str, Any], list[str]]:
    """Estimate a model's settings, steps, shared tokens and memory. Return the figures, and the same in words."""
    import numpy as np
    import torch

    from snaketune.compute import batching
    from snaketune.models import hardware
    from snaketune.tokens.order import Schedule
    from snaketune.tokens.store import TokenRows, held_out
    from snaketune.training import defaults, memory, passes, settings, summaries
    from snaketune.training.method import method_class

    is_trial = model.spec.tries_rates and not is_trained
    chosen = read_json(model.folder / "training.json").get("chosen", {}) if is_trained else defaults.choose(model)
    model = replace(defaults.with_chosen(model, chosen), is_trial=is_trial)
    spec, folder, method = model.spec, model.tokens, method_class(model.spec)
    device = hardware.detect(spec.setting("bf16"), spec.setting("fp16"))
    if gpu_gb:
        dtype = torch.bfloat16 if spec.setting("bf16") or spec.setting("fp16") else torch.float32
        device = replace(device, device=torch.device("cuda"), dtype=dtype, name="a GPU", memory=int(gpu_gb * 1e9))
    schedule = Schedule(TokenRows(folder, "train"), spec, model.seed)
    estimate = memory.estimate_run(model, schedule.rows, device)
    with tempfile.TemporaryDirectory() as scratch:
        decided = {"max_steps": schedule.steps, "use_cpu": True, "fp16": False}
        settings.training_args(model, Path(scratch), len(held_out(folder)), **decided)
    first = min(schedule.steps, schedule.steps_per_epoch)
    sampled = np.unique(np.linspace(0, first - 1, SAMPLED_STEPS).astype(int))
    steps = [method.expected_units(spec, schedule.rows, schedule.rows_of(step)) for step in sampled]
    size = estimate.padded_rows or estimate.tokens_per_pass
    cutting = not estimate.padded_rows, size, batching.rules_for(estimate.shape.config)
    computed = sum(n for step in steps for _, n in batching.passes_of_units(step, *cutting))
    ratio = sum(len(sequence.ids) for step in steps for unit in step for sequence in unit) / computed
    epochs = schedule.steps / schedule.steps_per_epoch
    figures: dict[str, Any] = {
        "chosen": chosen,
        "steps": schedule.steps,
        "epochs": epochs,
        "memory_bytes": int(estimate.total),
        "fits": bool(estimate.fits),
    }
    lines = [
        *filter(None, [summaries.chosen_in_words(chosen, is_trial)]),
        f"{count(schedule.steps, 'step')} of {method.step_in_words(spec)} ({epochs:.2f} epochs); "
        f"tokens / tokens_computed about {ratio:.2f}x{', or more with shorter replies' * method.has_rewards}",
        f"memory on {device}: {estimate}{', with activation checkpointing' if estimate.checkpointing else ''}",
    ]
    if (ranks := spec.resources.processes) > 1:
        cutters = [passes.Cutter(step, not estimate.padded_rows, cutting[2]) for step in steps]
        figures["busy"] = busy = float(np.mean([cutter.busy(ranks, size) for cutter in cutters]))
        lines.append(f"{estimate.layout(spec.resources)}; each is busy for about {busy:.0%} of a step")
        if busy < BUSY_ENOUGH:
            lines.append(
                f"warning: a step of {method.step_in_words(spec)} has too few rows for {ranks} processes. Raise "
                "`train.per_device_train_batch_size`, which is the whole step's, or use fewer GPUs."
            )
    if not estimate.fits:
        lines.append(f"warning: that does not fit. {estimate.remedies()}")
    if spec.resources.gpu and (problem := hardware.unusable_gpu()):
        lines.append(f"warning: {problem}")
    return figures, lines
