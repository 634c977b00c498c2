"""Keeps a release's history in results/history/NAME/: every version's facts, and what is needed to score the last two.

Each step of `update` can be killed and run again. Files arrive by renames, then versions.json names them, then what it
no longer names is deleted, and last snaketune.lock says that all of that is done.
"""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from snaketune.build import dvc_cache, dvc_lock, stamps, store
from snaketune.build.graph import Stage
from snaketune.build.keys import Identity
from snaketune.config import lockfile
from snaketune.config.hub import ADAPTER_CONFIG
from snaketune.errors import UserError
from snaketune.release.history import adapter_base, card, changes, trained_rows, versions
from snaketune.release.history.trained_rows import TrainedRows
from snaketune.release.history.versions import BASE, EXPORT, LOCK_SECTION, ROWS, Export, Version
from snaketune.system import hashes, links, locks
from snaketune.system.files import RESULTS, discard, files_under, flush
from snaketune.terminal import say

LOADABLE = 2
"""A candidate's previous version is the last one, or the one before it if the candidate is the last."""
NOT_KEPT = (".gguf", ".gbnf", "Modelfile", card.FILE)
LONGEST_WAIT = 3600
"""Seconds, for another stage that is copying a base into the same history."""


def is_up_to_date(release: str) -> bool:
    """Tell whether `update` has nothing to do."""
    known = versions.recorded(release)
    is_whole = (versions.folder_of(release) / stamps.NAME).exists() and not _fault(release)
    is_locked = lockfile.read(LOCK_SECTION).get(release) == (known[-1].exports[-1] if known else None)
    return is_whole and is_locked and not versions.unrecorded(release, known)


def update(release: str) -> None:
    """Record the exports that the history lacks, and delete the files of versions that can no longer be previous."""
    with locks.hold(f"versions/{release}", f"another job is writing the history of {release}", LONGEST_WAIT):
        require(release)
        known, folder = versions.recorded(release), versions.folder_of(release)
        tries_again = bool(known and known[-1].problem)  # its files may have been put right since
        if not (new := versions.unrecorded(release, [] if tries_again else known)) and is_up_to_date(release):
            return
        store.UNCOMMITTED.touch()
        for export in new:
            known, rows = _described(known, _rows_of_last(release, known), export)
            known[-1] = _with_files(release, known[-1], export, rows)
        known = [replace(each, kept={}) for each in known[:-LOADABLE]] + known[-LOADABLE:]
        versions.write(release, known)
        wanted = {version.folder(release, part) for version in known for part in version.kept}
        for other in {*filter(Path.is_dir, folder.iterdir())} - wanted:
            discard(other)
        last = known[-1].exports[-1] if known else None
        stamps.write(folder, versions.FORMAT, Identity({"last": last}))  # DVC's cache is shared and searched by it
        if last:
            lockfile.write(LOCK_SECTION, release, last)


def every_version(release: str) -> list[Version]:
    """Return the versions as `update` would record them, and write nothing."""
    if versions.missing(release):
        raise _lost(release, _fault(release))
    known = versions.recorded(release)
    rows = _rows_of_last(release, known)
    for export in versions.unrecorded(release, known):
        known, rows = _described(known, rows, export)
    return known


def require(release: str) -> None:
    """Take a lost or damaged history out of DVC's cache, or raise. It must never pass for that of a first release."""
    if not (fault := _fault(release)):
        return
    stage, last = Stage("history", release), lockfile.read(LOCK_SECTION).get(release)
    if not last or not dvc_cache.restore(stage, [last], scratch := store.work_folder(stage, last)):
        raise _lost(release, fault)
    discard(stage.result)
    stage.result.parent.mkdir(parents=True, exist_ok=True)
    store.UNCOMMITTED.touch()
    scratch.rename(stage.result)
    if fault := _fault(release):
        raise _lost(release, fault)
    say(f"{stage.id} is restored from DVC's cache")


