"""Tells the tokens that a user added, to the base or by `new_tokens`, from those that frame a conversation."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snaketune.errors import UserError
from snaketune.system.files import read_json
from snaketune.tokens import probes, rendering
from snaketune.tokens.probes import CALL, QUESTION, REPLY, RESULT, TOOLS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


# Tags that replies are meant to contain, though some tokenizers class them as control tokens.
REPLY_TAGS = re.compile(r"</?(think|tool_call|tool_response|unk)>")
NAMES_A_TOKEN = re.compile(r"token_(ids?|index)$")


def reserved_by(base: Path) -> set[int]:
    """Return the ids to which a model's own config gives a meaning: its stops, padding and image placeholders."""

    def ids(config: dict[str, Any]) -> Iterator[int]:
        for key, value in config.items():
            if isinstance(value, dict):
                yield from ids(value)
            elif NAMES_A_TOKEN.search(key):
                yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int))

    files = [base / "config.json", base / "generation_config.json"]
    return {each for file in files if file.is_file() for each in ids(read_json(file))}


def framing(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the added tokens that the chat template writes, or that have a role, such as `eos_token`."""
    text = str(tokenizer.chat_template or "")
    chats = [[{"role": "system", "content": "s"}, QUESTION, REPLY], [QUESTION, REPLY], [QUESTION, CALL, RESULT, REPLY]]
    with suppress(UserError):  # the base's own template may be broken, and about to be replaced
        render = rendering.renderer(tokenizer, text)
        text += "".join(probes.tried(render, messages, TOOLS, True) for messages in chats)
    roles = [token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)]
    added = tokenizer.added_tokens_decoder.items()
    return {number for number, token in added if token.content in roles or token.content in text}


def users_own(tokenizer: PreTrainedTokenizerBase, reserved: Collection[int]) -> dict[int, str]:
    """Return the tokens that stand after the vocabulary which the tokenizer was trained with, and frame nothing."""
    first, taken = tokenizer.backend_tokenizer.get_vocab_size(with_added_tokens=False), {*reserved, *framing(tokenizer)}
    return {
        number: token.content
        for number, token in tokenizer.added_tokens_decoder.items()
        if number >= first and number not in taken and token.content.strip() and not REPLY_TAGS.fullmatch(token.content)
    }


def add(tokenizer: PreTrainedTokenizerBase, name: str, tokens: list[str], reserved: Collection[int]) -> list[int]:
    """Add a model's `new_tokens`, and return their ids. One that exists keeps its id.

    They are ordinary tokens, so a server's `skip_special_tokens` leaves them in a reply.
    """
    from tokenizers import AddedToken

    known = tokenizer.added_tokens_decoder
    for number in {*reserved, *framing(tokenizer)} & known.keys() if tokens else ():
        if known[number].special and known[number].content in tokens:
            raise UserError(
                f"models.{name}.new_tokens: {known[number].content} is one of the base's control tokens, "
                "which no row may spell out. Choose another spelling."
            )
    if tokens:
        tokenizer.backend_tokenizer.add_tokens([AddedToken(token, normalized=False, special=False) for token in tokens])
    return tokenizer.convert_tokens_to_ids(tokens)
