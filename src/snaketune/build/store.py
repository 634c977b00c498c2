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
from snaketune.errors import Interrupted, UserError
from snaketune.system.files import RESULTS, STATE, discard, flush

WORK = STATE / "work"
KEPT = STATE / "displaced"
CHECKPOINTS = STATE / "checkpoints"
UNCOMMITTED = STATE / "uncommitted"
"""Exists from a result's arrival until DVC has it, so that the next run commits what a killed one left."""
KEEP_CHECKPOINTS = "keep-checkpoints"
"""A file in a work folder: once the run is done, its checkpoints move to CHECKPOINTS."""


def work_folder(stage: Stage, key: str) -> Path:
    """Checkpoints live here, so a run resumes only those of its own key."""
    return WORK / stage.id / key


def kept_folder(stage: Stage, key: str) -> Path:
    return KEPT / stage.id / key


def pattern(stage: Stage) -> str:
    """A glob for the ids of all stages of its kind."""
    return stage.kind_name + "/*" * stage.id.count("/")


class Shelf:
    """Every result that the workspace holds, in place or displaced. It reads each kind's stamps once."""

    def __init__(self) -> None:
        self._kinds: dict[str, dict[str, list[Path]]] = {}

    def find(self, stage: Stage, identity: Identity) -> Path | None:
        """A folder that holds this stage's work: its own before any other, and then the one that was made last."""
        if identity.unknown or not stage.kind.cacheable:
            return None
        if stage.kind_name not in self._kinds:
            self._kinds[stage.kind_name] = defaultdict(list)
            for folder in sorted([*RESULTS.glob(pattern(stage)), *KEPT.glob(f"{pattern(stage)}/*")], key=_age):
                stamp = {} if folder.name.startswith(".") else stamps.read(folder) or {}
                for key in filter(None, (stamp.get("key"), stamp.get("nameless"))):
                    self._kinds[stage.kind_name][key].append(folder)
        found = [folder for key in (identity.content_key, identity.key) for folder in self._kinds[stage.kind_name][key]]
        own = [stage.result, *sorted((KEPT / stage.id).glob("*"), key=_age)] if found else []
        return next((f for f in own + (found if stage.kind.any_name else []) if stamps.serving(f, identity)), None)


def _age(folder: Path) -> int:
    """A forced run leaves two results of one work, and the user has rejected the older."""
    try:
        return -(folder / stamps.NAME).stat().st_mtime_ns
    except OSError:
        return 0


def owner(folder: Path) -> str:
    """The stage under whose name a result lies."""
    return (folder.parent.relative_to(KEPT) if folder.is_relative_to(KEPT) else folder.relative_to(RESULTS)).as_posix()


def take(stage: Stage, identity: Identity, found: Path, scratch: Path) -> None:
    """Another stage's result stays where it is, since another config may want it. Its weights are linked."""
    if found.parent == KEPT / stage.id and not stamps.mislabelled(found, identity):
        bring_back(stage, found.name)
        return
    discard(scratch)
    for name in (*(stamps.read(found) or {})["files"], stamps.NAME):
        (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # some file systems have no links
            if name.endswith(".safetensors"):
                os.link(found / name, scratch / name)
                continue
        shutil.copyfile(found / name, scratch / name)
    if not stamps.serving(scratch, identity):
        raise Interrupted(f"{found} was replaced while it was being taken. Run the same command again.")
    stamps.relabel(scratch, identity)
    os.utime(scratch / stamps.NAME, ns=(-_age(found), -_age(found)))
    flush(scratch)
    install(stage, identity.key, scratch)


def install(stage: Stage, key: str, finished: Path) -> None:
    kept = _free_place(stage, key)
    finished.rename(kept)
    bring_back(stage, kept.name)


def _free_place(stage: Stage, key: str) -> Path:
    (KEPT / stage.id).mkdir(parents=True, exist_ok=True)
    return kept_folder(stage, f"{key}-{uuid.uuid4().hex[:8]}" if kept_folder(stage, key).exists() else key)


def bring_back(stage: Stage, key: str) -> None:
    """The folder's time becomes that of its arrival, which users' rules go by."""
    stage.result.parent.mkdir(parents=True, exist_ok=True)
    UNCOMMITTED.touch()
    try:
        if stage.result.exists():
            stage.result.rename(_free_place(stage, (stamps.read(stage.result) or {}).get("key", "unstamped")))
        os.utime(kept_folder(stage, key))
        kept_folder(stage, key).rename(stage.result)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        raise UserError(
            f"{RESULTS} and {STATE} are on different file systems, so results cannot be renamed into place. "
            f"Move {STATE} beside the results and link it too; the finished result is kept in it."
        ) from None