def _fault(release: str) -> str:
    """Say what the history lacks, or return the empty text."""
    if versions.missing(release):
        return f"it lacks the version that {lockfile.RECORD} records"
    parts = (files for version in versions.recorded(release) for files in version.kept.values())
    faults = (stamps.damage(versions.part_folder(release, files), {"files": files}) for files in parts)
    return next((f"a version's {fault}" for fault in faults if fault), "")


def _lost(release: str, fault: str) -> UserError:
    if versions.missing(release) == (export := Stage("releases", release)).result:
        return UserError(
            f"{export.result}: {dvc_lock.FILE} records a version that went out, but the folder is missing. Fetch it "
            f"with `dvc pull`. To do without that version, delete the stage {export.dvc_name} in {dvc_lock.FILE}."
        )
    return UserError(
        f"{versions.folder_of(release)}: {fault}. Fetch it with `dvc pull`. To begin a new history, delete that "
        f'folder, and "{release}" under "{LOCK_SECTION}" in {lockfile.RECORD}.'
    )


def _rows_of_last(release: str, known: list[Version]) -> TrainedRows:
    if not known or ROWS not in known[-1].kept or not (folder := known[-1].folder(release, ROWS)).is_dir():
        return TrainedRows()
    return TrainedRows.read(folder, known[-1].rows_known)


def _described(known: list[Version], last_rows: TrainedRows, export: Export) -> tuple[list[Version], TrainedRows]:
    """Return the versions with this export's, and the rows that it trained on."""
    made = stamps.read(export.model) if export.model else None
    new = replace(export.version, made_from={key: made[key] for key in ("settings", "inputs", "earlier") if made})
    is_same = bool(known) and known[-1].is_same_as(new)
    rows = last_rows if is_same and last_rows.is_complete else TrainedRows.traced(export.model, new.system)
    found = changes.between(known[-1], last_rows, new, rows) if known and not is_same else []
    return versions.with_export(known, replace(new, changes=found, rows_known=rows.is_complete)), rows


def _with_files(release: str, version: Version, export: Export, rows: TrainedRows) -> Version:
    """Keep a version's files, and return it with their hashes, or with the reason why it cannot be loaded."""
    kept = {ROWS: _keep(release, lambda draft: (draft / trained_rows.FILE).write_bytes(rows.as_bytes()))}
    files = {name: digest for name, digest in export.stamp["files"].items() if not name.endswith(NOT_KEPT)}
    if damage := stamps.damage(export.folder, {"files": files}):
        return replace(version, kept=kept, problem=f"its {damage} in {export.folder}")
    kept[EXPORT] = _keep_copies(release, {name: export.folder / name for name in files})
    if ADAPTER_CONFIG in files and not adapter_base.on_hub(export.folder):
        try:
            below = adapter_base.files_below(export)
        except UserError as error:
            return replace(version, kept=kept, problem=str(error))
        kept[BASE] = _keep_copies(release, below)
    return replace(version, kept=kept)


def _keep_copies(release: str, sources: dict[str, Path]) -> dict[str, str]:
    """Keep these files unless they are kept already, and return their hashes.

    The weights of a result are linked. A user's own are copied, since they may be overwritten in place.
    """

    def fill(draft: Path) -> None:
        for name, source in sources.items():
            is_result = source.is_relative_to(RESULTS) or source.is_relative_to(store.KEPT)
            (links.copy if is_result else shutil.copyfile)(source, draft / name)

    files = {name: hashes.of_file(source) for name, source in sources.items()}
    return files if versions.part_folder(release, files).exists() else _keep(release, fill)


def _keep(release: str, fill: Callable[[Path], object]) -> dict[str, str]:
    """Have a folder filled, put it into the history in one step, and return its files' hashes."""
    discard(draft := versions.folder_of(release) / ".draft")
    draft.mkdir(parents=True)
    fill(draft)
    flush(draft)
    files = {file.relative_to(draft).as_posix(): hashes.of_file(file, ours=True) for file in files_under(draft)}
    if not (target := versions.part_folder(release, files)).exists():
        draft.rename(target)
    return files
