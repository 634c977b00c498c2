"""Turns rows into tokens, and says which of them are trained.

Each reply is rendered after the very prompt that serving would build for it, and is tokenized apart from that
prompt. So no mask is ever searched for: it is known by position. Replies share one sequence for as long as each
prompt continues the tokens before it; where a template rewrites earlier turns, a new sequence begins.
"""

from __future__ import annotations

import copy
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, takewhile
from typing import TYPE_CHECKING, Any, NamedTuple

from snaketune.data.images.content import images_in, parts_of
from snaketune.data.messages import Message, is_trained
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, last_reply
from snaketune.data.template_kwargs import COLUMN, template_kwargs
from snaketune.errors import BadRow
from snaketune.tokens import added, image_ids, marks
from snaketune.tokens.added import REPLY_TAGS
from snaketune.tokens.image_processor import NO_IMAGES, ImageProcessor
from snaketune.tokens.loading import padding_id
from snaketune.tokens.pieces import LONG, Pieces
from snaketune.tokens.turns import Turns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


BATCH = 256
MAX_REPLIES = 5000
"""Trained replies in one row. Each is rendered with all that precedes it, so the work grows with their square."""
TOO_LONG = "the last question and its reply do not fit `max_length`"


class Sequence(NamedTuple):
    """The tokens of one model input, and its loss mask."""

    ids: list[int]
    trained: bytes
    """1 for each token that the model is to predict, else 0."""


@dataclass
class Encoded:
    """What one row became: its sequences, or a fault."""

    sequences: list[Sequence] = field(default_factory=list)
    cut: bool = False
    """Whether old turns were dropped, or plain text was split, to fit."""
    fault: BadRow | None = None
    details: Row | None = None
    """What the method needs beside the tokens, such as a label."""
    is_window: bool = False
    """It is one of several that a plain text gave."""


class _Turn(NamedTuple):
    position: int
    prompt: str
    """Empty if it is long, and so not worth its memory."""
    reply: str


