"""Rows with images, in the forms that people have them, give the same prepared rows."""

import base64
import json
import shutil
from pathlib import Path

import numpy as np
import pictures
import pyarrow
import pyarrow.parquet
import pytest
import tiny
from PIL import Image

from snaketune import workflow
from snaketune.data.images import content, files, pixels
from snaketune.data.rows import read_rows
from snaketune.errors import BadRow, UserError

DATA = pictures.encoded(pictures.image(0))
NAME, BASE64 = files.name_of(DATA), base64.b64encode(DATA).decode()
URI = f"data:image/png;base64,{BASE64}"
ASKED = {"role": "user", "content": [content.image_part(NAME), content.text_part("What?")]}
REPLY = {"role": "assistant", "content": "red"}
PLAIN = {"prompt": "What?", "completion": "red"}
TEXT = {"type": "text", "text": "What?"}


def chat(*parts, **beside):
    return {"messages": [{"role": "user", "content": list(parts)}, REPLY]} | beside


FORMS = {
    "a path beside the source": PLAIN | {"image": "a.png"},
    "a path in the workspace": PLAIN | {"Image Path": "data/a.png"},
    "a Windows path": PLAIN | {"image": "data\\a.png"},
    "a list": PLAIN | {"images": ["a.png"]},
    "a list's JSON": PLAIN | {"images": '["a.png"]'},
    "base64": PLAIN | {"image": BASE64},
    "a data URI": PLAIN | {"image_url": URI},
    "LLaVA": {
        "image": "a.png",
        "conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "red"}],
    },
    "LLaMA-Factory": {"images": ["a.png"], "messages": [{"role": "user", "content": "<image>What?"}, REPLY]},
    "TRL": chat({"type": "image", "text": None}, TEXT, images=[{"path": "a.png"}]),
    "transformers": chat({"type": "image", "path": "a.png"}, TEXT),
    "OpenAI": chat({"type": "image_url", "image_url": {"url": URI, "detail": "low"}}, TEXT),
    "Responses": chat({"type": "input_image", "image_url": URI}, TEXT | {"type": "input_text"}),
    "Anthropic": chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}, TEXT),
    "Bedrock": chat({"image": {"format": "png", "source": {"bytes": BASE64}}}, {"text": "What?"}),
    "Gemini": {
        "contents": [
            {"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": BASE64}}, {"text": "What?"}]},
            {"role": "model", "parts": [{"text": "red"}]},
        ]
    },
    "Ollama": {"messages": [{"role": "user", "content": "What?", "images": [BASE64]}, REPLY]},
}


@pytest.fixture
def prepared(workspace):
    Path("data").mkdir()
    Path("data/a.png").write_bytes(DATA)

    def build(rows=None, **settings):
        if rows:
            tiny.write_rows(Path("data/rows.jsonl"), rows)
        workspace.make("datasets/d", datasets={"d": {"source": "data/rows.jsonl", "split": {"test": 0}} | settings})
        return list(read_rows(Path("results/datasets/d/train.jsonl")))

    return build


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_row(workspace, prepared, form):
    assert prepared([FORMS[form]]) == [{"messages": [ASKED, REPLY]}]
    assert Path("results/datasets/d/images", NAME[:2], NAME).read_bytes() == DATA
    assert workspace.read("datasets/d/summary.json")["notes"] == []


def test_tables_folders_and_saved_datasets_give_it_too(prepared):
    import datasets

    table = pyarrow.Table.from_pylist([PLAIN | {"image": {"bytes": DATA, "path": "gone.png"}}])
    pyarrow.parquet.write_table(table, "data/rows.parquet")
    datasets.Dataset(table).cast_column("image", datasets.Image()).save_to_disk("saved")
    Path("data/rows.csv").write_text("Scans\n\nFile;Question;Answer\na.png;What?;red\n")
    for name, text in (
        ("one/metadata.csv", "file_name,prompt,completion\na.png,What?,red"),
        ("two/train/metadata.jsonl", json.dumps(PLAIN | {"file_name": "a.png"})),
    ):
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)
        Path(name).with_name("a.png").write_bytes(DATA)
    for source in ("data/rows.parquet", "saved", "one", "two", "one/metadata.csv"):
        assert prepared(source=source) == [{"messages": [ASKED, REPLY]}], source
    columns = {"prompt": "question", "completion": "answer", "images": "file"}
    assert prepared(source="data/rows.csv", columns=columns) == [{"messages": [ASKED, REPLY]}]
    with pytest.raises(UserError, match="columns.images: no row has a column 'scan'"):
        prepared([PLAIN], columns={"images": "scan"})


