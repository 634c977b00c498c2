"""The order of the mappings that a user's code or a template iterates over. A key hashes all others sorted."""

from collections.abc import Iterator
from typing import Any

Order = dict[str, list[str]]
"""The keys of each such mapping, by its place among a stage's settings."""


def order_of(settings: dict[str, Any]) -> Order:
    """Return the order within `options`, `template_options` and inline `tools`.

    The options themselves are keywords, whose order only a builder can see. An environment gets all of its sorted.
    """
    if "environment" in settings or "benchmarks" in settings:
        return {}
    return dict(_within(settings, (), "builder" in settings, False))


def changed(before: Order, now: Order) -> list[str]:
    """Name the mappings that have the same keys as before, in another order."""
    if sorted(before.values()) == sorted(now.values()):  # their places may hold a name that changed
        return []
    return [place for place, keys in now.items() if keys != (old := before.get(place, keys)) and {*keys} == {*old}]


def _within(value: Any, place: tuple[str, ...], to_builder: bool, is_seen: bool) -> Iterator[tuple[str, list[str]]]:
    if not isinstance(value, dict | list):
        return
    are_keywords = not is_seen and place[-1:] in (("options",), ("template_options",))
    if isinstance(value, dict) and len(value) > 1 and (is_seen or (are_keywords and to_builder)):
        yield ".".join(place), list(value)
    for key, part in value.items() if isinstance(value, dict) else enumerate(value):
        inline_tools = not place and key == "tools"
        yield from _within(part, (*place, str(key)), to_builder, is_seen or are_keywords or inline_tools)
