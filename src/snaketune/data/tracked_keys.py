"""JSON objects that record which keys were read, so that the others can be named to the user.

A reader takes the keys that it knows and lists those that it knows to be harmless. Whatever is left is reported by its
path, so a spelling that nobody foresaw is never dropped in silence:

    reply = TrackedKeys(body, harmless={"id", "created"})
    message = reply.open(reply.take("choices")[0], "choices[0]").child("message")
    text = message.take("content", "text")
    reply.unread()  # {"choices[0].message.audio": {...}}
"""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

from snaketune.errors import BadRow


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """Return a key without its case and separators, so that `toolUseId` and `tool_use_id` are one key."""
    return re.sub(r"[\s_-]+", "", name.casefold())


def is_empty(value: Any) -> bool:
    """Tell whether a value says nothing. `false` and 0 say something, as in `"loss": false`."""
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    return value is None or (isinstance(value, str | list) and not value)


class TrackedKeys:
    """One JSON object while it is read. Names match in any case and with any separators; a null counts as absent."""

    __slots__ = ("_family", "_harmless", "_left", "_values", "path")

    def __init__(self, values: Any, path: str = "", harmless: Collection[str] = ()) -> None:
        if not isinstance(values, Mapping):
            raise BadRow("should be a JSON object", path)
        self.path, self._harmless = path, harmless
        self._left = {str(key): value for key, value in values.items() if value is not None}
        self._values = {plain(key): (key, value) for key, value in reversed(self._left.items())}
        self._family = [self]

    def __contains__(self, name: str) -> bool:
        return plain(name) in self._values

    def peek(self, name: str) -> Any:
        """Return a key's value, or None, without marking it as read."""
        return self._values.get(plain(name), (name, None))[1]

    def take(self, *names: str, default: Any = None) -> Any:
        """Return the value of the first of these spellings that says something, and mark it as read.

        Another of the spellings is marked too if it says the same. If it differs, it stays unread.
        """
        found = [self._values[key] for key in map(plain, names) if key in self._values]
        if not found:
            return default
        chosen = found[0][1] if len(found) == 1 else next((v for _, v in found if not is_empty(v)), found[0][1])
        for key, value in found:
            if value is chosen or value == chosen:
                self._left.pop(key, None)
        return chosen

    def at(self, name: str) -> str:
        """Return the path of one of this object's keys, as the file spells it."""
        name = self._values.get(plain(name), (name,))[0]
        return f"{self.path}.{name}" if self.path else name

    def open(self, values: Any, path: str, harmless: Collection[str] = ()) -> "TrackedKeys":
        """Start to read an object that was found inside this one. Its leftovers are reported with this one's."""
        inner = TrackedKeys(values, path, harmless)
        inner._family = self._family
        self._family.append(inner)
        return inner

    def child(self, name: str, harmless: Collection[str] = ()) -> "TrackedKeys":
        """Take the object under a key and open it. An absent one is empty."""
        return self.open(self.take(name, default={}), self.at(name), harmless)

    def pass_over(self, *names: str) -> None:
        """Add to this object's harmless keys."""
        self._harmless = (*self._harmless, *names)

    def passed_over(self) -> dict[str, Any]:
        """Return, by path, the objects and lists under harmless keys, here and in every object opened from here."""
        return {
            keys.at(key): value
            for keys in self._family
            for key, value in keys._left.items()
            if value and isinstance(value, dict | list) and plain(key) in map(plain, keys._harmless)
        }

    def unread(self) -> dict[str, Any]:
        """Return, by path, what nobody took, here and in every object that was opened from here."""
        return {
            f"{keys.path}.{key}" if keys.path else key: value
            for keys in self._family
            for key, value in keys._left.items()
            if key not in keys._harmless and plain(key) not in map(plain, keys._harmless) and not is_empty(value)
        }
