"""Refuses a dataset whose messages are spelt in a way that our reader does not know."""

from snaketune.data.conversations.parts import THOUGHTS, WEIGHTS
from snaketune.data.conversations.reader import ROLES
from snaketune.importing.foreign_keys import ForeignKeys

SPELLINGS = {
    "role": ("role", "from"),
    "content": ("content", "value", "text"),
    "reasoning_content": ("reasoning_content", *THOUGHTS),
    "weight": WEIGHTS,
    "call": ("function_call", "tool_call"),
    **{role: tuple(name for name in ROLES if ROLES[name] == role) for role in ROLES.values()},
}
"""For each key and role of a message, the names under which it is read."""


def require_known(keys: ForeignKeys, key: str, meaning: str, spelling: object) -> None:
    """Refuse `key`, unless what it says is so anyway: that `spelling` in a message stands for `meaning`."""
    known = SPELLINGS.get(meaning, (meaning,))
    if str(spelling).casefold() not in known:
        keys.refuse(
            key, f"'{spelling}' is not read as '{meaning}'. In the rows, rename it to {' or '.join(known[:3])}."
        )
