"""The served model, which turns chat requests into the client's. It has no cache, so none reaches the disk."""

import json
from typing import Any

from snaketune.data.images import content
from snaketune.data.messages import Completion
from snaketune.data.output.schema import ReplySchema
from snaketune.data.output.spec import OutputSpec
from snaketune.data.records import Row
from snaketune.data.template_kwargs import COLUMN
from snaketune.errors import BadRow, UserError
from snaketune.inference import saved_model
from snaketune.inference.local import LocalClient
from snaketune.inference.request import Request
from snaketune.inference.torch_model import TorchModel
from snaketune.models import loading
from snaketune.models.resolved import ResolvedModel
from snaketune.release import request_defaults as prompts
from snaketune.serving.request import ChatRequest, Refusal
from snaketune.tokens.encoding import TOO_LONG, Encoder

PLACEHOLDER = {"role": "assistant", "content": "-"}


class Abandoned(Exception):
    """Whoever sent the request has gone."""


class ChatModel:
    def __init__(self, name: str, resolved: ResolvedModel, weights: loading.Weights) -> None:
        """`weights` are the model's own, or its release's."""
        self.name, self.resolved, self.weights = name, resolved, weights
        self.context = saved_model.context_for(weights)
        self.defaults = prompts.defaults_of(prompts.training_rows(resolved))
        self.default_limit = prompts.context_for(resolved, [], self.context)
        self.model, self._clients = TorchModel(weights, batched=False), dict[tuple[str, ...], LocalClient]()
        self._client(reasons=False)
        self.model.load()

    def _client(self, reasons: bool, sees: bool = False) -> LocalClient:
        """Return a client whose template shows tools, and if asked earlier reasoning and images."""
        if (shown := ("tools", *["reasoning"] * reasons, *[content.FEATURE] * sees)) not in self._clients:
            self._clients[shown] = saved_model.uncached_client(self.resolved, list(shown), self.weights, self.model)
        return self._clients[shown]

    def accept(self, chat: ChatRequest) -> tuple[LocalClient, Request]:
        """Tokenize a request for the client that can show it, or refuse it if any part would not reach the model."""
        if chat.model not in ("", self.name):
            raise Refusal("model", f"this server has '{self.name}' only", "model_not_found")
        asked = chat.as_row()
        reasons = any("reasoning_content" in message for message in asked["prompt"])
        client = self._client(reasons, bool(content.images_of(asked)))
        if any(int(token) >= len(client.tokenizer) for token in chat.logit_bias):
            raise Refusal("logit_bias", f"the model's tokens go from 0 to {len(client.tokenizer) - 1}")
        try:
            row = self.defaults.added_to(asked)
            ids = _encoded(client.encoder, row, chat.chat_template_kwargs)
        except BadRow as fault:
            if fault.cause != TOO_LONG:
                raise Refusal(None, str(fault)) from None
            cause = f"the prompt leaves no room for a reply in the model's context of {self.context:,} tokens"
            raise Refusal("messages", cause, "context_length_exceeded") from None
        # With its prompt made, the row only says whether calls are looked for, and how the template begins a reply.
        row = row if chat.tool_choice == "auto" else {COLUMN: row[COLUMN]}
        return client, Request(row, chat.limit or self.default_limit, prompt=ids, output=_output(chat, client))


def _output(chat: ChatRequest, client: LocalClient) -> OutputSpec | None:
    """Return what `response_format` asks for, unless the model's own `output` gives that."""
    asked, own = chat.response_format, client.decision and client.decision.output.schema
    schema = asked.json_schema.contents if asked.json_schema else {"type": "object"}
    if asked.type != "text" and chat.tools and chat.tool_choice == "auto":
        raise Refusal("response_format", "leaves a reply no room for a call. Leave it out, or set `tool_choice: none`")
    if asked.type == "text" or schema == own or (not asked.json_schema and own and own.get("type") == "object"):
        return None
    try:
        return OutputSpec(schema=ReplySchema("its schema", schema).contents)
    except (UserError, RecursionError) as error:
        raise Refusal("response_format", str(error).rstrip(".")) from None


def _encoded(encoder: Encoder, row: Row, variables: dict[str, Any]) -> list[int]:
    """Tokenize a whole prompt. A control token's spelling in a message stays text, as it does in an episode."""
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


def require_strict_calls(request: ChatRequest, reply: Completion) -> None:
    """Refuse a call that breaks a `strict` schema. Nothing constrains the model while it writes one."""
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
