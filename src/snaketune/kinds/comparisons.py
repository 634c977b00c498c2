"""Pairs, row by row, the models that may be released with the one that a gate holds them against."""

from functools import partial
from pathlib import Path

from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.evaluation import rivals
from snaketune.evaluation.compare import changes_for_gates
from snaketune.evaluation.table import ResultTable
from snaketune.system.files import RESULTS, write_json


class Comparisons(Kind):
    verb, target, local = "compare", "releases", True
    any_name = drawn = False

    def add(self, graph: Graph) -> None:
        releases = graph.config.releases
        for evaluation in graph.config.evals:
            for gate in (g for each in releases.values() for g in each.require if g.against and g.eval == evaluation):
                wanted = rivals.comparison_stage(gate)
                models = [m for name, r in releases.items() if wanted in stage_ids(graph.config, name) for m in r.model]
                needs = [rivals.scores_stage(gate), *(f"evals/{evaluation}/{model}" for model in models)]
                graph.add("comparisons", wanted.partition("/")[2], needs)

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        for need in stage.needs:
            keys.made(found, need, need, "predictions.jsonl")

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        return partial(_compare, [RESULTS / need for need in stage.needs])


KIND = Comparisons()


def stage_ids(config: Config, release: str) -> list[str]:
    """List the comparisons that a release's gates read."""
    return [rivals.comparison_stage(gate) for gate in config.releases[release].require if gate.against]


def _compare(folders: list[Path], out: Path) -> None:
    """Pair each result with the first, which is the rival's."""
    rival, *others = map(ResultTable, folders)
    paired = others if rivals.ABOUT in rival.summary else [rival, *others]  # `best` may choose a rival of the config
    write_json(out / "differences.json", {each.folder.name: changes_for_gates(each, rival) for each in paired})
