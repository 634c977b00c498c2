"""A model that answers chat requests, one at a time. It has no reply cache, so no request reaches the disk."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from snaketune.data.messages import Reply
from snaketune.data.records import Row
from snaketune.data.template_kwargs import COLUMN
from snaketune.errors import BadRow
from snaketune.inference import frozen_model
from snaketune.inference.engine import hf_generate
from snaketune.inference.local import tokenizer_for
from snaketune.models import hardware, loading
from snaketune.models.resolved import ResolvedModel
from snaketune.release import prompt as prompts
from snaketune.serving.decoding import Picker, Scored
from snaketune.serving.request import ChatRequest, Refusal
from snaketune.tokens import added
from snaketune.tokens.encoding import TOO_LONG, Encoder
from snaketune.tokens.prepare import context_length
from snaketune.tokens.replies import Reader

PLACEHOLDER = {"role": "assistant", "content": "-"}


class Prompt(NamedTuple):
    row: Row
    ids: list[int]
    limit: int
    reader: Reader


class ChatChoice(NamedTuple):
    reply: Reply
    tokens: int
    scored: list[Scored]


class Abandoned(Exception):
    """The client has gone."""


class ChatModel:
    def __init__(self, name: str, resolved: ResolvedModel, weights: loading.Weights) -> None:
        """`weights` are the model's own, or its release's."""
        self.name, self.resolved, self.weights = name, resolved, weights
        self.context = context_length(weights.folder) or 2**31
        self.defaults = prompts.defaults_of(prompts.training_rows(resolved))
        self.default_limit = prompts.context_for(resolved, [], self.context)
        self._readers: dict[bool, Reader] = {}
        self.tokenizer = self._reader(reasons=False).encoder.tokenizer
        self.model = frozen_model.load(weights, hardware.for_evaluation())

    def _reader(self, reasons: bool) -> Reader:
        """A template that cannot show tools or earlier reasoning gets them as text, as it does in an eval."""
        if reasons not in self._readers:
            features = ["tools", *["reasoning"] * reasons]
            tokenizer = tokenizer_for(self.resolved, bool(self.resolved.spec.data), features)
            encoder = Encoder(tokenizer, self.context, reserved=added.reserved_by(self.weights.folder))
            self._readers[reasons] = Reader(encoder, loading.stops_of(self.weights))
        return self._readers[reasons]

    def prompt(self, request: ChatRequest) -> Prompt:
        """Tokenize the request, or refuse it if any part would not reach the model."""
        if request.model not in ("", self.name):
            raise Refusal("model", f"this server has '{self.name}' only", "model_not_found")
        if any(int(token) >= len(self.tokenizer) for token in request.logit_bias):
            raise Refusal("logit_bias", f"the model's tokens go from 0 to {len(self.tokenizer) - 1}")
        asked = request.as_row()
        reader = self._reader(any("reasoning_content" in message for message in asked["prompt"]))
        try:
            row = self.defaults.added_to(asked)
            ids = _encoded(reader.encoder, row, request.chat_template_kwargs)
        except BadRow as fault:
            if fault.cause != TOO_LONG:
                raise Refusal(None, str(fault)) from None
            cause = f"the prompt leaves no room for a reply in the model's context of {self.context:,} tokens"
            raise Refusal("messages", cause, "context_length_exceeded") from None
        return Prompt(row, ids, min(request.limit or self.default_limit, self.context - len(ids)), reader)

    @torch.no_grad()
    def answer(self, request: ChatRequest, prompt: Prompt, choice: int, heard: Callable[[Picker], None]) -> ChatChoice:
        """Generate one reply. `heard` is called after each token, and may raise `Abandoned`."""
        picker, reader, stops = Picker(request, prompt.ids, choice), prompt.reader, prompt.reader.stops
        before_stop: str | None = None

        def pick(logits: torch.Tensor) -> torch.Tensor:
            nonlocal before_stop
            if before_stop is None and (token := picker.pick(logits)) not in stops:
                before_stop = self._before_stop(picker.ids, request.stop)
                if before_stop is None:
                    heard(picker)
            return torch.tensor([token if before_stop is None else stops[0]], device=logits.device)

        cached = hf_generate.form_of(self.model, prompt.ids, stops).cached
        hf_generate.run(self.model, [prompt.ids], prompt.limit, stops, cached, pick)
        ids = picker.ids if before_stop is None else [*reader.encoder.pieces.reply(before_stop), stops[0]]
        reply = reader.read(prompt.ids, ids, prompt.row if request.tool_choice == "auto" else None)
        reply = reply if request.parallel_tool_calls else reply._replace(tool_calls=reply.tool_calls[:1])
        require_strict_calls(request, reply)
        return ChatChoice(reply, len(picker.ids), [each for each in picker.scored if each.token not in stops])

    def _before_stop(self, ids: list[int], stops: list[str]) -> str | None:
        text = self.tokenizer.decode(ids) if stops else ""
        return text[: min(found)] if (found := [text.index(stop) for stop in stops if stop in text]) else None


def _encoded(encoder: Encoder, row: Row, variables: dict[str, Any]) -> list[int]:
    """A control token's spelling in a message stays text, as it does in an episode."""
    encoder.kwargs_seen.clear()
    own = encoder.for_row(row)
    if unknown := [name for name in encoder.unknown_kwargs() if name in variables]:
        raise Refusal(f"{COLUMN}.{unknown[0]}", "the model's chat template has no such variable")
    encoder.pieces.load((), ())
    if len(ids := own.next_turn(row["prompt"], row["tools"])) >= encoder.max_length:
        raise BadRow(TOO_LONG)
    messages = json.loads(encoder.control.sub(" ", json.dumps(row["prompt"], ensure_ascii=False)))
    whole = {"messages": [*messages, PLACEHOLDER], "tools": row["tools"], COLUMN: row[COLUMN]}
    if (fault := next(encoder.encode([whole])).fault) and fault.cause != TOO_LONG:  # the checks of a training row
        raise fault
    return ids


def require_strict_calls(request: ChatRequest, reply: Reply) -> None:
    """Nothing constrains the model, so a call that breaks a `strict` schema is refused once it is made."""
    from jsonschema import Draft202012Validator
    from referencing import Registry

    schemas = {tool["function"]["name"]: tool["function"] for tool in request.tools if tool["function"].get("strict")}
    for call in (call["function"] for call in reply.tool_calls if call["function"]["name"] in schemas):
        validator = Draft202012Validator(schemas[call["name"]].get("parameters") or {}, registry=Registry())
        try:
            validator.validate(call["arguments"])
        except Exception as error:  # a schema that is itself wrong can raise anything
            cause = str(error).partition("\n")[0]
            raise Refusal("tools", f"the model's call of {call['name']} breaks its `strict` schema: {cause}") from None
