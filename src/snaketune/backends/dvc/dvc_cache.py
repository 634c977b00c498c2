"""Hands finished results to DVC, shares their weights with its cache, and takes a lost model back out of that."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from snaketune.backends.dvc import dvc_file
from snaketune.build import stamps
from snaketune.build.graph import Stage
from snaketune.build.plan import Plan
from snaketune.build.store import UNCOMMITTED
from snaketune.errors import UserError
from snaketune.system import hashes, links
from snaketune.system.files import LOGS, STATE, discard, read_json, write_json
from snaketune.terminal import say

LOG = LOGS / "dvc.log"
SHARED = STATE / "shared.json"
"""Each file of the cache that shares its bytes with a result: that result's file, and the hash that both must have."""


def commit(plan: Plan) -> None:
    """No stale stage, which DVC would then skip."""
    drop_altered()
    dvc_file.write_fingerprints(plan)
    done = [stage for stage in dvc_file.stored(plan) if not plan.verdicts[stage.id].reason]
    LOG.parent.mkdir(exist_ok=True)
    with LOG.open("w") as log, _folders_for(plan.withheld):
        command = [sys.executable, "-m", "dvc", "commit", "--force", "--no-relink", dvc_file.GUARD]
        command += map(dvc_file.stage_name, done)
        failed = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False).returncode
    # DVC reports a file that it could not copy, and still ends with 0.
    if failed or lacking(done):
        said = LOG.read_text(errors="replace").splitlines()
        cause = next((line for line in said if line.startswith("ERROR")), "its cache lacks files; is its disk full?")
        raise UserError(
            f"the results are whole, but DVC could not record them, so `dvc push` would leave them out: {cause} "
            f"See {LOG}. The next run tries again."
        )
    share(done)
    UNCOMMITTED.unlink(missing_ok=True)


def share(stages: list[Stage]) -> None:
    """Weights and their copies in the cache become one file, unless the user has set DVC's `cache.type` to `copy`."""
    from dvc.config import Config

    if Config.from_cwd()["cache"].get("type") == ["copy"]:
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
    """DVC trusts a read-only file of its cache, so it would push an edit made through a link, and restore it."""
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


@contextmanager
def _folders_for(withheld: list[Stage]) -> Iterator[None]:
    """`dvc pull` fails for a stage with nothing on record, so a withheld one is recorded as an empty folder."""
    for stage in withheld:
        stage.result.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        remove_empty(withheld)


def remove_empty(withheld: list[Stage]) -> None:
    for stage in withheld:
        with suppress(OSError):  # it holds an earlier result
            stage.result.rmdir()


def _cached(stages: Iterable[Stage]) -> Iterator[dict[str, Path] | None]:
    """Each stage's files as dvc.lock names them, or None if the cache lacks one. It takes no lock of DVC's."""
    from dvc.repo import Repo

    entries = dvc_file.read(dvc_file.FILE.with_suffix(".lock")).get("stages", {})
    with Repo() as repo:
        locate = repo.cache.local.oid_to_path
        for stage in stages:
            try:
                digest = entries[dvc_file.stage_name(stage)]["outs"][0]["md5"]
                listing = (
                    read_json(Path(locate(digest))) if digest.endswith(".dir") else [{"relpath": "", "md5": digest}]
                )
                files = {entry["relpath"]: Path(locate(entry["md5"])) for entry in listing}
            except (FileNotFoundError, KeyError):
                yield None
            except (ValueError, TypeError):
                raise UserError(
                    f"{locate(digest)}: DVC's listing of {stage.result} is damaged. Delete that file, and run again."
                ) from None
            else:
                yield files if all(file.exists() for file in files.values()) else None


def lacking(stages: list[Stage]) -> bool:
    return None in list(_cached(stages))


def restore(stage: Stage, key: str, target: Path) -> bool:
    """Copies the result that dvc.lock names, if it has this key."""
    drop_altered()
    (files,) = _cached([stage]) if dvc_file.in_use() else [None]
    if not files or stamps.NAME not in files or key.encode() not in files[stamps.NAME].read_bytes():
        return False
    discard(target)
    for name, cached in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(cached, target / name)
    return stamps.holds(target, key)
