"""One call to an OpenAI-compatible server: what is sent, and the entry or the fault that comes back."""

import asyncio
import json
import os
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any

from snaketune.config.endpoints import Endpoint
from snaketune.data.messages import Completion
from snaketune.data.template_kwargs import COLUMN
from snaketune.errors import UserError
from snaketune.inference.cache import Entry
from snaketune.inference.endpoint import faults, openai_format, responses
from snaketune.inference.endpoint.faults import FAILED, FATAL, LIMITED, REQUEST, ROW, Fault
from snaketune.inference.request import Request, SamplingParams
from snaketune.terminal import say


def key_of(name: str, endpoint: Endpoint) -> str:
    """Read the API key from the variable that the endpoint names. Return "" if it names none."""
    if not (variable := endpoint.key_variable):
        return ""
    key = os.environ.get(variable, "").strip()
    if not key or not (key.isascii() and key.isprintable()):
        state = "holds characters that no key has" if key else "is not set"
        raise UserError(f"models.{name}.endpoint.key_variable: {variable} {state}. Export the server's key in it.")
    return key


@dataclass
class KnownServer:
    """An endpoint, and what its client has learnt of it so far."""

    name: str
    endpoint: Endpoint
    takes_schemas: bool = True
    answered: Request | None = None
    """A request that it is known to have answered."""

    def check(self, request: Request, entry: Entry) -> Completion:
        """Parse a reply, or raise a fault unless it is the model's own reply to the whole prompt."""
        return responses.check(entry, request.prompt, self.endpoint.finish_reasons)


class Connection:
    """An `openai` client. Its own retries are off: a rate limit must pause every call, and use up no row's tries."""

    def __init__(self, server: KnownServer, params: SamplingParams) -> None:
        import openai

        self.server, self.endpoint, self.params = server, server.endpoint, params
        self.key = key_of(server.name, server.endpoint)
        self.client = openai.AsyncOpenAI(
            base_url=self.endpoint.url,
            api_key=self.key or "none",
            max_retries=0,
            timeout=None,
            http_client=openai.DefaultAsyncHttpxClient(verify=_certificates(), timeout=None),
        )

    async def call(self, request: Request) -> Entry:
        """Make one call. If the server answers a schema with an error, make it again without."""
        plain = request._replace(schema=None)
        try:
            return await self._post(sent := request if self.server.takes_schemas else plain)
        except Fault as fault:
            if not sent.schema or not fault.status or fault.kind == LIMITED:
                raise
            entry = await self._post(plain)
            if self.server.takes_schemas and (fault.kind != FAILED or fault.status == 501):
                say(f"{self.server.name} takes no JSON schema ({fault}), so its verdicts are read from text")
                self.server.takes_schemas = False
            return entry

    def fields(self, request: Request) -> dict[str, Any]:
        """Return the fields of a request beside its model and its prompt."""
        fields: dict[str, Any] = {self.endpoint.limit_field: request.max_tokens, "temperature": self.params.temperature}
        fields |= {"seed": request.seed[0] % 2**31} if self.params.temperature else {}
        fields |= {"top_p": self.params.top_p} if self.params.top_p < 1 else {}
        if request.schema:
            form = {"name": "reply", "strict": True, "schema": request.schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": form}
        fields |= self.endpoint.options
        if (own := request.prompt.get(COLUMN)) and isinstance(common := fields.get(COLUMN, {}), dict):
            fields[COLUMN] = common | own
        return {name: value for name, value in fields.items() if value is not None}

    async def _post(self, request: Request) -> Entry:
        import openai

        beside = {name: value for name, value in request.prompt.items() if name not in ("messages", COLUMN)}
        messages = openai_format.as_sent(request.prompt["messages"], request.server_messages or {})
        try:
            async with asyncio.timeout(self.endpoint.timeout):
                response = await self.client.chat.completions.with_raw_response.create(
                    model=self.endpoint.model,
                    messages=openai_format.with_image_data(messages),  # type: ignore[arg-type]
                    extra_body=self.fields(request) | beside,
                    extra_headers=None if self.key else {"Authorization": openai.omit},
                )
        except openai.APIStatusError as error:
            body = error.response.text.replace(self.key, "[key]") if self.key else error.response.text
            with suppress(ValueError, RecursionError):
                body = json.loads(body)
            fault = faults.classify(error.status_code, body, _retry_after(error.response.headers))
            if fault.kind == REQUEST and COLUMN in fault.words and COLUMN in self.fields(request):
                fault.kind = FATAL  # rows without the field get replies, so this would pass for a fault of the others
            raise fault from None
        except TimeoutError:
            raise Fault(FAILED, f"no reply within the `timeout` of {self.endpoint.timeout:g} s") from None
        except openai.APIConnectionError:
            raise Fault(FAILED, "the connection failed") from None
        except UnicodeEncodeError:
            raise Fault(ROW, "the prompt holds half a character, so it cannot be sent") from None
        # A short key, such as `none`, may be a word of the reply.
        return responses.to_entry(response.text.replace(self.key, "[key]") if len(self.key) >= 12 else response.text)


@cache
def _certificates() -> Any:
    """Load the client's usual certificates once. It takes 0.1 s, and episodes open a connection for each turn."""
    import httpx2

    return httpx2.create_ssl_context()


def _retry_after(headers: Any) -> float:
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0
