"""What the simulated GPU lacks and snaketune uses. Import it, or name it to pytest with `-p`, before torch.

These are reference versions, written from the operators' documentation and, where that differs, from torch's source.
They show that snaketune calls a kernel rightly, and not that a GPU's kernel does the same.
"""

import contextlib
import warnings
from types import SimpleNamespace

from simulated_card import attention, device  # isort: skip

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
BYTES_A_SECOND, OPERATIONS_A_SECOND = 2.6e12, 650e12
"""The simulated GPU's roofline."""
POOLS = set()
"""The memory pools of graphs. torch's allocator keeps each one reserved after its graphs have gone."""


def _segments(queries, keys, mask_type, window):
    assert mask_type == 2, "causal from the bottom right"
    assert queries.dtype == keys.dtype == torch.int32
    return attention.spans(queries, keys), {"left": window - 1 if window else None}


def _efficient(q, k, v, bias, queries, keys, longest, _, dropout, mask_type, __, scale=None, window_size=None):
    assert q.shape[2] == k.shape[2], "this kernel shares no key among heads"
    spans, window = _segments(queries, keys, mask_type, window_size)
    parts = [attention.fwd(*map(attention.T, (q[0, a], k[0, b], v[0, b])), True, scale, **window) for a, b in spans]
    totals = torch.zeros(len(spans), q.shape[2], longest)
    for line, (_, total) in zip(totals, parts, strict=True):
        line[:, : total.shape[1]] = total
    return torch.cat([attention.T(part) for part, _ in parts])[None], totals, torch.empty(0), torch.empty(0), 0, 0


def _efficient_backward(up, q, k, v, bias, out, queries, keys, *others, scale=None, window_size=None):
    totals, (spans, _) = others[2], _segments(queries, keys, others[6], window_size)

    def window(a, b):
        """As in kernel_backward.h, which leaves out the shift to the bottom right."""
        distance = torch.arange(a.stop - a.start)[:, None] - torch.arange(b.stop - b.start)
        return torch.where(distance >= window_size, -torch.inf, 0) if window_size else None

    parts = [
        attention.bwd(
            *map(attention.T, (up[0, a], q[0, a], k[0, b], v[0, b], out[0, a])),
            total[:, : a.stop - a.start],
            True,
            scale,
            mask=window(a, b),
        )
        for (a, b), total in zip(spans, totals, strict=True)
    ]
    return *(torch.cat([attention.T(part[n]) for part in parts])[None] for n in range(3)), None


def _add_product_in_fp32(total, left, right, out_dtype, out):
    device.COUNTS["addmm"] += 1
    moved = left.nbytes + right.nbytes + 2 * total.nbytes
    device.SPENT["mm"] += max(moved / BYTES_A_SECOND, 2 * left.numel() * right.shape[1] / OPERATIONS_A_SECOND)
    if not device.DRY:
        torch.addmm(device.host(total), device.host(left).float(), device.host(right).float(), out=device.host(out))
    return out


for op, run in {
    aten._efficient_attention_forward: _efficient,
    aten._efficient_attention_backward: _efficient_backward,
}.items():
    device.LIB.impl(op.default, device.kernel(op.default, run), device.KEY)
device.LIB.impl(aten.addmm.dtype_out, _add_product_in_fp32, device.KEY)

# Experts count their tokens with this. A GPU takes whole numbers, and a CPU does not.
_counts = torch.library.Library("aten", "IMPL")
_histogram = device.kernel(aten.histc.default, lambda values, *bins: values.float().histc(*bins).to(values.dtype))
with warnings.catch_warnings(action="ignore"):
    _counts.impl(aten.histc.default, _histogram, device.KEY, allow_override=True)

# bitsandbytes' CUDA kernels, as single operators that run its CPU ones.
_four_bits = torch.library.Library("bitsandbytes", "IMPL")
for name in ("quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise", "gemm_4bit"):
    op = getattr(torch.ops.bitsandbytes, name).default
    _four_bits.impl(op, device.kernel(op), device.KEY)


class Graph(TorchDispatchMode):
    """As a CUDA graph: a capture changes nothing, and a replay runs the same operators on the same memory, with every
    Python value as it was."""

    def __init__(self):
        super().__init__()
        self.operators, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if op._schema.is_mutable:
            target = keywords.get("out", arguments[0])
            self.overwritten.append((target, target.clone()))
        result = op(*arguments, **keywords)
        if not op.is_view:
            self.operators.append((op, *tree_map(_alias, (arguments, keywords, result))))
        return result

    def pool(self):
        return self.memory

    def capture_begin(self, pool=None, **_):
        self.memory = pool or object()
        POOLS.add(self.memory)
        self.waits = sum(device.SYNCS.values())
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for target, before in reversed(self.overwritten):
            target.copy_(before)
        if sum(device.SYNCS.values()) > self.waits:
            raise RuntimeError("operation not permitted when stream is capturing")

    def replay(self):
        counts, spent = device.COUNTS.copy(), device.SPENT.copy()
        with torch.autocast("cuda", enabled=False):
            for op, arguments, keywords, kept in self.operators:
                for old, new in zip(tree_leaves(kept), tree_leaves(op(*arguments, **keywords)), strict=True):
                    if torch.is_tensor(old):
                        old.copy_(new)
        for record, before in ((device.COUNTS, counts), (device.SPENT, spent)):
            record.clear()
            record.update(before)
        device.COUNTS["graph"] += 1


def _alias(value):
    """The same memory, safe from later changes of the tensor's own shape."""
    return value.detach() if torch.is_tensor(value) else value


_stream, _note_wait = SimpleNamespace(wait_stream=lambda _: None), device.waits


def _forbid_waits(mode):
    def refuse(why):
        raise RuntimeError("called a synchronizing CUDA operation")

    device.waits = refuse if mode == "error" else _note_wait


vars(torch.cuda).update(
    CUDAGraph=Graph,
    Stream=lambda: _stream,
    current_stream=lambda *_: _stream,
    stream=lambda _: contextlib.nullcontext(),
    get_sync_debug_mode=lambda: "default",
    set_sync_debug_mode=_forbid_waits,
    reset_peak_memory_stats=lambda *_: device.MEMORY.update(peak=device.MEMORY["live"]),
    memory_allocated=lambda *_: device.MEMORY["live"],
    memory_reserved=lambda *_: device.MEMORY["live"],
    max_memory_allocated=lambda *_: device.MEMORY["peak"],
)
vars(torch.cuda.get_device_properties()).update(memory_clock_rate=2_619_000, memory_bus_width=5120)
