"""The verdict on a release and its GGUF files, as gates.json, the terminal, the model card and the report give it."""

from dataclasses import dataclass
from typing import Any

from snaketune.config.releases import Release
from snaketune.evaluation import best_model, formatting, gates, rivals, slices
from snaketune.release.gguf import verdicts
from snaketune.terminal import table


@dataclass(frozen=True)
class ReleaseVerdict:
    spec: Release
    choice: best_model.Choice
    checks: list[gates.Check]
    files: list[verdicts.FileVerdict]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def choice_in_words(self) -> str:
        return best_model.in_words(self.spec, self.choice)

    @property
    def previous(self) -> dict[str, Any] | None:
        return rivals.about_previous(self.spec)

    @property
    def file_table(self) -> list[list[str]]:
        return verdicts.table(self.files)

    @property
    def warnings(self) -> list[str]:
        withheld = (f"{file.name} is withheld: {'; '.join(file.failed)}" for file in self.files if file.is_withheld)
        return [*gates.warnings(self.spec), *rivals.warnings(self.spec), *withheld]

    def as_json(self) -> dict[str, Any]:
        """Return the release's entry in gates.json."""
        best = {"split": self.choice.split, "values": self.choice.values, "words": self.choice_in_words}
        return {
            "passed": self.passed,
            "model": self.choice.model,
            **({"best": best} if self.choice.values else {}),
            **({"previous": self.previous} if self.previous else {}),
            "gates": [check.as_json() for check in self.checks],
            "table": [check.as_row() for check in self.checks],
            **({"gguf": {file.kind: file.as_json() for file in self.files}} if self.files else {}),
            "warnings": self.warnings,
        }


def judge(name: str, release: Release) -> ReleaseVerdict:
    """Judge a release from its finished evals."""
    return ReleaseVerdict(
        release, best_model.choose(release), gates.checks(release), verdicts.judge_files(name, release)
    )


def terminal_lines(releases: dict[str, Any]) -> list[str]:
    """Return the end of a run's summary, from the contents of gates.json."""
    checks = [[name, *row] for name, release in releases.items() for row in release["table"]]
    files = [
        [name, *verdicts.as_row(kind, file), _gated_scores(file)]
        for name, release in releases.items()
        for kind, file in release.get("gguf", {}).items()
        if "bytes" in file
    ]
    lines = ["", table([["Release", *gates.HEADINGS], *checks])] if checks else []
    for part in ("best", "previous"):
        lines += [f"releases/{name}: {each[part]['words']}" for name, each in releases.items() if part in each]
    lines += ["", table([["Release", *verdicts.HEADINGS, "Gated scores"], *files])] if files else []
    warnings = [f"warning: releases/{name}: {words}" for name, each in releases.items() for words in each["warnings"]]
    return [*lines, "", *warnings] if lines else warnings


def _gated_scores(file: dict[str, Any]) -> str:
    bounds = ((gate, next(iter(gate.get("where", {}).items()), None)) for gate in file["gates"] if "of" not in gate)
    return ", ".join(f"{slices.subject(each['metric'], at)} {formatting.shown(each['value'])}" for each, at in bounds)
