"""A stand-in for an OpenAI-compatible server, which can fail, stall and limit its rate."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-4f9a1c77e2b04d63"


def last_word(request):
    return request["messages"][-1]["content"].split()[-1]


class ChatServer(ThreadingHTTPServer):
    """`answer` maps a request to text, a choice or a status; `trouble` its number to a status, `stall` or `junk`."""

    daemon_threads = True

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
            self.send(choice, {"error": {"message": "the prompt is too long"}})
            return
        choice = {"message": {"role": "assistant", "content": choice}} if isinstance(choice, str) else choice
        server.paid.append(request)
        usage = {"prompt_tokens": 7, "completion_tokens": request["max_tokens"] if "finish_reason" in choice else 2}
        self.send(200, {"choices": [{"index": 0, "finish_reason": "stop"} | choice], "usage": usage})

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
