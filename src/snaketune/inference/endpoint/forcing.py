"""Tells the work of a forced stage, in whichever process, from when an endpoint's cached replies count."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

VARIABLE = "SNAKETUNE_FORCED_AT"


def since() -> int:
    """Return when the running stage was forced, in nanoseconds; 0 if it was not."""
    return int(os.environ.get(VARIABLE, 0))


@contextmanager
def forced(at: int | None = None) -> Iterator[None]:
    """Mark the work inside as forced. An outer mark stays, so that stages forced together pay once for a reply."""
    if since():
        yield
        return
    os.environ[VARIABLE] = str(at or time.time_ns())
    try:
        yield
    finally:
        del os.environ[VARIABLE]
