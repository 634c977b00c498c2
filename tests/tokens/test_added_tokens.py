"""Tokens that a user adds, to the base or in the config."""

from pathlib import Path

import pytest
import tiny
from workspaces import model

from snaketune import workflow
from snaketune.errors import UserError
from snaketune.hub.pins import base_folder
from snaketune.tokens import added
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.loading import load_tokenizer
from snaketune.tokens.replies import ReplyParser
from snaketune.tokens.store import TokenRows
from snaketune.workflow import early_stages

FIRST = len(tiny.tokenizer())


def tokenized(workspace, reply, **settings):
    """The trained ids of the one row, and the stage's summary."""
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": "red", "completion": reply}])
    workspace.write(datasets={"chat": {"source": "chat.jsonl", "split": {"test": 0}}}, models={"m": model(**settings)})
    early_stages.raise_all(early_stages.build([], workflow.plan(), ["tokens/m"])[1])
    ((ids, trained),) = TokenRows(Path("results/tokens/m"), "train")[0]
    return ids[trained > 0].tolist(), workspace.read("tokens/m/summary.json")


def add_to_base(*tokens, special=True, **changes):
    tiny.model(**{"vocab_size": FIRST + len(tokens)} | changes).save_pretrained("base")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(list(tokens), special_tokens=special)
    tokenizer.save_pretrained("base")


@pytest.mark.parametrize("special", [True, False])
def test_tokens_added_to_the_base_train_as_single_tokens(workspace, special):
    add_to_base("<A>", "<unused>", "</A>", special=special)
    ids, summary = tokenized(workspace, "<A>red</A>")
    assert (ids[0], ids[-2], summary["added_token_ids"]) == (FIRST, FIRST + 2, [FIRST, FIRST + 2])
    reader = ReplyParser(Encoder(load_tokenizer(Path("results/tokens/m/tokenizer"), False), 99))
    assert reader.read([], [1, *ids], controls=False).content == "<A>red</A>"


@pytest.mark.parametrize("token", ["<|im_start|>", "<|eot_id|>", "<stop>"])
def test_the_bases_own_control_tokens_are_still_refused(workspace, token):
    add_to_base("<stop>", eos_token_id=[2, FIRST])
    with pytest.raises(UserError, match="spells out a control token"):
        tokenized(workspace, f"red{token}")


def test_new_tokens_are_added_saved_and_in_the_key(workspace):
    assert "added_token_ids" not in tokenized(workspace, "<A>red</A>")[1]
    ids, summary = tokenized(workspace, "<A>red</A>", new_tokens=["<A>", "</A>", "<B>"])
    assert (ids[0], ids[-2], summary["added_token_ids"]) == (FIRST, FIRST + 1, [FIRST, FIRST + 1, FIRST + 2])
    assert "no training row has <B>" in str(summary["notes"])
    saved = load_tokenizer(Path("results/tokens/m/tokenizer"), False)
    assert saved.decode(ids, skip_special_tokens=True) == "<A>red</A>"


@pytest.mark.parametrize(
    ("tokens", "words"), [("<|im_end|>", "control tokens"), (["<A>", "<A>"], "twice"), (["<A>", " "], "is empty")]
)
def test_a_new_token_that_cannot_be_one_is_refused(workspace, tokens, words):
    with pytest.raises(UserError, match=f"new_tokens.*{words}"):
        tokenized(workspace, "red", new_tokens=tokens)


def test_a_spare_control_token_of_the_base_can_be_taken_over(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = load_tokenizer(base_folder("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False), False)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<repo_name>"]})
    number = tokenizer.convert_tokens_to_ids("<repo_name>")
    assert added.add(tokenizer, "m", ["<repo_name>"], ()) == [number]
    tokenizer.save_pretrained("saved")
    row = {"messages": [{"role": "user", "content": "Which?"}, {"role": "assistant", "content": "<repo_name>"}]}
    encoded = next(Encoder(load_tokenizer(Path("saved"), False), 99).encode([row]))
    assert (encoded.fault, encoded.sequences[0].ids[-2]) == (None, number)
