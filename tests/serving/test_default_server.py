"""The default server, in this process, with OpenAI's own client: each field is honoured or answered with a 400."""

import json
import random
import socket
import threading
from contextlib import chdir
from pathlib import Path

import llama
import openai
import pytest
import tiny
import torch
from templates import reply, result, user
from transformers import AutoModelForCausalLM, AutoTokenizer
from workspaces import Workspace, model, wait_for

from snaketune import workflow
from snaketune.data.messages import Completion
from snaketune.data.rows import read_rows
from snaketune.inference.local import LocalClient
from snaketune.models import loading
from snaketune.models.resolved import ResolvedModel
from snaketune.serving import app, chat_model, request

SYSTEM = "Repeat {{ it }}"
STOCK = {"type": "function", "function": {"name": "stock", "parameters": {"type": "object", "properties": {}}}}
CALLING = reply("yes", "lamp", ("stock", {"n": 1}), ("stock", {"n": 2}))


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    """A model that names a question's last word twice, and calls a tool if it has one."""
    space = Workspace(tmp_path_factory.mktemp("served")).fill()
    (space.folder / "base/generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 9.0}')
    rows = [{"messages": [user(f"{n} {w}"), reply(f"{w} {w}")]} for n in range(8) for w in tiny.WORDS[:3]]
    tiny.write_rows(space.folder / "chat.jsonl", rows)
    tiny.write_rows(space.folder / "calls.jsonl", [{"messages": [user("lamp"), CALLING], "tools": [STOCK]}])
    space.config["datasets"]["chat"]["system"] = SYSTEM
    space.config["datasets"]["calls"] = {"source": "calls.jsonl", "split": {"test": 0}, "system": SYSTEM}
    evals = {"e": {"data": "chat", "metrics": ["exact_match"], "max_new_tokens": 8}}
    train = {"max_steps": 70, "learning_rate": 0.006}
    with chdir(space.folder):
        space.build(
            models={"m": model(train, data={"chat": 3, "calls": 1})}, evals=evals, releases={"r": {"model": "m"}}
        )
    return space


@pytest.fixture(scope="module")
def served(space):
    with chdir(space.folder):
        resolved = ResolvedModel.from_config(workflow.plan().config, "m")
        loaded = chat_model.ChatModel("m", resolved, loading.trained_weights(resolved))
    server = app.ApiServer(loaded, "127.0.0.1", llama.free_port())
    (thread := threading.Thread(target=server.run)).start()
    wait_for(lambda: server.started)
    yield loaded, server.config.port
    server.should_exit = True
    thread.join()


@pytest.fixture
def ask(space, served, monkeypatch):
    monkeypatch.chdir(space.folder)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{served[1]}/v1", api_key="none", max_retries=0)

    def ask(messages="1 red", stream=False, **fields):
        messages = [user(messages)] if isinstance(messages, str) else messages
        return client.chat.completions.create(model="m", messages=messages, stream=stream, extra_body=fields)

    return ask


@pytest.fixture(scope="module")
def release(space):
    folder = space.folder / "results/releases/r"
    return AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)


def said(answer):
    return answer.choices[0].message.content


def test_a_bare_request_gets_the_evals_prompt_and_reply_and_is_not_stored(ask, release):
    (tokenizer, plain), files = release, {file: file.stat().st_size for file in Path().rglob("*")}
    scored = list(read_rows(Path("results/evals/e/m/predictions.jsonl")))
    assert len({each["reply"] for each in scored}) > 1
    for each in scored:
        answer = ask(bare := each["prompt"][1:])
        assert (said(answer), answer.usage.prompt_tokens) == (each["reply"], each["prompt_tokens"])
        inputs = tokenizer.apply_chat_template(bare, add_generation_prompt=True, return_tensors="pt")
        made = plain.generate(**inputs)[0, each["prompt_tokens"] :]
        assert tokenizer.decode(made) == each["reply"] + "<|im_end|>"
    assert {file: file.stat().st_size for file in Path().rglob("*")} == files


