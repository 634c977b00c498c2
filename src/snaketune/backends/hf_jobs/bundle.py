"""What a job starts from: the config, the files that stages read, this very package, and the command that runs them."""

import io
import os
import re
import tarfile
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from snaketune.backends.hf_jobs import extras
from snaketune.backends.hf_jobs.mirror import BUNDLE
from snaketune.build import image_files, preflight, stamps
from snaketune.build.migrations import split_records
from snaketune.build.plan import Plan
from snaketune.config import DEFAULT_CONFIG, lockfile
from snaketune.errors import UserError
from snaketune.installation import BUNDLED, PACKAGE
from snaketune.release.history import record, versions
from snaketune.system.files import files_under

RUNTIME = ".runtime"
UNPACK = f"""
import os, sys, tarfile, tempfile
from huggingface_hub import hf_hub_download
archive = hf_hub_download(os.environ["SNAKETUNE_REPO"], "{BUNDLE}", repo_type="dataset")
os.chdir(tempfile.mkdtemp())
tar = tarfile.open(archive)
tar.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python 3.11.2 has no filters
tar.extractall()
os.environ["PYTHONPATH"] = os.path.abspath("{RUNTIME}")
os.execv(sys.executable, [sys.executable, "-m", "snaketune.backends.hf_jobs.machine"])
"""


def command(plan: Plan, packages: Sequence[str] = ()) -> list[str]:
    """Return the job's command, which installs the versions that are here. No value of the user's is in its script."""
    names = [re.split(r"[^\w.-]", line)[0] for line in metadata.requires("snaketune") or [] if "extra ==" not in line]
    names += filter(find_spec, preflight.extra_packages(plan.config, plan.stages.values()))  # stale ones have theirs
    pinned = [f"{name}=={metadata.version(name).partition('+')[0]}" for name in names]
    pinned = list({extras.name_of(each): each for each in (*pinned, *packages)}.values())  # the user's choice wins
    return ["sh", "-c", 'python -m pip install --quiet "$@" && exec python -c "$0"', UNPACK, *pinned]


def user_files(plan: Plan) -> list[Path]:
    """List the user's files that a job gets. Only what some stage reads leaves the machine."""
    found = {
        DEFAULT_CONFIG,
        *split_records.FOLDER.glob("*.json"),
        *([lockfile.RECORD] if lockfile.RECORD.exists() else []),
    }
    found |= {file for verdict in plan.verdicts.values() for files in verdict.identity.paths.values() for file in files}
    for stage in plan.stages.values():
        recorded = (stamps.read(stage.result) or {}).get("image_files", {}) if stage.kind.cacheable else {}
        found |= {
            Path(os.path.normpath(each))
            for each in image_files.present(recorded, plan.verdicts[stage.id].identity.sources)
        }
    if outside := sorted(path for path in found if path.is_absolute() or ".." in path.parts):
        raise UserError(
            f"{outside[0]}: a job has only the workspace. Copy or link this into it, and name it by a relative path."
        )
    return sorted(found)


def write(plan: Plan, archive: Path) -> None:
    """Pack the user's files and this package into one archive."""
    split_records.files()  # a job that prepares a dataset anew has no earlier result to read its split from
    files = {str(path): path for path in user_files(plan)}
    for name in (name for name, release in plan.config.releases.items() if release.keeps_history):
        record.update(name)  # the job may not get the export that is in place
        files |= {str(path): path for path in files_under(versions.folder_of(name))}
    files |= {f"{RUNTIME}/snaketune/{path.relative_to(PACKAGE)}": path for path in files_under(PACKAGE)}
    for path in (BUNDLED / "Snakefile", *files_under(BUNDLED / "rules"), *files_under(BUNDLED / "scripts")):
        files[f"{RUNTIME}/snaketune/bundled/{path.relative_to(BUNDLED)}"] = path
    version = metadata.version("snaketune")
    details = f"Metadata-Version: 2.1\nName: snaketune\nVersion: {version}\n".encode()
    with tarfile.open(archive, "w:gz", compresslevel=1, dereference=True) as tar:
        for name, path in files.items():
            tar.add(path, name)
        entry = tarfile.TarInfo(f"{RUNTIME}/snaketune-{version}.dist-info/METADATA")
        entry.size = len(details)
        tar.addfile(entry, io.BytesIO(details))
