"""Replies in the form of OpenAI's chat completions, whole or as a stream of chunks."""

import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from snaketune.data.messages import Completion, TokenLogProb
from snaketune.inference.decision import ABSTAINED
from snaketune.serving.chat_model import ChatModel, require_strict_calls
from snaketune.serving.request import ChatRequest

Json = dict[str, Any]
LEAST_LOG_PROB = -9999.0
"""OpenAI's for a token that cannot come. JSON has no infinity."""
UNSURE = "The model is not sure enough of any label."


class ChatResponse:
    def __init__(self, model: ChatModel, request: ChatRequest, check: Callable[[], None]) -> None:
        """`check` raises once the client has gone."""
        check()
        self.request, self.check = request, check
        self.client, self.tokenized = model.accept(request)
        self.head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model.name}

    def whole(self) -> Json:
        made = [self._generate(index) for index in range(self.request.n)]
        choices = [{"index": at, "message": _message(each)} | self._end(each) for at, each in enumerate(made)]
        return self.head | {"object": "chat.completion", "choices": choices, "usage": self._usage(made)}

    def stream(self, send: Callable[[Json], None]) -> None:
        """Send each choice in turn. Its calls and log-probabilities come whole, at its end."""
        head = self.head | {"object": "chat.completion.chunk"}
        made = [self._streamed(at, lambda each: send(head | {"choices": [each]})) for at in range(self.request.n)]
        if self.request.stream_options.include_usage:
            send(head | {"choices": [], "usage": self._usage(made)})

    def _generate(self, index: int, on_text: Callable[[str, str], None] | None = None) -> Completion:
        request = self.tokenized._replace(seed=self.request.seed_for(index))
        choice = self.client.stream(request, self.request.sampling_params, on_text, self.check)
        if not self.request.parallel_tool_calls:
            choice = choice._replace(tool_calls=choice.tool_calls[:1])
        require_strict_calls(self.request, choice)
        return choice

    def _streamed(self, index: int, send: Callable[[Json], None]) -> Completion:
        sent = {"reasoning_content": "", "content": ""}

        def change(delta: Json) -> None:
            send({"index": index, "delta": delta, "finish_reason": None})

        def reach(*texts: str) -> None:
            for key, text in zip(sent, texts, strict=True):
                text = text if text.startswith(sent[key]) else text.lstrip()
                if text.startswith(sent[key]) and text != sent[key]:
                    change({key: text.removeprefix(sent[key])})
                    sent[key] = text

        change({"role": "assistant", "content": ""})
        choice = self._generate(index, reach)
        reach(choice.reasoning, choice.content)
        if calls := _message(choice).get("tool_calls"):
            change({"tool_calls": [call | {"index": at} for at, call in enumerate(calls)]})
        if choice.fault == ABSTAINED:
            change({"refusal": UNSURE})
        send({"index": index, "delta": {}} | self._end(choice))
        return choice

    def _end(self, choice: Completion) -> Json:
        logprobs = {"content": list(map(self._scored, choice.logprobs))} if self.request.logprobs else None
        sure = {} if choice.probability is None else {"reply_probability": choice.probability}
        return {"logprobs": logprobs, "finish_reason": choice.finish_reason} | sure

    def _scored(self, scored: TokenLogProb) -> Json:
        likeliest = [self._token(*each) for each in scored.likeliest]
        return self._token(scored.token, scored.log_prob) | {"top_logprobs": likeliest}

    def _token(self, token: int, log_prob: float) -> Json:
        """Describe a token. Alone it may lose the space that it begins with, so it is decoded after another."""
        decode, lead = self.client.tokenizer.decode, self.client.reader.stops[:1]
        text = decode([*lead, token]).removeprefix(decode(lead))
        spelt = None if "\ufffd" in text else list(text.encode())
        return {"token": text, "logprob": max(log_prob, LEAST_LOG_PROB), "bytes": spelt}

    def _usage(self, made: list[Completion]) -> Json:
        read, written = made[0].prompt_tokens, sum(len(each.ids) for each in made)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def _message(reply: Completion) -> Json:
    calls = [
        {
            "id": secrets.token_hex(5)[:9],  # Mistral's templates want nine letters or digits
            "type": "function",
            "function": {"name": each["name"], "arguments": json.dumps(each["arguments"], ensure_ascii=False)},
        }
        for each in (call["function"] for call in reply.tool_calls)
    ]
    message = {"role": "assistant", "content": reply.content or (None if calls else "")}
    message |= {"refusal": UNSURE} if reply.fault == ABSTAINED else {}
    return message | {
        key: part for key, part in (("reasoning_content", reply.reasoning), ("tool_calls", calls)) if part
    }
