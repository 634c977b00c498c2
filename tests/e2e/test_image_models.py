"""Models that read images, from rows to a release, and through `check`, `show`, `predict`, `chat` and `serve`."""

import base64
import io
import re
import shutil
import subprocess
from pathlib import Path

import llama
import numpy as np
import pictures
import pytest
import tiny
import torch
from llama import llama_cpp  # noqa: F401
from PIL import Image
from safetensors.torch import load_file
from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionTransformer
from workspaces import crash, model, wait_for

from snaketune import cli, workflow
from snaketune.compute import image_check
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.report import thumbnails
from snaketune.system.files import read_json, write_json
from snaketune.tokens import image_ids
from snaketune.tokens.store import Tokens
from snaketune.training.methods import orpo

DATA = {"chat": {"source": "chat.jsonl", "split": {"test": 0.3}}}
EVALS = {"e": {"data": "chat", "metrics": ["loss", "exact_match"], "max_new_tokens": 6}}
REWARD = "def longer(completions, **_):\n    return [len(each[0]['content']) for each in completions]\n"
GRPO = {"num_generations": 4, "max_completion_length": 6, "max_steps": 2, "beta": 0.1, "repetition_penalty": 1.1}


@pytest.fixture
def seeing(workspace):
    pictures.save("base")
    tiny.write_rows(Path("chat.jsonl"), pictures.rows(4, 8))
    Path("reward.py").write_text(REWARD)
    return workspace.write(datasets=DATA)


def command(capsys, *words):
    capsys.readouterr()
    assert not cli.main(list(words))
    return capsys.readouterr().out


def uri(path):
    return f"data:image/png;base64,{base64.b64encode(Path(path).read_bytes()).decode()}"


def test_a_model_learns_from_the_pixels_and_its_release_answers_as_it_was_scored(seeing, capsys, monkeypatch):
    spec = model({"max_steps": 40}, images={"max_tokens": 4})
    gate = {"eval": "e", "metric": "exact_match", "min": 0.9, "min_rows": 5}
    seeing.build(models={"m": spec}, evals=EVALS, releases={"r": {"model": "m", "require": gate}})
    found = seeing.read("evals/e/m/metrics.json")
    assert (found["exact_match"]["value"], found["exact_match"]["blind"]) == (1, 0)
    assert found["loss"]["blind"] > 5 * found["loss"]["value"]
    assert not [each for each in seeing.read("evals/e/m/summary.json")["warnings"] if "images" in each]
    assert pictures.plain_reply("results/releases/r", Image.open("photos/2.png"), "red lamp") == "blue"
    assert seeing.read("releases/r/preprocessor_config.json")["do_image_splitting"] is False
    page = Path("results/report.html").read_text()
    assert ">Blind<" in page and page.count('<img src="data:image/jpeg') >= 5

    checked = command(capsys, "check")
    assert re.search(r"4 distinct images, shown \d+ times, take \d+ of those tokens: 4 each", checked)
    assert (
        "added to the base" not in checked
        and "vision encoder" in checked
        and "test images are in training too" in checked
    )
    assert re.search(r"<global-img>⟨image \w{8}: 4 tokens⟩<fake", command(capsys, "show", "m"))

    Path("new").mkdir()
    shutil.copyfile("photos/1.png", "new/a.png")
    Path("new/rows.csv").write_text("prompt,image\nred lamp,a.png\nred lamp,photos/3.png\nred lamp,gone.png\n")
    command(capsys, "predict", "releases/r", "new/rows.csv", "--out", "out.jsonl")
    rows = list(read_rows(Path("out.jsonl")))
    assert [row["reply"] for row in rows] == ["green", "apple", ""] and "is missing" in rows[2]["reply_fault"]
    Path("new/rows.csv").write_text("prompt,picture of it\nred lamp,a.png\n")
    assert cli.main(["predict", "m", "new/rows.csv", "--out", "out.jsonl"])
    assert "every training row had an image" in capsys.readouterr().err

    monkeypatch.setattr(
        "sys.stdin", io.StringIO("/image photos/0.png\nred lamp\n/new\n/image photos/2.png\nred lamp\n")
    )
    assert command(capsys, "chat", "m").split() == ["red", "blue"]

    stored = sorted(Path(".snaketune").rglob("*.pt"))
    with llama.serving(seeing, "releases/r") as (client, _):

        def ask(url):
            content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "red lamp"}]
            return client.chat.completions.create(model="r", messages=[{"role": "user", "content": content}])

        assert [ask(uri(f"photos/{n}.png")).choices[0].message.content for n in (1, 2)] == ["green", "blue"]
        for url in ("photos/1.png", f"{client.base_url}models"):
            with pytest.raises(Exception, match="must be a data URI"):
                ask(url)
    assert sorted(Path(".snaketune").rglob("*.pt")) == stored


