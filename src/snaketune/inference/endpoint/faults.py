"""Why a call to a server gave no reply, sorted by what can be done about it."""

import json
import re
from collections.abc import Collection
from typing import Any

from snaketune.data.template_kwargs import COLUMN

ROW = "row"
"""The server says that the prompt is at fault. Another try would end the same."""
REQUEST = "request"
"""It rejects the request, for a cause that may lie in the row, the config or the account."""
FAILED = "failed"
"""It is down, or did not answer."""
BROKEN = "broken"
"""It answered, and billed, with something that is no reply."""
LIMITED = "limited"
FATAL = "fatal"

ABOUT_THE_ROW = re.compile(
    r"context.(length|size|window|limit)|(prompt|input|request|message|string)\w* (is |was )?too (long|large)"
    r"|`inputs`.* must (be <=|have less)|input token count|content.(filter|polic|manage)|flagged|moderation",
    re.IGNORECASE,
)
LONGEST = 300


class Fault(Exception):
    """A call that gave no reply."""

    def __init__(self, kind: str, words: str, status: int = 0, pause: float = 0) -> None:
        """`pause` is the seconds that the server asks for."""
        super().__init__(words)
        self.kind, self.words, self.status, self.pause = kind, words, status, pause
        self.times = 1
        self.entry: dict[str, Any] | None = None
        """An empty reply, which is the model's own if it recurs while the server works."""

    def __str__(self) -> str:
        return f"{self.status} {self.words}" if self.status else self.words


def classify(status: int, body: Any, pause: float = 0) -> Fault:
    """Sort an error by its status and words. `body` is its JSON or text; inside a 200, the status is its `code`."""
    body = body[0] if isinstance(body, list) and body else body  # Gemini's
    error = body.get("error") or body if isinstance(body, dict) else body
    fields = error if isinstance(error, dict) else {"message": error}
    code, words = str(fields.get("code") or ""), _words(fields)
    if status == 200:
        status = int(code) if re.fullmatch(r"[45]\d\d", code) else 0
    if status in (401, 402, 404, 405) or code == "insufficient_quota":
        kind = FATAL
    elif status == 429:
        kind = ROW if "request too large" in words.lower() else LIMITED
    elif status == 413 or (status < 500 and ABOUT_THE_ROW.search(f"{code} {words}")):
        kind = ROW
    else:
        kind = REQUEST if 0 < status < 500 and status not in (408, 409) else FAILED
    return Fault(kind, printable(words), status, pause)


def printable(text: Any) -> str:
    """Return a server's words as one short line that is safe for a terminal."""
    return "".join(filter(str.isprintable, " ".join(str(text).split())))[:LONGEST].rstrip(".")


def advice(fault: Fault, sent: Collection[str]) -> str:
    """Say what to change when a fault hits every request. `sent` has the fields beside the model and the prompt."""
    named = [field for field in sent if re.search(rf"\b{re.escape(field)}\b", fault.words)]
    if named and (fault.kind == REQUEST or (fault.kind == FATAL and fault.status in (400, 422))):
        if "max_tokens" in named and "max_completion_tokens" in fault.words:
            return "Set `limit_field: max_completion_tokens`"
        if removable := [field for field in named if field not in ("max_tokens", "max_completion_tokens")]:
            return f"To send none, give the endpoint `options: {{{', '.join(f'{each}: null' for each in removable)}}}`"
        return "Check `max_new_tokens` and `limit_field`"
    if fault.kind == ROW:
        return "Check the prompts and `max_new_tokens`"
    if fault.status in (401, 403):
        return "Put a key for this model into the variable that `key_variable` names"
    if fault.status in (402, 429):
        return "Add credit to the account"
    if fault.kind == FATAL:
        return "Check `model`, and `url`, which usually ends in /v1"
    if fault.kind == REQUEST and COLUMN in sent:
        return f"If it takes no `{COLUMN}`, give the endpoint `options: {{{COLUMN}: null}}`"
    return "See `options`, `limit_field` and the account" if fault.kind == REQUEST else "Check the server and `url`"


def _words(error: dict[str, Any]) -> str:
    """Return an error's message. OpenRouter has the provider's own under `metadata`, and FastAPI a list of them."""
    said = error.get("message") or error.get("detail") or (any(error.values()) and error) or "no message"
    said = said.get("detail", said) if isinstance(said, dict) else said
    if isinstance(said, list):
        said = [{key: each.get(key) for key in ("loc", "msg")} if isinstance(each, dict) else each for each in said]
    metadata = error.get("metadata")
    more = metadata.get("raw") or metadata.get("reasons") if isinstance(metadata, dict) else None
    return ": ".join(each if isinstance(each, str) else json.dumps(each) for each in (said, more) if each)
