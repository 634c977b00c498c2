"""Pins and downloads the data of an eval's benchmarks, beside the driver, so that compute nodes may be offline."""

from functools import partial
from importlib.metadata import distributions

from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.config.evals import Eval
from snaketune.evaluation import benchmark_data
from snaketune.hub import pins


class Benchmarks(Kind):
    verb, version, priority, local = "download", None, 3, True
    in_dvc = any_name = reported = drawn = False

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        spec = keys.config.evals[stage.name]
        keys.options(found, ("evals", stage.name, "options"), spec.options, built_in=True)
        harness = next((each.version for each in distributions(name="lm_eval")), None)
        found.settings = spec.changed("benchmarks", "options") | {"harness": harness}

    def outdated(self, stage: Stage, identity: Identity, wanted: bool) -> str:
        names = identity.settings["benchmarks"]
        return "not downloaded yet" if wanted and not benchmark_data.fetched(names, identity.key) else ""

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        return partial(benchmark_data.fetch, stage.name, config.evals[stage.name], key)

    def packages(self, config: Config, stage: Stage) -> dict[str, str]:
        return {"lm_eval": f"evals.{stage.name}.benchmarks"}

    def preflight(self, config: Config, stage: Stage, may_write: bool) -> None:
        """Pin the data. DVC has no stage for this, and must know the keys of those that it has."""
        for ref in benchmark_data.first_pins(config.evals[stage.name].benchmarks):
            pins.commit_of(ref)


KIND = Benchmarks()


def add_stages(graph: Graph, evaluation: str) -> list[str]:
    """Add the stage that downloads an eval's benchmarks, if it has any."""
    return [graph.add("benchmarks", evaluation, [])] if graph.config.evals[evaluation].benchmarks else []


def moved_pins(keys: Keys, found: Identity, spec: Eval) -> None:
    """Add the commits of the tasks' data that have moved. The one that a task first read is no part of a key."""
    for ref, first in benchmark_data.first_pins(spec.benchmarks).items() if spec.benchmarks else ():
        if keys.commits.get(ref.pin) != first:
            keys.pin(found, ref)
