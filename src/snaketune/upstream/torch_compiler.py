"""PyTorch's private names for its compiler, by which a function is compiled without Dynamo.

`torch.compile` checks its guards and enters several contexts at every call, for longer than a small kernel runs.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch


def allow_recompiles(count: int) -> None:
    """Let `torch.compile` make at least so many variants of one function."""
    import torch._dynamo

    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, count)


class Kernel:
    """A function without gradients, compiled by Inductor for any number of rows and otherwise for arguments like these.

    Rows are the first dimension of each matrix among the arguments. Nothing is checked at a call: the tensors must be
    contiguous, and `takes` must have allowed their rows.
    """

    def __init__(self, function: Callable[..., tuple[Any, ...]], arguments: Sequence[Any]) -> None:
        from torch._guards import TracingContext, tracing
        from torch._inductor.compile_fx import compile_fx_inner
        from torch._inductor.decomposition import select_decomp_table
        from torch._inductor.virtualized import V
        from torch._subclasses.fake_tensor import FakeTensorMode
        from torch.fx.experimental.proxy_tensor import make_fx
        from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

        self.places = [place for place, each in enumerate(arguments) if isinstance(each, torch.Tensor)]
        self.absent: list[int] = []

        def on_tensors(*tensors: torch.Tensor) -> list[torch.Tensor]:
            given = dict(zip(self.places, tensors, strict=True))
            results = function(*(given.get(place, each) for place, each in enumerate(arguments)))
            self.absent = [place for place, each in enumerate(results) if each is None]
            return [each for each in results if each is not None]

        mode, fakes = FakeTensorMode(shape_env=(shapes := ShapeEnv())), []
        for tensor in (arguments[place].detach().clone() for place in self.places):
            sizes = [DimDynamic.STATIC] * tensor.ndim
            sizes[:1] = [DimDynamic.DUCK] if tensor.ndim > 1 else sizes[:1]
            fakes.append(mode.from_tensor(tensor, symbolic_context=StatelessSymbolicContext(dynamic_sizes=sizes)))
        with torch.no_grad(), torch.autocast(fakes[0].device.type, enabled=False), tracing(TracingContext(mode)):
            graph = make_fx(torch.func.functionalize(on_tensors), select_decomp_table(), "symbolic")(*fakes)
            rows = next(each.shape[0] for each in fakes if each.ndim > 1)
            with graph.graph.inserting_before(next(iter(graph.graph.nodes))):
                graph.graph.placeholder("rows").meta["val"] = rows
            graph.recompile()
            graph.shape_env = None  # or the cache on the disk could make no key of the graph
            with V.set_fake_mode(mode):
                self.run: Any = compile_fx_inner(graph, [rows, *fakes], is_inference=True)
        guards = (shapes.produce_guards_expression([rows]) or "True") if isinstance(rows, torch.SymInt) else None
        self.takes = cache(lambda n: shapes.evaluate_guards_expression(guards, [n]) if guards else n == rows)
        """Whether it is right for so many rows. One row is a case apart, as are too many for 32-bit indices."""

    def __call__(self, rows: int, arguments: Sequence[Any]) -> tuple[Any, ...]:
        results = list(self.run([rows, *(arguments[place] for place in self.places)]))
        for place in self.absent:
            results.insert(place, None)
        return tuple(results)
