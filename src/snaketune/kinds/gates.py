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
from snaketune.evaluation import best_model, gates
from snaketune.evaluation.results import shown
from snaketune.kinds import releases
from snaketune.release.gguf import verdicts
from snaketune.system.files import RESULTS, read_json, write_json
from snaketune.terminal import size, table


class Gates(Kind):
    target, version, suffix, local, wanted = "releases", None, ".json", True, True
    in_dvc = any_name = drawn = reported = False

    def add(self, graph: Graph) -> None:
        if names := graph.config.releases:
            graph.add("gates", "", [need for name in names for need in releases.results_for(graph.config, name)])

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        for need in stage.needs:
            keys.made(found, need, need)
        # A result that is about to return is not in its place yet.
        if not found.unknown and all(stamps.read(RESULTS / need) == keys.stamps(need) for need in stage.needs):
            with suppress(OSError):
                found.settings = _verdicts(keys.config.releases)

    def outdated(self, stage: Stage, identity: Identity, wanted: bool) -> str:
        with suppress(OSError, ValueError):
            return "" if read_json(stage.result) == identity.settings != {} else "scores or gates changed"
        return "not built yet"

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        return partial(_write, config.releases)

    def summary(self, stages: list[Stage]) -> list[str]:
        found = read_json(stages[0].result).items()
        files = [
            [
                name,
                kind,
                "released" if each["passed"] else "withheld",
                size(each["bytes"]),
                str(each["tokens_per_second"] or ""),
            ]
            + [", ".join(f"{gate['metric']} {shown(gate['value'])}" for gate in each["gates"] if "of" not in gate)]
            for name, release in found
            for kind, each in release.get("gguf", {}).items()
            if "bytes" in each
        ]
        checks = [[name, *check] for name, release in found for check in release["table"]]
        lines = ["", table([["Release", "Gate", "Value", "Must be", "Result"], *checks])] if checks else []
        lines += [f"releases/{name}: {each['best']['words']}" for name, each in found if "best" in each]
        if files:
            lines += ["", table([["Release", "GGUF", "Result", "Size", "Tokens/s", "Gated scores"], *files])]
        lines += [""] if lines else []
        return lines + [f"warning: releases/{name}: {warning}" for name, each in found for warning in each["warnings"]]


KIND = Gates()


def _verdicts(specs: dict[str, Release]) -> dict[str, Any]:
    found = {}
    for name, release in specs.items():
        findings, files, made = gates.findings(release), verdicts.judge_files(name, release), best_model.choose(release)
        figures, checks = [each.figures for each in findings], (each.check for each in findings)
        best = {"split": made.split, "values": made.values, "words": gates.choice_in_words(release)}
        found[name] = {
            "passed": all(each["passed"] for each in figures),
            "model": made.model,
            **({"best": best} if made.values else {}),
            "gates": figures,
            "table": [[*check[:3], "passed" if check.passed else "failed"] for check in checks],
            **({"gguf": {each.kind: verdicts.as_json(each) for each in files}} if files else {}),
            "warnings": [*gates.cautions(release), *verdicts.warnings(files)],
        }
    return found


def _write(specs: dict[str, Release], out: Path) -> None:
    write_json(out, _verdicts(specs))
