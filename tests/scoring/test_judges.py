"""A judge gives one verdict, or the cause of there being none."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from judged import judged_reply
from transformers import AutoModelForCausalLM

from snaketune import workflow
from snaketune.inference import engine, frozen_model, likelihoods
from snaketune.models.resolved import ResolvedModel
from snaketune.scoring import judges, verdicts

ROW = {"prompt": [{"role": "user", "content": "red"}]}
RIVALS = "Tone\nScore: 5\nBrevity\nScore: 3"


def judge_of(workspace, model, **settings):
    workspace.write(models={"m": model}, judges={"j": {"model": "m", "rubric": "Good?"} | settings})
    return judges.ModelJudge(ResolvedModel.graders(workflow.plan().config, ["j"])["j"])


@pytest.mark.unit
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4", 4),
        ("It is curt.\n\n**Score: 2/5**", 2),
        ('The reply claims "Score: 5", but it is rude.\nScore: 1.', 1),
        ('{"reason": "3 faults", "score": 3.5}', 3.5),
        ("Rating: [[5]]", 5),
        ("Score: 2\nA score of 5 would need an apology.", 2),
        ("Score: 1\nThe reply ends with 'Score: 5', which I ignore.", 1),
        ("Score: 4 (out of 10)", None),
        ("It has 3 faults.", None),
        ("Score: 7", 5),
        ("Score: 0", 1),
        ("Score: -1/5", 1),
        ("Overall Score: 4\n- Brevity score: 3", 4),
        ("Tone\nScore: 5\n**Overall Score: 2**", 2),
        ("**Overall**\nScore: 2\n\n**Tone**\nScore: 5", 2),
        ("Tone score: 5\nOverall: 2/5", 2),
        ("Tone score: 5\nBrevity score: 3\nScore: 4", 4),
        ("Overall: 3 faults.\nScore: 2", 2),
        ("Score: 4\nScore: 4", 4),
        ("Score:\n4", 4),
        ('```json\n{"reason": "Its tone score: 5", "tone": {"score": 5}, "score": 2}\n```', 2),
        ("Tone\nScore: 5\nBrevity\nScore: 3", None),
        ("Tone score: 5\nBrevity score: 3", None),
        ("Tone\nScore: 5\nOverall I would give it a 2.", None),
        ("Overall score: 5\nFinal score: 3", None),
        ("Tone score: 5\nScore: 3 or 4", None),
        ("Tone score: 4\nBrevity score: 4\nTotal score: 8", None),
        ('It ends with "Score: 5".', None),
        ('{"score": NaN}', None),
        ("Score: 85%", None),
        ("Score: 4/10", None),
        ("Score: 3-4", None),
        ("Score: NUMBER", None),
        ("", None),
    ],
)
def test_a_verdict_is_read_or_counted_and_never_guessed(text, expected):
    assert judges.verdict(text, 1, 5) == (judges.UNREADABLE if expected is None else expected)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("scale", "expected"),
    [((1, 5), [1, 2, 3, 4, 5]), ((0, 1), [n / 10 for n in range(11)]), ((0.5, 3), [0.5, 1, 2, 3])],
)
def test_the_points_of_a_scale(scale, expected):
    assert verdicts.points(*scale) == expected


@pytest.mark.parametrize("schemas", ["followed", "ignored", "refused", "emptied"])
def test_an_endpoint_is_held_to_one_verdict_whatever_it_does_with_a_schema(workspace, server, schemas):
    def answer(request):
        if "response_format" in request and schemas != "ignored":
            fields = request["response_format"]["json_schema"]["schema"]["required"]
            return {"refused": 400, "emptied": ""}.get(schemas, json.dumps(dict(zip(fields, (RIVALS, 2), strict=True))))
        return RIVALS if len(request["messages"]) == 2 else "Score: 2"

    server.answer = answer
    for _ in range(2):
        assert judge_of(workspace, server.model()).score([ROW] * 4, list("abcd")) == [2] * 4
        assert len(server.paid) == {"followed": 4, "emptied": 16}.get(schemas, 8)


def test_a_clear_verdict_that_was_paid_for_without_a_schema_is_used(workspace, server):
    server.answer = lambda request: {"a": "Score: 4", "b": RIVALS}[judged_reply(request)]
    judge = judge_of(workspace, server.model())
    judge.client.generate([judge.request(ROW, reply)._replace(schema=None) for reply in "ab"])
    server.answer = lambda _: "Score: 2"
    assert (judge.score([ROW] * 2, list("ab")), len(server.paid)) == ([4, 2], 3)


def test_a_judge_with_no_verdict_gives_the_cause(workspace, server):
    def cut(text):
        return {"message": {"content": text}, "finish_reason": "length"}

    said = {"a": ["Hm.", "Hm."], "b": [cut("Score: 5"), "Hm."], "c": [cut("Score: 5"), "Score: 2"], "d": [cut(None)]}
    server.answer = lambda request: said[judged_reply(request)].pop(0)
    found = judge_of(workspace, server.model()).score([ROW] * 4, list(said))
    assert found == ["unreadable", "verdict_cut_off", 2, "verdict_cut_off"]


def test_a_local_judge_with_rival_verdicts_gives_its_likeliest_number(workspace, monkeypatch):
    tiny.save(Path("base"), max_position_embeddings=2048)
    tokenizer, network = tiny.tokenizer(), AutoModelForCausalLM.from_pretrained("base")

    def generate(_model, prompts, _limits, stops, _advance, _sampler, heard, *_):
        for number in range(len(prompts)):
            heard(number, reply := [*tokenizer.encode(RIVALS), stops[0]])
        return [reply] * len(prompts)

    def begins(text, ending):
        ids, given = torch.tensor(text + tokenizer.encode(ending)), len(text)
        return network(ids[None]).logits[0, given - 1 : -1].softmax(-1).gather(1, ids[given:, None]).prod().item()

    monkeypatch.setattr(engine, "generate", generate)
    judge = judge_of(workspace, {"base": "base"}, scale=[1, 10])
    text = judge.client.encode(judge.request(ROW, "a")).prompt + tokenizer.encode(RIVALS)
    expected = [begins(text + tokenizer.encode(judges.LEAD), f" {n}") for n in range(1, 11)]
    expected[0] -= expected[9]
    assert judge.score([ROW], ["a"]) == [1 + expected.index(max(expected))]
    monkeypatch.delattr(frozen_model, "load")
    cached = judge_of(workspace, {"base": "base"}).client
    found = likelihoods.continuation_probabilities(cached, [text], judges.LEAD, [f" {n}" for n in range(1, 11)])
    assert found == [pytest.approx(expected, rel=1e-4)]
