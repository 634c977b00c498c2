"""One bad row blocks no stage, a bad server stops it, and only whole replies are kept."""

import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from chat_server import REJECTIONS, Raw, ending, error, last_word

from snaketune import workflow
from snaketune.build import runner
from snaketune.config.endpoints import Endpoint
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.inference import cache, client_for
from snaketune.inference.endpoint import forcing, retries
from snaketune.inference.endpoint.client import EndpointClient
from snaketune.inference.request import Request
from snaketune.models import hardware
from snaketune.models.resolved import ResolvedModel

LONG = "word " * 400
THINKING = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}
NOT_WHOLE = {
    "max_tokens": (ending("max_tokens", "half"), "cut_off"),
    "model_length": (ending("model_length", "half"), "cut_off"),
    "native": (ending("stop", "half") | {"native_finish_reason": "MAX_TOKENS"}, "cut_off"),
    "half an emoji": (ending("length", "smile \ud83d"), "cut_off"),
    "think": (ending("stop", "<think>Hm"), "cut_off"),
    "chunk": (ending("stop", [THINKING | {"closed": False}]), "cut_off"),
    "recitation": (ending("content_filter: RECITATION", "half"), "refused"),
    "safety": (ending("SAFETY", ""), "refused"),
    "empty": (ending("stop", ""), "empty"),
}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch, tmp_path):
    monkeypatch.setattr(retries, "FIRST_WAIT", 0.001)
    monkeypatch.chdir(tmp_path)


def client(server, **settings):
    return EndpointClient("api", Endpoint(**server.model(**{"retries": 2} | settings)["endpoint"]))


def question(text, limit=9):
    return Request({"prompt": [{"role": "user", "content": text}]}, limit)


def ask(server, words, limit=9, **settings):
    answers = client(server, **settings).generate([question(word, limit) for word in words])
    return [each.fault or each.content for each in answers]


def only_on(word, answer):
    return lambda request: answer if last_word(request).startswith(word) else last_word(request)


@pytest.mark.parametrize("name", REJECTIONS)
def test_a_fault_on_one_row_rejects_it_on_every_run_and_one_on_all_stops_the_stage(server, name):
    server.answer = only_on("bad", REJECTIONS[name])
    for _ in range(2):
        assert ask(server, ["bad", "a", "b"], concurrency=1) == ["rejected", "a", "b"]
    (answer,) = client(server).generate([question("bad")])
    words = (
        "inputs|too large|violence|upstream broke|go on|PROHIBITED|invalid arg|unfit|blocked|crashed|null|paused|half"
    )
    assert answer.fault == "rejected" and sum(each in answer.detail for each in words.split("|")) == 1
    server.answer = lambda _: REJECTIONS[name]
    with pytest.raises(UserError, match="models.api.endpoint: .*(every request|no row)"):
        ask(server, "cd")
    server.answer = last_word
    assert ask(server, ["bad", "c"]) == ["bad", "c"]


def test_many_bad_rows_at_the_start_block_neither_the_first_run_nor_the_next(server):
    server.answer, words = only_on("bad", error(400, "no")), [*(f"bad{n}" for n in range(22)), *"abc"]
    for _ in range(2):
        assert ask(server, words, concurrency=1) == ["rejected"] * 22 + list("abc")
    assert len(server.paid) == 3 + 1


@pytest.mark.parametrize("answer", [error(500, "down"), error(400, "Your credit balance is too low"), ""])
def test_a_server_that_breaks_at_the_last_row_stops_the_stage_and_rejects_nothing(server, answer):
    server.answer = lambda request: answer if len(server.requests) > 2 else last_word(request)
    for _ in range(2):
        with pytest.raises(UserError, match="The replies so far are kept"):
            ask(server, "abc", concurrency=1)
    server.answer, before = last_word, len(server.requests)
    assert (ask(server, "abc"), len(server.requests) - before) == (list("abc"), 1)


@pytest.mark.parametrize("answer", [error(503, "down"), "", "\ud83d"])
def test_an_outage_that_outlasts_a_rows_tries_gives_no_score(server, answer):
    server.answer = lambda request: answer if len(server.requests) <= 3 else last_word(request)
    assert ask(server, "abcdefgh", concurrency=1) == list("abcdefgh")


@pytest.mark.parametrize("name", NOT_WHOLE)
def test_only_a_reason_that_is_known_to_be_good_makes_a_reply_whole(server, name):
    choice, fault = NOT_WHOLE[name]
    server.answer = only_on("odd", choice)
    found = client(server).generate([question("odd"), question("a")])
    assert [each.fault for each in found] == [fault, ""] and json.dumps(found, ensure_ascii=False).encode()
    server.answer = last_word
    assert ask(server, ["odd"]) == ["odd" if fault == "empty" else fault]
    assert ask(server, ["odd"], limit=99) == [fault if fault == "refused" else "odd"]


