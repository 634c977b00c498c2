"""Gathers, in `wheels/`, what `gpu_check.py` needs on a machine with no network, at the versions installed here.

That machine must have torch 2.11 or later, numpy, pandas, pyarrow, scipy and matplotlib, which are too large to bring.
"""

import argparse
import shutil
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = Path(__file__).resolve().parents[1]
WANTED = ("trl", "peft", "pydantic", "ruamel.yaml", "tenacity", "pytest", "pytest-xdist")
ASSUMED = ("torch", "numpy", "pandas", "pyarrow", "scipy", "matplotlib")
LIMIT = 64 << 20
GLIBC = ("2_28", "2_27", "2_24", "2_17", "2_12", "2_5")


def needed() -> list[str]:
    found, waiting = set(), list(WANTED)
    while waiting:
        if (name := canonicalize_name(waiting.pop())) not in (*found, *ASSUMED):
            found.add(name)
            needs = map(Requirement, requires(name) or ())
            waiting += [each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]
    return [f"{name}=={version(name)}" for name in sorted(found)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="of that machine")
    parser.add_argument("--processor", default="x86_64", choices=["x86_64", "aarch64"])
    options, folder, pip = parser.parse_args(), PROJECT / "wheels", [sys.executable, "-m", "pip", "--quiet"]
    shutil.rmtree(folder, ignore_errors=True)
    platforms = [
        f"--platform=manylinux{kind}_{options.processor}" for kind in ("2014", *(f"_{each}" for each in GLIBC))
    ]
    target = ["--only-binary=:all:", f"--python-version={options.python_version}", *platforms]
    subprocess.run([*pip, "download", "--no-deps", *target, "--dest", folder, *needed()], check=True)
    # For its version number alone: the checkout's own source comes first on the path.
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, PROJECT], check=True)
    total = sum(path.stat().st_size for path in folder.iterdir())
    print(f"{folder}: {total / 2**20:.1f} MiB")
    if total > LIMIT:
        sys.exit(f"error: that is over {LIMIT >> 20} MiB. Add a package that the machine has to ASSUMED.")


if __name__ == "__main__":
    main()
