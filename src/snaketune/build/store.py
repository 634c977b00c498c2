"""Finds results by their keys, puts them into place by renames alone, and keeps what they displace.

A finished result first joins the kept ones and is then brought back like any other. So wherever a crash falls,
the old and the new result both exist whole, and the next run finishes the exchange.
"""

import errno
import os
import shutil
import uuid
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from snaketune.build import stamps
from snaketune.build.graph import Stage
from snaketune.build.keys import Identity
from snaketune.build.migrations import format_1, older_results, trl_defaults
from snaketune.build.stamps import Stamp
from snaketune.errors import Interrupted, UserError
from snaketune.system import imports
from snaketune.system.files import RESULTS, STATE, discard, flush

WORK = STATE / "work"
KEPT = STATE / "displaced"
CHECKPOINTS = STATE / "checkpoints"
UNCOMMITTED = STATE / "uncommitted"
"""Exists from a result's arrival until DVC has it, so that the next run commits what a killed one left."""
KEEP_CHECKPOINTS = "keep-checkpoints"
"""A file in a work folder: once the run is done, its checkpoints move to CHECKPOINTS."""


def work_folder(stage: Stage, key: str) -> Path:
    """Return where a stage works and saves checkpoints. So a run resumes only those of its own key."""
    return WORK / stage.id / key


def pattern(stage: Stage) -> str:
    """Return a glob for the ids of all stages of its kind."""
    return stage.kind_name + "/*" * stage.id.count("/")


def stamp_for(folder: Path, identity: Identity) -> Stamp | None:
    """Return a folder's stamp in today's format, to compare with a stage."""
    stamp = stamps.read(folder)
    return stamp and trl_defaults.upgraded(stamp, identity)


def is_same_work(folder: Path, stamp: Stamp, identity: Identity) -> bool:
    """Return whether a folder's stamp stands for this very work, under whatever names that was done."""
    stamp = trl_defaults.upgraded(stamp, identity)
    if stamp["key"] != identity.key or older_results.is_lacking(folder, stamp, identity):
        return False
    return not imports.changed(stamp["imported"]) and not stamps.changed_images(stamp, identity)


def serving(folder: Path, identity: Identity) -> Stamp | None:
    """Return the folder's stamp, if it holds the whole result of this work."""
    stamp = None if identity.unknown else stamps.read(folder)
    return stamp if stamp and is_same_work(folder, stamp, identity) and not stamps.damage(folder, stamp) else None


def current(folder: Path, identity: Identity) -> Stamp | None:
    """Return the folder's stamp, if it is `serving` and its labels are right too, so that nothing is left to do."""
    stamp = serving(folder, identity)
    return stamp if stamp and not stamps.mislabelled(folder, identity) else None


class Shelf:
    """Every result that the workspace holds, in place or displaced. It reads each kind's stamps once."""

    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, list[Path]]] = {}

    def find(self, stage: Stage, identity: Identity) -> Path | None:
        """Find a folder that holds this stage's work: its own before any other, and then the one that was made last."""
        if identity.unknown or not stage.kind.cacheable:
            return None
        if stage.kind_name not in self._kinds:
            self._kinds[stage.kind_name] = defaultdict(list)
            for folder in (*RESULTS.glob(pattern(stage)), *KEPT.glob(f"{pattern(stage)}/*")):
                if not folder.name.startswith(".") and (stamp := stamps.read(folder)):
                    for key in format_1.keys_of(stamp):
                        self._kinds[stage.kind_name][key].append(folder)
        by_key = self._kinds[stage.kind_name]
        found = sorted((folder for key in trl_defaults.keys_for(identity) for folder in by_key[key]), key=_age)
        own = [stage.result, *sorted((KEPT / stage.id).glob("*"), key=_age)] if found else []
        return next((f for f in own + (found if stage.kind.any_name else []) if serving(f, identity)), None)


def _age(folder: Path) -> int:
    """Sort the newest first. A forced run leaves two results of one work, and the user has rejected the older."""
    try:
        return -(folder / stamps.NAME).stat().st_mtime_ns
    except OSError:
        return 0


def owner(folder: Path) -> str:
    """Return the stage under whose name a result lies."""
    return (folder.parent.relative_to(KEPT) if folder.is_relative_to(KEPT) else folder.relative_to(RESULTS)).as_posix()


def take(stage: Stage, identity: Identity, found: Path, scratch: Path) -> None:
    """Put a result that was found into place. Another stage's is copied, with links for its weights, and stays."""
    if found.parent == KEPT / stage.id and not stamps.mislabelled(found, identity):
        _bring_back(stage, found)
        return
    discard(scratch)
    for name in (*(stamps.read(found) or {})["files"], stamps.NAME):
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # some file systems have no links
            if name.endswith(".safetensors"):
                os.link(found / name, scratch / name)
                continue
        shutil.copyfile(found / name, scratch / name)
    if not serving(scratch, identity):
        raise Interrupted(f"{found} was replaced while it was being taken. Run the same command again.")
    stamps.relabel(scratch, identity)
    os.utime(scratch / stamps.NAME, ns=(-_age(found), -_age(found)))
    flush(scratch)
    install(stage, identity.key, scratch)


def install(stage: Stage, key: str, finished: Path) -> None:
    """Put a finished result into place, and keep the one that it displaces."""
    _bring_back(stage, keep(stage, key, finished))


def keep(stage: Stage, key: str, result: Path) -> Path:
    """Move a result among the stage's displaced ones, and return where it then lies."""
    (KEPT / stage.id).mkdir(parents=True, exist_ok=True)
    name = f"{key}-{uuid.uuid4().hex[:8]}" if (KEPT / stage.id / key).exists() else key
    return result.rename(KEPT / stage.id / name)


def _bring_back(stage: Stage, kept: Path) -> None:
    """Exchange a kept result for the one in place. Its time becomes that of its arrival, which users' rules go by."""
    stage.result.parent.mkdir(parents=True, exist_ok=True)
    UNCOMMITTED.touch()
    try:
        if stage.result.exists():
            keep(stage, (stamps.read(stage.result) or {}).get("key", "unstamped"), stage.result)
        os.utime(kept)
        kept.rename(stage.result)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        raise UserError(
            f"{RESULTS} and {STATE} are on different file systems, so results cannot be renamed into place. "
            f"Move {STATE} beside the results and link it too; the finished result is kept in it."
        ) from None
