"""Everything that needs a GPU, offline and within 8 minutes: `doctor`, the GPU tests, and speeds beside other tools'.

It rewrites one JSON file as results come, and exits with 1 if a test fails, a fast path is dropped or one of
snaketune's parts is cut short. A missed target is only reported.
This file imports nothing that the wheels bring.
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
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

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
PARTS = ["doctor", "tests", "long", "speeds"]
SHARES = {"doctor": 0.15, "tests": 0.3, "long": 0.15}
"""Of the time, at most, where the speeds are still to be reached."""
LONG = "gpu/test_long_runs.py::test_memory_is_flat[grpo-10-200]"
SIDES = [("steps", "snaketune"), ("replies", "snaketune"), ("replies", "generate"), ("steps", "trl")]
SIDES += [("steps", "unsloth"), ("replies", "vllm")]


class Parts:
    """Runs each part as a process, and stops the one that reaches the deadline."""

    def __init__(self, folder: Path, seconds: float, shares: dict[str, float]) -> None:
        self.folder, self.seconds, self.deadline = folder, seconds, time.monotonic() + seconds
        self.shares, self.on_progress = shares, lambda: None
        self.records: dict[str, dict[str, Any]] = {}
        paths = [HERE.parent / "src", HERE, folder / "packages", *filter(None, [os.environ.get("PYTHONPATH")])]
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1"}
        self.variables = os.environ | offline | {"PYTHONPATH": os.pathsep.join(map(str, paths))}

    def run(self, name: str, *arguments: Any) -> bool:
        began, log = time.monotonic(), self.folder / f"{name}.log"
        seconds = min(self.deadline - began, self.shares.get(name, 1) * self.seconds)
        with log.open("w") as errors, (self.folder / f"{name}.out").open("w") as output:
            streams: dict[str, Any] = {"stdout": output, "stderr": errors, "start_new_session": True}
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)], cwd=self.folder, env=self.variables, **streams
            )
        self.records[name] = {"status": "not ended"}
        try:
            while process.poll() is None and time.monotonic() < began + seconds:
                self.on_progress()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
            status = {None: "out of time", 0: "done"}.get(process.returncode, "failed")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        self.records[name] = {"status": status, "seconds": round(time.monotonic() - began, 1)}
        if status != "done":
            self.records[name]["output"] = "".join(each.read_text()[-3000:] for each in (log.with_suffix(".out"), log))
        print(f"{name}: {status}, {self.records[name]['seconds']:.0f} s", flush=True)
        return status == "done"

    def findings(self) -> list[dict[str, Any]]:
        file = self.folder / "findings.jsonl"
        return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []

    def read(self, file: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder / file).read_text())
        except (OSError, ValueError):  # its part's record says why
            return {}


def doctored(parts: Parts) -> dict[str, Any]:
    found = [each for each in parts.findings() if "test" not in each]
    return {"machine": found[0]["machine"], "paths": [each["path"] for each in found[1:]]} if found else {}


def run_tests(parts: Parts, name: str, *chosen: Any) -> None:
    workers = ["-n", min(8, (os.cpu_count() or 1) // 2)] if (os.cpu_count() or 1) > 3 and name == "tests" else []
    parts.run(name, "-m", "pytest", "-q", *workers, "-p", "gpu_findings", "-p", "no:cacheprovider", *chosen)


def tested(parts: Parts) -> dict[str, Any]:
    reports = [each for each in parts.findings() if "test" in each]
    found = {
        outcome: {each["test"]: each["detail"] for each in reports if each["outcome"] == outcome}
        for outcome in ("failed", "skipped")
    }
    return {"passed": sum(each["outcome"] == "passed" for each in reports)} | found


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


def run_speeds(parts: Parts, shape: str, steps: int, prompts: int) -> None:
    making = f"import gpu_steps, pathlib; gpu_steps.enter(pathlib.Path.cwd(), {shape!r}, {steps})"
    if parts.run("workspace", "-c", making):
        for kind, side in (each for each in SIDES if each[1] not in ("unsloth", "vllm") or find_spec(each[1])):
            parts.run(f"{kind} of {side}", HERE / f"gpu_{kind}.py", side, *[prompts] * (kind == "replies"))


def measured(parts: Parts) -> dict[str, dict[str, Any]]:
    sides: dict[str, dict[str, Any]] = {"snaketune": {}}
    for kind, side in SIDES:
        if found := parts.read(f"{kind}-{side}.json"):
            sides[side] = sides.get(side, {}) | found
    return sides


def write(parts: Parts, shape: str, out: Path) -> dict[str, Any]:
    """Write all that is known so far."""
    sides = measured(parts)
    result = {"doctor": doctored(parts), "tests": tested(parts), "shape": shape, "speeds": compared(sides)}
    result |= {"sides": sides, "parts": parts.records}
    result = {"faults": faults(result)} | result
    (draft := out.with_name(f".{out.name}")).write_text(json.dumps(result, indent=1) + "\n")
    draft.replace(out)
    return result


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
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS, help="fewer share all of the time")
    parser.add_argument("--tests", nargs="+", default=TESTS, help="in tests/")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts = Parts(Path(folder), options.seconds, SHARES if "speeds" in options.parts else {})
        if wheels := sorted(options.wheels.resolve().glob("*.whl")):
            flags = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", "packages"]
            parts.run("wheels", "-m", "pip", "install", *flags, *wheels)
        if not parts.run("gpu", "-c", "import torch, sys; sys.exit(not torch.cuda.is_available())"):
            sys.exit(f"error: {sys.executable} has no torch that can use a GPU. `snaketune doctor` may say why.")
        parts.on_progress = partial(write, parts, options.shape, options.out)
        if "doctor" in options.parts:
            parts.run("doctor", HERE / "gpu_findings.py")
        if "tests" in options.parts:
            run_tests(parts, "tests", *(HERE.parent / "tests" / file for file in options.tests))
        if "long" in options.parts:
            run_tests(parts, "long", "-m", "slow", HERE.parent / "tests" / LONG)
        if "speeds" in options.parts:
            run_speeds(parts, options.shape, options.steps, options.prompts)
        result = write(parts, options.shape, options.out)
    found = result["faults"]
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
