"""No reply is paid for twice, and none is lost, whatever the server does."""

import json
import os
import signal
from collections import Counter
from pathlib import Path

import pytest
import tiny
from chat_server import KEY, last_word
from conversations import conversation
from workspaces import model, wait_for

from snaketune import workflow
from snaketune.cli import main
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.inference import cache
from snaketune.inference.endpoint import retries

STAGES = ("datasets/chat", "datasets/made")


def prompts(count):
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": f"say w{n}", "completion": f"w{n}"} for n in range(count)])


@pytest.fixture
def space(workspace, server, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT", 0.01)
    prompts(30)
    workspace.config["datasets"] = {
        "chat": {"source": "chat.jsonl", "split": {"test": 0}},
        "made": {"generate": {"model": "api", "prompts": "chat"}},
    }
    return workspace.write(models={"api": server.model()})


def replies():
    return [row["messages"][-1]["content"] for row in read_rows(Path("results/datasets/made/train.jsonl"))]


def calls_to_come(capsys):
    capsys.readouterr()
    assert main(["check", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["calls"]["api"]


def test_no_row_is_lost_or_doubled_by_failures_stalls_and_limits(space, server):
    server.trouble = lambda n: {3: 500, 5: "stall", 8: 429, 13: "junk", 14: 503, 20: 429, 21: 429}.get(n)
    server.delay = 0.02
    space.make(*STAGES, models={"api": server.model(timeout=3)})
    assert replies() == [f"w{n}" for n in range(30)]
    assert (Counter(map(last_word, server.paid)), len(server.requests)) == (Counter(replies()), 37)
    assert 1 < server.most_busy <= 3


def test_a_rate_limit_pauses_as_long_as_it_asks_and_uses_up_no_tries(space, server):
    server.trouble = lambda n: 429 if n <= 4 else None
    space.make(*STAGES, models={"api": server.model(concurrency=1, retries=0)})
    assert min(later - told for told, later in zip(server.limited_at, server.arrivals[1:], strict=False)) >= 0.3
    assert len(replies()) == 30


def test_only_new_prompts_cost_calls_and_check_counts_them(space, server, capsys):
    assert (calls_to_come(capsys), server.requests) == ({"certain": 30, "at_most": 30}, [])
    space.make(*STAGES)
    prompts(40)
    assert calls_to_come(capsys)["certain"] == 10
    space.make(*STAGES)
    assert (len(server.requests), len(replies())) == (40, 40)

    space.config["datasets"]["made"]["generate"] |= {"scores": ["exact_match"], "min_score": 1, "max_new_tokens": 99}
    space.write(models={"api": server.model(concurrency=1, timeout=9)})
    assert calls_to_come(capsys)["certain"] == 0
    space.make(*STAGES)
    assert (len(server.requests), [stage.id for stage in workflow.plan().stale]) == (40, ["report"])
    space.write(models={"api": server.model(options={"reasoning_effort": "low"})})
    assert calls_to_come(capsys)["certain"] == 40


def test_an_endpoint_is_scored_and_gated_against_and_a_new_metric_costs_nothing(space, server):
    prompts(60)
    space.config["datasets"] = {"chat": {"source": "chat.jsonl", "split": {"test": 0.5}}}
    spec = {"data": "chat", "metrics": ["loss", "exact_match"], "max_new_tokens": 3}
    gate = {"eval": "e", "metric": "exact_match", "max_regression": 0.1, "against": "api"}
    space.build(
        models={"api": server.model(), "m": model()}, evals={"e": spec}, releases={"r": {"model": "m", "require": gate}}
    )
    found = space.read("evals/e/api/metrics.json")
    assert (list(found), found["exact_match"]["value"], found["exact_match"]["n"]) == (
        ["exact_match"],
        1,
        len(server.paid),
    )
    assert (space.read("gates.json")["r"]["passed"], {each["temperature"] for each in server.paid}) == (False, {0})
    local = sum(len(file.read_bytes()) for file in cache.FOLDER.glob("*/*.lines"))
    spec["metrics"].append("label_accuracy")
    space.build()
    assert space.read("evals/e/api/metrics.json")["label_accuracy"]["value"] == 1
    assert sum(len(file.read_bytes()) for file in cache.FOLDER.glob("*/*.lines")) == local
    assert len(server.requests) == found["exact_match"]["n"]
    assert main(["gc", "--delete"]) == 0 and list(cache.FOLDER.glob("*/*.lines"))
    assert main(["gc", "--delete", "--replies"]) == 0 and not list(cache.FOLDER.iterdir()) and not workflow.plan().stale


def test_a_kill_loses_only_what_was_in_flight_and_the_key_is_in_no_file(space, server):
    server.trouble = lambda n: "stall" if 12 < n <= 15 else None
    run = space.start(*space.SNAKEMAKE)
    wait_for(lambda: len(server.requests) == 15)
    os.killpg(run.pid, signal.SIGKILL)
    said = run.communicate()[0]
    for file in cache.FOLDER.glob("*/*.lines"):
        file.write_bytes(file.read_bytes() + b'0123456789abcdef01234567 {"message": {"ro')
    said += space.snakemake()
    assert (len(server.paid), len(replies())) == (30, 30)
    assert "asked api 18 times, for 126 prompt and 36 reply tokens; 12 more were in the cache" in said
    assert KEY not in said and not [
        file for file in Path().rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda server: setattr(server, "key", "other"),
            r"401: Incorrect API key provided: Bearer \[key\]\. Put a key",
        ),
        (lambda server: setattr(server, "trouble", lambda _: 500), "failed 7 times on one row: 500 not now"),
        (lambda server: setattr(server, "trouble", lambda n: 400 * (n > 3)), "rejects every request: 400"),
        (lambda server: vars(server).update(trouble=lambda _: 429, retry_after=86400), "outlasts 15 minutes"),
        (lambda _: os.environ.pop("TEST_KEY"), "TEST_KEY is not set"),
    ],
)
def test_a_server_that_cannot_work_is_named(space, server, change, message):
    change(server)
    with pytest.raises(UserError, match=f"models.api.endpoint.*{message}"):
        space.make(*STAGES)
    assert len(server.requests) < 30


def test_no_key_is_sent_unless_the_config_names_one(space, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.key = None
    space.make(*STAGES, models={"api": server.model(key_variable=None)})
    assert server.keys == {None}


def test_refused_empty_and_cut_off_replies_are_counted_named_and_not_trained_on(space, server, capsys):
    odd = {
        "w1": {"message": {"content": None, "refusal": "I would rather not"}},
        "w2": {"message": {"content": "half"}, "finish_reason": "content_filter"},
        "w3": " ",
        "w4": {"message": {"content": "half a"}, "finish_reason": "length"},
        "w5": 400,
    }
    server.answer = lambda request: odd.get(last_word(request), last_word(request))
    space.make(*STAGES)
    assert replies() == [f"w{n}" for n in range(30) if f"w{n}" not in odd]
    assert space.read("datasets/made/summary.json")["unused"] == {"refused": 2, "empty": 1, "cut_off": 1, "rejected": 1}
    assert "chat.jsonl:2: a reply is not used: refused (I would rather not)" in capsys.readouterr().err
    space.config["datasets"]["made"]["generate"]["max_new_tokens"] = 600
    before = len(server.requests)
    space.make(*STAGES)
    assert {"w3", "w4", "w5"} <= (again := set(map(last_word, server.requests[before:]))) and len(again) <= 4

    space.config["datasets"] = {"chat": {"source": "chat.jsonl", "split": {"test": 1}}}
    space.build(evals={"e": {"data": "chat", "metrics": ["exact_match"]}})
    found = space.read("evals/e/api/metrics.json")["exact_match"]
    assert [found[key] for key in ("value", "n", "refused", "empty", "cut_off", "rejected")] == [
        25 / 29,
        29,
        2,
        1,
        1,
        1,
    ]


def test_calls_and_their_results_go_over_the_wire_as_servers_want_them(space, server):
    def answer(request):
        if (last := request["messages"][-1])["role"] == "tool":
            (call,) = request["messages"][-2]["tool_calls"]
            return (
                f"It is blue, {json.loads(call['function']['arguments'])['id']}."
                if call["id"] == last["tool_call_id"]
                else 400
            )
        arguments = json.dumps({"id": int(last_word(request))})[: -1 if last_word(request) == "0" else None]
        name = request["tools"][int(last_word(request)) % 2]["function"]["name"]
        return {
            "message": {
                "content": None,
                "tool_calls": [{"id": "x", "function": {"name": name, "arguments": arguments}}],
            }
        }

    server.answer = answer
    tiny.write_rows(Path("chat.jsonl"), map(conversation, range(4)))
    spec = {"data": "chat", "metrics": ["tool_call_match", "false_calls", "exact_match"]}
    space.build(datasets={"chat": {"source": "chat.jsonl", "split": {"test": 1}}}, evals={"e": spec})
    assert [each["value"] for each in space.read("evals/e/api/metrics.json").values()] == [0.75, 0, 1]


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"models": {"api": {"endpoint": {"url": "localhost:1", "model": "m"}}}}, "an address such as"),
        ({"models": {"api": {"endpoint": {"url": "http://a:b@localhost", "model": "m"}}}}, "no password"),
        (
            {"models": {"api": {"endpoint": {"url": "http://localhost", "model": "m", "key_variable": KEY}}}},
            "not the key",
        ),
        ({"models": {"api": {"endpoint": {"url": "http://localhost", "model": "m"}, "data": "chat"}}}, "only asked"),
        (
            {"models": {"api": {"endpoint": {"url": "http://localhost", "model": "m", "options": {"seed": 1}}}}},
            "overrule",
        ),
        ({"evals": {"e": {"data": "made", "models": ["api"]}}}, "gives replies only"),
        ({"releases": {"r": {"model": "api"}}}, "not trained here"),
        (
            {
                "evals": {
                    "e": {
                        "data": "made",
                        "metrics": ["exact_match"],
                        "cascade": {"proposer": "api", "verifier": "api", "large": "api", "verify_below": 0.5},
                    }
                }
            },
            "gives no probabilities",
        ),
    ],
)
def test_what_an_endpoint_cannot_do_is_refused(space, sections, message):
    space.write(**sections)
    with pytest.raises(UserError, match=message) as caught:
        workflow.plan()
    assert KEY not in str(caught.value)
