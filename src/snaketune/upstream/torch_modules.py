"""PyTorch's private names for copying a module, for views and hooks, and for its allocator."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def stand_in(module: torch.nn.Module, **parts: Any) -> Any:
    """Return a shallow copy in evaluation mode, with its class's `forward`, and `parts` in place of its parameters.

    A part may also take a child's place. The module itself is not changed.
    """
    twin = copy.copy(module)
    twin._parameters, twin._modules, twin.training = {}, dict(module._modules), False
    vars(twin).pop("forward", None)
    vars(twin).update(parts)
    return twin


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._is_view()


@contextmanager
def without_fsdp_hooks(modules: list[Any]) -> Iterator[None]:
    """Keep FSDP from seeing forward passes. It would plan the next backward pass's traffic by them."""
    removed = []
    for module in modules:
        state = module._get_fsdp_state()
        before, after = state._pre_forward_hook_handle.id, state._post_forward_hook_handle.id
        for hooks, key in ((module._forward_pre_hooks, before), (module._forward_hooks, after)):
            removed.append((hooks, key, hooks[key]))
            hooks[key] = lambda *_: None
    try:
        yield
    finally:
        for hooks, key, hook in removed:
            hooks[key] = hook


def use_expandable_segments() -> None:
    """Let the GPU's allocator grow its blocks, as PYTORCH_ALLOC_CONF does if it is set before the import."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
