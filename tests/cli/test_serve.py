"""`snaketune serve`, with real servers and OpenAI's own client."""

import json
import os
import socket
import sys
from importlib import metadata
from pathlib import Path

import llama
import psutil
import pytest
import tiny
from llama import llama_cpp, serving  # noqa: F401
from workspaces import model, wait_for

from snaketune import installation
from snaketune.cli import main
from snaketune.data.rows import read_rows

ITEM = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "stock", "description": "Counts.", "parameters": ITEM}}]
CALL = {"type": "function", "function": {"name": "stock", "arguments": {"item": "lamp"}}}
EVALS = {"e": {"data": "chat", "metrics": ["exact_match"], "max_new_tokens": 8}}


def question(text):
    return [{"role": "user", "content": text}]


@pytest.mark.slow
@pytest.mark.parametrize("server", ["snaketune", "transformers", "llama.cpp"])
def test_the_client_gets_a_stream_a_call_and_the_evals_replies(workspace, request, server):
    if server == "llama.cpp":
        request.getfixturevalue("llama_cpp")
    llama.save_base("smol")
    Path("smol/generation_config.json").write_text('{"do_sample": true, "repetition_penalty": 9.0}')
    words = [(f"{n} {word} {word}", f"{word} and {word}") for n in range(10) for word in tiny.WORDS[:3]]
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": asked, "completion": said} for asked, said in words])
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    calls = [{"messages": [*question(f"Is lamp {n} in?"), call], "tools": TOOLS} for n in range(8)]
    tiny.write_rows(Path("calls.jsonl"), calls)
    workspace.config["datasets"]["calls"] = {"source": "calls.jsonl", "split": {"test": 0}}
    full = model({"max_steps": 150, "learning_rate": 0.004}, base="smol", data=["chat", "calls"])
    models = {"full": full, "m": model({"learning_rate": 1e-4}, parent="full", lora={"r": 2})}
    workspace.build(models=models, evals={"e": EVALS["e"] | {"models": ["m"]}}, releases={"r": {"model": "m"}})
    rows, evaluated = (
        list(read_rows(Path("results", each))) for each in ("datasets/chat/test.jsonl", "evals/e/m/predictions.jsonl")
    )
    assert len({each["reply"] for each in evaluated}) > 1

    def assert_calls(client, name):
        asked = {"model": name, "messages": question("Is lamp 3 in?"), "tools": TOOLS, "temperature": 0}
        (choice,) = client.chat.completions.create(**asked, max_tokens=60).choices
        (made,) = choice.message.tool_calls
        assert (made.function.name, json.loads(made.function.arguments)) == ("stock", {"item": "lamp"})
        assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")
        deltas = [each.choices[0].delta for each in client.chat.completions.create(**asked, stream=True)]
        parts = [part.function for delta in deltas for part in delta.tool_calls or []]
        assert json.loads("".join(part.arguments or "" for part in parts)) == {"item": "lamp"}
        assert not "".join(delta.content or "" for delta in deltas)

    with serving(workspace, "m", "--server", server) as (client, process):
        for row, scored in zip(rows, evaluated, strict=True):
            asked = {"model": "m", "messages": row["messages"][:-1], "max_tokens": 8}
            assert client.chat.completions.create(**asked).choices[0].message.content == scored["reply"]
            pieces = [each.choices[0].delta.content for each in client.chat.completions.create(**asked, stream=True)]
            assert ("".join(filter(None, pieces)), len(list(filter(None, pieces))) > 1) == (scored["reply"], True)
        assert_calls(client, "m")
        hot = {"model": "m", "messages": question("1 red"), "max_tokens": 8, "temperature": 2}
        assert len({client.chat.completions.create(**hot, seed=n).choices[0].message.content for n in range(4)}) > 1
        children = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        listening = {each.laddr.ip for child in children for each in child.net_connections() if each.status == "LISTEN"}
        assert listening == {"127.0.0.1"}
    assert not list(Path(".snaketune").glob("served/*"))

    with serving(workspace, "releases/r", "--server", server) as (client, process):
        assert client.chat.completions.create(model="r", messages=question("1 red"), max_tokens=2).choices
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_for(lambda: not [each for each in children if each.is_running() and each.status() != "zombie"], 60)


def test_what_cannot_be_served_is_refused_and_vllm_gets_its_options(workspace, tmp_path, monkeypatch, capsys):
    """A script that notes its arguments stands in for vLLM."""
    gate = {"eval": "e", "metric": "loss", "max": 0}
    releases = {"bad": {"model": "m", "require": [gate]}, "alone": {"model": "m", "adapter": True}}
    models = {"m": model({"max_steps": 1}, lora={}, trust_remote_code=True), "plain": {"base": "base"}}
    workspace.build(models=models, evals={"e": {"data": "chat", "models": ["m"]}}, releases=releases)
    (tmp_path / "vllm").write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        f"json.dump([sys.argv[3:], os.listdir(sys.argv[2])], open('{tmp_path}/said.json', 'w'))\n"
        "sys.exit('--fail' in sys.argv)\n"
    )
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    port = str(llama.free_port())
    vllm = ["--server", "vllm", "--port", port]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in (
            (["m", "--port", str(taken.getsockname()[1])], "Address already in use. Give another --port"),
            (["m", "--port", "70000"], "from 1 to 65535"),
            (["n"], "there is no model 'n'"),
            (["releases/bad"], "releases/bad is withheld (e: loss is"),
            (["releases/alone"], "is an adapter alone"),
            (["m", "--server", "snaketune", "--options=--compile"], "add `--server transformers`"),
            (["m.gguf"], "served by llama.cpp"),
            (["plain", "--options=--fail"], "ended with status 1"),
        ):
            assert main(["serve", *vllm, *arguments]) == 1
            assert words in capsys.readouterr().err
    assert "--trust-remote-code" not in json.loads((tmp_path / "said.json").read_text())[0]
    Path(".snaketune/served/left-by-a-kill").mkdir()
    assert main(["serve", "m", *vllm]) == 0
    options, files = json.loads((tmp_path / "said.json").read_text())
    assert " ".join(options) == (
        '--served-model-name m --trust-remote-code --override-generation-config {"temperature": 0} '
        f"--enable-auto-tool-choice --tool-call-parser hermes --host 127.0.0.1 --port {port}"
    )
    assert ("model.safetensors" in files, "adapter_config.json" in files) == (True, False)
    assert not list(Path(".snaketune/served").iterdir())


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///my%20clone", "dir_info": {"editable": True}}, "--editable '/my clone[serve]'"),
        ({"url": "file:///dist/s.whl", "archive_info": {}}, "'/dist/s.whl[serve]'"),
        (
            {"url": "https://example.org/s.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}},
            "'snaketune[serve] @ git+https://example.org/s.git@abc'",
        ),
        ({}, "'PATH/TO/THE/CLONE[serve]'"),
    ],
)
def test_an_extra_is_installed_from_where_snaketune_came(tmp_path, monkeypatch, origin, source):
    (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda _: metadata.PathDistribution(tmp_path))
    assert installation.pip_command("serve") == f"pip install {source}"
