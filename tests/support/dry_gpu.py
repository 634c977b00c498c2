"""The simulated GPU with shapes only, on which whole trainers run. Import it before torch.

Under `CARD_DRY` no tensor has values, and a trainer needs some: token ids, masks, lengths. So integers that come from
the host keep theirs here, and anything else reads as zero.
"""

import os
import warnings

os.environ["CARD_DRY"] = "1"

from simulation import device  # isort: skip

import torch
from torch.utils._pytree import tree_leaves, tree_map

NOWHERE = 256
"""The address that the simulated GPU gives a tensor without values."""


def _has_values(tensor):
    on_gpu = device.ours(tensor)
    return not on_gpu or not (tensor.is_floating_point() or tensor.untyped_storage().data_ptr() == NOWHERE)


def _without_values(result):
    if torch.is_tensor(result) and device.ours(result) and result.is_floating_point():
        return device.device(device.host(result))
    return result


def _with_integers(op):
    name, run = op._schema.name.removeprefix("aten::"), device.kernel(op)

    def call(*arguments, **keywords):
        known = [_has_values(each) for each in tree_leaves((arguments, keywords)) if torch.is_tensor(each)]
        dtype = keywords.get("dtype") or (torch.get_default_dtype() if not known else torch.int64)
        if all(known) and not dtype.is_floating_point:
            device.DRY = False
            try:
                result = run(*arguments, **keywords)
            finally:
                device.DRY = True
            return tree_map(_without_values, result)
        if name == "_local_scalar_dense":
            device.waits(name)
            return torch.zeros((), dtype=arguments[0].dtype, device="cpu").item()
        if name == "masked_select":
            return arguments[0][arguments[1].expand_as(arguments[0])]
        if name == "copy_" and not device.ours(arguments[0]):
            arguments[0].zero_()
        if name in device.HOST_INDEX_OK:
            indices = [each.nonzero().unbind(1) if _is_mask(each) else [each] for each in arguments[1]]
            arguments = arguments[0], [each for some in indices for each in some], *arguments[2:]
        return run(*arguments, **keywords)

    return call


def _is_mask(index):
    return index is not None and index.dtype == torch.bool


_library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings(action="ignore"):
    for full in device.names:
        op, taken = device.lookup(full), f"aten/{full.removeprefix('aten::')}/CUDA" in device.LIB._op_impls
        if taken and not op.is_view and not any(part in full for part in ("set_", "resize_", "attention", "dtype_out")):
            _library.impl(op, _with_integers(op), device.KEY, allow_override=True)

    # PyTorch's own function for this operator's shapes takes other arguments than the operator.
    _shapes = lambda up, query, key, value, *_, **__: (*map(torch.empty_like, (query, key, value)), None)  # noqa: E731
    _library.impl("_efficient_attention_backward", _shapes, "Meta", allow_override=True)
