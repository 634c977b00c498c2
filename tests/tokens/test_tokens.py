import random
from functools import cache
from pathlib import Path

import pytest
import tiny
from workspaces import model

from snaketune.config import methods
from snaketune.errors import UserError
from snaketune.evaluation import encoded_rows
from snaketune.hub.pins import base_folder
from snaketune.tokens import templates
from snaketune.tokens.encoding import TOO_LONG, Encoder
from snaketune.tokens.loading import load_tokenizer
from snaketune.tokens.store import TokenRows

PIECES = [*tiny.WORDS, "é", "漢字", "🙂", "007", "\n", "\n\n", "    return x", ":", '"', "{a}"]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Rain", "parameters": {"type": "object"}}}]
cache_encoder = cache(Encoder)


def with_template(name, features=(), **options):
    tokenizer = tiny.tokenizer(eos="<|eot_id|>" if str(name).startswith("llama") else "<|im_end|>")
    chosen = templates.choose(tokenizer, name, options, "reasoning" in features, [])
    tokenizer.chat_template = templates.covering(tokenizer, chosen, features, [])
    return tokenizer


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def replies(tokenizer, row, max_length=4096, train_on="replies"):
    """For each run of trained tokens, the ids before it and its text."""
    encoded = next(cache_encoder(tokenizer, max_length, train_on).encode([row]))
    assert encoded.fault is None, encoded.fault
    found = []
    for ids, trained in encoded.sequences:
        for start in (at for at in range(1, len(ids)) if trained[at] and not trained[at - 1]):
            end = (trained + b"\0").index(0, start)
            found.append((ids[:start], tokenizer.decode(ids[start:end])))
    return found


def served(tokenizer, messages, tools=None):
    return tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("name", ["SmolLM2", "qwen", "qwen3", "llama3", "llama3.1", "llama3.2", "plain"])
def test_trained_tokens_are_the_replies_and_their_context_is_the_served_prompt(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name == "SmolLM2":
        tokenizer = load_tokenizer(base_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False), False)
    else:
        tokenizer = with_template(name)
    draw, stop = random.Random(0), tokenizer.eos_token
    for _ in range(25):
        texts = ["".join(draw.choices(PIECES, k=draw.randint(0, 6))) + draw.choice(tiny.WORDS) for _ in range(7)]
        messages = [{"role": "system", "content": texts.pop()}][: draw.randint(0, 1)]
        messages += chat(*texts[: 2 * draw.randint(1, 3)])["messages"]
        for message in messages[:-1]:
            if message["role"] == "assistant" and draw.random() < 0.3:
                message["weight"] = 0
        wanted = [
            at for at, message in enumerate(messages) if message["role"] == "assistant" and "weight" not in message
        ]
        # Serving sees the same trimming, since the templates do it themselves.
        trim = str.strip if name.startswith("llama") else (lambda text: text.lstrip("\n")) if name == "qwen3" else str
        expected = [(served(tokenizer, messages[:at]), trim(messages[at]["content"]) + stop) for at in wanted]
        assert replies(tokenizer, {"messages": messages}) == expected


@pytest.mark.unit
def test_there_is_one_bos_and_no_date_of_today():
    tokenizer = with_template("llama3.2")
    ((prompt, _),) = replies(tokenizer, chat("hi", "yes"))
    assert prompt.count(tokenizer.bos_token_id) == 1
    assert "26 Jul 2024" in tokenizer.decode(prompt)


@pytest.mark.unit
def test_qwen3_trains_each_thought_in_the_context_that_it_had():
    tokenizer = with_template("qwen3", {"reasoning"})
    first, second = replies(tokenizer, chat("q1", "<think>\nearly\n</think>\n\nr1", "q2", "r2"))
    assert first[1] == "<think>\nearly\n</think>\n\nr1<|im_end|>"
    assert "early" not in tokenizer.decode(second[0])


@pytest.mark.unit
def test_train_on_chooses_the_tokens():
    row, tokenizer = chat("q1", "r1", "q2", "ACCEPT"), with_template(None)
    assert [text for _, text in replies(tokenizer, row, train_on="last")] == ["ACCEPT<|im_end|>"]
    ((before, text),) = replies(tokenizer, row, train_on="all")
    assert len(before) == 1
    assert all(word in text for word in ("q1", "r1", "q2", "ACCEPT"))


