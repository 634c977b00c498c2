"""The defaults of a release: what training rows share, as text in its template, and its context."""

import json
import random
from dataclasses import replace

import llama
import pytest
import tiny
from templates import FOLDER, user
from workspaces import model

from snaketune import workflow
from snaketune.models.resolved import ResolvedModel
from snaketune.release import chat_template, model_card, request_defaults


@pytest.mark.unit
def test_only_what_every_training_row_has_is_a_default():
    def row(system, **variables):
        return {
            "prompt": [{"role": "system", "content": system}][: len(system)] + [user("a")],
            "chat_template_kwargs": variables,
        }

    assert request_defaults.defaults_of(
        [row("a", x=1, y=1), {"text": "b"}, row("a", x=1)]
    ) == request_defaults.RequestDefaults("a", {"x": 1})
    assert request_defaults.defaults_of([row("a"), row("b"), row("c")]) == request_defaults.RequestDefaults(varies=True)
    assert request_defaults.defaults_of([row("a"), row("b"), row("")]) == request_defaults.RequestDefaults()


def test_a_system_message_stays_text_in_the_template():
    draw = random.Random(0)
    marks = [*"'\"\\{}%#<>[]_-\n\r\t \x00\x85\u2028é🙂n", "{{", "%}", "\\u0041", "{% endraw %}"]
    for system in [llama.AWKWARD, *("".join(draw.choices(marks, k=20)) for _ in range(10))]:
        tokenizer = tiny.tokenizer()
        tokenizer.chat_template = chat_template.build(
            tokenizer, request_defaults.RequestDefaults(system, {"x": {"a": [None]}})
        )
        text = tokenizer.apply_chat_template([user("a")], tokenize=False)
        assert (
            text.startswith(f"<|im_start|>system\n{system}<|im_end|>"),
            "<think>" in tokenizer.chat_template.partition("{#")[0],
        ) == (True, False)


def test_a_processors_template_gets_the_system_message_and_keeps_images(tmp_path):
    own = (FOLDER / "smolvlm.jinja").read_text()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": own}))
    chat_template.write(tmp_path, tokenizer := tiny.tokenizer(), request_defaults.RequestDefaults("Be brief."))
    shipped = json.loads((tmp_path / "chat_template.json").read_text())["chat_template"]
    system = {"role": "system", "content": [{"type": "text", "text": "Be brief."}]}
    for parts in ([{"type": "image"}, {"type": "text", "text": "What?"}], [{"type": "text", "text": "What?"}]):
        bare = tokenizer.apply_chat_template([user(parts)], chat_template=shipped, tokenize=False)
        assert bare == tokenizer.apply_chat_template([system, user(parts)], chat_template=own, tokenize=False)
        assert ("Be brief." in bare, "<image>" in bare) == (True, len(parts) == 2)


@pytest.mark.unit
def test_the_card_shows_the_system_message_as_text(tmp_path):
    (tmp_path / "generation_config.json").write_text("{}")
    assert f"\n````text\n{llama.AWKWARD}\n````\n" in model_card.usage(
        tmp_path, request_defaults.RequestDefaults(llama.AWKWARD), []
    )
    assert model_card.VARIES in model_card.usage(tmp_path, request_defaults.RequestDefaults(varies=True), [])


def test_the_context_holds_twice_the_longest_row_and_transcript(workspace, tmp_path):
    workspace.write(models={"m": model()})
    resolved = replace(ResolvedModel.from_config(workflow.plan().config, "m"), tokens=tmp_path)

    def context(longest, transcript, limit):
        (tmp_path / "summary.json").write_text(json.dumps({"train": {"length_percentiles": {"100": longest}}}))
        tiny.write_rows(tmp_path / "predictions.jsonl", [{"prompt_tokens": 9, "transcript": [user(transcript)]}])
        return request_defaults.context_for(resolved, [tmp_path], limit)

    assert [context(40, "", limit) for limit in (2048, 262_144)] == [2048, 16_384]
    assert context(20_480, "", 262_144) == 40_960
    assert 60_000 < context(40, "red " * 30_000, 262_144) < 100_000
