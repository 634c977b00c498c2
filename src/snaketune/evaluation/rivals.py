"""Where the scores of a gate's `against` lie, and what is said of a release's previous version."""

from typing import Any

from snaketune.config.releases import Gate, Release
from snaketune.evaluation.table import ResultTable
from snaketune.system.files import RESULTS

ABOUT = "previous"
"""In the summary of a previous version's scores: which version that is, or null for a first release."""


def scores_stage(gate: Gate) -> str:
    """Name the stage that scores a gate's rival."""
    return f"previous/{gate.eval}/{gate.previous_of}" if gate.previous_of else f"evals/{gate.eval}/{gate.against}"


def comparison_stage(gate: Gate) -> str:
    """Name the stage that pairs a gate's rival with the candidates. No model's name begins with an underscore."""
    return f"comparisons/{gate.eval}/{f'_previous-{gate.previous_of}' if gate.previous_of else gate.against}"


def result_of(gate: Gate) -> ResultTable:
    return ResultTable(RESULTS / scores_stage(gate))


def is_absent(rival: ResultTable) -> bool:
    """Tell whether it stands for the previous version of a first release, and so has no scores."""
    return rival.summary.get(ABOUT, {}) is None


def about_previous(release: Release) -> dict[str, Any] | None:
    """Return the release's `previous` in gates.json. None if no gate has that."""
    if not (found := {gate.eval: result_of(gate).summary[ABOUT] for gate in release.require if gate.previous_of}):
        return None
    if (about := next(iter(found.values()))) is None:
        return {"version": None, "words": "there is no previous version, so this first one has none to beat"}
    words = f"previous is version {about['version']}, of {about['date'][:10]}"
    words += f", from the model {about['model']}" * bool(about["model"])
    for name, each in found.items():
        if seen := each["trained_on"]:
            words += f"; it trained on {seen:,} of the {each['rows']:,} rows of {name}, which are left out"
    facts = {key: about[key] for key in ("version", "date", "model", "rows_known")}
    return facts | {"trained_on": {name: each["trained_on"] for name, each in found.items()}, "words": words}


def warnings(release: Release) -> list[str]:
    """Warn if the previous version may have been scored on rows that it trained on."""
    if (about := about_previous(release)) is None or about.get("rows_known", True):
        return []
    return ["the rows that the previous version trained on are not all known, so its scores may be too good"]
