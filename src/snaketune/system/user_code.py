"""Loads a function from a user's Python file."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from snaketune.errors import UserError, first_line, nearest
from snaketune.system import imports


def user_function(name: str) -> tuple[Path, str] | None:
    """Split `my_code.py:function` into its file and its name. Return None for any other name."""
    file, _, function = name.rpartition(":")
    return (Path(file), function) if file.endswith(".py") and function.isidentifier() else None


def load_function(file: Path, name: str) -> Callable[..., Any]:
    """Load a function of the user's, which may import modules that lie beside its file or in the workspace."""
    imports.watch()
    sys.path[:0] = [str(file.parent.resolve()), str(Path.cwd())]
    # Python trusts a compiled copy by size and mtime, which an edit can keep.
    sys.pycache_prefix, prefix = str(Path.cwd() / ".snaketune" / "no-pycache"), sys.pycache_prefix
    sys.dont_write_bytecode, writes = True, sys.dont_write_bytecode
    spec = importlib.util.spec_from_file_location(imports.USERS_MODULE + file.stem, file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UserError(f"{where(error, file)}: {type(error).__name__}: {first_line(error)}. Mend it.") from error
    finally:
        sys.pycache_prefix, sys.dont_write_bytecode = prefix, writes
    if not callable(function := getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value) or inspect.isclass(value)]
        raise UserError(f"{file}: has no function '{name}'. {nearest(name, functions)}")
    return function


def where(error: BaseException, file: Path) -> str:
    """Return the `file:line` of the user's file at which an error arose."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(file.name)]
    return f"{file}:{lines[-1] if lines else getattr(error, 'lineno', 1)}"
