"""Everything that needs a GPU, offline and within 8 minutes: `doctor`, the GPU tests, and speeds beside other tools'.

It writes one JSON file, and exits with 1 if a test fails, a fast path is dropped or one of snaketune's parts is cut
short. A missed target is only reported. This file imports nothing that the wheels bring.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
TESTS = [
    "gpu",
    "compute/test_kernels.py",
    "inference/test_generation.py",
    "parity/test_stock_sft.py",
    "training/test_passes.py",
]
TARGETS = {"unshared": 1.2, "spider": 2.5, "agent": 4.0, "generation": 5.0}
"""Times as fast as TRL's best setting, or as `generate`, on an H100."""
WARM_UP = 2
"""Steps that are not counted, on any side."""
SHARES = {"doctor": 0.2, "tests": 0.35}
"""Of the time, at most, so that the speeds are reached."""


class Parts:
    """Runs each part as a process, and stops the one that reaches the deadline."""

    def __init__(self, folder: Path, seconds: float) -> None:
        self.folder, self.seconds, self.deadline = folder, seconds, time.monotonic() + seconds
        self.records: dict[str, dict[str, Any]] = {}
        paths = [HERE.parent / "src", HERE, folder / "packages", *filter(None, [os.environ.get("PYTHONPATH")])]
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
        self.variables = os.environ | offline | {"PYTHONPATH": os.pathsep.join(map(str, paths))}

    def run(self, name: str, *arguments: Any) -> bool:
        began, log = time.monotonic(), self.folder / f"{name}.log"
        seconds = min(self.deadline - began, SHARES.get(name, 1) * self.seconds)
        with log.open("w") as errors, (self.folder / f"{name}.out").open("w") as output:
            streams: dict[str, Any] = {"stdout": output, "stderr": errors, "start_new_session": True}
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)], cwd=self.folder, env=self.variables, **streams
            )
        try:
            status = "failed" if process.wait(max(0, seconds)) else "done"
        except subprocess.TimeoutExpired:
            status = "out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        self.records[name] = {"status": status, "seconds": round(time.monotonic() - began, 1)}
        if status != "done":
            self.records[name]["output"] = "".join(each.read_text()[-3000:] for each in (log.with_suffix(".out"), log))
        print(f"{name}: {status}, {self.records[name]['seconds']:.0f} s", flush=True)
        return status == "done"

    def read(self, file: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder / file).read_text())
        except (OSError, ValueError):  # its part's record says why
            return {}


