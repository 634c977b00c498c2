"""Keeps a clone from preparing anew, unasked, a dataset whose stored result an earlier release made.

Today's rules give such a dataset other sides and other training rows, so every model on it would be trained again.
"""

from filelock import FileLock

from snaketune.build import dvc_lock, stamps
from snaketune.build.graph import Stage, kinds
from snaketune.build.migrations.split_records import BY_INPUT_SINCE
from snaketune.config import Config, lockfile
from snaketune.errors import UserError
from snaketune.inference.endpoint import forcing
from snaketune.system.files import RESULTS, STATE

SECTION = "prepared"
"""Of snaketune.lock: the version of the datasets kind that made each result. Earlier releases wrote no such section."""
UNKNOWN = "0"


def note(config: Config) -> None:
    """Record the version of each dataset's result."""
    with FileLock(STATE / "prepared.lock"):
        _write(_versions(config))


def admit(config: Config, name: str) -> None:
    """Let a dataset be prepared, unless the earlier release's result that it would replace is yet to be fetched."""
    folder = RESULTS / "datasets" / name
    with FileLock(STATE / "prepared.lock"):
        versions = _versions(config)
        is_earlier = int(versions.get(name, BY_INPUT_SINCE)) < BY_INPUT_SINCE
        if is_earlier and not forcing.since() and not stamps.whole(folder) and name in _stored_elsewhere(config):
            raise UserError(
                f"an earlier snaketune prepared this dataset, but {folder} is missing or damaged. Preparing it "
                "anew could move its rows and retrain its models. Fetch it with `dvc pull`, or accept that with "
                f"`snaketune run --force datasets/{name}`."
            )
        _write(versions | {name: str(kinds()["datasets"].version)})


def _versions(config: Config) -> dict[str, str]:
    noted = lockfile.read(SECTION) or dict.fromkeys(_stored_elsewhere(config), UNKNOWN)
    found = {name: stamps.read(RESULTS / "datasets" / name) for name in config.datasets}
    return noted | {name: str(stamp["version"]) for name, stamp in found.items() if stamp}


def _write(versions: dict[str, str]) -> None:
    """Record all at once: a section that a kill left half written would pass the other datasets for new ones."""
    lockfile.update(SECTION, versions)


def _stored_elsewhere(config: Config) -> set[str]:
    """Name the datasets that dvc.lock lists, and those of each model that git records and the workspace lacks."""
    listed = dvc_lock.stages()
    names = {name for name in config.datasets if Stage("datasets", name).dvc_name in listed}
    for model in lockfile.committed("models").keys() & config.models.keys():
        if not stamps.read(RESULTS / "models" / model):
            tested_on = [config.evals[name].data for name in config.evals_of(model)]
            names |= {config.origin(name) for name in (*config.models[model].datasets, *tested_on) if name}
    return names
