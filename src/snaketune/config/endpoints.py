"""A model's `endpoint:`."""

import re
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from snaketune.config.section import Count, Free, Number, Positive, Section, reject

SET_BY_US = ("model", "messages", "tools", "stream", "n", "max_tokens", "max_completion_tokens")


class Endpoint(Section):
    url: str
    """Of an OpenAI-compatible server, up to `/chat/completions`, as in `http://localhost:8080/v1`."""
    model: str = Field(min_length=1)
    """The server's name for the model."""
    id: str | None = Field(default=None, min_length=1, coerce_numbers_to_str=True)
    """Your name for what the server runs. With it `url` may change; without it another `url` is another model."""
    key_variable: str | None = None
    """The environment variable that holds the key. Without it none is sent."""
    concurrency: Positive = Field(default=8, le=1000)
    """Calls in flight."""
    timeout: Number = Field(default=300, gt=0)
    """Seconds that one call may take."""
    retries: Count = 6
    """Further tries of a call that fails or times out. Waiting out a rate limit is not one."""
    options: dict[str, Free] = {}
    """Further fields of each request, such as `reasoning_effort`. A null removes one, such as `seed`."""
    limit_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    """The field in which the server takes `max_new_tokens`."""
    finish_reasons: list[str | None] = []
    """Further values of `finish_reason` with which this server ends a whole reply. `null` stands for none at all."""

    @field_validator("url")
    @classmethod
    def _plain_address(cls, url: str) -> str:
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("should be an address such as http://localhost:8080/v1.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError(
                "should have no password or query. A key goes into the variable that `key_variable` names."
            )
        return parts.geturl().rstrip("/").removesuffix("/chat/completions")

    @field_validator("key_variable")
    @classmethod
    def _a_name_and_no_key(cls, name: str) -> str:
        if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII) or re.match(r"(hf|gsk|sk)_\w{20}", name):
            raise ValueError("should be the name of an environment variable, such as OPENAI_API_KEY, and not the key.")
        return name

    @field_validator("options")
    @classmethod
    def _none_of_ours(cls, options: dict[str, Any]) -> dict[str, Any]:
        reject([((key,), "snaketune sets this itself. Remove it.") for key in options if key in SET_BY_US])
        return options

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that identify it, beside its server's address or `id`."""
        return self.changed("model", "options")
