"""A bare request gets the eval's prompt tokens and greedy reply under `serve`, and real llama.cpp and Ollama."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama
import pytest
import tiny
from llama import llama_cpp, ollama, serving  # noqa: F401
from templates import reply, result, user
from tutorial import PROJECT
from workspaces import Workspace, model

from snaketune import workflow
from snaketune.data.rows import before_last_reply, read_rows
from snaketune.inference import client_for
from snaketune.inference.endpoint import openai_format
from snaketune.inference.request import Request
from snaketune.models.resolved import ResolvedModel

PLACE = {"place": {"type": "string", "default": "shed"}, "item": {"description": "What.", "type": "string"}}
STOCK = {"name": "stock", "description": "Counts.", "parameters": {"type": "object", "properties": PLACE}}
TOOLS = [{"type": "function", "function": STOCK}]
CALL = reply("Looking.", None, ("stock", {"place": "shed", "item": "lamp"}))
LONG = "My parcel has not arrived. " * 1000


def as_evaluated(name, system, asked):
    """Each bare prompt with the eval's count of its tokens and the eval's reply."""
    client = client_for(ResolvedModel.from_config(workflow.plan().config, name), ["tools"])
    rows = [row | {"prompt": [{"role": "system", "content": system}, *row["prompt"]]} for row in asked]
    answers = client.generate([Request(row, 48 if row.get("tools") else 8) for row in rows])
    return [(row, each.prompt_tokens, each.message, len(each.ids)) for row, each in zip(asked, answers, strict=True)]


def under_each_server(space, ollama, name, cases):  # noqa: F811
    """Yields the name of each server and its answers, asked with no setting but a limit."""
    import openai

    def answers(client, served):
        for row, _, _, limit in cases:
            answer = client.chat.completions.create(
                model=served, max_tokens=limit, timeout=3600, **openai_format.prompt(row)
            )
            message = answer.choices[0].message
            calls = [(each.function.name, json.loads(each.function.arguments)) for each in message.tool_calls or []]
            yield answer.usage.prompt_tokens, (message.content or "").strip(), calls

    def served(model, *arguments):
        with serving(space, *arguments) as (client, _):
            return list(answers(client, model))

    def by_ollama():
        ollama.create(name, folder)
        url = f"http://127.0.0.1:{ollama.port}/v1"
        return list(answers(openai.OpenAI(base_url=url, api_key="none", max_retries=0), name))

    file = next((folder := Path("results/releases", name)).glob("*.gguf"))
    with ThreadPoolExecutor() as pool:
        found = {
            "serve": pool.submit(served, name, f"releases/{name}"),
            "llama.cpp": pool.submit(served, file.stem, str(file), "--options=--threads 1"),
            "Ollama": pool.submit(by_ollama),
        }
        yield from ((server, each.result()) for server, each in found.items())


def assert_as_evaluated(space, ollama, name, cases):  # noqa: F811
    wanted = [
        (tokens, said["content"].strip(), [tuple(call["function"].values()) for call in said.get("tool_calls", [])])
        for _, tokens, said, _ in cases
    ]
    assert max(tokens for tokens, _, _ in wanted) >= 6000
    differing = {}
    for server, found in under_each_server(space, ollama, name, cases):
        differing[server] = [(ours, theirs) for ours, theirs in zip(wanted, found, strict=True) if ours != theirs]
        print(f"{server}: {len(wanted) - len(differing[server])} of {len(wanted)}; the last three: {found[-3:]}")
    assert differing == {"serve": [], "llama.cpp": [], "Ollama": []}


@pytest.mark.slow
def test_a_tiny_agent_makes_its_call_with_its_words_everywhere(workspace, llama_cpp, ollama):  # noqa: F811
    llama.save_base("smol", max_position_embeddings=8192)
    Path("smol/generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 9.0}')
    system, talk = 'Say "it" {{ 1 }} """ é', [user("Is it in?"), CALL, result("7"), reply("Yes, 7 and 7.")]
    rows = [{"messages": [user(f"{n} {word}"), reply(f"{word} {word}")]} for n in range(2) for word in tiny.WORDS[:2]]
    tiny.write_rows(Path("chat.jsonl"), [*rows, {"messages": talk, "tools": TOOLS}])
    workspace.config["datasets"]["chat"] |= {"system": system, "split": {"test": 0}}
    train = {"max_steps": 70, "learning_rate": 0.01, "per_device_train_batch_size": 5}
    release = {"model": "m", "gguf": "F32", "dtype": "float32"}
    workspace.build(models={"m": model(train, base="smol")}, releases={"r": release})
    asked = [{"prompt": [user(text)]} for text in ("1 red", "0 green", LONG)]
    cases = as_evaluated("m", system, [*asked, *({"prompt": talk[:at], "tools": TOOLS} for at in (1, 3))])
    assert [said for _, _, said, _ in cases[-2:]] == [CALL, talk[-1]]
    assert_as_evaluated(workspace, ollama, "r", cases)


@pytest.mark.slow
def test_a_real_models_release(tmp_path, monkeypatch, llama_cpp, ollama):  # noqa: F811
    """SNAKETUNE_TUTORIAL names a folder in which the workspace is kept between runs."""
    space = Workspace(Path(os.environ.get("SNAKETUNE_TUTORIAL") or tmp_path))
    for folder in ("config", "data"):
        (space.folder / folder).mkdir(parents=True, exist_ok=True)
    monkeypatch.chdir(space.folder)
    shutil.copy(PROJECT / "docs/tutorial/tickets.csv", "data")
    system = "Name the team for this message: account, billing, delivery or returns."
    tickets = {"source": "data/tickets.csv", "columns": {"prompt": "Message", "completion": "Team"}, "system": system}
    space.build(
        datasets={"tickets": tickets | {"split": {"test": 0.25}}},
        models={"router": {"base": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": "tickets", "lora": {"r": 16}}},
        evals={"routing": {"data": "tickets", "metrics": ["exact_match"], "max_new_tokens": 8}},
        releases={"router-v1": {"model": "router", "gguf": "F32"}},
    )
    scored = list(read_rows(Path("results/evals/routing/router/predictions.jsonl")))
    cases = [({"prompt": each["prompt"][1:]}, each["prompt_tokens"], reply(each["reply"]), 8) for each in scored]
    assert all(before_last_reply(row)[0]["role"] == "user" for row, *_ in cases)
    schema = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
    tools = [{"type": "function", "function": STOCK | {"parameters": schema}}]
    talk = [user("Where is my lamp?"), reply("Looking.", None, ("stock", {"item": "lamp"})), result("In the post.")]
    asked = [{"prompt": [user(LONG)]}, {"prompt": talk, "tools": tools}]
    cases += as_evaluated("router", system, asked)
    assert_as_evaluated(space, ollama, "router-v1", cases)