@pytest.mark.parametrize("parts", ["none", pytest.param("projector", marks=pytest.mark.slow)])
def test_each_image_is_encoded_once_for_all_epochs_sweeps_and_evals(seeing, monkeypatch, parts):
    calls, own = [], Idefics3VisionTransformer.forward
    monkeypatch.setattr(Idefics3VisionTransformer, "forward", lambda *a, **k: calls.append(1) or own(*a, **k))
    monkeypatch.setattr(image_check, "require", lambda *_: None)  # it encodes one of them again
    shared = {"images": {"train": parts}}
    models = {"full": model({"max_steps": 7}, **shared), "fast": model({"learning_rate": 0.01}, **shared)}
    seeing.build(models=models | ({"lora": model(lora={"r": 2})} if parts == "none" else {}), evals=EVALS)
    assert len(calls) == (4 if parts == "none" else 8)  # the baseline keeps whole features
    assert seeing.read("models/full/training.json")["images_encoded"] == 4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smolvlm", {"lora": {"r": 2}, "quantize": "nf4", "images": {"train": "projector"}}),
        ("qwen3-vl", {"method": "grpo", "rewards": "reward.py:longer", "lora": {"r": 2}}),
        *(
            pytest.param(family, method | mode, marks=pytest.mark.slow)
            for family in ("smolvlm", "qwen35", "gemma3", "gemma4", "mistral3")
            for method, mode in [
                ({"method": "grpo", "rewards": "reward.py:longer"}, {"images": {"train": "projector"}}),
                ({"method": "grpo", "rewards": "reward.py:longer"}, {"lora": {"r": 2}, "quantize": "nf4"}),
                ({"method": "dpo"}, {"lora": {"r": 2}, "images": {"train": "all"}}),
                ({"method": "orpo"}, {"lora": {"r": 2}, "quantize": "nf4"}),
            ]
        ),
    ],
    ids=str,
)
def test_methods_and_adapters_train_what_was_asked_and_release_it(seeing, family, settings):
    shutil.rmtree("base")
    pictures.save("base", family)
    if settings.get("method") in ("dpo", "orpo"):
        tiny.write_rows(Path("chat.jsonl"), pictures.as_pairs(pictures.rows(4, 8)))
    train = GRPO if "rewards" in settings else {"max_steps": 2}
    seeing.build(models={"m": model(train | {"bf16": True}, **settings)}, evals=EVALS, releases={"r": {"model": "m"}})
    before, after = (load_file(f"{folder}/model.safetensors") for folder in ("base", "results/releases/r"))
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    projector = {name for name in moved if re.search("connector|projector|merger|embed_vision", name)}
    parts = settings.get("images", {}).get("train", "none")
    assert bool(projector) == (parts != "none")
    assert any("vis" in name for name in moved - projector) == (parts == "all")
    if "quantize" not in settings:
        entry = next(read_rows(Path("results/evals/e/m/predictions.jsonl")))
        image, text = (part.get("image") or part["text"] for part in entry["prompt"][0]["content"])
        picture = Image.open(f"results/datasets/chat/images/{image[:2]}/{image}")
        assert pictures.plain_reply("results/releases/r", picture, text) == entry["reply"]


def test_orpo_predicts_no_token_of_an_image():
    ids = np.array([5, 6, image_ids.IMAGE + 1, image_ids.IMAGE, 7, 8, 2])
    assert orpo._with_prompt_trained(Tokens(ids, ids == 2)).trained.tolist() == [0, 1, 0, 0, 1, 1, 1]


def test_a_base_whose_processor_alone_shows_images_judges_and_chats(seeing, capsys, monkeypatch):
    template = Path("base/chat_template.jinja").read_text()
    Path("base/chat_template.jinja").unlink()
    write_json(Path("base/chat_template.json"), {"chat_template": template})
    settings = read_json(Path("base/tokenizer_config.json"))
    write_json(Path("base/tokenizer_config.json"), settings | {"chat_template": template.replace("'<image>'", "''")})
    judges = {"j": {"model": "m", "rubric": "Is it right?", "max_new_tokens": 16}}
    evals = {"e": EVALS["e"] | {"metrics": "j", "models": "m", "limit": 2}}
    with pytest.raises(UserError, match=r"no row: verdict_cut_off \(2\)"):  # it was asked, and its weights are random
        seeing.build(models={"m": {"base": "base"}}, judges=judges, evals=evals)
    monkeypatch.setattr("sys.stdin", io.StringIO("/image photos/0.png\nred lamp\n"))
    assert not cli.main(["chat", "m", "--max-new-tokens", "2"]) and "error" not in capsys.readouterr().err


