"""results/gates.json: what passed, for CI and for users' rules. It is small, so it is judged by making it again."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from snaketune.build import stamps
from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.config.releases import Release
from snaketune.kinds import releases
from snaketune.release import verdict
from snaketune.system.files import read_json, write_json


class Gates(Kind):
    target, version, suffix, local, wanted = "releases", None, ".json", True, True
    in_dvc = any_name = drawn = reported = False

    def add(self, graph: Graph) -> None:
        if names := graph.config.releases:
            graph.add("gates", "", [need for name in names for need in releases.results_for(graph.config, name)])

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        for need in stage.needs:
            keys.made(found, need, need)
        if all(stamps.is_in_place(keys, need) for need in stage.needs):
            with suppress(OSError):
                found.settings = _verdicts(keys.config.releases)

    def outdated(self, stage: Stage, identity: Identity, wanted: bool) -> str:
        with suppress(OSError, ValueError):
            return "" if read_json(stage.result) == identity.settings != {} else "scores or gates changed"
        return "not built yet"

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        return partial(_write, config.releases)

    def summary(self, stages: list[Stage]) -> list[str]:
        return verdict.terminal_lines(read_json(stages[0].result))


KIND = Gates()


def _verdicts(specs: dict[str, Release]) -> dict[str, Any]:
    return {name: verdict.judge(name, release).as_json() for name, release in specs.items()}


def _write(specs: dict[str, Release], out: Path) -> None:
    write_json(out, _verdicts(specs))
