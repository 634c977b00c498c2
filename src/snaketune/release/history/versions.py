"""A release's versions, and which of them is a candidate's previous one. It only reads, so planning can use it.

A version is a set of weights that was exported. One that `record` has yet to see counts already, so the answer is
the same before and after it is recorded, and a release that is older than its gate needs no other path.
"""

from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from snaketune.build import dvc_lock, provenance, stamps, store
from snaketune.build.graph import Stage
from snaketune.build.migrations.older_results import PROMPT_SINCE
from snaketune.config import lockfile
from snaketune.errors import UserError, first_line
from snaketune.release.history import card
from snaketune.system import hashes
from snaketune.system.files import RESULTS, read_json, write_json

FILE, FORMAT = "versions.json", 1
LOCK_SECTION = "versions"
"""Of snaketune.lock. It has each release's last export, by which a lost history is told from a first release."""
EXPORT, BASE, ROWS = "export", "base", "rows"
"""The parts that are kept of a version."""


@dataclass(frozen=True)
class Version:
    """One entry of a release's history."""

    number: int
    date: str
    """Of its first export, in UTC."""
    model: str
    weights: str
    """The `weights_id` of its model."""
    exports: list[str]
    """The `export_id` of each export of these weights. The last one stands for the version."""
    scores: card.Scores
    system: str | None
    """As in `CardFacts`."""
    quantized: bool
    is_reward_model: bool
    changes: list[str] = field(default_factory=list)
    """From the version before it, in words."""
    made_from: dict[str, Any] = field(default_factory=dict)
    """The settings, inputs and earlier results in its model's stamp."""
    rows_known: bool = False
    """Whether the part `rows` has all that it and its ancestors trained on."""
    kept: dict[str, dict[str, str]] = field(default_factory=dict)
    """The hashes of each part's files. Only the last two versions keep any."""
    problem: str = ""
    """Why it cannot be loaded."""

    def is_same_as(self, other: "Version") -> bool:
        return self.weights == other.weights or other.exports[-1] in self.exports

    def folder(self, release: str, part: str) -> Path:
        return part_folder(release, self.kept[part])


class Export(NamedTuple):
    """A release's result, in place or displaced."""

    folder: Path
    stamp: stamps.Stamp
    model: Path | None
    """The result of the model that it was made of, if the workspace still holds that."""
    version: Version
    """What the folder tells by itself, without a number."""


def folder_of(release: str) -> Path:
    return RESULTS / "history" / release


def part_folder(release: str, files: dict[str, str]) -> Path:
    """Return where these files are kept. It is named by their hashes, so versions share a base that is the same."""
    return folder_of(release) / hashes.of_value(files)[:16]


def weights_id(stamp: stamps.Stamp) -> str:
    """Hash the bytes of a result's weights, and nothing of how they came about."""
    return hashes.of_value(sorted(d for name, d in stamp["files"].items() if name.endswith(provenance.WEIGHTS)))[:32]


def export_id(stamp: stamps.Stamp) -> str:
    return hashes.of_value([stamp["key"], stamp["files"]])[:32]


def recorded(release: str) -> list[Version]:
    """Read the versions that are on record, oldest first."""
    if not (file := folder_of(release) / FILE).exists():
        return []
    try:
        if (stored := read_json(file))["format"] > FORMAT:
            raise UserError(f"{file}: written by a newer snaketune (format {stored['format']}). Upgrade snaketune.")
        return [Version(**each) for each in stored["versions"]]
    except (ValueError, KeyError, TypeError) as error:
        fix = f"Restore it, as by `dvc checkout --force {folder_of(release)}`, or delete it"
        raise UserError(f"{file}: is damaged ({first_line(error)}). {fix}.") from None


def write(release: str, versions: list[Version]) -> None:
    write_json(folder_of(release) / FILE, {"format": FORMAT, "versions": list(map(asdict, versions))})


def missing(release: str) -> Path | None:
    """Return the folder that lacks a version which git knows of, as in a clone before `dvc pull`."""
    if last := lockfile.read(LOCK_SECTION).get(release):
        return None if any(last in version.exports for version in recorded(release)) else folder_of(release)
    stage = Stage("releases", release)
    if recorded(release) or stamps.read(stage.result):
        return None
    outs = dvc_lock.stages().get(stage.dvc_name, {}).get("outs", [])  # it went out before it had the gate
    return stage.result if any(out.get("nfiles") for out in outs) else None


def unrecorded(release: str, after: list[Version]) -> list[Export]:
    """List the exports that came after these versions, oldest first. An older one that has returned is among them.

    Displaced ones count only until there is a history. After that they may be those of another branch.
    """
    folders = [RESULTS / "releases" / release]
    if not (folder_of(release) / FILE).exists():
        displaced = (store.KEPT / "releases" / release).glob("[!.]*")
        folders[:0] = sorted(displaced, key=lambda folder: folder.stat().st_mtime_ns)
    known, trace = after[-1].exports if after else [], provenance.Trace()
    stamped = ((folder, stamps.read(folder)) for folder in folders)
    return [_export(folder, stamp, trace) for folder, stamp in stamped if stamp and export_id(stamp) not in known]


def _export(folder: Path, stamp: stamps.Stamp, trace: provenance.Trace) -> Export:
    facts = card.read(folder)
    model = trace.model_of_release(stamp, facts.model)
    version = Version(
        number=0,
        date=datetime.fromtimestamp(folder.stat().st_mtime, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        model=facts.model,
        weights=weights_id(trace.results("models")[model] if model else stamp),
        exports=[export_id(stamp)],
        scores=facts.scores,
        system=facts.system if stamp["version"] >= PROMPT_SINCE else None,
        quantized=facts.quantized,
        is_reward_model=facts.is_reward_model,
    )
    return Export(folder, stamp, model, version)


def with_export(versions: list[Version], new: Version) -> list[Version]:
    """Return the versions after one more export. Another export of the last one's weights takes its place."""
    if not versions or not (last := versions[-1]).is_same_as(new):
        return [*versions, replace(new, number=len(versions) + 1)]
    same = replace(new, number=last.number, date=last.date, weights=last.weights, changes=last.changes)
    return [*versions[:-1], replace(same, exports=list(dict.fromkeys(last.exports + new.exports)))]


def previous(release: str, candidate: stamps.Stamp) -> Version | None:
    """Return the last version whose weights are not those of the model with this stamp."""
    versions = recorded(release)
    for export in unrecorded(release, versions):
        versions = with_export(versions, export.version)
    return next((version for version in reversed(versions) if version.weights != weights_id(candidate)), None)
