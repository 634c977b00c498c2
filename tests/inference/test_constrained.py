"""Replies under a grammar, from random models, on whichever device is here."""

import json
import math

import jsonschema
import pytest
import tiny
import torch
from comparing import DEVICE, load, random_rows, takes_trees
from templates import encoder_for, user

from snaketune.data.output.spec import OutputSpec
from snaketune.inference import engine
from snaketune.inference.decision import Decision
from snaketune.inference.engine import prefixes
from snaketune.inference.local import LocalClient
from snaketune.inference.request import GREEDY, Request, SamplingParams
from snaketune.inference.torch_model import TorchModel
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.replies import ReplyParser

LABELS = ("red", "red apple", "river/stone", 'a "quoted" one', "é", "horse")
SCHEMA = {
    "type": "object",
    "properties": {
        "a rather long key": {"enum": ["green", "blue"]},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "note": {"type": "string", "maxLength": 3},
    },
    "required": ["a rather long key", "count"],
    "additionalProperties": False,
}
OUTPUTS = {"labels": OutputSpec(LABELS), "several": OutputSpec(LABELS, True), "json": OutputSpec(schema=SCHEMA)}
ROWS = [{"prompt": [user("lamp " * 9 + " ".join(tiny.WORDS[n : 2 * n + 1]))]} for n in range(7)]


def client_of(runner, output, **options):
    reader = ReplyParser(Encoder(tiny.tokenizer(), 512))
    return LocalClient(TorchModel(runner, **options), reader, 512, quiet=True, decision=Decision(output))


def random_model(tmp_path, family="llama", **changes):
    runner = load(tmp_path, family, device=DEVICE, **changes)
    runner.model.eval()
    assert takes_trees(runner, random_rows(0))
    return runner


def fits(output, text):
    if output.schema:
        return jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))
    if output.several:
        return text == json.dumps([each for each in LABELS if each in json.loads(text)], ensure_ascii=False)
    return text in LABELS


@pytest.mark.parametrize("params", [GREEDY, SamplingParams(1.5, seed=3)], ids=["greedy", "sampled"])
@pytest.mark.parametrize("kind", OUTPUTS)
def test_each_reply_fits_and_is_the_same_on_every_path(tmp_path, monkeypatch, kind, params):
    """In slots, where forced tokens share a step; by transformers' `generate`; and alone, as a server makes it."""
    monkeypatch.setattr(engine, "MAX_ROWS", 4)
    monkeypatch.setattr(prefixes, "COST", 4)
    runner, output = random_model(tmp_path, "mistral", sliding_window=24), OUTPUTS[kind]
    requests = [Request(row, 200) for row in ROWS]
    made = client_of(runner, output).generate(requests, params)
    assert all(each.stopped and fits(output, each.content) for each in made)
    assert params == GREEDY or len({each.content for each in made}) > 2
    alone = client_of(runner, output, batched=False).generate(requests[:3], params)
    runner.shares_prefixes = False
    for other in (alone, client_of(runner, output).generate(requests[:3], params)):
        assert [each.ids for each in other] == [each.ids for each in made[:3]]
        assert [each.log_prob for each in other] == pytest.approx([each.log_prob for each in made[:3]], abs=1e-3)


def test_a_labels_probability_is_how_often_it_is_sampled(tmp_path):
    client = client_of(random_model(tmp_path), OutputSpec(("red", "green", "horse")))
    (likeliest,) = client.generate([Request(ROWS[0], 20)])
    drawn = client.generate([Request(ROWS[0], 20, sample) for sample in range(256)], SamplingParams(1))
    share, expected = sum(each.ids == likeliest.ids for each in drawn) / 256, likeliest.probability
    assert 0.02 < expected < 0.98
    assert abs(share - expected) < 4 * math.sqrt(expected * (1 - expected) / 256)


def test_forced_tokens_take_no_step_of_their_own(tmp_path):
    runner, steps = random_model(tmp_path), []
    client = client_of(runner, OutputSpec(schema=SCHEMA))
    client.generate([Request(ROWS[0], 2)])
    runner.inner.get_output_embeddings().register_forward_hook(lambda *_: steps.append(1))
    (made,) = client.generate([Request(ROWS[0], 200)])
    assert 0 < len(steps) < len(made.ids) / 2


def test_a_reply_that_is_cut_off_has_no_probability(tmp_path):
    (made,) = client_of(random_model(tmp_path), OUTPUTS["several"]).generate([Request(ROWS[0], 1)])
    assert (len(made.ids), made.fault, made.probability) == (1, "cut_off", None)


@pytest.mark.parametrize("kind", OUTPUTS)
@pytest.mark.parametrize("template", ["qwen3", "spaces", "llama3"])
@torch.no_grad()
def test_the_grammar_allows_the_very_tokens_that_are_trained(kind, template):
    """Llama 2 writes a space on both sides of a reply."""
    spaces = tiny.tokenizer(tiny.CHATML.replace("{{ m.content }}", "{{ ' ' + m.content + ' ' }}"))
    encoder = Encoder(spaces, 512) if template == "spaces" else encoder_for(template)
    client = LocalClient(None, ReplyParser(encoder), 512)
    texts = {"labels": LABELS, "several": ["[]", '["red", "é"]'], "json": ['{"a rather long key": "blue", "count": 7}']}
    for text in texts[kind]:
        ids = client.encoder.reply([user("lamp"), {"role": "assistant", "content": text}], None)
        request = client.encode(Request(ROWS[0], 99, output=OUTPUTS[kind]))
        assert request.grammar.matcher.validate_tokens(ids) == len(ids)
        assert request.grammar.matcher.validate_tokens(ids[-1:]) == 0
        assert client.parse(request, {"ids": ids}).content == text
