"""A deadline counts work and blocked time, and not the wait for a core."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from multiprocessing import Pipe

import pytest

from snaketune.system.deadline import Deadline

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who waits for a core")

WORK = "import time\nend = time.thread_time() + 0.1\nwhile time.thread_time() < end: pass"
SPIN = "while True: pass"
PLACES = {
    "itself": "exec({!r})",
    "a thread": "import threading; t = threading.Thread(target=exec, args=({!r}, dict())); t.start(); t.join()",
    "a child": "import subprocess, sys; subprocess.run([sys.executable, '-IS', '-c', {!r}])",
}


@contextmanager
def running(code, nice=0):
    """Every such process is on one core. The pipe can be read once it has ended."""
    ours, theirs = Pipe()
    pin = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); os.nice({nice})\n"
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-IS", "-c", pin + code], pass_fds=[theirs.fileno()], process_group=0
        )
    with process, ours:
        try:
            yield process.pid, ours
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("code", [SPIN, "import time; time.sleep(600)", "import time\nwhile True: time.sleep(0.01)"])
def test_a_hang_passes_its_deadline(place, code):
    with running(PLACES[place].format(code)) as (pid, pipe):
        started = time.monotonic()
        assert not Deadline(pid, 0.15).wait(pipe)
        assert time.monotonic() - started >= 0.15


@pytest.mark.parametrize("place", PLACES)
def test_waiting_for_a_core_is_not_counted(place):
    with running(SPIN), running(PLACES[place].format(WORK), nice=8) as (pid, pipe):
        started = time.monotonic()
        assert Deadline(pid, 0.4).wait(pipe)
        assert time.monotonic() - started > 0.4, "the load was too light to show anything"