def test_a_servers_own_finish_reason_can_be_declared_good(server):
    server.answer = lambda request: ending(None, last_word(request))
    with pytest.raises(UserError, match=r"give the endpoint `finish_reasons: \[null\]`"):
        ask(server, "ab")
    assert ask(server, "ab", finish_reasons=[None]) == ["a", "b"]


def test_reasoning_and_calls_are_read_in_each_spelling(server):
    call, said = {"name": "f", "arguments": '{"x": 1}'}, {"type": "text", "text": "Hi"}
    messages = [
        {"content": [THINKING, said], "function_call": call},
        {"content": "<think>Hm.</think>\nHi", "tool_calls": [{"id": "1", "index": 0, "function": call}]},
        {"content": "Hi", "reasoning": "Hm.", "reasoning_content": "Hm.", "tool_calls": [call]},
    ]
    server.answer = lambda request: {"message": messages[int(last_word(request))]}
    asked, parsed = client(server), [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]
    assert [each[:3] for each in asked.generate(list(map(question, "012")))] == [("Hi", "Hm.", parsed)] * 3
    assert not asked.unread.counts


@pytest.mark.parametrize("depth", range(6))
def test_an_unknown_field_at_any_depth_is_named_also_from_the_cache(server, capsys, depth):
    function, part = {"name": "f", "arguments": "{}"}, {"type": "text", "text": "Hi"}
    message = {"content": [part], "tool_calls": [call := {"function": function}]}
    body = {"choices": [choice := {"message": message, "finish_reason": "tool_calls"}]}
    (body, choice, message, part, call, function)[depth]["next_years"] = "words"
    server.answer = lambda _: Raw(200, body)
    for _ in range(2):
        assert ask(server, "ab") == ["Hi", "Hi"]
        assert capsys.readouterr().err.count("next_years` (2)") == 1


@pytest.mark.parametrize(
    ("prompt", "usage", "is_cut"),
    [
        (LONG, {"prompt_tokens": 42}, True),
        ("字" * 4000, {"prompt_tokens": 42}, True),
        (LONG, {"prompt_tokens": 400}, False),
        (LONG, None, False),
        (LONG, {"prompt_tokens": 0}, False),
        (LONG, {"prompt_tokens": 42, "prompt_tokens_details": {"cached_tokens": 384}}, False),
        (LONG, {"prompt_tokens": 42, "cache_read_input_tokens": 384}, False),
        ("- " * 400 + "=" * 9000, {"prompt_tokens": 42}, False),
    ],
    ids=range(8),
)
def test_a_reply_to_a_prompt_that_the_server_cut_is_rejected(server, prompt, usage, is_cut):
    server.answer = lambda _: ending("stop", "yes") | {"usage": usage}
    (answer,) = client(server).generate([question(prompt)])
    assert (answer.fault, "OLLAMA_CONTEXT_LENGTH" in answer.detail) == ("rejected" * is_cut, is_cut)
    assert bool(list(cache.FOLDER.glob("*/*.lines"))) != is_cut


