"""A model behind an OpenAI-compatible server."""

import asyncio
import json
import os
import random
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

from filelock import FileLock

from snaketune.asking import wire
from snaketune.asking.cache import Cache, Entry
from snaketune.asking.door import NO_REPLY, REFUSED, REJECTED, Answer, Decoding, Door, Keep, Question, Request
from snaketune.config.endpoints import Endpoint
from snaketune.data.records import Row
from snaketune.errors import UserError
from snaketune.terminal import Progress, count, say

PATIENCE = 900
"""Seconds of rate limits without one reply, after which the stage stops."""
FIRST_WAIT, LONGEST_WAIT = 0.5, 30
REJECTIONS = 20
"""In a row, and for no cause that lies in a row. The fault is then taken to be the config's or the account's."""
REJECTING = (400, 413, 422)
ABOUT_THE_ROW = re.compile(r"^413|context.(length|size|window)|too (long|large)|content.(filter|polic|manage)", re.I)
KEPT = "The replies so far are kept"


def key_of(name: str, endpoint: Endpoint) -> str:
    if not (variable := endpoint.key_variable):
        return ""
    key = os.environ.get(variable, "").strip()
    if not key or not (key.isascii() and key.isprintable()):
        state = "holds characters that no key has" if key else "is not set"
        raise UserError(f"models.{name}.endpoint.key_variable: {variable} {state}. Export the server's key in it.")
    return key


class Remote(Door):
    def __init__(self, name: str, endpoint: Endpoint) -> None:
        self.name, self.endpoint, self.cache = name, endpoint, Cache(endpoint.identity)

    def turn(self) -> AbstractContextManager[Any]:
        """One stage asks at a time, so two never pay for one reply, and `concurrency` holds for the whole run."""
        self.cache.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.cache.folder / "lock")

    def prompt_of(self, question: Question) -> tuple[dict[str, Any], int]:
        return wire.prompt(question.row), question.limit

    def fetch(self, requests: list[Request], decoding: Decoding, keep: Keep, cached: int) -> None:
        calls = _Calls(self.name, self.endpoint, decoding, keep, len(requests), known_to_work=cached > 0)
        asyncio.run(calls.make(iter(requests)))
        used = f"{calls.tokens[0]:,} prompt and {calls.tokens[1]:,} reply tokens"
        say(f"asked {self.name} {count(len(requests), 'time')}, for {used}; {cached:,} more were in the cache")

    def read(self, request: Request, entry: Entry, row: Row) -> Answer:
        if REJECTED in entry:
            return Answer(NO_REPLY, [], 0, REJECTED, entry[REJECTED])
        message, (asked, written) = entry["message"], entry["tokens"]
        reply = wire.reply(message, entry["finish"] != "length")
        refused = message.get("refusal") or entry["finish"] == "content_filter"
        return Answer(reply, [0] * written, asked, REFUSED if refused else "", str(message.get("refusal") or ""))


