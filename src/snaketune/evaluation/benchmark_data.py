"""Loads the harness's tasks, with their data pinned and kept in the workspace, so that scoring needs no network."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from snaketune.config import lockfile
from snaketune.config.evals import Eval
from snaketune.config.hub import HubRef, hub_dataset
from snaketune.errors import UserError, first_line, nearest
from snaketune.hub import pins, retries
from snaketune.system import hashes
from snaketune.system.files import STATE, read_json, write_json
from snaketune.terminal import say
from snaketune.upstream import lm_eval

KEPT = STATE / "benchmarks"
ALLOW_CODE = "confirm_run_unsafe_code"
ANTLR = "antlr4-python3-runtime"


def first_pins(names: list[str]) -> dict[HubRef, str]:
    """Return each dataset that these tasks are known to read, with the commit at which they first read it."""
    entries = ((*name.split(" ", 1), commit) for name, commit in lockfile.read("benchmarks").items())
    return {
        HubRef("dataset", *pin.removeprefix("datasets/").split("@", 1)): commit
        for task, pin, commit in entries
        if task in names
    }


def fetch(name: str, spec: Eval, key: str, _: Path) -> None:
    """Download the data of an eval's benchmarks, and note under `key` where it is kept."""
    used: list[str] = []
    with tasks(name, spec, used):
        write_json(KEPT / f"{key}.json", {"commits": _commits(spec.benchmarks), "folders": used})


def fetched(names: list[str], key: str) -> bool:
    """Whether what `fetch` kept is still there, and of the commits that are pinned now."""
    listing = read_json(KEPT / f"{key}.json") if (KEPT / f"{key}.json").exists() else None
    return bool(listing and listing["commits"] == _commits(names) and all(map(os.path.isdir, listing["folders"])))


def _commits(names: list[str]) -> dict[str, str | None]:
    return {ref.pin: lockfile.read("hub").get(ref.pin) for ref in first_pins(names)}


@contextmanager
def tasks(name: str, spec: Eval, used: list[str]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the harness's manager and the tasks by name. Within, it reads kept data, whose folders go into `used`."""
    import datasets
    from lm_eval.tasks import TaskManager

    allowed = spec.options.get(ALLOW_CODE, False)
    if not isinstance(allowed, bool):
        raise UserError(f"evals.{name}.options.{ALLOW_CODE}: should be true or false, not {allowed!r}.")
    if allowed:
        os.environ["HF_ALLOW_CODE_EVAL"] = "1"  # the same question, as the `evaluate` package asks it
    manager = TaskManager(include_path=spec.options.get("include_path"))
    if unknown := next((task for task in spec.benchmarks if task not in manager.all_tasks), None):
        raise UserError(f"evals.{name}.benchmarks: there is no task '{unknown}'. {nearest(unknown, manager.all_tasks)}")
    found: dict[str, Any] = {}
    reader = _Reader(datasets.load_dataset, used)
    with lm_eval.loading_data_with(reader.load):
        for task in spec.benchmarks:
            found |= _load(name, manager, task, allowed)
            while reader.read:
                ref, commit = reader.read.pop()
                if f"{task} {ref.pin}" not in lockfile.read("benchmarks"):
                    lockfile.write("benchmarks", f"{task} {ref.pin}", commit)
        yield manager, found


def _load(name: str, manager: Any, task: str, allowed: bool) -> dict[str, Any]:
    unsafe = UserError(
        f"evals.{name}.benchmarks: '{task}' runs code that the model writes, with your rights and in no sandbox. "
        f"To allow that, set `options: {{{ALLOW_CODE}: true}}`."
    )
    try:
        loaded = manager.load([task])["tasks"]
    except Exception as error:
        if "HF_ALLOW_CODE_EVAL" in str(error):
            raise unsafe from error
        if ANTLR in f"{error} {error.__cause__}":
            raise _needs_antlr(name, task) from error
        raise UserError(f"evals.{name}.benchmarks: cannot load '{task}': {first_line(error)}") from error
    if not allowed and any(map(lm_eval.runs_code, loaded.values())):
        raise unsafe
    if any(map(lm_eval.grades_with_antlr, loaded.values())) and not version(ANTLR).startswith("4.11"):
        raise _needs_antlr(name, task)
    return loaded


def _needs_antlr(name: str, task: str) -> UserError:
    return UserError(
        f"evals.{name}.benchmarks: '{task}' cannot run beside snaketune. Its grader needs {ANTLR} 4.11 and DVC needs "
        "4.9, so no extra can install both. Make its problems a dataset and use the metric `math_answer`, or run "
        "lm-eval on the release from another virtual environment."
    )


class _Reader:
    def __init__(self, load: Any, used: list[str]) -> None:
        self.own, self.used = load, used
        self.read: list[tuple[HubRef, str]] = []

    def load(self, path: str, name: str | None = None, *more: Any, **options: Any) -> Any:
        from datasets import load_from_disk
        from huggingface_hub import constants

        # `json` or `csv` with `data_files` is a format, and its files are here or at an address.
        is_format = "/" not in path and bool(options.get("data_files") or options.get("data_dir"))
        if options.get("streaming") or Path(path).is_dir() or (is_format and "://" not in repr(options)):
            return self.own(path, name, *more, **options)
        ref = None
        if not is_format:
            ref = hub_dataset(path) or HubRef("dataset", path, str(options.get("revision") or "main"))
            if constants.HF_HUB_OFFLINE and ref.pin not in lockfile.read("hub"):
                say(f"warning: {path} is read from the cache of `datasets`, unpinned. Run once without HF_HUB_OFFLINE.")
                return self.own(path, name, *more, **options)
            options["revision"] = pins.commit_of(ref)
            self.read.append((ref, options["revision"]))
        folder = KEPT / hashes.of_value(repr([path, name, more, sorted(options.items())]))[:20]
        if not folder.exists():
            _keep(partial(self.own, path, name, *more, **options), ref, folder)
        self.used.append(str(folder))
        return load_from_disk(str(folder))


def _keep(load: Any, ref: HubRef | None, folder: Path) -> None:
    from huggingface_hub import HfApi

    if ref:  # `datasets` would hide the cause, or take whatever version its cache holds
        with pins.explained(ref):
            retries.patiently(partial(HfApi().auth_check, ref.repo, repo_type="dataset"), retries.busy)
    KEPT.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=KEPT) as scratch:
        load(cache_dir=f"{scratch}/cache").save_to_disk(f"{scratch}/data")
        with suppress(OSError):  # another eval was first
            Path(scratch, "data").rename(folder)