def test_a_rate_limit_that_asks_for_no_pause_gets_one_and_ends(server, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT", 0.05)
    monkeypatch.setattr(retries, "PATIENCE", 0.5)
    server.trouble, server.retry_after = lambda _: 429, 0
    with pytest.raises(UserError, match="the rate limit outlasts"):
        ask(server, "a")
    assert len(server.requests) <= 4


@pytest.mark.parametrize(
    ("field", "words", "line"),
    [
        ("temperature", "Unsupported value: 'temperature' does not support 0", "options: {temperature: null}"),
        ("max_tokens", "'max_tokens' is not supported. Use 'max_completion_tokens'", "limit_field: max_completion"),
    ],
)
def test_a_field_that_the_model_refuses_is_named_with_the_line_that_removes_it(server, field, words, line):
    server.answer = lambda request: error(400, words) if field in request else last_word(request)
    with pytest.raises(UserError, match=line):
        ask(server, "abc")
    assert field != "temperature" or ask(server, "abc", options={field: None}) == list("abc")


@pytest.mark.parametrize(("words", "plain_rows"), [("Unknown parameter: 'chat_template_kwargs'.", "ab"), ("bad", "")])
def test_a_server_that_refuses_a_rows_template_variables_gives_the_line_that_removes_them(server, words, plain_rows):
    field = "chat_template_kwargs"
    rows = [*map(question, plain_rows), *(Request(question(word).row | {field: {"mine": 1}}, 9) for word in "cd")]
    server.answer = lambda request: error(400, words) if field in request else last_word(request)
    with pytest.raises(UserError, match=r"`options: \{chat_template_kwargs: null\}`"):
        client(server).generate(rows)
    assert [each.content for each in client(server, options={field: None}).generate(rows)] == [*plain_rows, "c", "d"]
    server.answer = last_word
    client(server, options={field: {"mine": 0, "common": 2}}).generate(rows[-1:])
    assert server.requests[-1][field] == {"mine": 1, "common": 2}


def test_an_episodes_replies_go_back_as_the_server_sent_them(workspace, server):
    def message(turn):
        signature = {"extra_content": {"google": {"thought_signature": f"s{turn}"}}}
        function = {"name": "peek", "arguments": "{ }"}
        calls = [{"id": f"t{turn}n{n}", "type": "function", "function": function} | signature for n in range(2)]
        return {"role": "assistant", "content": "", "reasoning_content": "Hm." * turn, "tool_calls": calls}

    def answer(request):
        earlier = [each for each in request["messages"] if each["role"] == "assistant"]
        results = [each["tool_call_id"] for each in request["messages"] if each["role"] == "tool"]
        if earlier != list(map(message, range(len(earlier)))):
            return error(400, "The reasoning_content in the thinking mode must be passed back to the API.")
        if results != [call["id"] for each in earlier for call in each["tool_calls"]]:
            return error(400, "An assistant message with 'tool_calls' must be followed by tool messages")
        return {"message": message(len(earlier)), "finish_reason": "tool_calls"} if len(earlier) < 2 else "red"

    server.answer = answer
    Path("mine.py").write_text('def peek():\n    """Look."""\n    return "red"\n')
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": f"say {n}", "completion": "red"} for n in range(2)])
    chat = {"source": "chat.jsonl", "split": {"test": 0}, "tools": ["mine.py:peek"]}
    datasets = {"chat": chat, "made": {"generate": {"model": "api", "prompts": "chat"}}}
    workspace.make("datasets/chat", "datasets/made", datasets=datasets, models={"api": server.model()})
    made = Path("results/datasets/made/train.jsonl").read_text()
    assert (len(server.requests), made.count('"tool_calls"'), "signature" in made) == (6, 4, False)


def test_a_local_reply_in_another_precision_is_another_reply(workspace, monkeypatch):
    workspace.write(models={"m": {"base": "base"}})
    model, asked, here = (
        ResolvedModel.from_config(workflow.plan().config, "m"),
        [question("red", 2)],
        hardware.for_evaluation(),
    )
    client_for(model).generate(asked)
    assert not client_for(model).uncached(asked)
    monkeypatch.setattr(hardware, "for_evaluation", lambda: replace(here, dtype=torch.float16))
    assert client_for(model).uncached(asked)


def test_a_forced_stage_replaces_replies_for_good(server):
    ask(server, "abc")
    new = {"a": "new", "b": error(413, "no"), "c": ending("length", "half")}
    server.answer = lambda request: new[last_word(request)]
    with forcing.forced():
        assert [ask(server, "abc"), ask(server, "ac")] == [["new", "rejected", "cut_off"], ["new", "cut_off"]]
    assert len(server.requests) == 6
    server.answer = lambda _: "later"
    assert ask(server, "abc", limit=99) == ["new", "later", "later"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_stages_end_against_random_faults_and_one_forced_run_gives_the_clean_result(workspace, server, seed):
    draw, words = random.Random(seed), [f"w{n}" for n in range(40)]
    cut = ending("stop", "half") | {"usage": {"prompt_tokens": 42}}
    faults = [*REJECTIONS.values(), *(choice for choice, _ in NOT_WHOLE.values()), cut]
    lasting = {word: draw.choice(faults) for word in draw.sample(words, 10)}
    passing = [*faults, *[Raw(429, {"error": "slow down"}, {"Retry-After": 0})] * 4]
    tries = Counter()

    def answer(request):
        tries.update([word := last_word(request)])
        luck = random.Random(f"{seed} {word} {tries[word]}")
        return lasting.get(word) or (luck.choice(passing) if luck.random() < 0.15 else word)

    server.answer = answer
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": LONG + word, "completion": word} for word in words])
    datasets = {name: {"source": "chat.jsonl", "split": {"test": share}} for name, share in (("chat", 0), ("all", 1))}
    workspace.write(
        datasets=datasets | {"made": {"generate": {"model": "api", "prompts": "chat"}}},
        models={"api": server.model(retries=3)},
        evals={"e": {"data": "all", "metrics": ["exact_match"]}},
    )
    plan = workflow.plan()

    def outcome(stages, force):
        for stage in stages:
            runner.run(plan.config, plan.stages[stage], force=force)
        made = [row["messages"] for row in read_rows(Path("results/datasets/made/train.jsonl"))]
        assert all(asked["content"] == LONG + reply["content"] for asked, reply in made)
        assert len(made) + sum(workspace.read("datasets/made/summary.json")["unused"].values()) == 40
        found = workspace.read("evals/e/api/metrics.json")["exact_match"]
        assert found["n"] + found.get("rejected", 0) == 40
        right = round(found["value"] * found["n"])
        assert right + sum(found.get(cause, 0) for cause in ("cut_off", "refused", "empty", "rejected")) == 40
        return len(made), right

    assert all(20 < each <= 30 for each in outcome([s.id for s in plan.stale if s.kind_name != "report"], False))
    server.answer = last_word
    assert outcome(["datasets/made", "evals/e/api"], True) == (40, 40)
