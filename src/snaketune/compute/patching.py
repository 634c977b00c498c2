"""Replaces the `forward` of modules, for good or for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Forwards = dict[torch.nn.Module, Callable[..., Any]]


def replace(forwards: Forwards) -> Forwards:
    """Give each module its new `forward`, and return those that they had."""
    before: Forwards = {module: module.forward for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    return before


@contextmanager
def replaced(forwards: Forwards) -> Iterator[None]:
    before = replace(forwards)
    try:
        yield
    finally:
        replace(before)
