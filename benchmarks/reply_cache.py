"""CPU time to look up one row in a cache of many files, and in one of ten times as many.

python benchmarks/reply_cache.py [FILES]
"""

import sys
import tempfile
import time
from contextlib import chdir

from snaketune.config.endpoints import Endpoint
from snaketune.inference.cache import ReplyCache
from snaketune.inference.endpoint.client import EndpointClient
from snaketune.inference.request import Request
from snaketune.system import hashes

ENDPOINT = Endpoint(url="http://localhost:8080/v1", model="never-called")
REQUEST = Request({"prompt": [{"role": "user", "content": "Hello"}]}, 16)
ENTRY = {"message": {"content": "Hi"}, "finish": "stop", "tokens": [6, 2]}


def seconds(files: int) -> float:
    """Return the least of five lookups, each by a new client. Every earlier run has left a file of one reply."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for number in range(files):
            ReplyCache(ENDPOINT.identity).put(hashes.of_value(number), 16, ENTRY, 2, True)
        times = []
        for _ in range(5):
            start, client = time.process_time(), EndpointClient("api", ENDPOINT)
            assert len(client.uncached([REQUEST])) == 1
            times.append(time.process_time() - start)
            assert len(client.cache.places) == files
        return min(times)


if __name__ == "__main__":
    size = int(sys.argv[1]) if sys.argv[1:] else 500
    small, large = seconds(size), seconds(10 * size)
    print(f"{size:,} files: {small:.3f} s; {10 * size:,} files: {large:.3f} s; {large / small:.1f} times as long")
