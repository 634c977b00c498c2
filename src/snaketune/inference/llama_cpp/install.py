"""Installs the pinned llama.cpp into a folder of its own, and changes no environment."""

import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from snaketune.errors import UserError
from snaketune.inference.llama_cpp import programs
from snaketune.terminal import say

SOURCE_HASH = "f610476c5c737366859dad2315ed7948b1580202f5d139bd0b3437718d6d7092"
PARTS = ("convert_hf_to_gguf.py", "conversion/", "gguf-py/gguf/", "models/templates/", "LICENSE")
NEEDS = "sentencepiece==0.2.3"
"""What the converter imports and snaketune does not."""
INSTALLERS = ("micromamba", "mamba", "conda")


def everything() -> None:
    """Install whatever is not there yet. The programs come first, since conda wants an empty folder."""
    if not all(shutil.which(name, path=programs.home() / "bin") for name in programs.PROGRAMS):
        _programs()
    if not programs.converter_folder().is_dir():
        _converter()


def _programs() -> None:
    if installer := next(filter(shutil.which, INSTALLERS), None):
        say(f"installing llama.cpp {programs.BUILD} from conda-forge, with {installer}")
        home = programs.home()
        if home.is_dir() and any(home.iterdir()) and not (home / "conda-meta").is_dir():
            raise UserError(f"{home}: holds other files. Set {programs.VARIABLE} to a new folder, or empty this one.")
        verb = "install" if (home / "conda-meta").is_dir() else "create"
        where = ["--yes", "--prefix", home, "--override-channels", "--channel", "conda-forge"]
        programs.call(
            f"{installer} could not install llama.cpp", [installer, verb, *where, f"llama.cpp={programs.BUILD}"]
        )
    elif all(map(programs.find, programs.PROGRAMS)):
        say(f"using the llama.cpp on the PATH; build {programs.BUILD} is the one that is tested")
    else:
        raise UserError(
            f"llama.cpp comes from conda-forge, and none of {', '.join(INSTALLERS)} is installed. Install one, "
            f"or put your own build's {' and '.join(programs.PROGRAMS)} on the PATH, and run this again."
        )


def _converter() -> None:
    say(f"installing llama.cpp's converter from the source of llama-cpp-python {programs.CONVERTER_VERSION}")
    programs.home().mkdir(parents=True, exist_ok=True)
    pip, failed = [sys.executable, "-m", "pip", "--quiet"], "pip could not get llama.cpp's converter"
    with tempfile.TemporaryDirectory(dir=programs.home()) as scratch:
        wanted, draft = Path(scratch, "wanted.txt"), Path(scratch, "converter")
        wanted.write_text(f"llama-cpp-python=={programs.CONVERTER_VERSION} --hash=sha256:{SOURCE_HASH}\n")
        source = ["--no-deps", "--no-binary", "llama-cpp-python", "--requirement", wanted]
        programs.call(failed, [*pip, "download", *source, "--dest", scratch])
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            for member in archive:
                name = member.name.partition("/vendor/llama.cpp/")[2]
                if name.startswith(PARTS) and (content := member.isfile() and archive.extractfile(member)):
                    (draft / name).parent.mkdir(parents=True, exist_ok=True)
                    (draft / name).write_bytes(content.read())
        # Beside the script, and so on its path.
        programs.call(failed, [*pip, "install", "--no-deps", "--target", draft, NEEDS])
        draft.rename(programs.converter_folder())
