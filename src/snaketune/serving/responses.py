"""Replies in the form of OpenAI's chat completions, whole or as a stream of chunks."""

import json
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from snaketune.data.messages import Reply
from snaketune.serving.chat_model import ChatChoice, ChatModel, Prompt
from snaketune.serving.decoding import Picker, Scored
from snaketune.serving.request import ChatRequest

Json = dict[str, Any]
LEAST_LOG_PROB = -9999.0
"""OpenAI's for a token that cannot come. JSON has no infinity."""


class ChatResponse:
    def __init__(self, model: ChatModel, request: ChatRequest, check: Callable[[], None]) -> None:
        """`check` raises once the client has gone."""
        check()
        self.model, self.request, self.check, self.prompt = model, request, check, model.prompt(request)
        self.head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model.name}

    def whole(self) -> Json:
        answer = partial(self.model.answer, self.request, self.prompt)
        made = [answer(index, lambda _: self.check()) for index in range(self.request.n)]
        choices = [{"index": at, "message": _message(each.reply)} | self._end(each) for at, each in enumerate(made)]
        return self.head | {"object": "chat.completion", "choices": choices, "usage": self._usage(made)}

    def stream(self, send: Callable[[Json], None]) -> None:
        """Send each choice in turn. Its calls and log-probabilities come whole, at its end."""
        head = self.head | {"object": "chat.completion.chunk"}
        made = [self._streamed(at, lambda each: send(head | {"choices": [each]})) for at in range(self.request.n)]
        if self.request.stream_options.include_usage:
            send(head | {"choices": [], "usage": self._usage(made)})

    def _streamed(self, index: int, send: Callable[[Json], None]) -> ChatChoice:
        sent = {"reasoning_content": "", "content": ""}

        def change(delta: Json) -> None:
            send({"index": index, "delta": delta, "finish_reason": None})

        def reach(*texts: str) -> None:
            for key, text in zip(sent, texts, strict=True):
                text = text if text.startswith(sent[key]) else text.lstrip()
                if text.startswith(sent[key]) and text != sent[key]:
                    change({key: text.removeprefix(sent[key])})
                    sent[key] = text

        def heard(picker: Picker) -> None:
            self.check()
            reach(*_settled(self.prompt, picker.ids, self.request))

        change({"role": "assistant", "content": ""})
        choice = self.model.answer(self.request, self.prompt, index, heard)
        reach(choice.reply.reasoning, choice.reply.content)
        if calls := _message(choice.reply).get("tool_calls"):
            change({"tool_calls": [call | {"index": at} for at, call in enumerate(calls)]})
        send({"index": index, "delta": {}} | self._end(choice))
        return choice

    def _end(self, choice: ChatChoice) -> Json:
        reason = "length" if not choice.reply.stopped else "tool_calls" if choice.reply.tool_calls else "stop"
        logprobs = {"content": list(map(self._scored, choice.scored))} if self.request.logprobs else None
        return {"logprobs": logprobs, "finish_reason": reason}

    def _scored(self, scored: Scored) -> Json:
        likeliest = [self._token(*each) for each in scored.likeliest]
        return self._token(scored.token, scored.log_prob) | {"top_logprobs": likeliest}

    def _token(self, token: int, log_prob: float) -> Json:
        """Alone, a token may lose the space that it begins with, so it is decoded after another."""
        decode, lead = self.model.tokenizer.decode, self.prompt.reader.stops[:1]
        text = decode([*lead, token]).removeprefix(decode(lead))
        spelt = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(log_prob, LEAST_LOG_PROB), "bytes": spelt}

    def _usage(self, made: list[ChatChoice]) -> Json:
        read, written = len(self.prompt.ids), sum(each.tokens for each in made)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _settled(prompt: Prompt, ids: list[int], request: ChatRequest) -> tuple[str, str]:
    """Return the reasoning and content so far, less what may yet become a mark or one of the `stop` strings."""
    reader, row = prompt.reader, prompt.row if request.tool_choice == "auto" else None
    reasoning, content = reader.so_far(prompt.ids, ids, row)
    if content and not prompt.row["tools"]:  # a reply that cannot have calls keeps the spaces that it begins with
        whole = reader.read(prompt.ids, ids).content
        content = whole[: len(whole) - len(whole.lstrip())] + content
    held = max(map(len, request.stop), default=1) - 1
    if content:
        return reasoning, content[: max(0, len(content) - held)]
    return reasoning[: max(0, len(reasoning) - held)].rstrip(), ""


def _message(reply: Reply) -> Json:
    calls = [
        {
            "id": secrets.token_hex(5)[:9],  # Mistral's templates want nine letters or digits
            "type": "function",
            "function": {"name": each["name"], "arguments": json.dumps(each["arguments"], ensure_ascii=False)},
        }
        for each in (call["function"] for call in reply.tool_calls)
    ]
    message = {"role": "assistant", "content": reply.content or (None if calls else "")}
    return message | {
        key: part for key, part in (("reasoning_content", reply.reasoning), ("tool_calls", calls)) if part
    }
