"""The HTTP side. One thread does all that touches the model, so a reply never depends on what else is asked."""

import asyncio
import json
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException

from snaketune.data.images import files
from snaketune.errors import first_line
from snaketune.serving import request as requests
from snaketune.serving.chat_model import Abandoned, ChatModel
from snaketune.serving.request import ChatRequest, Refusal
from snaketune.serving.responses import ChatResponse, Json
from snaketune.terminal import say
from snaketune.tokens import image_ids

MOST_BYTES = 16 * 2**20
"""Of a request: some four million tokens, or a photo of 12 MB."""
PATHS = "POST /v1/chat/completions, GET /v1/models and GET /health"


class Exchange:
    """One request, between the event loop and the model's thread. `events` ends with None."""

    def __init__(self, model: ChatModel, request: ChatRequest, closing: threading.Event) -> None:
        self.model, self.request, self.closing, self.gone = model, request, closing, threading.Event()
        self.loop, self.events = asyncio.get_running_loop(), asyncio.Queue[Json | None]()

    def work(self) -> None:
        try:
            response = ChatResponse(self.model, self.request, self._check)
            if self.request.stream:
                response.stream(self._send)
            else:
                self._send(response.whole())
        except Refusal as refusal:
            self._send(_refused(refusal))
        except Abandoned:
            self._send(_error("the server is stopping", "server_error"))
        except Exception as error:  # such as a full GPU; the next request may well succeed
            say(f"error: {(cause := f'{type(error).__name__}: {first_line(error)}')}")
            self._send(_error(cause, "server_error"))
        files.release()
        image_ids.forget()
        self._send(None)

    def _check(self) -> None:
        if self.gone.is_set() or self.closing.is_set():
            raise Abandoned

    def _send(self, event: Json | None) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(self.events.put_nowait, event)

    async def respond(self, http: Request) -> Response:
        watcher = asyncio.create_task(self._watch(http))
        first = await self.events.get() or {}
        watcher.cancel()
        if "error" in first:
            return JSONResponse(first, 500 if first["error"]["type"] == "server_error" else 400)
        if self.request.stream:
            return StreamingResponse(self._lines(first), media_type="text/event-stream")
        return JSONResponse(first)

    async def _watch(self, http: Request) -> None:
        while (await http.receive())["type"] != "http.disconnect":
            continue
        self.gone.set()

    async def _lines(self, event: Json | None) -> AsyncIterator[str]:
        try:
            while event:
                yield f"data: {json.dumps(event)}\n\n"
                event = await self.events.get()
            yield "data: [DONE]\n\n"
        finally:
            self.gone.set()


def build(model: ChatModel, closing: threading.Event) -> FastAPI:
    """Build the app. Once `closing` is set, replies that are under way end."""
    app, thread, started = FastAPI(openapi_url=None), ThreadPoolExecutor(1), int(time.time())

    @app.get("/health")
    def health() -> Json:
        return {"status": "ok"}

    @app.get("/v1/models")
    def models() -> Json:
        own = {"id": model.name, "object": "model", "created": started, "owned_by": "snaketune"}
        return {"object": "list", "data": [own | {"max_model_len": model.context}]}

    @app.post("/v1/chat/completions")
    async def complete(http: Request) -> Response:
        try:
            exchange = Exchange(model, requests.parse(await _body(http)), closing)
        except Refusal as refusal:
            return JSONResponse(_refused(refusal), 400)
        thread.submit(exchange.work)
        return await exchange.respond(http)

    @app.exception_handler(HTTPException)
    def unknown(_: Request, error: HTTPException) -> Response:
        return JSONResponse(_error(f"this server has {PATHS}. `--server` chooses another."), error.status_code)

    return app


class ApiServer(uvicorn.Server):
    def __init__(self, model: ChatModel, host: str, port: int) -> None:
        self.closing = threading.Event()
        super().__init__(uvicorn.Config(build(model, self.closing), host, port, log_level="warning"))

    async def shutdown(self, *arguments: Any, **options: Any) -> None:
        self.closing.set()
        await super().shutdown(*arguments, **options)


async def _body(http: Request) -> bytes:
    body = bytearray()
    async for part in http.stream():
        body += part
        if len(body) > MOST_BYTES:
            raise Refusal(None, f"the request is larger than {MOST_BYTES // 2**20} MB")
    return bytes(body)


def _refused(refusal: Refusal) -> Json:
    return _error(str(refusal), param=refusal.param, code=refusal.code)


def _error(
    message: str, kind: str = "invalid_request_error", param: str | None = None, code: str | None = None
) -> Json:
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