def tested(parts: Parts, files: list[str]) -> dict[str, Any]:
    workers = ["-n", min(8, (os.cpu_count() or 1) // 2)] if (os.cpu_count() or 1) > 3 else []
    chosen, report = [HERE.parent / "tests" / file for file in files], parts.folder / "tests.xml"
    parts.run("tests", "-m", "pytest", "-q", *workers, f"--junitxml={report}", "-p", "no:cacheprovider", *chosen)
    found: dict[str, Any] = {"passed": 0, "failed": {}, "skipped": {}}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        if (bad := next((each for each in case if each.tag in ("failure", "error")), None)) is not None:
            found["failed"][case.get("name")] = (bad.text or "")[-2000:]
        elif (skip := case.find("skipped")) is not None:
            found["skipped"][case.get("name")] = skip.get("message")
        else:
            found["passed"] += 1
    return found


def mean(found: dict[str, Any], key: str) -> float:
    values = found.get(key, [1])  # a setting that failed has no tokens
    return statistics.mean(values[WARM_UP:] or values)


def best(settings: dict[str, Any], tokens: float) -> dict[str, Any] | None:
    """The quickest setting that ran, and its seconds for so many tokens: packing makes steps of another size."""
    timed = {label: found for label, found in settings.items() if "seconds" in found}
    means = {label: mean(found, "seconds") * tokens / mean(found, "tokens") for label, found in timed.items()}
    return {"setting": (label := min(means, key=means.__getitem__)), "seconds": means[label]} if means else None


def compared(sides: dict[str, dict[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for work, settings in sides["snaketune"].items():
        tokens = max(mean(each, "tokens") for each in settings.values())
        if own := best(settings, tokens):
            others = {side: best(each.get(work, {}), tokens) for side, each in sides.items() if side != "snaketune"}
            beside = {
                side: each | {"speed_up": each["seconds"] / own["seconds"]} for side, each in others.items() if each
            }
            found[work] = {"seconds": own["seconds"], "beside": beside}
            if work in TARGETS and (stock := beside.get("trl") or beside.get("generate")):
                found[work] |= {"target": TARGETS[work], "met": stock["speed_up"] >= TARGETS[work]}
    return found


def measured(parts: Parts, shape: str, steps: int, prompts: int) -> dict[str, dict[str, Any]]:
    making = f"import gpu_steps, pathlib; gpu_steps.enter(pathlib.Path.cwd(), {shape!r}, {steps})"
    sides: dict[str, dict[str, Any]] = {"snaketune": {}}
    if not parts.run("workspace", "-c", making):
        return sides
    order = [("steps", "snaketune"), ("replies", "snaketune"), ("replies", "generate"), ("steps", "trl")]
    for kind, side in order + [each for each in (("steps", "unsloth"), ("replies", "vllm")) if find_spec(each[1])]:
        parts.run(f"{kind} of {side}", HERE / f"gpu_{kind}.py", side, *[prompts] * (kind == "replies"))
        sides[side] = sides.get(side, {}) | parts.read(f"{kind}-{side}.json")
    return sides


def faults(result: dict[str, Any]) -> list[str]:
    own = {name: part for name, part in result["parts"].items() if not name.endswith(("unsloth", "vllm"))}
    found = [f"{name}: {part['status']}" for name, part in own.items() if part["status"] != "done"]
    found += [f"{each['path']}: {each['fault']}" for each in result["doctor"].get("paths", []) if each["fault"]]
    found += [f"{name} failed" for name in result["tests"].get("failed", {})]
    for work, settings in result["sides"]["snaketune"].items():
        dropped = settings["defaults"].get("fast_paths", {}).get("dropped", {})
        found += [f"{work}: {each}" for each in (*dropped.items(), settings["defaults"].get("error")) if each]
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--wheels", type=Path, default=HERE.parent / "wheels", help="used if it exists")
    parser.add_argument("--seconds", type=float, default=465, help="for all parts together")
    parser.add_argument("--shape", default="1.7B", choices=["1.7B", "tiny"])
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--prompts", type=int, default=512)
    parser.add_argument("--tests", nargs="*", default=TESTS, help="in tests/")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts = Parts(Path(folder), options.seconds)
        if wheels := sorted(options.wheels.resolve().glob("*.whl")):
            flags = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", "packages"]
            parts.run("wheels", "-m", "pip", "install", *flags, *wheels)
        if not parts.run("gpu", "-c", "import torch, sys; sys.exit(not torch.cuda.is_available())"):
            sys.exit(f"error: {sys.executable} has no torch that can use a GPU. `snaketune doctor` may say why.")
        parts.run("doctor", "-m", "snaketune", "doctor", "--json")
        result = {"doctor": parts.read("doctor.out"), "tests": tested(parts, options.tests) if options.tests else {}}
        sides = measured(parts, options.shape, options.steps, options.prompts)
    result |= {"shape": options.shape, "speeds": compared(sides), "sides": sides, "parts": parts.records}
    options.out.write_text(json.dumps({"faults": (found := faults(result))} | result, indent=1) + "\n")
    for work, speed in result["speeds"].items():
        ratios = ", ".join(
            f"{each['speed_up']:.2f}x {side} ({each['setting']})" for side, each in speed["beside"].items()
        )
        target = (
            f"; the target of {speed['target']}x is {'met' if speed['met'] else 'missed'}" if "met" in speed else ""
        )
        print(f"{work}: {speed['seconds']:.3f} s, {ratios}{target}")
    print(*(f"fault: {each}" for each in found), f"wrote {options.out}", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
