"""Records each version of a release that has `against: previous`, once it has gone out.

The history is the one result that no config can make again. So it has no key, and is never displaced: it only grows.
"""

from functools import partial
from pathlib import Path

from snaketune.build import stamps
from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.evaluation import gates
from snaketune.kinds import releases
from snaketune.release.history import record


class History(Kind):
    verb, target, version, local = "record", "releases", None, True
    any_name = drawn = reported = False

    def add(self, graph: Graph) -> None:
        for name, release in graph.config.releases.items():
            if release.keeps_history:
                graph.add("history", name, [f"releases/{name}"])

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        (export,) = stage.needs
        if not _is_withheld(keys, stage.name) and not stamps.is_in_place(keys, export):
            found.unknown.append(export)

    def outdated(self, stage: Stage, identity: Identity, wanted: bool) -> str:
        if identity.unknown:
            return f"only if {identity.unknown[0]} goes out"
        return "" if record.is_up_to_date(stage.name) else "the last version is not on record"

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        return partial(_record, stage.name)


KIND = History()


def _is_withheld(keys: Keys, name: str) -> bool:
    is_judged = all(stamps.is_in_place(keys, need) for need in releases.results_for(keys.config, name))
    return is_judged and bool(gates.failed(keys.config.releases[name]))


def _record(name: str, _: Path) -> None:
    record.update(name)
