"""A chat request. Each field is honoured, is on a list of harmless ones, or is refused by its name."""

import secrets
from functools import reduce
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from snaketune.data.conversations.parts import joined
from snaketune.data.conversations.reader import read_conversation
from snaketune.data.images import content, files, values
from snaketune.data.records import Row
from snaketune.data.template_kwargs import COLUMN
from snaketune.errors import BadRow
from snaketune.inference.request import SamplingParams

ONLY: dict[str, tuple[list[Any], str]] = {
    "tool_choice": (["auto", "none"], "this server cannot force a call. Leave it out, or use `--server llama.cpp`"),
    "modalities": ([["text"]], "the model writes text only"),
    "store": ([False], "this server stores nothing"),
    "service_tier": (["auto", "default"], "this server has one tier"),
}
"""Fields of which some values can be honoured: those values, and why no other."""


class Refusal(Exception):
    """A request that is answered with status 400."""

    def __init__(self, param: str | None, cause: str, code: str | None = None) -> None:
        super().__init__(f"{param}: {cause}." if param else f"{cause}.")
        self.param, self.code = param, code


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: each for key, each in given.items() if each is not None} if isinstance(given, dict) else given


class ImageUrl(Fields):
    url: str
    detail: Literal["auto"] = "auto"
    """The model reads every image at the size of its training."""


class ContentPart(Fields):
    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: ImageUrl | None = None

    @model_validator(mode="after")
    def _has_its_field(self) -> Self:
        if (self.text is None, self.image_url is None) != (self.type != "text", self.type != "image_url"):
            raise ValueError(f"a part of the type `{self.type}` has the field of that name, and no other")
        return self


class Called(Fields):
    name: str
    arguments: str | dict[str, Any]


class ToolCall(Fields):
    id: str = ""
    index: int = Field(default=0, exclude=True)
    type: Literal["function"] = "function"
    function: Called


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class RequestMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], BeforeValidator(_as_parts)] = Field(default=[], max_length=1000)
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = []
    tool_call_id: str = ""
    name: str = ""
    annotations: list[Any] = Field(default=[], max_length=0)

    @model_validator(mode="after")
    def _can_be_shown(self) -> Self:
        if self.role != "tool" and (self.name or self.tool_call_id):
            raise ValueError("only a tool's result can have a `name` or a `tool_call_id` in the model's prompt")
        if self.reasoning and self.reasoning_content not in ("", self.reasoning):
            raise ValueError("`reasoning` and `reasoning_content` differ. Send one")
        return self

    def as_row(self) -> dict[str, Any]:
        """Spell it as a dataset would. With weight 0, an earlier reply may be empty."""
        parts = {
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.model_dump() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
        }
        texts = [part.text for part in self.content if part.text is not None]
        given = [part.model_dump(exclude_none=True) for part in self.content]
        message = {"role": self.role, "content": reduce(joined, texts, "") if len(texts) == len(given) else given}
        unweighted = {"weight": 0} if self.role == "assistant" else {}
        return message | {key: part for key, part in parts.items() if part} | unweighted


class Function(Fields):
    name: str
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False


class Tool(Fields):
    type: Literal["function"]
    function: Function


class JsonSchema(Fields):
    name: str = ""
    description: str = ""
    contents: dict[str, Any] = Field(alias="schema")
    strict: bool = True
    """Every schema is kept to strictly."""


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type `json_schema` and the field of that name go together")
        return self


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


Stops = Annotated[
    list[Annotated[str, Field(min_length=1)]], BeforeValidator(lambda s: [s] if isinstance(s, str) else s)
]


class ChatRequest(Fields):
    model: str = ""
    messages: list[RequestMessage] = Field(min_length=1, max_length=10_000)
    tools: list[dict[str, Any]] = []
    """As they were sent, since the order of their keys is part of the prompt."""
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: Stops = Field(default=[], max_length=16)
    n: int = Field(default=1, ge=1, le=128)
    seed: int | None = None
    temperature: float = Field(default=0, ge=0, le=2)
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0, ge=0, le=1)
    repetition_penalty: float = Field(default=1, gt=0)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}

    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    response_format: ResponseFormat = ResponseFormat(type="text")
    modalities: Any = ["text"]
    store: Any = False
    service_tier: Any = "auto"
    # Labels for a provider's own books, which change no reply.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: dict[str, Any] = {}

    @property
    def limit(self) -> int | None:
        return min(filter(None, (self.max_tokens, self.max_completion_tokens)), default=None)

    @property
    def sampling_params(self) -> SamplingParams:
        return SamplingParams(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(0, self.top_k),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            stop=tuple(self.stop),
            logprobs=self.top_logprobs if self.logprobs else None,
        )

    def seed_for(self, choice: int) -> tuple[int, int]:
        """Return the seed of one of the `n` replies."""
        return secrets.randbits(64) if self.seed is None else self.seed % 2**64, choice

    def as_row(self) -> Row:
        """Read the messages with the reader of datasets, so that they give the prompt that a row would."""
        try:
            messages = read_conversation([turn.as_row() for turn in self.messages], "messages")
            messages = content.with_images({"prompt": messages}, _held)["prompt"]
        except BadRow as fault:
            raise Refusal("messages", str(fault).removeprefix("messages: ")) from None
        if not any(message["role"] != "system" for message in messages):
            raise Refusal("messages", "there is nothing to answer. Add a user's message")
        if self.messages[0].role in ("system", "developer") and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})  # the reader has dropped it
        tools = self.tools if self.tool_choice == "auto" else []
        return {"prompt": messages, "tools": tools or None, COLUMN: self.chat_template_kwargs}


def _held(url: str | None) -> str:
    """Keep a request's image in memory, and return its name. Nothing is fetched, and no file is read."""
    if not url or not values.DATA_URI.match(url):
        raise BadRow("an image must be a data URI", detail="as in data:image/png;base64,...")
    return files.hold(values.inline_bytes(url, "") or b"")


class Tools(Fields):
    tools: list[Tool]


def parse(body: bytes) -> ChatRequest:
    """Read a request's body, or refuse it by the field at fault."""
    try:
        request = ChatRequest.model_validate_json(body)
        Tools.model_validate({"tools": request.tools})
    except ValidationError as invalid:
        raise _refusal(invalid.errors()[0]) from None
    for name, (allowed, cause) in ONLY.items():
        if getattr(request, name) not in allowed:
            raise Refusal(name, cause)
    if request.top_logprobs and not request.logprobs:
        raise Refusal("top_logprobs", "needs `logprobs: true`")
    return request


def _refusal(error: Any) -> Refusal:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    in_part = ".content[" in place and ".image_url" not in place
    if in_part and error["type"] != "value_error" and error["loc"][-1] != "text":
        return Refusal(place.rpartition(".")[0], "this server reads only parts of the types `text` and `image_url`")
    if error["type"] == "extra_forbidden":
        return Refusal(place, "this server cannot honour this field. Leave it out")
    return Refusal(place or None, error["msg"].removeprefix("Value error, "))
