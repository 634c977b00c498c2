"""A stand-in for an OpenAI-compatible server, which can fail, stall and limit its rate, in real servers' shapes."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

KEY = "sk-test-4f9a1c77e2b04d63"


class Raw(NamedTuple):
    status: int
    body: object
    headers: dict | None = None


def error(status, message, **fields):
    return Raw(status, {"error": {"message": message} | fields})


def ending(finish_reason, content):
    return {"message": {"role": "assistant", "content": content}, "finish_reason": finish_reason}


TOO_LONG = "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5864 `inputs` tokens"
TOO_LARGE = "Request too large for gpt-4o in organization org-x on tokens per min (TPM): Limit 30000, Requested 45000."
REJECTIONS = {
    "TGI's length": Raw(422, {"error": TOO_LONG, "error_type": "validation"}),
    "OpenAI's tokens a minute": error(429, TOO_LARGE, type="tokens", code="rate_limit_exceeded"),
    "OpenRouter's moderation": error(403, "Your input was flagged", code=403, metadata={"reasons": ["violence"]}),
    "OpenRouter's error in a 200": error(200, "Provider returned error", code=502, metadata={"raw": "upstream broke"}),
    "an error in a choice": ending("error", "half") | {"error": {"code": 400, "message": "cannot go on"}},
    "Gemini's filter": {"finish_reason": "content_filter: PROHIBITED_CONTENT"},
    "Gemini's list": Raw(400, [{"error": {"code": 400, "message": "invalid argument", "status": "INVALID_ARGUMENT"}}]),
    "Mistral's validation": Raw(
        422, {"detail": [{"loc": ["body", "messages"], "msg": "unfit", "type": "value_error"}]}
    ),
    "a firewall": Raw(403, "<html>blocked</html>"),
    "a crash": error(500, "crashed"),
    "no finish reason": ending(None, "half"),
    "a new finish reason": ending("paused", "half"),
    "half an emoji": ending("stop", "smile \ud83d"),
}
"""Answers that are no reply."""


def last_word(request):
    return request["messages"][-1]["content"].split()[-1]


class ChatServer(ThreadingHTTPServer):
    """`answer` gives text, a choice, a status or `Raw`; `trouble`, for a number, a status, `stall` or `junk`."""

    daemon_threads, request_queue_size = True, 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer, self.trouble, self.key, self.retry_after, self.delay = last_word, lambda _: None, KEY, 0.3, 0
        self.requests, self.paid, self.arrivals, self.limited_at, self.keys = [], [], [], [], set()
        self.busy = self.most_busy = 0
        self.lock, self.closing = threading.Lock(), threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def model(self, **settings):
        url = f"http://127.0.0.1:{self.server_port}/v1"
        return {"endpoint": {"url": url, "model": "stand-in", "key_variable": "TEST_KEY", "concurrency": 3} | settings}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.arrivals.append(time.monotonic())
            server.keys.add(given := self.headers["Authorization"])
            trouble = server.trouble(len(server.requests))
        if self.path != "/v1/chat/completions":
            self.send(404, {"error": {"message": "no such route"}})
        elif server.key and given != f"Bearer {server.key}":
            self.send(401, {"error": {"message": f"Incorrect API key provided: {given}"}})
        elif trouble == "stall":
            server.closing.wait()
        elif trouble == "junk":
            self.send(200, "<html>")
        elif trouble:
            server.limited_at += [time.monotonic()] * (trouble == 429)
            self.send(
                trouble,
                {"error": {"message": "not now"}},
                {"Retry-After": server.retry_after} if trouble == 429 else {},
            )
        else:
            self.reply(request)

    def reply(self, request):
        server = self.server
        with server.lock:
            server.busy += 1
            server.most_busy = max(server.most_busy, server.busy)
        time.sleep(server.delay)
        with server.lock:
            server.busy -= 1
        if isinstance(choice := server.answer(request), int):
            choice = error(choice, "the prompt is too long")
        if isinstance(choice, Raw):
            self.send(*choice)
            return
        choice = {"message": {"role": "assistant", "content": choice}} if isinstance(choice, str) else choice
        server.paid.append(request)
        choice = {"index": 0, "finish_reason": "stop", "logprobs": None} | choice
        read = 5 + sum(len(str(each.get("content")).split()) for each in request["messages"])
        written = request["max_tokens"] if choice["finish_reason"] in ("length", "max_tokens") else 2
        usage = choice.pop("usage", {"prompt_tokens": read, "completion_tokens": written})
        body = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": request["model"]}
        self.send(200, body | {"choices": [choice], "usage": usage})

    def send(self, status, body, headers=None):
        text = json.dumps(body).encode()
        with suppress(OSError):
            self.send_response(status)
            for name, value in {
                "Content-Type": "application/json",
                "Content-Length": len(text),
                **(headers or {}),
            }.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(text)
