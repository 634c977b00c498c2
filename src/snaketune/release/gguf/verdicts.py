"""Judges each of a release's GGUF files by the release's gates. It reads finished stages only, and imports no torch."""

from pathlib import Path
from typing import Any, NamedTuple

from snaketune.config.releases import Release
from snaketune.evaluation import formatting
from snaketune.evaluation.gates import Check, check_gate
from snaketune.evaluation.table import ResultTable
from snaketune.system.files import RESULTS, read_json
from snaketune.terminal import size

FILE, FACTS = "model.gguf", "facts.json"
HEADINGS = ("GGUF", "Result", "Size", "Tokens/s")


class FileVerdict(NamedTuple):
    kind: str
    name: str
    """Of the file, in the release."""
    result: Path
    facts: dict[str, Any]
    """Empty if the model failed a gate, so that no file was made."""
    checks: list[Check]

    @property
    def failed(self) -> list[str]:
        return [str(check) for check in self.checks if not check.passed]

    @property
    def is_withheld(self) -> bool:
        """Whether it was made, and failed a gate by itself."""
        return bool(self.facts and self.failed)

    def as_json(self) -> dict[str, Any]:
        facts = {key: self.facts[key] for key in ("bytes", "tokens_per_second") if self.facts}
        return {"passed": not self.failed, "file": self.name, **facts, "gates": [c.as_json() for c in self.checks]}


def judge_files(name: str, release: Release) -> list[FileVerdict]:
    """Return a verdict for each type in the release's `gguf`."""
    found = []
    for kind in release.gguf:
        result = RESULTS / "gguf" / name / kind
        facts = read_json(result / FACTS)
        found.append(FileVerdict(kind, f"{name}-{kind}.gguf", result, facts, _checks(release, result, facts)))
    return found


def _checks(release: Release, result: Path, facts: dict[str, Any]) -> list[Check]:
    if not facts:
        return [Check("the model", "withheld", "released", False, {"of": "model"})]
    found = []
    for gate in release.require:
        against_rival = facts["differences"][gate.eval][gate.against] if gate.against else {}
        found += check_gate(gate, ResultTable(result / "evals" / gate.eval), against_rival)
    if differ := facts["tokens_differ"]:
        figures = {"of": "tokens", "value": differ}
        found.append(Check("its reading of prompts", f"not training's ({differ})", "the same", False, figures))
    return found


def refusals(name: str, release: Release) -> list[str]:
    """Return the run's error for each file that is withheld from a release that went out."""
    return [
        f"releases/{name} went out without {each.name}, which fails a gate:"
        + "".join(f"\n  {check}" for check in each.failed)
        + f"\nTake {each.kind} out of releases.{name}.gguf, or name a finer type."
        for each in judge_files(name, release)
        if each.is_withheld
    ]


def as_row(kind: str, verdict: dict[str, Any]) -> list[str]:
    """Return a file's cells under `HEADINGS`, from its verdict as gates.json has it."""
    result = "released" if verdict["passed"] else "withheld"
    return [kind, result, size(verdict["bytes"]), str(verdict["tokens_per_second"] or "")]


def table(verdicts: list[FileVerdict]) -> list[list[str]]:
    """Return headings, and a row for each file with all its scores. Empty if no file was made."""
    rows, scores = [], {}
    for each in (each for each in verdicts if each.facts):
        scores = {
            f"{folder.name}: {metric}": f"{formatting.shown(entry['value'])} ({formatting.interval(entry)})"
            for folder in sorted(each.result.glob("evals/*"))
            for metric, entry in ResultTable(folder).metrics.items()
        }
        rows.append([*as_row(each.kind, each.as_json()), *scores.values()])
    return [[*HEADINGS, *scores], *rows] if rows else []