def test_images_keep_their_places_over_several_turns_and_a_caption_needs_no_prompt(prepared):
    Path("data/b.png").write_bytes(other := pictures.encoded(pictures.image(1)))
    turns = [{"role": "user", "content": "Is <image> red?"}, REPLY, {"role": "user", "content": "And\n<image>"}, REPLY]
    several, none, caption = prepared(
        [{"messages": turns, "images": ["a.png", "b.png"]}, PLAIN | {"images": []}, {"image": "a.png", "text": "red"}]
    )
    texts = [content.as_text(each, "[{}]") for each in several["messages"][::2]]
    assert texts == [f"Is \n[{NAME}]\n red?", f"And\n[{files.name_of(other)}]"]
    assert none["messages"][0]["content"] == "What?"
    assert caption == {"messages": [ASKED | {"content": ASKED["content"][:1]}, REPLY]}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (PLAIN | {"image": "https://example.com/a.png"}, "image: an image is a URL, which is not fetched .*wget"),
        (PLAIN | {"image": "b.png"}, r"image: the image's file is missing \(b.png"),
        (PLAIN | {"image": "rows.jsonl"}, "the image cannot be read"),
        (PLAIN | {"image": base64.b64encode(DATA[:-40]).decode()}, "the image cannot be read"),
        (PLAIN | {"image": 7}, "should be a path, bytes"),
        (PLAIN | {"scan": "a.png"}, 'columns: {images: "scan"}'),
        (PLAIN | {"audio": "a.wav"}, "not audio"),
        (PLAIN | {"prompt": "<image><image>", "image": "a.png"}, "there are 2 for 1"),
        (chat({"type": "image"}, TEXT), "there are 1 for 0"),
        ({"messages": [ASKED | {"content": "Draw"}, ASKED | {"role": "assistant"}]}, "only a user's message can hold"),
    ],
)
def test_a_row_whose_image_cannot_be_used_is_named(prepared, row, words):
    with pytest.raises(UserError, match=f"data/rows.jsonl:2: .*{words}"):
        prepared([PLAIN, row])


def test_what_a_viewer_shows_is_what_is_decoded():
    picture = pictures.image(0, (24, 16))
    (exif := Image.Exif())[274] = 6
    turned = pictures.encoded(picture.rotate(90, expand=True), exif=exif)
    grey = np.asarray(picture.convert("L"))
    clear = picture.convert("RGBA")
    clear.putalpha(0)
    cases = [
        (turned, picture),
        (pictures.encoded(picture.convert("CMYK"), "TIFF"), picture),
        (pictures.encoded(Image.fromarray(grey.astype(np.uint16) * 257)), Image.fromarray(grey).convert("RGB")),
        (pictures.encoded(clear), Image.new("RGB", picture.size, "white")),
    ]
    for data, expected in cases:
        sent = base64.b64decode(pixels.as_data_uri(data).partition(",")[2])
        assert pixels.size(data) == picture.size
        assert np.array_equal(pixels.decoded(data), expected) and np.array_equal(
            Image.open(pictures.io.BytesIO(sent)), expected
        )
    with pytest.raises(BadRow, match="more than 150,000,000 pixels"):
        pixels.opened(pictures.encoded(Image.new("1", (13_000, 12_000))))
    with pytest.raises(BadRow, match="several frames"):
        pixels.opened(pictures.encoded(picture, "TIFF", save_all=True, append_images=[picture]))