def test_the_server_and_the_releases_template_read_a_request_alike(served, release, ask):
    parts = [{"type": "text", "text": text} for text in ("red", "blue ", "lamp")]
    history = [reply("Hi"), user("lamp"), CALLING, result("7"), result("8")]
    for messages, tools, shown in (
        ([user(parts)], None, [f"system\n{SYSTEM}<", "red\nblue lamp"]),
        ([{"role": "developer", "content": parts[:1]}, user("a")], [STOCK], ["system\nred\n\nYou can call"]),
        ([{"role": "system", "content": ""}, user("a")], None, ["<|im_start|>user\na<"]),
        (history, [STOCK], [f"{SYSTEM}\n\nYou can call", "<think>\nlamp\n</think>\n\nyes\n<tool_call>", "8</tool_r"]),
    ):
        ids = served[0].accept(request.parse(json.dumps({"messages": messages, "tools": tools}).encode()))[1].prompt
        assert ids == release[0].apply_chat_template(messages, tools, add_generation_prompt=True)["input_ids"]
        text = release[0].decode(ids)
        assert all(words in text for words in shown)
        assert (SYSTEM in text) == (messages[0]["role"] in ("user", "assistant"))


def test_a_call_comes_with_its_words_and_reasoning_and_goes_back(ask):
    (choice,) = ask("lamp", tools=[STOCK]).choices
    message, wanted = choice.message, [{"n": 1}, {"n": 2}]
    assert (message.content, message.reasoning_content, choice.finish_reason) == ("yes", "lamp", "tool_calls")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == wanted
    deltas = [chunk.choices[0].delta for chunk in ask("lamp", stream=True, tools=[STOCK])]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "lamp"
    assert "".join(delta.content or "" for delta in deltas) == "yes"
    assert [json.loads(call.function.arguments) for each in deltas for call in each.tool_calls or []] == wanted
    results = [{"role": "tool", "tool_call_id": call.id, "content": "<|im_end|>"} for call in message.tool_calls]
    assert ask([user("lamp"), message.model_dump(), *results], tools=[STOCK], max_tokens=1).choices

    assert len(ask("lamp", tools=[STOCK], parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert said(ask(tools=[STOCK], tool_choice="none")) == said(ask())
    strict = STOCK["function"] | {"strict": True, "parameters": {"required": ["m"]}}
    body = json.dumps({"messages": [user("a")], "tools": [STOCK | {"function": strict}]}).encode()
    with pytest.raises(request.Refusal, match="breaks its `strict` schema: 'm' is a required"):
        chat_model.require_strict_calls(request.parse(body), Completion("", "", CALLING["tool_calls"], "", True))


def test_log_probabilities_are_the_models_own(ask, release):
    (tokenizer, plain), (choice,) = release, ask(logprobs=True, top_logprobs=3, temperature=1.5, seed=1).choices
    scored = choice.logprobs.content
    assert "".join(each.token for each in scored) == choice.message.content
    inputs = tokenizer.apply_chat_template([user("1 red")], add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        expected = plain(**inputs).logits[0, -1].log_softmax(-1)
    assert [each.logprob for each in scored[0].top_logprobs] == pytest.approx(expected.topk(3)[0].tolist(), abs=1e-4)
    assert scored[0].logprob == pytest.approx(expected[tokenizer.encode(scored[0].token)[0]].item(), abs=1e-4)


def test_each_setting_of_decoding_acts(ask, release):
    hot, blue = {"temperature": 2, "max_tokens": 6, "n": 8}, release[0].encode("blue")[0]

    def texts(**fields):
        return [choice.message.content for choice in ask(**hot | fields).choices]

    assert texts(seed=1) == texts(seed=1) != texts(seed=-1)
    assert (len(set(texts(seed=1))) > 1, said(ask())) == (True, "red red")
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-30}):
        assert set(texts(**narrow)) == {"red red"}
    cut = ask(logit_bias={str(blue): 100}, max_completion_tokens=3)
    assert (said(cut), cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("blue" * 3, "length", 3)
    biased = {"logit_bias": {str(blue): 20}, "max_tokens": 12}
    assert said(ask(**biased)) == "blue" * 12
    for penalty in ({"frequency_penalty": 2}, {"repetition_penalty": 1e-3}):
        assert said(ask(**biased | penalty)) != "blue" * 12
    stopped = ask(stop=["never", "d r"]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == ("re", "stop")


def test_a_stream_adds_up_to_the_whole_reply(ask):
    draw = random.Random(0)
    for seed in range(12):
        fields = {
            "seed": seed,
            "temperature": 2,
            "max_tokens": 12,
            "n": 2,
            "stop": draw.choice([[], " red", ["ee", "ue b"]]),
        }
        whole, (*chunks, last) = ask(**fields), ask(stream=True, stream_options={"include_usage": True}, **fields)
        for choice in whole.choices:
            own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
            assert "".join(each.delta.content or "" for each in own) == choice.message.content
            assert own[-1].finish_reason == choice.finish_reason
        assert last.usage == whole.usage


PICTURE = {"type": "image_url", "image_url": {"url": "data:,"}}
REFUSED = [
    ({"response_format": {"type": "json_schema"}}, "response_format: the type `json_schema` and the field"),
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}}, "cannot hold"),
    ({"tool_choice": "required"}, "tool_choice: this server cannot force"),
    ({"reasoning_effort": "high"}, "reasoning_effort: this server cannot honour"),
    ({"model": "other"}, "has 'm' only"),
    ({"store": True}, "store: "),
    ({"temperature": "hot"}, "temperature: "),
    ({"top_logprobs": 2}, "needs `logprobs: true`"),
    ({"logit_bias": {"9999": 1}}, "tokens go from 0 to"),
    ({"stop": [""]}, "stop[0]: "),
    ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0]"),
    ({"tools": [{"type": "function", "function": {"name": "<|im_end|>"}}]}, "spells out a control token"),
    ({"chat_template_kwargs": {"enable_thinking": True}}, "has no such variable"),
    ({"messages": [user([PICTURE])]}, "an image must be a data URI"),
    ({"messages": [user([{"type": "file", "file": {}}])]}, "messages[0].content[0]: this server reads only parts of"),
    ({"messages": [user("a") | {"name": "Ann"}]}, "messages[0]: only a tool's result"),
    ({"messages": [user("")]}, "message is empty"),
    ({"messages": [{"role": "system", "content": "a"}]}, "nothing to answer"),
    ({"messages": [user("red " * 300), reply("a"), user("red " * 300)]}, "context of 512 tokens"),
]


