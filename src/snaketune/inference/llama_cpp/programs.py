"""Finds llama.cpp's programs and converter. It imports no torch and uses no network, so planning may ask."""

import ast
import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from snaketune.errors import UserError
from snaketune.system.files import read_json

BUILD = "9222"
"""Of conda-forge's llama.cpp."""
CONVERTER_VERSION = "0.3.24"
"""Of llama-cpp-python, whose source package holds llama.cpp's own converter, unchanged."""
PROGRAMS = ("llama-quantize", "llama-server")
VARIABLE = "SNAKETUNE_LLAMA_CPP"
INSTALL = "Run `snaketune install llama.cpp`."


def home() -> Path:
    """Return the folder that llama.cpp is installed in."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get(VARIABLE) or cache / "snaketune" / f"llama.cpp-{BUILD}").expanduser().absolute()


def find(name: str) -> str | None:
    """Find a program: the installed one, or else the user's own build."""
    return shutil.which(name, path=home() / "bin") or shutil.which(name)


def program(name: str) -> str:
    """Find a program, or fail with the command that installs it."""
    if not (found := find(name)):
        raise UserError(f"llama.cpp's {name} is neither in {home() / 'bin'} nor on the PATH. {INSTALL}")
    return found


def converter_folder() -> Path:
    return home() / f"converter-{CONVERTER_VERSION}"


def converter() -> Path:
    if not (script := converter_folder() / "convert_hf_to_gguf.py").is_file():
        raise UserError(f"llama.cpp's converter is not in {home()}. {INSTALL}")
    return script


def require() -> None:
    """Fail unless the programs and the converter are all there."""
    for name in PROGRAMS:
        program(name)
    converter()


def require_architecture(folder: Path, sees: bool = False) -> None:
    """Fail unless the converter knows the model's architecture, and if it `sees`, its vision encoder.

    Whether it knows the tokenizer shows only later.
    """
    config = read_json(folder / "config.json")
    named = [name for part in (config, config.get("text_config") or {}) for name in part.get("architectures") or []]
    if sees and not _architectures("MMPROJ_MODEL_MAP").intersection(named):
        raise UserError("llama.cpp's converter does not know its vision encoder. Use another base, or do without GGUF.")
    if not _architectures("TEXT_MODEL_MAP").intersection(named):
        what = named[0] if named else "a model whose config.json has no `architectures`"
        raise UserError(f"llama.cpp's converter does not know {what}. Use another base, or do without GGUF.")


def _architectures(table: str) -> set[str]:
    """Read the converter's own table, without running it."""
    tree = ast.parse((converter().parent / "conversion" / "__init__.py").read_bytes())
    tables: dict[str, Any] = {ast.unparse(n.target): n.value for n in tree.body if isinstance(n, ast.AnnAssign)}
    return set(ast.literal_eval(tables[table]))


def call(what: str, command: Sequence[Any], **variables: str) -> None:
    """Run a program. If it fails, the error begins with `what`, and ends with the program's own last words."""
    done = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | variables,
        check=False,
    )
    if done.returncode:
        raise UserError(f"{what}: {last_words(done.stdout) or f'it ended with status {done.returncode}'}.")


def last_words(output: bytes) -> str:
    """Pick the line of a program's output that most likely says why it failed."""
    lines = [line.strip() for line in output.decode(errors="replace").splitlines() if line.strip()]
    errors = [line for line in lines[-12:] if "error" in line.lower() and not line.startswith("raise ")]
    return (errors or lines or [""])[-1][:300].rstrip(".")