class _Calls:
    """The client's own retries are off, since a rate limit must pause every call, and not use up a row's tries."""

    def __init__(
        self, name: str, endpoint: Endpoint, decoding: Decoding, keep: Keep, total: int, known_to_work: bool
    ) -> None:
        self.endpoint, self.decoding, self.keep, self.total, self.works = endpoint, decoding, keep, total, known_to_work
        self.at, self.key = f"models.{name}.endpoint", key_of(name, endpoint)
        self.progress, self.tokens, self.rejected = Progress(f"asking {name}", total), [0, 0], 0
        self.not_before = self.last_reply = time.monotonic()
        self.failure: UserError | None = None

    async def make(self, requests: Iterator[Request]) -> None:
        import openai

        async def work(client: Any) -> None:
            """After a failure, the calls in flight may finish, since they are paid for."""
            for request in requests:
                try:
                    await self._until_answered(client, request)
                except UserError as error:
                    self.failure = self.failure or error
                if self.failure:
                    return

        client = openai.AsyncOpenAI(base_url=self.endpoint.url, api_key=self.key or "none", max_retries=0, timeout=None)
        async with client:
            await asyncio.gather(*(work(client) for _ in range(self.endpoint.concurrency)))
        if self.failure:
            raise self.failure

    async def _until_answered(self, client: Any, request: Request) -> None:
        import openai

        failures = waits = 0
        while not self.failure:
            if (pause := self.not_before - time.monotonic()) > 0:
                await asyncio.sleep(min(pause, 1))
                continue
            try:
                async with asyncio.timeout(self.endpoint.timeout):
                    self._take(request, await self._call(client, request))
                return
            except openai.APIStatusError as error:
                status, said, asked = error.status_code, self._words(error), _retry_after(error.response.headers)
                if request.schema and status in (*REJECTING, 404, 500, 501):
                    request = request._replace(schema=None)
                    continue
                if status in REJECTING:
                    self._reject(request, f"{status} {said}")
                    return
                if status == 429 and error.code != "insufficient_quota":
                    waits += 1
                    self._pause(_backoff(waits) if asked is None else asked, said)
                    continue
                if status < 500 and status not in (408, 409):
                    raise UserError(
                        f"{self.at}: the server answers {status}: {said}. {_cure(status)}. {KEPT}."
                    ) from None
                self._pause(asked or 0, said)
                cause = f"{status} {said}"
            except TimeoutError:
                cause = f"no reply within the `timeout` of {self.endpoint.timeout:g} s"
            except openai.APIConnectionError:
                cause = "the connection failed"
            except (ValueError, LookupError, TypeError, AttributeError):
                cause = "its answer is no chat completion"
            if (failures := failures + 1) > self.endpoint.retries:
                raise UserError(
                    f"{self.at}: {self.endpoint.url} failed {count(failures, 'time')} on one row: {cause}. "
                    f"Check the server and `url`, and run again. {KEPT}."
                )
            await asyncio.sleep(_backoff(failures))

    async def _call(self, client: Any, request: Request) -> Entry:
        import openai

        fields: dict[str, Any] = {self.endpoint.limit_field: request.limit, "temperature": self.decoding.temperature}
        fields |= {"seed": request.seed % 2**31} if self.decoding.temperature else {}
        fields |= {"top_p": self.decoding.top_p} if self.decoding.top_p < 1 else {}
        if request.schema:
            form = {"name": "reply", "strict": True, "schema": request.schema}
            fields["response_format"] = {"type": "json_schema", "json_schema": form}
        response = await client.chat.completions.with_raw_response.create(
            model=self.endpoint.model,
            **request.prompt,
            extra_body={name: value for name, value in (fields | self.endpoint.options).items() if value is not None},
            extra_headers=None if self.key else {"Authorization": openai.omit},
        )
        body = json.loads(self._hidden(response.text))
        choice, usage = body["choices"][0], body.get("usage") or {}
        if choice.get("finish_reason") in ("error", "abort"):
            raise ValueError(choice["finish_reason"])
        wire.reply(choice["message"], True)  # what cannot be read is not kept
        tokens = [int(usage.get(f"{part}_tokens") or 0) for part in ("prompt", "completion")]
        return {"message": choice["message"], "finish": choice.get("finish_reason"), "tokens": tokens}

    def _take(self, request: Request, entry: Entry) -> None:
        self.keep(request, entry, entry["tokens"][1], entry["finish"] != "length")
        self.works, self.rejected, self.last_reply = True, 0, time.monotonic()
        self.tokens = [total + more for total, more in zip(self.tokens, entry["tokens"], strict=True)]
        self.progress.advance(note=f"{sum(self.tokens):,} tokens")

    def _reject(self, request: Request, why: str) -> None:
        self.rejected += not ABOUT_THE_ROW.search(why)
        if self.rejected >= REJECTIONS or (self.rejected == self.total and not self.works):
            fix = "See `options`, `limit_field` and the account"
            raise UserError(f"{self.at}: the server rejects every request: {why}. {fix}. {KEPT}.")
        self.keep(request, {REJECTED: why}, None, False)
        self.progress.advance(note=f"{sum(self.tokens):,} tokens")

    def _pause(self, seconds: float, said: str) -> None:
        until = time.monotonic() + seconds
        if seconds and until - self.last_reply > PATIENCE:
            raise UserError(
                f"{self.at}: the rate limit outlasts {PATIENCE // 60} minutes: {said}. Run again later. {KEPT}."
            )
        if until - max(self.not_before, time.monotonic()) >= 10:
            say(f"the server asks for a pause of {seconds:.0f} s")
        self.not_before = max(self.not_before, until)

    def _words(self, error: Any) -> str:
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body or "no message"
        said = str(said).replace(self.key, "[key]") if self.key else str(said)
        return "".join(filter(str.isprintable, " ".join(said.split())))[:300].rstrip(".")

    def _hidden(self, text: str) -> str:
        """A short key, such as `none`, may be a word of the reply."""
        return text.replace(self.key, "[key]") if len(self.key) >= 12 else text


def _backoff(times: int) -> float:
    return min(FIRST_WAIT * 2 ** min(times - 1, 10), LONGEST_WAIT) * random.SystemRandom().uniform(0.75, 1)


def _retry_after(headers: Any) -> float | None:
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def _cure(status: int) -> str:
    if status in (401, 403):
        return "Put a key for this model into the variable that `key_variable` names"
    return (
        "Add credit to the account" if status in (402, 429) else "Check `model`, and `url`, which usually ends in /v1"
    )
