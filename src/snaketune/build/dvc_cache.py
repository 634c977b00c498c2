"""DVC's cache as a second store of results: it shares their weights, and a lost model is taken back out of it."""

import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from snaketune.build import dvc_lock, stamps
from snaketune.build.graph import Stage
from snaketune.build.store import UNCOMMITTED
from snaketune.errors import UserError
from snaketune.system import hashes, links
from snaketune.system.files import STATE, discard, read_json, write_json
from snaketune.terminal import say
from snaketune.upstream import dvc

SHARED = STATE / "shared.json"
"""Each file of the cache that shares its bytes with a result: that result's file, and the hash that both must have."""


def share(stages: list[Stage]) -> None:
    """Make weights and their copies in the cache one file, unless the user has set DVC's `cache.type` to `copy`."""
    if dvc.cache_is_copies():
        return
    shared = _shared()
    for stage, files in zip(stages, list(_cached(stages)), strict=True):
        digests = (stamps.read(stage.result) or {}).get("files", {})
        for name, cached in (files or {}).items():
            file = stage.result / name
            if name in digests and links.worth_sharing(file) and hashes.of_file(file, ours=True) == digests[name]:
                shared[os.path.relpath(cached)] = [file.as_posix(), digests[name]]
                write_json(SHARED, shared)
                _join(file, cached, digests[name])


def _join(file: Path, cached: Path, digest: str) -> None:
    if file.samefile(cached) or hashes.of_file(cached, ours=True) != digest:
        return
    if cached.stat().st_nlink == 1:
        links.share(file, cached)
        return
    before = file.parent.stat()  # another result has the same weights. Users' rules go by this one's time
    links.share(cached, file)
    os.utime(file.parent, ns=(before.st_atime_ns, before.st_mtime_ns))


def _shared() -> dict[str, list[str]]:
    return read_json(SHARED) if SHARED.exists() else {}


def drop_altered() -> None:
    """Delete the cache's files that were edited through a link. DVC trusts them, and would push and restore them."""
    shared = _shared()
    for cached, (file, digest) in shared.copy().items():
        if Path(cached).exists() and hashes.of_file(Path(cached), ours=True) != digest:
            UNCOMMITTED.touch()
            Path(cached).unlink(missing_ok=True)
            say(
                f"warning: {file} was edited in place, which changed its copy in DVC's cache too. That copy is deleted."
            )
        if not Path(cached).exists():
            del shared[cached]
            write_json(SHARED, shared)


def _cached(stages: Iterable[Stage]) -> Iterator[dict[str, Path] | None]:
    """Yield each stage's files as dvc.lock names them, or None if the cache lacks one."""
    entries = dvc_lock.stages()
    with dvc.cache_paths() as locate:
        for stage in stages:
            try:
                digest = entries[stage.dvc_name]["outs"][0]["md5"]
                listing = read_json(locate(digest)) if digest.endswith(".dir") else [{"relpath": "", "md5": digest}]
                files = {entry["relpath"]: locate(entry["md5"]) for entry in listing}
            except (FileNotFoundError, KeyError):
                yield None
            except (ValueError, TypeError):
                raise UserError(
                    f"{locate(digest)}: DVC's listing of {stage.result} is damaged. Delete that file, and run again."
                ) from None
            else:
                yield files if all(file.exists() for file in files.values()) else None


def lacking(stages: list[Stage]) -> bool:
    """Return whether the cache lacks a file of any of these stages."""
    return None in list(_cached(stages))


def restore(stage: Stage, keys: list[str], target: Path) -> bool:
    """Copy the result that dvc.lock names, if its stamp holds one of these keys. Return whether it did."""
    drop_altered()
    (files,) = _cached([stage]) if dvc_lock.in_use() else [None]
    if (
        not files
        or stamps.NAME not in files
        or not any(key.encode() in files[stamps.NAME].read_bytes() for key in keys)
    ):
        return False
    discard(target)
    for name, cached in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(cached, target / name)
    return True
