"""Records a step's kernels as a CUDA graph, so that each later step costs one launch and no Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from snaketune.compute import fast_paths

NAME = "CUDA graphs"


@cache
def _stream() -> Any:
    """Return the one stream for all graphs, since cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream()


class Replayed:
    """A step that is replayed from a CUDA graph. Each call does its work once.

    `step` may change only tensors that outlive it, and those last of all.

    The first call compiles and proves what it needs. The second shows that it never waits for the device, which would
    break a capture half way. The third is captured.
    """

    def __init__(self, step: Callable[[], None]) -> None:
        self.step, self.calls = step, 0
        self.graph: Any = torch.cuda.CUDAGraph()
        self.stream = _stream()

    def __call__(self) -> None:
        self.calls += 1
        if self.calls in (2, 3) and NAME not in fast_paths.dropped:
            if reason := fast_paths.failure(self._without_waits if self.calls == 2 else self._capture):
                fast_paths.drop(NAME, reason)
            elif self.calls == 2:
                return
        if self.calls == 1 or NAME in fast_paths.dropped:
            self.step()
        else:
            self.graph.replay()
            fast_paths.taken[NAME] += 1

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """A capture needs a stream of its own. `torch.cuda.graph` would also empty the allocator's cache each time."""
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

    def _without_waits(self) -> None:
        before = torch.cuda.get_sync_debug_mode()
        with self._aside():
            torch.cuda.set_sync_debug_mode("error")
            try:
                self.step()
            finally:
                torch.cuda.set_sync_debug_mode(before)

    def _capture(self) -> None:
        with self._aside():
            self.graph.capture_begin(capture_error_mode="thread_local")  # NCCL's watchdog thread goes on meanwhile
            try:
                self.step()
            finally:
                self.graph.capture_end()