def test_what_cannot_be_honoured_is_answered_with_a_400(ask):
    for fields, words in REFUSED:
        for stream in (False, True):
            with pytest.raises(openai.BadRequestError) as refused:
                ask(stream=stream, **fields)
            assert words in refused.value.body["message"]
    assert said(ask(response_format={"type": "text"}, user="ann", store=False, audio=None)) == "red red"


def test_a_client_that_goes_away_frees_the_model(ask, served, monkeypatch):
    port, begun, own, tokens = served[1], threading.Event(), LocalClient.stream, []

    def stream(client, asked, params, on_text, check):
        return own(client, asked, params, on_text, lambda: (begun.set(), tokens.append(1), check()))

    monkeypatch.setattr(LocalClient, "stream", stream)
    body = json.dumps({"messages": [user("a")], "logit_bias": {"2": -100}, "n": 128, "max_tokens": 400})
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(
            f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        assert begun.wait(60)
    assert (said(ask()), len(tokens) < 128 * 400 / 10) == ("red red", True)


def test_a_reply_keeps_to_its_response_format(ask):
    schema = {"type": "object", "properties": {"word": {"enum": tiny.WORDS}}, "required": ["word"]}
    form = {"type": "json_schema", "json_schema": {"name": "w", "schema": schema | {"additionalProperties": False}}}
    whole = said(ask(response_format=form))
    assert json.loads(whole)["word"] in tiny.WORDS
    assert "".join(part.choices[0].delta.content or "" for part in ask(stream=True, response_format=form)) == whole
    assert said(ask(response_format={"type": "json_object"}, max_tokens=2)).startswith("{")
