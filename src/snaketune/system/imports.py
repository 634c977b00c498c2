"""Records the modules that a user's code imports by ways that only running it shows, such as `importlib`.

They are listed in the stage's work folder as they load, by whichever process loads them, and then in its stamp.
"""

import inspect
import json
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from snaketune.system import hashes

LISTING = "imported.jsonl"
VARIABLE = "SNAKETUNE_IMPORTED"
USERS_MODULE = "snaketune_user_"
INSTALLED = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), str(Path(__file__).parents[1]))

_seen: set[str] = set()


@contextmanager
def listed_in(folder: Path) -> Iterator[None]:
    """Have this process and its children list such modules in `folder`, within this block."""
    os.environ[VARIABLE] = str((folder / LISTING).absolute())
    try:
        yield
    finally:
        del os.environ[VARIABLE]


def listed(folder: Path) -> dict[str, str]:
    """Return each listed module's hash as it first loaded. A kill may have cut the last line short."""
    lines = (folder / LISTING).read_text().splitlines() if (folder / LISTING).exists() else []
    return dict(sorted(dict(json.loads(line) for line in reversed(lines) if line.endswith('"]')).items()))


def changed(imported: dict[str, str]) -> list[str]:
    """List the modules that were edited since. One that this machine lacks is no reason to train again."""
    return [name for name, digest in imported.items() if Path(name).is_file() and hashes.of_file(Path(name)) != digest]


def watch() -> None:
    """Start recording, before a user's file is loaded.

    What an earlier stage of this process imported is forgotten, since it must load anew to be seen.
    """
    for name, module in list(sys.modules.items()) if _seen else ():
        if getattr(module, "__dict__", {}).get("__file__") in _seen:
            del sys.modules[name]
    _listen()


@cache
def _listen() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "exec" or VARIABLE not in os.environ:
        return
    file = Path(name := getattr(arguments[0], "co_filename", "")).absolute()
    if (
        any(file.is_relative_to(each) for each in INSTALLED)
        or {"site-packages", "dist-packages"} & {*file.parts}
        or not file.is_file()
    ):
        return
    callers = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if any(caller.startswith(USERS_MODULE) for caller in callers):
        _seen.add(name)
        with Path(os.environ[VARIABLE]).open("a") as listing:
            listing.write("\n" + json.dumps([os.path.relpath(file), hashes.of_file(file)]))
