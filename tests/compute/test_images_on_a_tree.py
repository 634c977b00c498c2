"""Rows share an image's tokens only if they have that very image, in training and in generation."""

import random
from pathlib import Path

import numpy as np
import pictures
import pytest
import tiny
import torch

from snaketune.compute import forward, image_check, self_check
from snaketune.data.images import content, files
from snaketune.errors import BadRow, UserError
from snaketune.inference.request import GREEDY, Request
from snaketune.inference.torch_model import TorchModel
from snaketune.models.loading import Weights
from snaketune.tokens import image_ids, tree
from snaketune.tokens.encoding import TOO_LONG, Encoder
from snaketune.tokens.image_processor import ImageProcessor, ProcessorFiles
from snaketune.tokens.loading import load_tokenizer
from snaketune.tokens.store import RowWriter, TokenRows, Tokens

QUICK = ("smolvlm", "qwen3-vl", "gemma3")
FAMILIES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in pictures.FAMILIES]


@pytest.fixture
def names(tmp_path, monkeypatch):
    """Images of one size, and so of the same tokens; and one of another."""
    monkeypatch.chdir(tmp_path)
    with files.temporary_folder() as folder:
        sizes = [(32, 24)] * 3 + [(16, 40)]
        yield [folder.add(pictures.encoded(pictures.image(seed, size))) for seed, size in enumerate(sizes)]


def encoder_for(family, max_length=4096, **settings):
    folder = pictures.save("base", family)
    return Encoder(load_tokenizer(folder, False), max_length, images=ImageProcessor(ProcessorFiles(folder, **settings)))


def asking(*parts):
    return {
        "role": "user",
        "content": [content.image_part(p) if files.is_name(p) else content.text_part(p) for p in parts],
    }


def random_prompts(encoder, names, seed, count=12):
    draw = random.Random(seed)
    turns = ([asking(*draw.choices([*names, "red", "blue stone"], k=draw.randint(1, 3)), "lamp")] for _ in range(count))
    return [encoder.prompt({"prompt": each}, 1)[0] for each in turns]


def test_rows_that_differ_in_an_image_share_no_token_from_it_on(names):
    encoder = encoder_for("smolvlm")
    for seed in range(20):
        rows = [
            Tokens(np.array([*ids, 0]), np.arange(len(ids) + 1) > 0) for ids in random_prompts(encoder, names, seed)
        ]
        paths = np.split(tree.build(rows).target_nodes, np.cumsum([len(row.ids) - 1 for row in rows]))
        seen = {}
        for row, path in zip(rows, paths, strict=False):
            for at, node in enumerate(path):
                before = image_ids.names_in(row.ids[: at + 1])
                assert seen.setdefault(node, before) == before
        assert len(seen) < sum(map(len, paths))


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_and_replies_are_those_of_each_row_alone_from_its_pixels(names, family):
    encoder, model = encoder_for(family), TorchModel(Weights(Path("base")))
    prompts = random_prompts(encoder, names, 0, 8) + [
        encoder.prompt({"prompt": [asking(n, "red")]}, 1)[0] for n in names
    ]
    made = model.generate([Request({}, 5, prompt=each) for each in prompts], GREEDY, [2])
    runner = model.runner
    assert runner.shares_prefixes == (family not in pictures.PADDED)
    assert all(runner.verdicts[name] for name in runner.verdicts if "flash" not in name), runner.verdicts
    rows = [Tokens.joined(prompt, reply.ids) for prompt, reply in zip(prompts, made, strict=True)]
    with torch.no_grad():
        alone = forward.plain_log_probs(runner, rows, as_pixels=True)
        assert torch.allclose(forward.log_probs(runner, rows).log_probs, alone, atol=1e-4)
    assert len(set(model.log_probs([Tokens.joined(each, [9]) for each in prompts[-4:]]).round(5))) == 4
    for name, reply in list(zip(names, made[-4:], strict=True))[::3]:
        picture = files.pixels.decoded(files.read(name))
        text = encoder.tokenizer.decode(reply.ids[:-1] if reply.stopped else reply.ids)
        assert text == pictures.plain_reply("base", picture, "red", 5)


def test_two_images_whose_hashes_begin_alike_get_two_ids_and_keep_them_on_disk(tmp_path):
    first, second = ("ab" * 8 + end * 48 + ".png" for end in "01")
    ids = [5, image_ids.id_of(first), image_ids.IMAGE, image_ids.id_of(second)]
    with RowWriter(tmp_path, "train") as writer:
        writer.add([(ids, bytes(4))])
    image_ids.forget()
    assert image_ids.id_of(second) == ids[1]
    assert image_ids.names_in(TokenRows(tmp_path, "train")[0][0].ids) == [first, second]
    image_ids.forget()


def test_a_row_loses_old_turns_to_fit_but_never_an_image(names):
    reply, words = {"role": "assistant", "content": "red"}, {"role": "user", "content": " ".join(tiny.WORDS * 5)}
    encoder = encoder_for("smolvlm", 70)
    ids, cut = encoder.prompt({"prompt": [words, reply, asking(names[0], "lamp")]}, 1)
    assert cut and ids == encoder.prompt({"prompt": [asking(names[0], "lamp")]}, 1)[0]
    with pytest.raises(BadRow, match=TOO_LONG):
        encoder.prompt({"prompt": [asking(names[0]), reply, words | {"content": words["content"][:200]}]}, 1)
    with pytest.raises(BadRow, match="spells out a control token"):
        encoder.prompt({"prompt": [asking(names[0], "<image>")]}, 1)


@pytest.mark.parametrize(("family", "most"), [("smolvlm", 4), ("qwen3-vl", 6), ("mistral3", 4)])
def test_max_tokens_bounds_every_image(names, family, most):
    free, held = (encoder_for(family, max_tokens=limit).images for limit in (None, most))
    assert max(held.spelling(name).tokens for name in names) <= most < max(free.spelling(name).tokens for name in names)
    held.save(Path("base"))
    assert list(map(ImageProcessor(ProcessorFiles(Path("base"))).spelling, names)) == list(map(held.spelling, names))


def test_a_limit_that_the_base_cannot_keep_is_refused(names):
    with pytest.raises(UserError, match="images.max_tokens: the base gives an image 4 tokens, not 3"):
        encoder_for("gemma3", max_tokens=3).images.spelling(names[0])


def test_the_trial_refuses_features_that_are_not_those_of_the_pixels(names, monkeypatch):
    encoder, runner = encoder_for("qwen3-vl"), TorchModel(Weights(Path("base"))).runner
    prompts = random_prompts(encoder, names, 0)
    self_check.enable_fast_paths(runner, [Tokens(np.array(prompts[0]), np.zeros(0))])
    own = runner.images.encoder._moved
    monkeypatch.setattr(runner.images.encoder, "_moved", lambda each: own(each * 2 if each.shape[-1] == 64 else each))
    with pytest.raises(UserError, match="cannot take encoded images, since on real rows its log-probabilities"):
        image_check.require(runner, prompts)
