"""The Modelfile: under the real Ollama, a request gets the prompt that the release's own template gives."""

import random

import pytest
import tiny
from llama import AWKWARD, llama_cpp, ollama, shipped_tokenizer, tiny_gguf  # noqa: F401
from templates import CASES, TOOLS, reply, result, user

from snaketune.errors import BadRow
from snaketune.release.gguf import files
from snaketune.release.ollama import known_tools, modelfile
from snaketune.tokens.turns import Turns

GENERATION = {"max_length": 8192, "eos_token_id": [2]}
LINES = {"type": "array", "items": {"type": "object", "properties": {"z": {"type": "number", "minimum": 0.0}}}}
ADDRESS = {"type": "object", "properties": {"to": {"type": "string"}, "at": {"type": "string"}}, "required": ["to"]}
PROPERTIES = {"size": {"description": "<1> & é", "type": "integer", "default": 3}, "lines": LINES, "address": ADDRESS}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["size"], "additionalProperties": False}
ORDER = {"type": "function", "function": {"name": "order", "description": 'It "orders".', "parameters": PARAMETERS}}
ARGUMENTS = {"size": 2, "lines": [{"z": 1.5, "a": None}, True], "address": {"to": 'a, b: <"c"> \\u003c 字\n', "at": {}}}
TEXTS = ["Where?", " spaced \n", "{{ .Prompt }}", 'a "b", c: \\', "字🙂 <i> &"]


def conversation(draw, calls):
    """Any order of turns that training takes, up to where a reply is due."""
    messages = draw.choice([[], [], [{"role": "system", "content": "Be brief."}], [{"role": "system", "content": ""}]])
    messages += [reply("Hello.")] * (draw.random() < 0.2)
    for _ in range(draw.randint(1, 3)):
        messages.append(user(draw.choice(TEXTS)))
        for _ in range(draw.randint(0, 2) * calls):
            made = [("order", ARGUMENTS), ("stock", {"item": 3})][: draw.randint(1, 2)]
            messages.append(reply(draw.choice(["", "Looking."]), draw.choice([None, "Look it up."]), *made))
            messages += [result(draw.choice(TEXTS), name) for name, _ in made]
        messages.append(reply(draw.choice(TEXTS), draw.choice([None, "Think."])))
    return messages[:-1]


def build(tokenizer, rows=(), system=""):
    return modelfile.build("m.gguf", tokenizer, GENERATION, known_tools.in_rows(rows), system)


def create(ollama, tiny_gguf, name, text):  # noqa: F811
    (tiny_gguf.parent / "Modelfile").write_text(text)
    ollama.create(name, tiny_gguf.parent)


def test_a_modelfile_has_the_context_greedy_decoding_and_no_quote_of_the_users():
    text, notes = build(shipped_tokenizer("llama3", AWKWARD), system=AWKWARD)
    head, template, rest = text.split('"""')
    wanted = {"PARAMETER num_ctx 8192", "PARAMETER top_k 1", "PARAMETER repeat_penalty 1.0", "FROM ./m.gguf"}
    assert wanted | {'PARAMETER stop "<|im_end|>"'} <= set(head.splitlines())
    assert (template.isascii(), "<|begin_of_text|>" in template, rest, notes) == (True, False, "\n", [])


def test_what_only_a_newer_ollama_can_do_is_said():
    counting = tiny.tokenizer(tiny.CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"))
    assert "Older versions refuse each request" in build(counting).notes[0]
    rows = [{"messages": CASES["tool calls"], "tools": TOOLS}]
    assert "Requests with tools need Ollama 0.30" in build(shipped_tokenizer("glm4_7", ""), rows).notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("features", [(), ("reasoning",)])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "gemma3", "phi3", "mistral_medium_3_5", "glm4_7"])
def test_ollama_builds_the_prompts_of_training(ollama, tiny_gguf, name, features):  # noqa: F811
    tokenizer, draw, tools = shipped_tokenizer(name, AWKWARD, features), random.Random(0), [ORDER, *TOOLS]
    rows = [{"prompt": conversation(draw, n % 2), "tools": tools if n % 4 else None} for n in range(40)]
    rows = [row for row in rows if row["tools"] is None] if name == "glm4_7" else rows  # its calls are not JSON
    create(ollama, tiny_gguf, "m", build(tokenizer, rows, AWKWARD).text)
    turns, bos, compared = Turns(tokenizer), tokenizer.bos_token * files.begins_with_bos(tokenizer), 0
    for row in rows:
        try:
            ours = turns.render(row["prompt"], row["tools"], True).removeprefix(bos)
        except BadRow:
            continue
        theirs = ollama.prompt("m", row["prompt"], row["tools"])
        if name == "mistral_medium_3_5" and reply("Hello.") in row["prompt"]:  # it moves the text after the system's
            assert "cannot show these messages" in theirs
            continue
        assert theirs == ours, row
        compared += 1
    assert compared > len(rows) / 2


@pytest.mark.slow
def test_ollama_writes_a_tool_that_is_new_and_refuses_what_it_cannot_write(ollama, tiny_gguf):  # noqa: F811
    tokenizer = shipped_tokenizer("qwen2_5", "Be brief.")
    create(ollama, tiny_gguf, "m", build(tokenizer, system="Be brief.").text)
    parameters = {"type": "object", "properties": {"item": {"type": "string", "description": "a, <b>"}}}
    new = {"name": "stock", "description": "Counts.", "parameters": parameters | {"required": ["item"]}}
    tools = [{"type": "function", "function": new}]
    assert ollama.prompt("m", [user("Hi")], tools) == Turns(tokenizer).render([user("Hi")], tools, True)
    assert "knows no such role" in ollama.prompt("m", [user("Hi"), {"role": "critic", "content": "No."}])
    create(ollama, tiny_gguf, "m", build(shipped_tokenizer("glm4_7", "")).text)
    assert "does not support tools" in ollama.prompt("m", [user("Hi")], tools)
    counting = tiny.tokenizer(tiny.CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}"))
    create(ollama, tiny_gguf, "m", build(counting).text)
    assert "needs Ollama 0.30" in ollama.prompt("m", [user("Hi")])
