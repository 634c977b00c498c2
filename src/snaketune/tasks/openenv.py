"""`environment: openenv`: any OpenEnv server, through its WebSocket, a session for each rollout."""

import json
import os
from contextlib import suppress
from typing import Any

from snaketune.data.messages import Message
from snaketune.errors import UserError, first_line
from snaketune.rollouts import tool_calls
from snaketune.rollouts.environments import ONE_TURN, Busy, Episode, Stateful

ACT = "act"
CONNECT_SECONDS, ANSWER_SECONDS = 10, 600
MAX_MESSAGE_BYTES = 100_000_000
PROBES = ("1", "50", "a", "[apple]", "yes", "7")
"""Replies that are played to bring out what an opening hides."""


class Refused(Exception):
    """The server does not take that action."""


class OpenEnv(Stateful):
    """A client of an OpenEnv server.

    An action of one text is the reply itself. An MCP server's tools are tools, and any other action is one tool.
    """

    def __init__(self, url: str, instruction: str = "", reset: dict[str, Any] | None = None) -> None:
        self.url, self.instruction, self.keywords = os.path.expandvars(url).rstrip("/"), instruction, reset or {}
        if not self.url.startswith(("http://", "https://")):
            raise UserError(f"options.url: '{self.url}' is no address. Write it as http://localhost:8000.")
        self.socket: Any = None
        self.action = self._action_schema()
        needed = self.action.get("required") or list(self.action["properties"])
        self.is_mcp = "tool_name" in self.action["properties"] or not self.action["properties"]
        texts = [key for key in needed if self.action["properties"][key].get("type") == "string"]
        self.field = texts[0] if len(texts) == len(needed) == 1 and not self.is_mcp else ""

    def reset(self, seed: int, **row: Any) -> Episode:
        from websockets.exceptions import WebSocketException
        from websockets.sync.client import connect

        try:
            address = f"ws{self.url.removeprefix('http')}/ws"
            self.socket = connect(address, open_timeout=CONNECT_SECONDS, max_size=MAX_MESSAGE_BYTES).__enter__()
        except (OSError, WebSocketException) as error:
            raise self._unreachable(error) from None
        seen = _text(self._call("reset", self.keywords | row | {"seed": seed}))
        if not (prompt := "\n\n".join(filter(None, (self.instruction, seen)))):
            raise UserError(f"{self.url}: its first observation is empty. Give the task in `options.instruction`.")
        return {"prompt": prompt, "seed": seed, "rewards": [], "tools": self._tools()}

    def step(self, episode: Episode, message: Message) -> list[Message] | None:
        made, answers = message.get("tool_calls", []), []
        for call in [None] if self.field else made:
            try:
                found = self._call("step", self._action(call, message))
            except Refused as error:
                found = {"observation": {"error": f"Error: {error}"}}
            episode["rewards"] += [] if found.get("reward") is None else [float(found["reward"])]
            if found.get("done"):
                return None
            text = _text(found) or "(nothing)"
            answers.append(tool_calls.result(call, text) if call else {"role": "user", "content": text})
        return answers or None

    def score(self, episode: Episode, reply: str) -> float:
        return sum(episode["rewards"])

    def reveal(self, episode: Episode) -> dict[str, Any]:
        """Return the server's state, and its answers to a few replies. It calls no tool, which could have effects."""
        seen: dict[str, Any] = {}
        with suppress(UserError):  # a server need not have a state that JSON can hold
            seen |= {f"the state's `{k}`": part for k, part in self._call("state").items() if k != "episode_id"}
        with suppress(UserError, Refused):  # nor take any text
            for reply in PROBES if self.field else ():
                found = self._call("step", {self.field: reply})
                seen[f"the answer to '{reply}'"] = [_text(found), found.get("reward")]
                seen.setdefault(ONE_TURN, bool(found.get("done")) and episode["prompt"] != self.instruction)
                if found.get("done"):
                    break
        self.close(episode)
        return seen

    def close(self, episode: Episode) -> None:
        """End the session, and wait for the server to hang up, which it does once there is room for another."""
        from websockets.exceptions import ConnectionClosed

        with self.socket, suppress(ConnectionClosed, TimeoutError):
            self.socket.send(json.dumps({"type": "close"}))
            self.socket.recv(CONNECT_SECONDS)

    def _action(self, call: dict[str, Any] | None, message: Message) -> dict[str, Any]:
        if call is None:
            return {self.field: message["content"].strip()}
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return {"type": "call_tool", "tool_name": name, "arguments": arguments} if self.is_mcp else arguments

    def _tools(self) -> list[dict[str, Any]]:
        if self.is_mcp:
            listed = self._call("step", {"type": "list_tools"})["observation"]["tools"]
            return [
                {"name": t["name"], "description": t["description"], "parameters": t["input_schema"]} for t in listed
            ]
        about = self.action.get("description", "Acts in the environment.")
        parameters = {key: part for key, part in self.action.items() if key not in ("title", "description")}
        return [] if self.field else [{"name": ACT, "description": about, "parameters": parameters}]

    def _action_schema(self) -> dict[str, Any]:
        from urllib.request import urlopen

        try:
            with urlopen(f"{self.url}/schema", timeout=CONNECT_SECONDS) as response:
                schema = json.load(response)["action"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._unreachable(error) from None
        return schema | {"properties": {k: part for k, part in schema.get("properties", {}).items() if k != "metadata"}}

    def _call(self, kind: str, data: dict[str, Any] | None = None) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        with suppress(ConnectionClosed):  # a server that is full has said so, and hung up
            self.socket.send(json.dumps({"type": kind} | ({} if data is None else {"data": data})))
        try:
            answer = json.loads(self.socket.recv(ANSWER_SECONDS))
        except (ConnectionClosed, TimeoutError) as error:
            raise self._unreachable(error) from None
        found = answer["data"]
        if answer["type"] != "error":
            return found
        if found.get("code") == "CAPACITY_REACHED":
            self.socket.close()
            raise Busy(f"{self.url} has no free session")
        if found.get("code") == "VALIDATION_ERROR" and kind == "step":
            raise Refused("; ".join(each.get("msg", "") for each in found.get("errors", ())) or found["message"])
        raise UserError(f"{self.url} failed in its {kind}: {found.get('message')}.")

    def _unreachable(self, error: Exception) -> UserError:
        return UserError(
            f"{self.url}: no OpenEnv server answers ({first_line(error)}). Start it, or mend `options.url`."
        )


def _text(found: dict[str, Any]) -> str:
    """An observation of one text is that text, an MCP result is its content, and any other is JSON."""
    seen = {k: v for k, v in found["observation"].items() if k not in ("metadata", "tool_name") and v not in (None, "")}
    if isinstance(result := seen.get("result"), dict) and isinstance(result.get("content"), list):
        return "\n".join(part.get("text", "") for part in result["content"])
    only = next(iter(seen.values()), "")
    return only if len(seen) <= 1 and isinstance(only, str) else json.dumps(seen, ensure_ascii=False)


ENVIRONMENTS = {"openenv": OpenEnv}
