"""Writes the findings of `doctor` and of pytest as they come, a line each, so that a part which is stopped keeps them.

`python gpu_findings.py` runs the doctor, and `pytest -p gpu_findings` notes the tests.
"""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

FILE = Path("findings.jsonl").absolute()


def note(**finding: Any) -> None:
    with FILE.open("a") as lines:
        lines.write(json.dumps(finding) + "\n")


def pytest_runtest_logreport(report: Any) -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ and (report.when == "call" or not report.passed):
        detail = report.longrepr[2] if report.skipped else report.longreprtext[-2000:]
        note(test=report.nodeid.rpartition("::")[2], outcome=report.outcome, detail=detail)


if __name__ == "__main__":
    from snaketune.cli import checkup, doctor
    from snaketune.models import hardware

    note(machine=doctor.machine(device := hardware.detect(), hardware.driver()))
    for each in checkup.Checkup(device).findings():
        note(path=asdict(each))
