"""PyTorch's private names for intercepting every operator of a forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

MATMULS = ("mm", "bmm", "addmm", "_grouped_mm")
SOFTMAXES = ("_softmax", "_safe_softmax")
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


class OperatorMode(TorchDispatchMode):
    """A context in which `run` is called in place of each operator, below autograd."""

    def run(self, name: str, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        return self.run(operator.overloadpacket.__name__, operator, arguments, keywords or {})


def works_in_place(operator: Any) -> bool:
    return operator._schema.is_mutable


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(nested) if isinstance(each, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return tree_map_only(torch.Tensor, function, nested)
