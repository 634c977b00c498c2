"""Records a step's kernels as a CUDA graph, so that each later step costs one launch and no Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

import torch

from snaketune.compute import fast_paths

NAME = "CUDA graphs"


@cache
def _stream() -> Any:
    """Return the one stream for all graphs, since cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream()


class Replayed:
    """Replays a step from a CUDA graph. Each call does the step's work once.

    The step may change only tensors that outlive it, and those last of all. It is not kept here: its owner holds this
    object, and a circle of references would keep their KV cache until Python's collector next runs.

    The first call compiles and proves what it needs. The second shows that it never waits for the device, which would
    break a capture half way. The third is captured.
    """

    latest: ClassVar[Any] = None
    """The graph that was captured last. It keeps the one memory pool alive, in which the next is captured too.

    A pool of its own would stay reserved after its graph, until the allocator's cache is emptied.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.graph: Any = torch.cuda.CUDAGraph()
        self.stream = _stream()

    def __call__(self, step: Callable[[], None]) -> None:
        self.calls += 1
        if self.calls in (2, 3) and NAME not in fast_paths.dropped:
            try:
                if self.calls == 2:
                    self._without_waits(step)
                    return
                self._capture(step)
            except Exception as error:
                fast_paths.drop(NAME, fast_paths.reason_for(error))
        if self.calls == 1 or NAME in fast_paths.dropped:
            step()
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

    def _without_waits(self, step: Callable[[], None]) -> None:
        before = torch.cuda.get_sync_debug_mode()
        with self._aside():
            torch.cuda.set_sync_debug_mode("error")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(before)

    def _capture(self, step: Callable[[], None]) -> None:
        with self._aside():
            pool = Replayed.latest.pool() if Replayed.latest else None
            self.graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # NCCL's watchdog goes on meanwhile
            try:
                step()
            finally:
                self.graph.capture_end()
        Replayed.latest = self.graph
