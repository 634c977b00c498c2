"""transformers' processors can be built as `upstream/transformers_processors.py` says, with or without torchvision."""

import pictures
import pytest


@pytest.mark.parametrize(("family", "tokens"), [("qwen3-vl", 12), ("mistral3", 12)])
def test_a_processor_needs_no_part_for_video_and_keeps_its_saved_settings(tmp_path, family, tokens):
    processor = pictures.processor(pictures.save(tmp_path, family))
    made = processor(text=[processor.image_token], images=[[pictures.image(0, (32, 24))]])
    assert list(made["input_ids"][0]).count(pictures.IMAGE) == tokens
