"""The environment in which a process sees a simulated GPU."""

import os
from pathlib import Path

TESTS = Path(__file__).parents[1]


def simulated(simulator, gpu):
    paths = os.pathsep.join(filter(None, [str(simulator), str(TESTS / "support"), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": paths, "CARD": gpu, "HF_HUB_OFFLINE": "1"}
