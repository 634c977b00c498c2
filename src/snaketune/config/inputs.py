"""Finds the files that stand behind a name in the config."""

# Any text may be asked about, and Path raises for one that is long or starts with an unknown ~user.
# ruff: noqa: PTH100, PTH110, PTH111, PTH112, PTH207

import ast
import glob
import os
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from snaketune.config.hub import ADAPTER_CONFIG
from snaketune.errors import UserError, nearest
from snaketune.system.files import LOGS, RESULTS, files_under
from snaketune.system.user_code import user_function

OWN_FILES = ("config", "dvc.yaml", "dvc.lock", "snaketune.lock", "snaketune.splits")
WEIGHT_ENDINGS = (".safetensors", ".bin")


def _found(text: str) -> list[Path]:
    path = str(Path(os.path.expanduser(text)))
    return [Path(path)] if os.path.exists(path) else list(map(Path, sorted(glob.glob(path, recursive=True))))


def seen_from(workspace: Path, given: str | Path) -> str:
    """Spell a path so that it holds in the workspace: relative to it if it lies within, and else absolute."""
    if str(given).startswith("~"):
        return str(given)
    path, root = Path(os.path.abspath(given)), os.path.abspath(workspace)  # which keeps links
    return str(path.relative_to(root) if path.is_relative_to(root) else path)


def matching(source: str) -> list[Path]:
    """List the file or folder of that name, or else those that it matches as a glob. None at all is an error."""
    if found := _found(source):
        return found
    path, hint = Path(os.path.expanduser(source)), "Paths are relative to the workspace."
    if os.path.isdir(path.parent) and (beside := [str(other) for other in path.parent.iterdir()]):
        hint = nearest(str(path), beside)
    raise UserError(f"there is no file '{source}'. {hint}")


def source_files(source: str) -> list[Path]:
    """List every file of a source, but for the cache files that `datasets` writes into a saved folder."""
    return [
        file
        for path in matching(source)
        for file in (files_under(path) if path.is_dir() else [path])
        if file == path or not (file.name.startswith("cache-") and file.suffix == ".arrow")
    ]


def option_texts(options: Any, but: str = "") -> Iterator[str]:
    """Yield those of a builder's or metric's options that could be paths."""
    if isinstance(options, dict):
        yield from option_texts([value for name, value in options.items() if name != but], but)
    elif isinstance(options, list):
        for value in options:
            yield from option_texts(value, but)
    elif isinstance(options, str) and len(options) < 4096 and re.search(r"[^./~*? ]", options) and "\0" not in options:
        yield options


def _data_at(text: str) -> list[Path]:
    """List what a text names, without what a run itself writes, which a glob would take in by chance."""
    found, own = [] if text.startswith("/*") else _found(text), {LOGS.name, RESULTS.name, *OWN_FILES}
    if any(path in (LOGS, Path("config")) or RESULTS.resolve().is_relative_to(path.resolve()) for path in found):
        return []
    return [path for path in found if path.parts[0] not in own or Path(text).parts[0] == path.parts[0]]


def names_data(text: str) -> bool:
    """Tell whether an option's text is the path or glob of some data."""
    return bool(_data_at(text))


def option_files(text: str) -> list[Path]:
    """List every file that an option's text names."""
    return [file for path in _data_at(text) for file in source_files(str(path))]


def option_paths(options: Any) -> Iterator[str]:
    """Yield the options that are plain paths of data. A key lists their files, and has one hash for those of a glob."""
    return (t for t in option_texts(options, but="keys") if len(t) < 256 and os.path.exists(t) and names_data(t))


def covers(text: str, path: Path) -> bool:
    """Tell whether a file, folder or glob of the config reaches `path` or something in it, if that existed."""
    named, path = Path(os.path.abspath(os.path.expanduser(text))), Path(os.path.abspath(path))
    if "**" in text:  # which Path.match takes for one level
        return any(fnmatchcase(str(path), each) for each in (str(named), str(named).replace("**/", "")))
    return path.is_relative_to(named) or named.is_relative_to(path) or path.match(str(named))


def model_files(base: str, weights: bool) -> list[Path]:
    """List a model folder's own files; without `weights`, those that a tokenizer reads."""
    folder = Path(base).expanduser()
    if not any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG)):
        cause = "has no config.json, so it is not a whole model" if folder.is_dir() else "is no folder and no Hub name"
        raise UserError(f"'{base}' {cause}. Give a folder written by save_pretrained, or OWNER/NAME.")
    return [
        path
        for path in sorted(folder.iterdir())
        if path.is_file() and not path.name.startswith(".") and path.suffix != ".md"
        if weights or path.suffix not in WEIGHT_ENDINGS
    ]


def code_files(file: Path | str) -> list[Path]:
    """List a user's Python file, and the modules beside it or in the workspace that it imports, however deep."""
    matching(str(file := Path(file)))
    found, waiting = set(), [file]
    while waiting:
        current = waiting.pop()
        if current in found:
            continue
        found.add(current)
        try:
            tree = ast.parse(current.read_bytes())
        except (SyntaxError, ValueError) as error:
            raise UserError(f"{current}:{getattr(error, 'lineno', 1)}: not valid Python: {error.args[0]}.") from None
        for node in ast.walk(tree):
            roots = [file.parent, Path()]
            if isinstance(node, ast.Import):
                modules = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                modules = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
                roots = list(current.parents[node.level - 1 : node.level]) if node.level else roots
            else:
                continue
            for parts in (module.split(".") for module in modules):
                stems = [root.joinpath(*parts[:length]) for root in roots for length in range(1, len(parts) + 1)]
                waiting += [p for stem in stems for p in (stem.with_suffix(".py"), stem / "__init__.py") if p.is_file()]
    return sorted(found)


def require_functions(names: Iterable[str]) -> None:
    """Stop if one of these that is a user's own function is not even spelt in its file."""
    for file, function in filter(None, map(user_function, names)):
        text = file.read_text(errors="replace") if file.exists() else function  # a user's rule has yet to make it
        if not re.search(rf"\b{function}\b|import \*", text):
            defined = re.findall(r"(?m)^(?:async )?def (\w+)", text)
            raise UserError(f"{file}: has no function '{function}'. {nearest(function, defined)}")
