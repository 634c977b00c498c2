"""Sends a release to the Hub. It goes last, so that a Hub that is down holds up nothing else."""

from functools import partial

from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.config.releases import Hub
from snaketune.system.files import RESULTS, read_json


class Pushes(Kind):
    verb, target, priority, local, gated = "push", "releases", 0, True, True
    in_dvc = any_name = reported = False  # the Hub may hold something else by now

    def add(self, graph: Graph) -> None:
        for name, release in graph.config.releases.items():
            if release.hub:
                graph.add("pushes", name, [f"releases/{name}"])

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        found.settings = keys.config.releases[stage.name].changed("hub")
        keys.made(found, "the release", f"releases/{stage.name}")

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        from snaketune.release import push

        return partial(push.push, stage.name, _target(config, stage), RESULTS / "releases" / stage.name)

    def preflight(self, config: Config, stage: Stage, may_write: bool) -> None:
        if may_write:
            from snaketune.release import push

            push.require_access(stage.name, _target(config, stage))

    def summary(self, stages: list[Stage]) -> list[str]:
        pushed = (read_json(stage.result / "push.json") for stage in stages)
        return [f"{'Hub:':10}{each['repo']}, tag {each['tag']}" for each in pushed]


KIND = Pushes()


def _target(config: Config, stage: Stage) -> Hub:
    hub = config.releases[stage.name].hub
    assert hub
    return hub
