"""Keeps a user's function right if it looks for tags such as `<think>` in a reply's content, as format rewards do.

Parsing takes those tags out of the content, and such a function would then score every reply alike with no error.
"""

import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from snaketune.data.messages import Message
from snaketune.stages.inputs import code_files
from snaketune.tasks.metric import Prediction

TAG = re.compile(r"</?[a-z_]+[>=]|\[/?[A-Z_]{4,}\]")


def tags_sought(file: Path, function: Callable[..., Any]) -> set[str]:
    """The tags that its code spells, in patterns too. None if that code asks for a reply's parts by name."""
    code = "".join(path.read_text("utf-8", "replace") for path in code_files(file))
    with suppress(OSError, TypeError):  # it may be a library's, imported by the user's file
        code += inspect.getsource(function)
    # Beside `messages`, "tool_calls" may mean those of the row's own reply.
    reads_calls = re.search(r"""['"]tool_calls['"]""", code) and "messages" not in code
    if reads_calls or "reasoning_content" in code or "completion_texts" in code:
        return set()
    return set(TAG.findall(code.replace("\\", "")))


def message_for(made: Prediction, tags: set[str]) -> Message:
    """With the whole text as its content, if parsing took one of these tags out of it."""
    parts = f"{made.reasoning}\n{made.reply}"
    lost = any(tag in made.text and tag not in parts for tag in tags)
    return made.message | ({"content": made.text} if lost else {})