def test_duplicates_leaks_and_the_split_go_by_an_images_bytes(workspace, prepared):
    rows = [row | PLAIN for row in pictures.rows(40, 1)]
    shutil.copyfile("photos/0.png", "photos/copy.png")
    trained = prepared([*rows, rows[0] | {"image": "photos/copy.png"}], split={"test": 0.3})
    summary = workspace.read("datasets/d/summary.json")
    assert (summary["duplicates"], summary["train"] + summary["test"]) == (1, 40)
    assert 5 < summary["test"] < 20 and (summary["leaks"]["exact"], summary["leaks"]["near"]) == (0, 0)
    assert summary["images"] == {"train": len(trained), "test": summary["test"]}
    prepared(pictures.rows(12, 6), split={"test": 0.3})
    assert workspace.read("datasets/d/summary.json")["images_in_training_too"]["test"] > 0
    prepared(split={"test": 0.3, "group_by": "image"})
    assert workspace.read("datasets/d/summary.json")["images_in_training_too"]["test"] == 0


def test_editing_an_image_makes_its_dataset_stale_and_moving_it_does_not(workspace, prepared):
    def reason():
        return workflow.plan().verdicts["datasets/d"].reason

    before = prepared([PLAIN | {"image": "a.png"}, PLAIN | {"image": "late.png"}], skip_bad_rows=True)
    Path("data").rename("moved")
    workspace.write(datasets={"d": workspace.config["datasets"]["d"] | {"source": "moved/rows.jsonl"}})
    assert not reason()
    pictures.image(1).save("moved/a.png")
    assert reason().endswith(", moved/a.png changed")
    workspace.make("datasets/d")
    assert list(read_rows(Path("results/datasets/d/train.jsonl"))) != before and not reason()
    Path("moved/a.png").unlink()
    assert not reason()
    Path("moved/late.png").write_bytes(DATA)
    assert reason() == "moved/late.png changed"


def test_deleting_one_of_several_images_makes_the_dataset_stale(prepared):
    prepared(pictures.rows(3, 1))
    Path("photos/1.png").unlink()
    assert workflow.plan().verdicts["datasets/d"].reason == "photos/1.png changed"


def test_a_mark_without_its_image_is_a_bad_row(prepared):
    with pytest.raises(UserError, match="the text has <image>, and the row has no image"):
        prepared([PLAIN | {"prompt": "<image>\nWhat?", "image": None}])


def test_rows_without_an_image_are_grouped_by_themselves(workspace, prepared):
    rows = [*pictures.rows(4, 2), *({"prompt": f"Count to {n}", "completion": "no", "image": None} for n in range(30))]
    trained = prepared(rows, split={"test": 0.3, "group_by": "image"})
    assert 0 < sum(not content.images_of(row) for row in trained) < 30
    assert len(trained) + workspace.read("datasets/d/summary.json")["test"] == len(rows)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"ask": "What?", "image": "red"}, {"columns": {"prompt": "ask", "completion": "image"}}),
        ({"messages": [{"role": "user", "content": "What?", "images": [BASE64]}, REPLY]}, {"ignore": ["images"]}),
        (PLAIN | {"filename": "a.pdf"}, {"source": "data/metadata.jsonl"}),
    ],
)
def test_what_only_sounds_like_an_image_leaves_a_row_text(prepared, row, settings):
    tiny.write_rows(Path("data/metadata.jsonl"), [row])
    assert prepared([row], **settings)[0]["messages"] == [{"role": "user", "content": "What?"}, REPLY]


def test_a_saved_datasets_json_features_are_decoded(prepared):
    import datasets

    messages = [{"role": "user", "content": [TEXT]}, REPLY]
    features = datasets.Features(
        {"messages": datasets.List({"role": datasets.Value("string"), "content": datasets.Json()})}
    )
    datasets.Dataset.from_list([{"messages": messages}], features).save_to_disk("saved")
    assert prepared(source="saved")[0]["messages"] == [{"role": "user", "content": "What?"}, REPLY]