def test_a_model_of_text_answers_rows_beside_images_and_a_reward_model_refuses_them(seeing, capsys):
    tiny.save(Path("text"))
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(8))
    models = {"plain": {"base": "text"}, "rm": model({"max_steps": 1}, base="text", data="pairs", method="reward")}
    seeing.build(datasets=DATA | {"pairs": {"source": "pairs.jsonl"}}, models=models)
    Path("new.csv").write_text("prompt,image_url\nred lamp,https://example.com/1.jpg\n")
    command(capsys, "predict", "plain", "new.csv", "--out", "out.jsonl", "--max-new-tokens", "2")
    assert "skipped" not in Path("out.jsonl").read_text()
    with pytest.raises(UserError, match="the reward model 'rm' reads no images"):
        seeing.build(models=models | {"m": model(GRPO, method="grpo", rewards="rm")})


@pytest.mark.slow
@pytest.mark.usefixtures("llama_cpp")
def test_a_gguf_file_is_gated_with_its_mmproj_and_answers_an_image_under_llama_cpp(seeing, capsys):
    shutil.rmtree("base")
    pictures.save_with_smolvlms_processor("base")
    gate = {"eval": "e", "metric": "exact_match", "min": 0.9, "min_rows": 5}
    spec = model({"max_steps": 80}, images={"max_tokens": 4})
    seeing.build(models={"m": spec}, evals=EVALS, releases={"r": {"model": "m", "require": gate, "gguf": ["Q8_0"]}})
    own, scored = seeing.read("evals/e/m/metrics.json"), seeing.read("gguf/r/Q8_0/evals/e/metrics.json")
    assert (scored["exact_match"]["value"], own["exact_match"]["blind"]) == (1, 0)
    assert scored["loss"]["value"] < own["loss"]["blind"] / 3
    assert "--mmproj mmproj-r.gguf" in Path("results/releases/r/README.md").read_text()
    assert not Path("results/releases/r/Modelfile").exists()
    file = "results/releases/r/r-Q8_0.gguf"
    Path("new.csv").write_text("prompt,image\nred lamp,photos/1.png\nred lamp,photos/3.png\n")
    command(capsys, "predict", file, "new.csv", "--out", "out.jsonl")
    assert [row["reply"].strip() for row in read_rows(Path("out.jsonl"))] == ["green", "apple"]
    content = [{"type": "image_url", "image_url": {"url": uri("photos/2.png")}}, {"type": "text", "text": "red lamp"}]
    for arguments in ([file], ["m", "--server", "llama.cpp"]):
        with llama.serving(seeing, *arguments) as (client, _):
            wait_for(lambda: llama.answer(client.base_url.port, "/props"))
            made = client.chat.completions.create(model="r", messages=[{"role": "user", "content": content}])
        assert made.choices[0].message.content.strip() == "blue"


def test_an_edited_image_retrains_a_moved_one_does_not_and_a_run_resumes(seeing, at_step):
    seeing.by_key, spec = True, model({"save_steps": 2}, images={"train": "projector"})
    seeing.build(models={"m": spec}, evals=EVALS)
    weights = seeing.weights("m")
    Path("photos").rename("elsewhere")
    Path("chat.jsonl").write_text(Path("chat.jsonl").read_text().replace("photos/", "elsewhere/"))
    assert seeing.build() == ["datasets/chat"]
    original = Path("elsewhere/0.png").read_bytes()
    pictures.image(9).save("elsewhere/0.png")
    at_step(4, crash)
    with pytest.raises(KeyboardInterrupt):
        seeing.build()
    assert {"models/m", "evals/e/m"} <= set(seeing.build())
    assert seeing.read("models/m/training.json")["resumed_from_step"] == 2 and seeing.weights("m") != weights
    Path("elsewhere/0.png").write_bytes(original)
    assert "models/m" not in seeing.build() and seeing.weights("m") == weights


