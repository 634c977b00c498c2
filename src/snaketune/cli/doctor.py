"""Try this machine's device: versions, each fast path beside the plain one, and their speeds.

It needs no workspace and no network. Paste its output into a bug report. It exits with 1 if a path would be dropped,
or if the machine has a GPU that torch cannot use.
"""

import argparse
import json
import os
import platform
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from snaketune.terminal import size, table

if TYPE_CHECKING:
    from snaketune.cli.checkup import PathCheck
    from snaketune.models.hardware import Hardware

PACKAGES = ("snaketune", "torch", "triton", "transformers", "trl", "peft", "accelerate", "bitsandbytes", "snakemake")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="the same, for a program")


def main(options: argparse.Namespace) -> int:
    from snaketune.cli import checkup
    from snaketune.models import hardware

    if problem := hardware.unusable_gpu():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # so that the CPU is tried, where a stage would stop
    device = hardware.detect()
    facts = machine(device, hardware.driver()) | ({"problem": problem} if problem else {})
    if not options.json:
        print(table([[name, value] for name, value in facts.items()]), end="\n\n", flush=True)
    findings = list(checkup.Checkup(device).findings())
    if options.json:
        print(json.dumps({"machine": facts, "paths": [asdict(finding) for finding in findings]}, indent=2))
    else:
        print(
            table([["Fast path", "Beside", "Result", "Difference", "Plain ms", "ms", "Speed"], *map(_line, findings)])
        )
        print("".join(f"\n{each.path}: dropped, since {each.fault}" for each in findings if each.fault), end="\n")
    return int(bool(problem) or any(finding.fault for finding in findings))


def machine(device: "Hardware", driver: str | None) -> dict[str, str]:
    """Return the facts about this machine that a bug report needs."""
    import torch

    facts = {"device": f"{device}, {size(device.memory)}"}
    if device.device.type == "cuda":
        facts["gpus"] = "{}, compute capability {}.{}".format(
            torch.cuda.device_count(), *torch.cuda.get_device_capability()
        )
    facts |= {"driver": driver or "none", "CUDA of torch": torch.version.cuda or "none"}
    facts |= {"system": platform.platform(), "python": platform.python_version()}
    return facts | {name: _version(name) for name in PACKAGES}


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _line(finding: "PathCheck") -> list[str]:
    if finding.seconds is None or finding.plain_seconds is None:
        return [finding.path, finding.beside, "DROPPED", "", "", "", ""]
    difference = "" if finding.difference is None else f"{finding.difference:.1e}"
    times = [f"{1000 * seconds:.2f}" for seconds in (finding.plain_seconds, finding.seconds)]
    return [
        finding.path,
        finding.beside,
        "agrees",
        difference,
        *times,
        f"{finding.plain_seconds / finding.seconds:.1f}x",
    ]
