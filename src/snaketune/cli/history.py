"""List the versions of a release that passed its gates: date, what changed, and scores."""

import argparse
import json
from pathlib import Path

from snaketune import config, tasks
from snaketune.cli.show import harmless
from snaketune.errors import UserError, nearest
from snaketune.evaluation import formatting
from snaketune.release.history import record
from snaketune.release.history.versions import Version
from snaketune.terminal import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("release", metavar="RELEASE")
    parser.add_argument("--json", action="store_true", help="a JSON list, oldest first")
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> None:
    releases = config.load(options.configfile or [config.DEFAULT_CONFIG], tasks.catalog())[0].releases
    if (name := options.release.rstrip("/").removeprefix("results/").removeprefix("releases/")) not in releases:
        raise UserError(f"there is no release '{name}'. {nearest(name, releases)}")
    found = record.every_version(name)
    if options.json:
        fields = ("date", "model", "changes", "scores")
        listed = [{"version": each.number} | {field: getattr(each, field) for field in fields} for each in found]
        print(json.dumps(listed, indent=2, ensure_ascii=False))
        return
    print(harmless(_table(found)) if found else f"No version of {name} has gone out.")
    if len(found) > 1:
        print("\nEach version's scores are on the test rows of its day.")
    if not releases[name].keeps_history:
        print("No gate has `against: previous`, so no history is kept, and `snaketune gc` forgets earlier versions.")


def _table(found: list[Version]) -> str:
    scored = list(
        dict.fromkeys((name, metric) for each in found for name in each.scores for metric in each.scores[name])
    )
    rows = [["Version", "Date (UTC)", "Model", *(f"{name}: {metric}" for name, metric in scored), "What changed"]]
    for each in found:
        values = (each.scores.get(name, {}).get(metric) for name, metric in scored)
        scores = ("" if value is None else formatting.shown(value) for value in values)
        changed = "; ".join(each.changes) or "the first version"
        rows.append([str(each.number), each.date[:16].replace("T", " "), each.model, *scores, changed])
    return table(rows)
