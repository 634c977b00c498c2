"""results/report.html. It is one file, so it carries its own key."""

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from snaketune.build import graph
from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import RESULTS, write_text

if TYPE_CHECKING:
    from snaketune.report.page import Contents

GATES_VERSION = 2
"""Raise it when the same scores may get another verdict, so that the page is made again."""


class Report(Kind):
    version, suffix, local, listed = None, ".html", True, True
    any_name = drawn = False

    def add(self, graph: Graph) -> None:
        graph.add("report", "", [stage.id for stage in graph.stages.values() if stage.kind.reported])

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        releases = keys.config.releases
        found.settings = {name: each.changed("model", "best", "require", "hub") for name, each in releases.items()}
        found.settings |= {"": GATES_VERSION} if releases else {}
        for need in stage.needs:
            keys.made(found, need, need)

    def outdated(self, stage: Stage, identity: Identity, wanted: bool) -> str:
        if not stage.result.exists():
            return "not built yet"
        return "results changed" if identity.unknown or _key_in(stage) != identity.key else ""

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        return partial(_write, _contents(config), key)


KIND = Report()


def _key_in(stage: Stage) -> str | None:
    page = stage.result.read_bytes() if stage.result.is_file() else b""
    found = re.search(rb'name="snaketune-key" content="(\w+)"', page[:1000])
    return found[1].decode() if found and page.rstrip().endswith(b"</html>") else None


def _contents(config: Config) -> "Contents":
    from snaketune.report.page import Contents

    stages = graph.build(config)
    return Contents(
        stages=list(stages.values()),
        datasets={name: RESULTS / "datasets" / name for name in config.datasets},
        models={name: ResolvedModel.from_config(config, name) for name, model in config.models.items() if model.data},
        evals={name: [stages[f"evals/{name}/{model}"] for model in config.models_of(name)] for name in config.evals},
        cascades={name: stages.get(f"cascades/{name}") for name in config.evals},
        releases=config.releases,
    )


def _write(shown: "Contents", key: str, out: Path) -> None:
    from snaketune.report import page

    write_text(out, page.render(shown, key))
