"""Installs the pinned torch: a CUDA build where there is a GPU, and otherwise a CPU build if pip can find one."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path


def pip(*arguments: str, quietly: bool = False) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--constraint", sys.argv[1], *arguments]
    return subprocess.run(command, capture_output=quietly, check=False).returncode == 0


pin = next(line for line in Path(sys.argv[1]).read_text().splitlines() if line.startswith("torch=="))
if (
    shutil.which("nvidia-smi")
    and subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).returncode == 0
):
    # `===` matches the plain version alone, and so never a `+cpu` build.
    sys.exit(not pip(pin.replace("==", "===")))
if platform.system() != "Linux" or not pip(f"{pin}+cpu", quietly=True):
    if platform.system() == "Linux":
        print("pip finds no CPU build of torch, so it takes the larger CUDA build. To avoid that, set")
        print("PIP_EXTRA_INDEX_URL to the CPU index that PyTorch's install page names.")
    sys.exit(not pip(pin))
