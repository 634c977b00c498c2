"""Every chat template that TRL ships, on plain chat, several turns, reasoning and tool calls."""

import pytest
import tiny
from templates import CASES, NAMES, STOCK, TOOLS, encoder_for, reply, result, texts, trained, user

from snaketune.errors import BadRow
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.replies import ReplyParser

# A template comes without its tokenizer. These spellings in it are taken for that tokenizer's control tokens.


REFUSED = {
    (name, case): cause
    for case, cause, names in [
        ("two calls", "leaves out part of the row|single tool-calls", "gptoss llama3_1 llama3_2"),
        ("reasoning before a call", "does not put the reply after its own prompt", "diffusion_gemma"),
        ("words beside a call", "does not put the reply after its own prompt", "diffusion_gemma"),
        ("words beside a call", "leaves out part of the row", "llama3_1 llama3_2 muse_glimmer muse_glimmer_v2"),
        ("a system message", "System role not supported|roles must alternate", "gemma mistral_v3"),
    ]
    for name in names.split()
}
WORDS_AS_REASONING = "gptoss"
"""It writes words beside a call exactly as it writes reasoning, so that is how they come back."""
# One for each way of ending a turn, of marking reasoning and of writing a call.
SAMPLE = [
    "cohere2",
    "deepseek_r1_distill",
    "deepseekv3_v5",
    "deepseekv4_1_flash",
    "gemma",
    "gemma4_v2",
    "gemma4_v10",
    "glm4_7",
    "gptoss",
    "inkling",
    "laguna",
    "lfm2_2_5_v3",
    "llama3_1",
    "mistral_medium_3_5",
    "muse_spark",
    "nemotron_3_nano",
    "olmo3_instruct",
    "phi3",
    "qwen3",
    "qwen3_5_think",
    "smolvlm",
]


def check(name, case):
    messages = CASES[case]
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    features = ("tools",) * bool(tools) + ("reasoning",) * any("reasoning_content" in message for message in messages)
    encoder = encoder_for(name, features)
    tokenizer, reader, row = encoder.tokenizer, ReplyParser(encoder), {"messages": messages, "tools": tools}
    places = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
    runs = trained(encoder, row)
    assert len(runs) == len(places)
    for at, (prompt, ids) in zip(places, runs, strict=True):
        assert prompt == tokenizer.apply_chat_template(messages[:at], tools, add_generation_prompt=True)["input_ids"]
        assert [token in reader.stops for token in ids] == [False] * (len(ids) - 1) + [True]
        parsed = reader.read(prompt, ids, row)
        expected = messages[at]
        if name.startswith(WORDS_AS_REASONING) and expected["content"] and "tool_calls" in expected:
            expected = expected | {"content": "", "reasoning_content": expected["content"]}
        assert parsed.message | {"content": parsed.content.strip()} == expected, parsed.text
        for part in filter(None, (parsed.content.strip(), parsed.reasoning)):
            assert parsed.text.count(part) == 1
        # Writing and parsing share their marks, so the template's own rendering is the witness for both.
        whole = tokenizer.apply_chat_template(messages[: at + 1], tools, tokenize=False)
        assert encoder.turns.split(tokenizer.decode(prompt), parsed.text)[1].strip() in whole
        for length in range(len(ids) + 1):
            reasoning, content = reader.so_far(prompt, ids[:length], row)
            assert parsed.reasoning.startswith(reasoning) and expected["content"].startswith(content)
        assert parsed.tool_calls or (reasoning, content) == (parsed.reasoning, expected["content"])


@pytest.mark.parametrize("name", [n if n in SAMPLE else pytest.param(n, marks=pytest.mark.slow) for n in NAMES])
def test_replies_are_trained_after_the_served_prompt_and_parse_back(name):
    for case in CASES:
        if cause := REFUSED.get((name.removesuffix("_training"), case)):
            with pytest.raises(BadRow, match=cause):
                check(name, case)
        else:
            check(name, case)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("name", "prompt_end", "expected"),
    [
        ("gemma4_v10", "<|turn>model\n<|channel>thought\n<channel|>", "Shelf 7<turn|>"),
        ("deepseek_r1_distill", "<｜Assistant｜><think>\n", "\n</think>\n\nShelf 7<｜end▁of▁sentence｜>"),
        ("gptoss", "<|start|>assistant", "<|channel|>final<|message|>Shelf 7<|return|>"),
        ("glm4_7", "<|assistant|></think>", "Shelf 7<|user|>"),
        ("smolvlm", "User: Where is it?<end_of_utterance>\nAssistant:", " Shelf 7<end_of_utterance>"),
    ],
)
def test_a_reply_is_what_the_model_must_write_after_that_prompt(name, prompt_end, expected):
    ((prompt, text),) = texts(name, CASES["plain chat"])
    assert (prompt[-len(prompt_end) :], text) == (prompt_end, expected)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("gptoss", ["<|call|>", "<|return|>", "<|return|>"]),
        ("gemma4_v5", ["<|tool_response>", "<turn|>", "<turn|>"]),
        ("glm4_7", ["<|observation|>", "<|user|>", "<|user|>"]),
    ],
)
def test_a_call_ends_on_its_own_token(name, stops):
    found = texts(name, CASES["tool calls"], ("tools",), TOOLS)
    assert [text[text.rindex("<") :] for _, text in found] == stops