class Encoder:
    """A tokenizer with its chat template and a length limit, which turns rows and messages into tokens."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        train_on: str = "replies",
        reserved: Collection[int] = (),
        images: ImageProcessor | None = None,
    ) -> None:
        """`reserved` are ids that the base gives a meaning, and that are therefore not the user's to write."""
        self.tokenizer, self.max_length, self.train_on = tokenizer, max_length, train_on
        self.turns, self.images = Turns(tokenizer), images
        self.render, self.stop = self.turns.render, self.turns.stop
        self.stop_id: int = tokenizer.convert_tokens_to_ids(self.stop)
        self.stop_ids = list(dict.fromkeys([self.stop_id, tokenizer.convert_tokens_to_ids(self.turns.call_stop)]))
        self.users_own = added.users_own(tokenizer, reserved)
        controls = set(marks.control_tokens(tokenizer)).difference(self.users_own.values())
        controls = {token for token in controls if not REPLY_TAGS.fullmatch(token)} | {self.stop}
        self.control = re.compile("|".join(map(re.escape, sorted(controls))))
        self.kwargs_seen: set[str] = set()

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(self.tokenizer, self.stop, self.max_length)

    def for_row(self, row: Row) -> Encoder:
        """Return the encoder that renders with the row's `chat_template_kwargs`.

        Methods that take a row call this themselves. Those that take messages are called on its result.
        """
        if not (kwargs := template_kwargs(row)):
            return self
        if found := self.control.search(str(kwargs)):
            raise BadRow("the text spells out a control token", COLUMN, f"{found[0]}; remove or respell it")
        self.kwargs_seen.update(kwargs)
        encoder = copy.copy(self)
        encoder.pieces, encoder.turns = self.pieces, self.turns.with_kwargs(kwargs)
        encoder.render = encoder.turns.render
        return encoder

    def unknown_kwargs(self) -> list[str]:
        """List the variables that rows have set so far, and that the template does not have."""
        return sorted(
            name for name in self.kwargs_seen if not re.search(rf"\b{re.escape(name)}\b", self.turns.template)
        )

    def encode(self, rows: Iterable[Row]) -> Iterator[Encoded]:
        """Yield one result for each conversation or text, in order."""
        remaining = iter(rows)
        while batch := list(islice(remaining, BATCH)):
            rendered: list[list[_Turn] | BadRow] = []
            for row in batch:
                try:
                    rendered.append(self.for_row(row)._turns(row))
                except BadRow as fault:
                    rendered.append(fault)
            turns = [turn for each in rendered if isinstance(each, list) for turn in each]
            self.pieces.load((turn.prompt for turn in turns), (turn.reply for turn in turns))
            for row, each in zip(batch, rendered, strict=True):
                try:
                    if isinstance(each, BadRow):
                        raise each
                    yield self._text(row["text"]) if "text" in row else self.for_row(row)._conversation(row, each)
                except BadRow as fault:
                    yield Encoded(fault=fault)

    def prompt(self, row: Row, room: int) -> tuple[list[int], bool]:
        """Tokenize the prompt of a row's last reply, leaving `room` for that. Also tell whether turns were cut."""
        messages, encoder = before_last_reply(row), self.for_row(row)
        self._refuse_control_tokens(messages, row.get("tools"))
        ids = self._ids(encoder.render(messages, row.get("tools"), True), messages)
        if len(ids) + room <= self.max_length:
            return ids, False
        return encoder._shortened(messages, row.get("tools"), room), True

    def next_turn(self, messages: list[Message], tools: Any) -> list[int]:
        """Tokenize the prompt of an episode under way. No turn is cut, and what a tool returns stays text."""
        spelt = self.control.sub(lambda mark: f"{mark[0][0]} {mark[0][1:]}", json.dumps(messages, ensure_ascii=False))
        messages = json.loads(spelt)
        text = self.render(messages, tools, True)
        for index in takewhile(lambda at: messages[at]["role"] != "assistant", reversed(range(len(messages)))):
            _require(text, _words(messages[index], thinking=False), f"messages[{index}]")
        if len(ids := self._ids(text, messages)) > self.max_length:
            raise BadRow(TOO_LONG)
        return ids

    def scored(self, messages: list[Message], tools: Any, checked: bool) -> tuple[list[int], bool]:
        """Tokenize a conversation for a reward model, and tell whether turns were cut.

        It ends with the token that transformers scores, the last that is no padding. `checked` is for training rows: a
        generated reply is scored whatever it holds.
        """
        text = self.render(messages, tools, False)
        if checked:
            self._turns({"messages": messages, "tools": tools})
            _require(text, _words(messages[-1], thinking=True), f"messages[{len(messages) - 1}]")
        ids = self._ids(text, messages)
        if cut := len(ids) > self.max_length:
            ids = self._shortened(messages, tools, 0, ask=False)
        while len(ids) > 1 and ids[-1] == padding_id(self.tokenizer):
            ids.pop()
        return ids, cut

    def reply(self, messages: list[Message], tools: Any) -> list[int]:
        """Tokenize the last message, with its stop token."""
        text = self._turn(messages, len(messages) - 1, tools).reply
        if len(ids := self.pieces.reply(text)) > 2 * self.max_length and len(text) > LONG:
            raise BadRow(TOO_LONG)
        return ids

    def _ids(self, text: str, messages: list[Message]) -> list[int]:
        """Tokenize what the template made of these messages."""
        if not (names := images_in(messages)):
            return self.pieces.prompt(text)
        if not self.images:
            raise BadRow(NO_IMAGES)
        return self.images.tokenized(text, names, self.pieces.prompt)

    def _turns(self, row: Row) -> list[_Turn]:
        if "text" in row:
            return []
        messages, tools = row["messages"], row.get("tools")
        self._refuse_control_tokens(messages, tools)
        for index, message in enumerate(messages[: last_reply(messages) + 1] if self.turns.drops_calls else ()):
            if len(message.get("tool_calls", ())) > 1:
                fix = "it shows a reply's first call only; give each call a reply of its own, or set `template:`"
                raise BadRow("the chat template leaves out part of the row", f"messages[{index}]", fix)
        replies = [index for index, message in enumerate(messages) if is_trained(message)]
        if len(replies) > MAX_REPLIES and self.train_on == "replies":
            raise BadRow(f"the row has more than {MAX_REPLIES:,} replies", detail="split it into several rows")
        turns: list[_Turn] = []
        checked = 0
        for index in replies if self.train_on == "replies" else [last_reply(messages)]:
            turn = self._turn(messages, index, tools)
            schemas = [] if turns else [tool["function"]["name"] for tool in tools or []]
            _require(turn.prompt, schemas, "tools")
            for position in range(checked, index):
                _require(turn.prompt, _words(messages[position], thinking=False), f"messages[{position}]")
            _require(turn.reply, _words(messages[index], thinking=True), f"messages[{index}]")
            turns.append(turn if len(turn.prompt) <= LONG else turn._replace(prompt=""))
            checked = index + 1
        return turns

    def _turn(self, messages: list[Message], index: int, tools: Any) -> _Turn:
        if not index:
            raise BadRow("a reply has no message before it", "messages[0]", "add one, or give the reply weight 0")
        return _Turn(index, *self.turns.last(messages[: index + 1], tools))

    def _refuse_control_tokens(self, messages: list[Message], tools: Any) -> None:
        """Serving would read such a spelling as the token itself, so the row cannot be shown truthfully."""
        texts = [str(message["content"] if len(message) == 2 else message) for message in messages]
        for index, text in enumerate([*texts, str(tools)] if tools else texts):
            if found := self.control.search(text):
                place = f"messages[{index}]" if index < len(messages) else "tools"
                raise BadRow("the text spells out a control token", place, f"{found[0]}; remove or respell it")

    def _conversation(self, row: Row, turns: list[_Turn]) -> Encoded:
        encoded = Encoded()
        for turn in turns:
            text = turn.prompt or self.render(row["messages"][: turn.position], row.get("tools"), True)
            prompt, reply = self._ids(text, row["messages"][: turn.position]), self.pieces.reply(turn.reply)
            if len(prompt) + len(reply) > self.max_length:
                prompt = self._shortened(row["messages"][: turn.position], row.get("tools"), len(reply))
                encoded.cut = True
            earlier = b"\0" + bytes(each < image_ids.IMAGE for each in prompt[1:]) if self.train_on == "all" else b""
            if encoded.sequences and prompt[: len(encoded.sequences[-1].ids)] == encoded.sequences[-1].ids:
                earlier = encoded.sequences.pop().trained
            encoded.sequences.append(Sequence(prompt + reply, earlier.ljust(len(prompt), b"\0") + b"\1" * len(reply)))
        return encoded

    def _shortened(self, messages: list[Message], tools: Any, room: int, ask: bool = True) -> list[int]:
        """Tokenize the longest prompt that leaves `room`: the system message, then whole turns up to the last.

        No turn with an image goes, since later questions are likely to be about it.
        """
        opening = messages[:1] if messages[0]["role"] == "system" else []
        last = next((index for index, each in enumerate(messages) if images_in([each])), len(messages) - 1)
        starts = [index for index in range(len(opening) + 1, last + 1) if messages[index]["role"] == "user"]
        best, low, high = None, 0, len(starts)
        while low < high:
            middle = (low + high) // 2
            ids = self._ids(self.render(opening + messages[starts[middle] :], tools, ask), messages)
            if len(ids) + room <= self.max_length:
                best, high = ids, middle
            else:
                low = middle + 1
        if best is None:
            raise BadRow(TOO_LONG)
        return best

    def _text(self, text: str) -> Encoded:
        """Encode plain text and its end, all of it trained. Past `max_length` it continues in a new window."""
        bos, eos = self.tokenizer.bos_token, self.tokenizer.eos_token_id
        ids = self.tokenizer(text, add_special_tokens=not (bos and text.startswith(bos)), verbose=False)["input_ids"]
        ids += [] if eos is None or ids[-1:] == [eos] else [eos]
        windows = [ids[start : start + self.max_length] for start in range(0, len(ids) - 1, self.max_length - 1)]
        if not windows:
            raise BadRow("the text is a single token, so there is nothing to predict", "text")
        return Encoded([Sequence(part, b"\0" + b"\1" * (len(part) - 1)) for part in windows], cut=len(windows) > 1)


def _words(message: Message, thinking: bool) -> Iterable[str]:
    """List what must reach the text. Templates may drop the reasoning of earlier turns, as they do in serving."""
    content = message["content"]
    if message["role"] != "assistant":
        return [part["text"] for part in parts_of(message) if part["type"] == "text"]
    thought, _, answer = content.rpartition("</think>")
    thoughts = [thought.rpartition("<think>")[2], message.get("reasoning_content", "")] if thinking else []
    return chain([answer], thoughts, (call["function"]["name"] for call in message.get("tool_calls", ())))


def _require(text: str, words: Iterable[str], place: str) -> None:
    for word in map(str.strip, words):
        if word not in text and json.dumps(word, ensure_ascii=False)[1:-1] not in text:
            raise BadRow("the chat template leaves out part of the row", place, f"{word[:40]!r}; set `template:`")
