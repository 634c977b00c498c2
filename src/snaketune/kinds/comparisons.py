"""Pairs, row by row, the models that may be released with the one that a gate holds them against."""

from functools import partial
from pathlib import Path

from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.evaluation.compare import changes_for_gates
from snaketune.evaluation.table import ResultTable
from snaketune.system.files import RESULTS, write_json


class Comparisons(Kind):
    verb, target, local = "compare", "releases", True
    any_name = drawn = False

    def add(self, graph: Graph) -> None:
        for evaluation in graph.config.evals:
            for rival in graph.config.rivals(evaluation):
                wanted = f"comparisons/{evaluation}/{rival}"
                models = [
                    m
                    for name, r in graph.config.releases.items()
                    if wanted in stage_ids(graph.config, name)
                    for m in r.model
                ]
                graph.add("comparisons", f"{evaluation}/{rival}", [f"evals/{evaluation}/{m}" for m in (rival, *models)])

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        for need in stage.needs:
            keys.made(found, need, need, "predictions.jsonl")

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        return partial(_compare, [RESULTS / need for need in stage.needs])


KIND = Comparisons()


def stage_ids(config: Config, release: str) -> list[str]:
    """List the comparisons that a release's gates read."""
    return [f"comparisons/{gate.eval}/{gate.against}" for gate in config.releases[release].require if gate.against]


def _compare(folders: list[Path], out: Path) -> None:
    """Pair each result with the first, which is the rival's."""
    results = [ResultTable(folder) for folder in folders]
    write_json(out / "differences.json", {each.folder.name: changes_for_gates(each, results[0]) for each in results})
