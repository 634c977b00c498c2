"""List a dataset's suspect rows, worst first: likely wrong labels, one prompt with different replies, and high losses.

It prepares the dataset if that is stale. Losses need a current model that was trained on it.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snaketune import workflow
from snaketune.build.plan import Plan
from snaketune.cli.show import harmless
from snaketune.errors import UserError, nearest
from snaketune.models.resolved import ResolvedModel
from snaketune.terminal import count, say
from snaketune.workflow import early_stages
from snaketune.workspace import current, current_model

HEADINGS = {"label": "Likely wrong labels", "conflict": "One prompt with different replies", "loss": "Highest loss"}
WIDTH = 160


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset")
    shown = parser.add_mutually_exclusive_group()
    shown.add_argument("--json", action="store_true", help="print every suspect row, as one JSON list")
    shown.add_argument("--rows", "-n", type=int, default=10, help="how many to show of each kind (default: 10)")
    losses = parser.add_mutually_exclusive_group()
    losses.add_argument("--model", help="whose loss to take (default: the last current one that trains on the dataset)")
    losses.add_argument("--no-loss", action="store_true", help="load no model")
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> None:
    plan, name = workflow.plan(options.configfile), options.dataset
    if name not in plan.config.datasets:
        raise UserError(f"there is no dataset '{name}'. {nearest(name, plan.config.datasets)}")
    if options.rows < 1:
        raise UserError("give --rows 1 or more.")
    plan, errors = early_stages.build(options.configfile, plan, [f"datasets/{name}"])
    early_stages.raise_all(errors)
    folder, model = current(plan, f"datasets/{name}"), None if options.no_loss else _model(plan, name, options.model)
    from snaketune.audit.run import audit

    found = audit(folder, plan.config.datasets[plan.config.origin(name)].split.by == "row", model)
    if options.json:
        once = [entry for check, entries in found.items() for entry in entries if entry["checks"][0] == check]
        print(json.dumps(once, indent=2))
    else:
        print("\n".join(map(harmless, _in_words(found, options.rows))))


def _model(plan: Plan, dataset: str, named: str | None) -> ResolvedModel | None:
    config = plan.config
    if named:
        if config.is_reward_model(named):
            raise UserError(f"'{named}' is a reward model, which has no loss on a reply. Name another.")
        return current_model(plan, named)
    for name in reversed(config.models):
        is_trained_on_it = dataset in config.models[name].datasets and not config.is_reward_model(name)
        if is_trained_on_it and plan.verdicts[f"models/{name}"].current:
            return current_model(plan, name)
    say(f"no current model is trained on {dataset}, so no losses are listed. --model names another")
    return None


def _in_words(found: dict[str, list[dict[str, Any]]], shown: int) -> Iterator[str]:
    for check, entries in found.items():
        yield f"{HEADINGS[check]}: {count(len(entries), 'row') if entries else 'none'}"
        for entry in entries[:shown]:
            place = ":".join(str(part) for part in (entry["file"], entry["line"]) if part is not None)
            yield f"  {place} ({entry['split']}): {entry['reason']}"
            yield from (f"    {key + ':':7} {_shortened(entry[key])}" for key in ("prompt", "reply") if entry[key])
        if len(entries) > shown:
            yield f"  and {len(entries) - shown:,} more: see --rows or --json"


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= WIDTH else f"{text[: WIDTH // 2]} ... {text[5 - WIDTH // 2 :]}"
