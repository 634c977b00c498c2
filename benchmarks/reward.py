"""Rewards for the benchmarks."""

from typing import Any


def arbitrary(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """It costs nothing and leaves no group flat, so that neither side can skip one."""
    return [sum(ids) % 9973 / 9973 for ids in completion_ids]


def brevity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [-len(ids) / 100 for ids in completion_ids]
