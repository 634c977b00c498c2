"""Which of a release's GGUF files pass its gates by themselves. It reads finished stages only, and imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from snaketune.config.releases import Gate, Release
from snaketune.evaluation import gates, results
from snaketune.system.files import RESULTS, read_json
from snaketune.terminal import size

FILE, FACTS = "model.gguf", "facts.json"
NOT_MADE = gates.Check("the model", "withheld", "released", False)


@dataclass(frozen=True)
class FileScores(gates.GateScores):
    result: Path

    def folder(self, evaluation: str) -> Path:
        return self.result / "evals" / evaluation

    def difference(self, gate: Gate) -> dict[str, Any] | None:
        return read_json(self.result / FACTS)["differences"][gate.eval][gate.against].get(gate.metric)


class FileVerdict(NamedTuple):
    kind: str
    name: str
    """Of the file, in the release."""
    result: Path
    facts: dict[str, Any]
    """Empty if the model failed a gate, so that no file was made."""
    findings: list[gates.GateFinding]

    @property
    def failed(self) -> list[str]:
        return [str(each.check) for each in self.findings if not each.check.passed]


def judge_files(name: str, release: Release) -> list[FileVerdict]:
    found = []
    for kind in release.gguf:
        result = RESULTS / "gguf" / name / kind
        if facts := read_json(result / FACTS):
            scores = FileScores(kind, result)
            findings = [finding for gate in release.require for finding in gates.of_gate(gate, scores)]
            if differ := facts["tokens_differ"]:
                check = gates.Check("its reading of prompts", f"not training's ({differ})", "the same", False)
                findings.append(gates.GateFinding(check, {"of": "tokens", "value": differ, "passed": False}))
        else:
            findings = [gates.GateFinding(NOT_MADE, {"of": "model", "passed": False})]
        found.append(FileVerdict(kind, f"{name}-{kind}.gguf", result, facts, findings))
    return found


def as_json(verdict: FileVerdict) -> dict[str, Any]:
    facts = {key: verdict.facts[key] for key in ("bytes", "tokens_per_second") if verdict.facts}
    figures = [finding.figures for finding in verdict.findings]
    return {"passed": not verdict.failed, "file": verdict.name, **facts, "gates": figures}


def warnings(verdicts: list[FileVerdict]) -> list[str]:
    return [f"{each.name} is withheld: {'; '.join(each.failed)}" for each in verdicts if each.facts and each.failed]


def refusals(name: str, release: Release) -> list[str]:
    """Return the run's error for each file that is withheld from a release that went out."""
    return [
        f"releases/{name} went out without {each.name}, which fails a gate:"
        + "".join(f"\n  {check}" for check in each.failed)
        + f"\nTake {each.kind} out of releases.{name}.gguf, or name a finer type."
        for each in judge_files(name, release)
        if each.facts and each.failed
    ]


def table(verdicts: list[FileVerdict]) -> list[list[str]]:
    """With its headings. Empty if no file was made."""
    rows, made = [], [each for each in verdicts if each.facts]
    for each in made:
        scores = {
            f"{folder.name}: {metric}": f"{results.shown(entry['value'])} ({results.interval(entry)})"
            for folder in sorted(each.result.glob("evals/*"))
            for metric, entry in read_json(folder / "metrics.json").items()
        }
        speed, result = each.facts["tokens_per_second"], "withheld" if each.failed else "released"
        rows.append(
            {"GGUF": each.kind, "Result": result, "Size": size(each.facts["bytes"]), "Tokens/s": str(speed or "")}
            | scores
        )
    return [list(rows[0]), *(list(row.values()) for row in rows)] if rows else []
