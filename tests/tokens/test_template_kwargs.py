"""A row's `chat_template_kwargs` reach the template wherever the row is rendered."""

import json

import pytest
from templates import encoder_for, reply, trained, user

from snaketune.evaluation import encoded_rows
from snaketune.inference.endpoint import openai_format
from snaketune.tokens import row_encoding

pytestmark = pytest.mark.unit

ASKED = [user("Wheels?")]


def served(encoder, thinking):
    return encoder.tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, enable_thinking=thinking)[
        "input_ids"
    ]


@pytest.mark.parametrize("spell", [dict, json.dumps], ids=["object", "cell"])
@pytest.mark.parametrize("default", [(), ("reasoning",)], ids=["off", "on"])
@pytest.mark.parametrize("thinking", [True, False])
def test_training_evals_and_generation_get_the_prompt_that_serving_builds(thinking, default, spell):
    encoder, kwargs = encoder_for("qwen3", default), {"chat_template_kwargs": spell({"enable_thinking": thinking})}
    good, bad = (reply(text, "Count." if thinking else None) for text in ("Four", "Five"))
    row, pair = {"messages": [*ASKED, good]} | kwargs, {"prompt": ASKED, "chosen": [good], "rejected": [bad]} | kwargs
    right = served(encoder, thinking)
    assert right != served(encoder, not thinking)
    ((prompt, ids),) = trained(encoder, row)
    assert prompt == right == encoder.prompt({"prompt": ASKED} | kwargs, 1)[0]
    assert encoded_rows.reference_of(row, encoder)[1] == ids
    assert next(row_encoding.pairs(encoder, [pair])).sequences[0].ids == right + ids
    assert encoder.prompt({"prompt": ASKED}, 1)[0] == served(encoder, bool(default))
    assert openai_format.prompt(row)["chat_template_kwargs"] == {"enable_thinking": thinking}


def test_a_variable_that_the_template_lacks_is_named():
    encoder = encoder_for.__wrapped__("qwen3")
    encoder.prompt({"prompt": ASKED, "chat_template_kwargs": {"enable_thinking": False, "effort": "low"}}, 1)
    assert encoder.unknown_kwargs() == ["effort"]


@pytest.mark.parametrize(
    ("kwargs", "words"), [([1], "JSON object"), ({"tools": [1]}, "not a row's"), ({"a": "<|im_end|>"}, "control token")]
)
def test_kwargs_that_cannot_be_passed_on_make_a_bad_row(kwargs, words):
    row = {"messages": [*ASKED, reply("Four")], "chat_template_kwargs": kwargs}
    assert words in str(next(encoder_for("qwen3").encode([row])).fault)
