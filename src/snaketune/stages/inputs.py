"""The files that stand behind a name in the config."""

import ast
import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snaketune.config.hub import ADAPTER_CONFIG
from snaketune.errors import UserError, nearest
from snaketune.stages.files import LOGS, RESULTS, files_under

WEIGHT_ENDINGS = (".safetensors", ".bin")


def matching(source: str) -> list[Path]:
    """The file or folder of that name, or else those that it matches as a glob."""
    path = Path(source).expanduser()
    if path.exists():
        return [path]
    if found := sorted(glob.glob(str(path), recursive=True)):  # noqa: PTH207 - Path.glob takes no absolute pattern
        return list(map(Path, found))
    hint = "Paths are relative to the workspace."
    if path.parent.is_dir() and (beside := [str(other) for other in path.parent.iterdir()]):
        hint = nearest(str(path), beside)
    raise UserError(f"there is no file '{source}'. {hint}")


def source_files(source: str) -> list[Path]:
    """`datasets` writes cache files into a saved folder when it is used. They are not data."""
    return [
        file
        for path in matching(source)
        for file in (files_under(path) if path.is_dir() else [path])
        if file == path or not (file.name.startswith("cache-") and file.suffix == ".arrow")
    ]


def option_paths(options: Any) -> Iterator[str]:
    """Those of a builder's or metric's options that name a file or folder of data. A JSON object's `keys` are words."""
    if isinstance(options, dict):
        yield from option_paths([value for name, value in options.items() if name != "keys"])
    elif isinstance(options, list):
        for value in options:
            yield from option_paths(value)
    elif isinstance(options, str) and 0 < len(options) < 256 and options.strip("./~ ") and "\0" not in options:
        path = Path(options)
        if (
            path.exists()
            and path not in (LOGS, Path("config"))
            and not RESULTS.resolve().is_relative_to(path.resolve())
        ):
            yield options


def model_files(base: str, weights: bool) -> list[Path]:
    """A model folder's own files; without `weights`, those that a tokenizer reads."""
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


def code_files(file: Path) -> list[Path]:
    """A user's Python file, and the modules beside it or in the workspace that it imports, however indirectly."""
    matching(str(file))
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
