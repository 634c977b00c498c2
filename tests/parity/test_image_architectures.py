"""Each image-text class of transformers scores rows with images as it does by itself, or is refused with the cause.

With `-s`, the outcomes are listed at the end.
"""

import inspect
from collections import defaultdict
from pathlib import Path

import numpy as np
import pictures
import pytest
import seeing_architectures
import torch
import transformers

from snaketune.compute.images.inputs import ENCODED, require_support
from snaketune.data.images import files
from snaketune.errors import BadRow, UserError, first_line
from snaketune.inference.torch_model import TorchModel
from snaketune.models.loading import Weights
from snaketune.tokens.image_processor import ImageProcessor, ProcessorFiles
from snaketune.tokens.store import Tokens

pytestmark = pytest.mark.slow
ROWS = ((0, "red lamp", " blue"), (0, "red stone", " river cloud"), (1, "red lamp", " seven"))


@pytest.fixture(scope="module")
def outcomes():
    found = defaultdict(list)
    yield found
    for outcome, names in sorted(found.items()):
        print(f"\n{len(names)} {outcome}: {' '.join(names)}", end="")


def asked(processor, question):
    opens, closes = (getattr(processor, f"vision_{end}_token", "") for end in ("start", "end"))
    return f"<|im_start|>user\n{opens}{processor.image_token}{closes}{question}<|im_end|>"


@torch.no_grad()
def by_itself(name, processor):
    """Each reply's log-probability, from the processor's tensors."""
    plain, found = getattr(transformers, name).from_pretrained("base", dtype=torch.float32), []
    for seed, question, reply in ROWS:
        inputs = processor(
            text=[asked(processor, question) + reply],
            images=[[pictures.image(seed, (112, 56))]],
            add_special_tokens=False,
            return_tensors="pt",
        )
        ids, count = inputs["input_ids"][0], len(processor.tokenizer.encode(reply, add_special_tokens=False))
        found.append(plain(**inputs).logits[0, -count - 1 : -1].log_softmax(-1).gather(1, ids[-count:, None]).sum())
    return np.array(found)


@pytest.mark.parametrize("name", seeing_architectures.NAMES)
def test_rows_with_images_score_as_in_transformers_or_the_class_is_refused(name, tmp_path, monkeypatch, outcomes):
    monkeypatch.chdir(tmp_path)
    if ENCODED not in inspect.signature(getattr(transformers, name).forward).parameters:
        with pytest.raises(UserError, match="takes no encoded images"):
            require_support(object.__new__(getattr(transformers, name)))
        outcomes["refused: it takes no encoded images"].append(name)
        return
    try:
        processor = seeing_architectures.save("base", name)
        expected = by_itself(name, processor)
    except Exception as error:
        why = "it needs torchvision, timm or num2words" if isinstance(error, ImportError) else "no tiny model runs"
        outcomes[f"untried: {why}"].append(name)
        pytest.skip(f"{name}: {type(error).__name__}: {first_line(error)[:150]}")
    images, model = ImageProcessor(ProcessorFiles(Path("base"))), TorchModel(Weights(Path("base")))

    def encode(text):
        return processor.tokenizer.encode(text, add_special_tokens=False)

    try:
        with files.temporary_folder() as folder:
            names = [folder.add(pictures.encoded(pictures.image(seed, (112, 56)))) for seed in range(2)]
            prompts = [images.tokenized(asked(processor, text), [names[seed]], encode) for seed, text, _ in ROWS]
            found = model.log_probs([Tokens.joined(p, encode(row[2])) for p, row in zip(prompts, ROWS, strict=True)])
    except (UserError, BadRow) as error:
        outcomes[f"refused: {str(error).replace(name, 'it')[:110]}"].append(name)
        return
    assert found == pytest.approx(expected, abs=1e-3)
    outcomes["shares" if model.runner.shares_prefixes else "pads"].append(name)