def test_endpoints_and_judges_get_the_images_and_the_cache_tells_them_apart(seeing, server):
    by_image = {uri(f"photos/{number}.png"): tiny.WORDS[number] for number in range(4)}

    def answer(request):
        parts = request["messages"][-1]["content"]
        seen = by_image[parts[0]["image_url"]["url"]]
        score = 5 if f">\n{seen}\n</reply" in parts[1]["text"] else 1
        return f"Score: {score}" if "Score" in parts[1]["text"] else seen

    server.answer = answer
    tiny.write_rows(Path("chat.jsonl"), [row | {"prompt": "What?"} for row in pictures.rows(4, 1)])
    sections = {
        "datasets": {"chat": {"source": "chat.jsonl", "split": {"test": 1}}},
        "judges": {"j": {"model": "api", "rubric": "Is it right?"}},
        "evals": {"e": {"data": "chat", "models": "api", "metrics": ["exact_match", "j"]}},
    }
    seeing.build(models={"api": server.model()}, **sections)
    found = seeing.read("evals/e/api/metrics.json")
    assert [(each["value"], each["blind"]) for each in found.values()] == [(1, 0), (5, 1)]
    tiny.save(Path("text"))
    with pytest.raises(UserError, match="'local' reads no images.*`images: false`"):
        seeing.build(
            models={"api": server.model(), "local": {"base": "text"}}, judges={"j": {"model": "local", "rubric": "?"}}
        )


def test_labels_on_images_are_calibrated_and_the_thumbnails_are_bounded(seeing, monkeypatch):
    monkeypatch.setattr(thumbnails, "MOST_BYTES", 3000)
    evals = {"e": {"data": "chat", "metrics": ["label_accuracy", "calibration_error"]}}
    data = {"chat": DATA["chat"] | {"output": "labels", "split": {"test": 0.3, "validation": 0.2}}}
    seeing.build(datasets=data, models={"m": model({"max_steps": 40})}, evals=evals)
    found = seeing.read("evals/e/m/metrics.json")["label_accuracy"]
    assert (found["value"], found["blind"]) == (1, 0)
    shown = re.findall(r'<img src="([^"]+)', Path("results/report.html").read_text())
    assert shown and sum(map(len, shown)) <= 3000


@pytest.mark.parametrize(
    ("settings", "rows", "words"),
    [
        ({"base": "text"}, pictures.rows, "models.m.base: has no vision encoder.*'chat' has images"),
        ({"base": "text", "images": {"max_tokens": 4}}, tiny.rows, "models.m.images: the base has no vision encoder"),
        ({"method": "reward"}, lambda: pictures.as_pairs(pictures.rows()), "reward takes no images"),
        ({"images": {"train": "all"}}, tiny.rows, "images.train: no training row has an image"),
        ({"images": {"train": "all"}, "lora": {"target_modules": ["up_proj"]}}, pictures.rows, "reaches no layer"),
        ({"images": {"train": "all"}, "resources": {"gpu": 2, "strategy": "fsdp"}}, pictures.rows, "not go with FSDP"),
    ],
)
def test_what_would_not_see_the_images_is_refused(seeing, settings, rows, words):
    tiny.save(Path("text"))
    tiny.write_rows(Path("chat.jsonl"), rows())
    with pytest.raises(UserError, match=words):
        seeing.build(models={"m": model(**settings)})


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "parts"), [("ddp", "none"), ("ddp", "all"), ("fsdp", "none")])
def test_two_processes_train_as_one_does(seeing, strategy, parts):
    tiny.write_rows(Path("chat.jsonl"), pictures.rows(2, 5) + tiny.rows(14))
    spec = model({"optim": "sgd", "per_device_train_batch_size": 3}, images={"train": parts})
    seeing.build(models={"one": spec})
    shutil.rmtree(".snaketune/encoded-images", ignore_errors=True)
    seeing.write(models={"two": spec | {"resources": {"gpu": 2, "strategy": strategy}}})
    seeing.run("snaketune", "run", "tokens/two")
    seeing.run("snaketune", "run", "--force", "models/two")
    one, two = (seeing.read(f"models/{name}/training.json") for name in ("one", "two"))
    assert two["processes"] == 2 and two["images"] == one["images"] > 0
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-4)


@pytest.mark.slow
def test_a_clone_gets_the_images_from_dvc_and_dvc_sees_an_edit(seeing, tracked, tmp_path, monkeypatch):
    seeing.write(models={"m": model()})
    seeing.snakemake()
    for seed in (8, 9):
        before = seeing.weights("m")
        pictures.image(seed).save("photos/0.png")
        seeing.run("dvc", "repro")
        assert seeing.weights("m") != before
    shutil.rmtree("photos")
    seeing.run("sh", "-c", f"dvc remote add -d r {tmp_path}/remote && git add -A && git commit -qm m && dvc push")
    subprocess.run(["git", "clone", "-q", ".", tmp_path / "clone"], check=True)
    monkeypatch.chdir(tmp_path / "clone")
    seeing.folder = tmp_path / "clone"
    seeing.run("dvc", "pull")
    assert [stage.id for stage in workflow.plan().stale] in ([], ["report"])
    assert "evals/e/m" in seeing.build(evals=EVALS)