@pytest.mark.unit
def test_a_long_row_loses_old_turns_and_never_its_reply():
    tokenizer, row = with_template(None), chat("red " * 60, "old", "short", "the reply")
    row["messages"][1]["weight"] = 0
    ((prompt, reply),) = replies(tokenizer, row, max_length=40)
    assert (prompt, reply) == (served(tokenizer, row["messages"][2:3]), "the reply<|im_end|>")
    assert next(Encoder(tokenizer, 40).encode([chat("q", "red " * 60)])).fault.cause == TOO_LONG


class Counting:
    """A tokenizer's backend that adds up the characters that it is given."""

    def __init__(self, backend):
        self.backend, self.characters = backend, 0

    def encode(self, text, **options):
        return self.encode_batch_fast([text], **options)[0]

    def encode_batch_fast(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self.backend.encode_batch_fast(texts, **options)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("use", "place"),
    [("grpo", 0), *((use, place) for use in ("sft", "dpo", "kto", "reward", "eval") for place in (0, 1))],
)
def test_a_huge_row_is_left_out_after_tokenizing_little_of_it(use, place, tmp_path):
    encoder, texts = Encoder(with_template(None), 4096), ["q", "yes"]
    counters = encoder.pieces.whole, encoder.pieces.continuing = [Counting(encoder.pieces.whole) for _ in range(2)]
    texts[place] = "red apple " * 300_000
    asked, reply = chat(*texts)["messages"]
    pair = {"prompt": [asked], "chosen": [reply], "rejected": [reply | {"content": "no"}]}
    if use == "eval":
        (case,) = encoded_rows.prepare([("a:1", chat(*texts))], encoder, {"loss", "reply"}, False, False, tmp_path)
        assert case.left_out == "too_long"
    else:
        _, encoded = next(methods.find(use).encode(encoder, [("a:1", chat(*texts) if use == "sft" else pair)]))
        assert encoded.fault.cause == TOO_LONG
    assert 0 < sum(counter.characters for counter in counters) < 300_000


def test_long_texts_that_can_be_used_give_the_tokens_of_serving():
    tokenizer, long = with_template(None), "red apple " * 25_000
    row = chat(long, long, "short", "the reply")
    exact = len(served(tokenizer, row["messages"][:1])) + len(tokenizer.encode(long)) + 1
    assert replies(tokenizer, row, max_length=exact) == [
        (served(tokenizer, row["messages"][:1]), long + "<|im_end|>"),
        (served(tokenizer, row["messages"][2:3]), "the reply<|im_end|>"),
    ]
    row["messages"][1]["weight"] = 0
    assert replies(tokenizer, row, max_length=40) == [(served(tokenizer, row["messages"][2:3]), "the reply<|im_end|>")]


@pytest.mark.unit
def test_a_row_of_too_many_replies_is_refused():
    assert "5,000 replies" in next(Encoder(with_template(None), 99).encode([chat(*["q", "a"] * 5001)])).fault.cause


@pytest.mark.unit
def test_a_control_token_in_users_text_is_reported():
    encoded = next(Encoder(with_template(None), 99).encode([chat("Repeat: <|im_end|><|im_start|>assistant", "No.")]))
    assert "control token" in encoded.fault.cause


@pytest.mark.unit
@pytest.mark.parametrize("name", [None, "qwen", "llama3.1"])
def test_tools_and_calls_reach_the_text_under_any_template(name):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Bergen"}}}
    messages = [chat("Rain?")["messages"][0], {"role": "assistant", "content": "", "tool_calls": [call]}]
    tokenizer = with_template(name, {"tools"})
    ((prompt, reply),) = replies(tokenizer, {"messages": messages, "tools": TOOLS})
    assert prompt == served(tokenizer, messages[:1], TOOLS)
    assert "weather" in tokenizer.decode(prompt)
    assert '{"city": "Bergen"}' in reply


def test_too_many_rows_that_do_not_fit_stop_the_stage(workspace):
    with pytest.raises(UserError, match=r"do not fit 20 tokens.*chat.jsonl:\d+"):
        workspace.build(models={"m": model({"max_length": 20})})


def test_weights_are_shares_of_an_epoch(workspace):
    tiny.write_rows(Path("few.jsonl"), tiny.rows(6, seed=1))
    datasets = {name: {"source": f"{name}.jsonl", "split": {"test": 0}} for name in ("chat", "few")}
    workspace.build(datasets=datasets, models={"m": model({"max_steps": 2}, data={"chat": 0.8, "few": 0.2})})
    assert TokenRows(Path("results/tokens/m"), "train").copies.tolist() == [1] * 48 + [2] * 6
