"""Pins and downloads a Hub input, beside the driver, so that compute nodes may be offline."""

from functools import partial
from pathlib import Path

from snaketune.build.graph import Graph, Job, Kind, Stage, folder_name
from snaketune.build.keys import Identity
from snaketune.config import Config, lockfile
from snaketune.config.hub import HubRef, hub_model
from snaketune.hub import pins
from snaketune.terminal import say


class Fetch(Kind):
    verb, version, priority, local = "fetch", None, 3, True
    in_dvc = any_name = reported = drawn = False

    def outdated(self, stage: Stage, identity: Identity, wanted: bool) -> str:
        assert stage.ref
        if not (commit := lockfile.read("hub").get(stage.ref.pin)):
            return "its commit is not pinned yet"
        return "not downloaded yet" if wanted and not pins.downloaded(stage.ref, commit) else ""

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        assert stage.ref
        return partial(_download, stage.ref)


KIND = Fetch()


def add_stage(graph: Graph, ref: HubRef) -> str:
    """Add the stage that downloads a Hub model or dataset, and return its id."""
    plain = (ref.kind, ref.revision, ref.part, ref.subset) == ("model", "main", "", "")
    return graph.add("fetch", folder_name(ref.repo, None if plain else repr(ref)), [], ref=ref)


def of_base(graph: Graph, model: str) -> list[str]:
    """Add the stage that downloads a model's base, if that is on the Hub."""
    given = graph.config.base_of(model)
    ref = hub_model(given) or hub_model(pins.below(given) or "")
    return [add_stage(graph, ref)] if ref else []


def _download(ref: HubRef, _: Path) -> None:
    from snaketune.data.sources import hub

    say(f"getting {ref.repo} at commit {pins.commit_of(ref)[:8]}")
    if ref.kind == "model":
        pins.base_folder(f"{ref.repo}@{ref.revision}")
    else:
        hub.download(ref)
