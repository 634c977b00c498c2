"""The keys of Axolotl and LLaMA-Factory, each with what becomes of it here.

`snaketune import` translates by these tables, and they give the hint when such a key turns up in our own config.
"""

from collections.abc import Collection
from difflib import get_close_matches

from snaketune.config.foreign import axolotl, llama_factory
from snaketune.config.foreign.rules import Table
from snaketune.errors import nearest

KEYS = (axolotl.KEYS, llama_factory.KEYS)
DATASET_KEYS = (axolotl.DATASET_KEYS, llama_factory.DATASET_KEYS, *KEYS)


def hint(key: str, known: Collection[str], tables: tuple[Table, ...] = KEYS) -> str:
    """Return a sentence that points from an unknown key to the right one, which may have quite another name here."""
    is_like_ours = get_close_matches(key, known, n=1, cutoff=0.8)
    for table in tables:
        if rule := table.names.get(key) or (None if is_like_ours else table.find(key)):
            return f"It is a key of {table.tool}: {rule.advice}"
    return nearest(key, known)