@pytest.mark.unit
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek_r1_distill", "Two.\n</think>\n\nFour<｜end▁of▁sentence｜>"),
        ("deepseekv4_1_flash", "Two.</think>Four<｜end▁of▁sentence｜>"),
        ("gemma4_v10", "<|channel>thought\nTwo.\n<channel|>Four<turn|>"),
        ("mistral_medium_3_5", "[THINK]Two.[/THINK]Four<|endoftext|>"),
        ("qwen3", "<think>\nTwo.\n</think>\n\nFour<|im_end|>"),
    ],
)
def test_reasoning_in_the_text_comes_out_once_in_the_models_own_form(name, expected):
    ((_, text),) = texts(name, [user("Wheels?"), reply("<think>\nTwo.\n</think>\n\nFour")], ("reasoning",))
    assert text == expected


@pytest.mark.unit
@pytest.mark.parametrize("name", ["qwen3", "gemma4_v10", "gemma4_v7"])
def test_reasoning_is_refused_after_a_prompt_that_turns_thinking_off(name):
    with pytest.raises(BadRow, match="turns thinking off"):
        texts(name, [user("Wheels?"), reply("Four", "Two.")])


@pytest.mark.unit
def test_a_template_whose_prompt_and_reply_have_different_headers_is_refused():
    template = tiny.CHATML.replace("<|im_start|>assistant\n{% endif", "<|im_start|>bot\n{% endif")
    with pytest.raises(BadRow, match="does not put the reply after its own prompt"):
        trained(Encoder(tiny.tokenizer(template), 99), {"messages": CASES["plain chat"]})


@pytest.mark.unit
@pytest.mark.parametrize("name", ["gemma4_v5", "gptoss", "qwen3", "qwen3_coder"])
def test_parameters_listed_by_name_reach_the_prompt_and_type_the_calls(name):
    listed = {"name": "stock", "description": "d", "parameters": {"item": {"type": "int", "description": "Its number"}}}
    row = {"messages": [user("In?"), reply("", None, ("stock", {"item": 2}))]}
    row["tools"], encoder = [{"type": "function", "function": listed}], encoder_for(name, ("tools",))
    ((prompt, ids),) = trained(encoder, row)
    assert encoder.tokenizer.decode(prompt).count("Its number") == 1
    assert ReplyParser(encoder).read(prompt, ids, row).message == row["messages"][1]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("text", "content", "reasoning"),
    [
        ("Still think", "", "Still think"),
        ("So.\n</think>\n\n<tool_call>\n{broken\n</tool_call><|im_end|>", "<tool_call>\n{broken\n</tool_call>", "So."),
        ("So.\n</think>\n\n<tool_call>\n[1]\n</tool_call><|im_end|>", "<tool_call>\n[1]\n</tool_call>", "So."),
    ],
)
def test_a_reply_that_is_cut_off_or_malformed_has_no_call(text, content, reasoning):
    encoder, row = encoder_for("qwen3_thinking_2507", ("tools",)), {"prompt": [user("In?")], "tools": TOOLS}
    parsed = ReplyParser(encoder).read(encoder.prompt(row, 0)[0], encoder.pieces.reply(text), row)
    assert (parsed.content, parsed.reasoning, parsed.tool_calls) == (content, reasoning, [])


@pytest.mark.unit
def test_tags_stay_text_under_a_template_that_knows_no_reasoning():
    encoder, text = encoder_for("qwen2_5"), "<think>So.</think> Four"
    assert ReplyParser(encoder).read([], encoder.pieces.reply(text)).content == text


@pytest.mark.unit
@pytest.mark.parametrize("name", ["gemma4_v10", "muse_spark"])
def test_a_result_with_no_name_gets_that_of_its_call(name):
    named = [user("Both?"), reply("", None, STOCK, ("price", {})), result("7"), result("9", "price"), reply("Yes.")]
    nameless = [{key: value for key, value in message.items() if key != "name"} for message in named]
    assert texts(name, nameless, ("tools",), TOOLS) == texts(name, named, ("tools",), TOOLS)


@pytest.mark.unit
@pytest.mark.parametrize("name", ["lfm2_v2", "olmo3_instruct", "deepseekv4_1_flash", "mistral_medium_3_5", "smollm2"])
def test_arguments_that_look_like_the_calls_own_syntax_parse_back(name):
    arguments = {"place": 'it\'s (a), b="c" {d}', "open": False, "rows": [{"at": 1.5}], "code": "007"}
    row = {"messages": [user("In?"), reply("", None, ("stock", arguments), ("price", {}))], "tools": TOOLS}
    encoder = encoder_for(name, ("tools",))
    ((prompt, ids),) = trained(encoder, row)
    assert ReplyParser(encoder).read(prompt, ids, row).message == row["messages"][1]


@pytest.mark.unit
def test_a_second_call_that_the_template_drops_is_not_hidden_by_reasoning_that_names_it():
    with pytest.raises(BadRow, match="first call only"):
        texts("gptoss", [user("Both?"), reply("", "stock, then price.", STOCK, ("price", {}))], ("tools",), TOOLS)


@pytest.mark.unit
@pytest.mark.parametrize("name", ["gptoss", "muse_glimmer", "qwen3_coder_v2"])
def test_a_tool_needs_no_description_and_no_parameters_and_may_have_pythons_types(name):
    typed = {"name": "price", "parameters": {"type": "dict", "properties": {"item": {"type": "float"}}}}
    tools = [{"type": "function", "function": function} for function in ({"name": "stock"}, typed)]
    row = {"messages": [user("In?"), reply("", None, ("price", {"item": 2.5}))], "tools": tools}
    encoder = encoder_for(name, ("tools",))
    ((prompt, ids),) = trained(encoder, row)
    assert ReplyParser(encoder).read(prompt, ids, row).message == row["messages"][1]
