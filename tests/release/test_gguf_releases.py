"""Each GGUF file is scored by llama.cpp, and goes out only if it passes the gates itself."""

import json
from pathlib import Path

import llama
import pytest
import tiny
from huggingface_hub import HfApi
from llama import llama_cpp, serving  # noqa: F401
from workspaces import model

from snaketune import workflow
from snaketune.cli import main
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.inference.llama_cpp import programs
from snaketune.release.gguf import run
from snaketune.workflow import end_of_run

EVALS = {"e": {"data": "chat", "metrics": ["loss", "exact_match"], "max_new_tokens": 6}}


@pytest.mark.slow
def test_a_type_that_is_too_coarse_is_withheld_and_the_others_go_out(workspace, llama_cpp, request):  # noqa: F811
    llama.save_base("smol")
    request.getfixturevalue("local_hub")
    words = [(f"{n} {word}", f"{word} and {word}") for n in range(12) for word in tiny.WORDS[:3]]
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": asked, "completion": said} for asked, said in words])
    release = {"model": "m", "gguf": ["q8_0", "Q4_0"], "hub": "me/m"}
    workspace.build(
        models={"m": model({"max_steps": 60, "learning_rate": 0.004}, base="smol")},
        evals=EVALS,
        releases={"r": release},
    )
    own, fine, coarse = (
        workspace.read(f"{each}/metrics.json") for each in ("evals/e/m", "gguf/r/Q8_0/evals/e", "gguf/r/Q4_0/evals/e")
    )
    assert fine["exact_match"]["value"] == own["exact_match"]["value"] > 0
    gaps = [each["loss"]["value"] - own["loss"]["value"] for each in (fine, coarse)]
    assert 0 < abs(gaps[0]) < 0.02
    kept, lost = "Q8_0", "Q4_0"
    if abs(gaps[0]) > abs(gaps[1]):  # errors of both signs cancel in a loss, so either may come nearer
        kept, lost, gaps = lost, kept, gaps[::-1]
    assert {file.name for file in Path("results/releases/r").glob("*.gguf")} == {"r-Q8_0.gguf", "r-Q4_0.gguf"}

    between = own["loss"]["value"] + gaps[1] - (gaps[1] - gaps[0]) / 10
    release["require"] = [{"eval": "e", "metric": "loss", "max" if gaps[1] > 0 else "min": between, "min_rows": 5}]
    assert workspace.build() == ["gates", "releases/r", "report", "pushes/r"]
    verdict = workspace.read("gates.json")["r"]
    assert (verdict["passed"], {kind: each["passed"] for kind, each in verdict["gguf"].items()}) == (
        True,
        {kept: True, lost: False},
    )
    assert [file.name for file in Path("results/releases/r").glob("*.gguf")] == [f"r-{kept}.gguf"]
    assert {name for name in HfApi().list_repo_files("me/m") if "gguf" in name or "Modelfile" in name} == {
        f"r-{kept}.gguf",
        "Modelfile",
    }
    assert Path("results/releases/r/Modelfile").read_text().startswith(f"FROM ./r-{kept}.gguf\n")
    assert f"| {lost} | withheld |" in Path("results/releases/r/README.md").read_text()
    for text in (end_of_run.summary(workflow.plan()), Path("results/report.html").read_text()):
        assert f"r-{lost}.gguf is withheld: e: loss is" in text
    said = workspace.snakemake(fails=True)
    assert f"error: releases/r went out without r-{lost}.gguf, which fails a gate:\n  e: loss is" in said
    assert "went out without" not in workspace.snakemake("models")
    with pytest.raises(UserError, match=f"Take {lost} out of releases.r.gguf"):
        end_of_run.require_released(workflow.plan())
    scored = next(read_rows(Path(f"results/gguf/r/{kept}/evals/e/predictions.jsonl")))
    with serving(workspace, f"results/releases/r/r-{kept}.gguf") as (client, _):
        answer = client.chat.completions.create(model=f"r-{kept}", messages=scored["prompt"], max_tokens=6)
    assert answer.choices[0].message.content == scored["reply"]
    tiny.write_rows(Path("new.jsonl"), [{"prompt": scored["prompt"]}])
    command = ["predict", f"results/releases/r/r-{kept}.gguf", "new.jsonl", "--out", "out.jsonl"]
    assert main([*command, "--max-new-tokens", "6"]) == 0
    assert next(read_rows(Path("out.jsonl")))["reply"] == scored["reply"]

    release["require"] = [{"eval": "e", "metric": "loss", "max": 0}]
    workspace.build()
    assert (
        not list(Path("results/gguf").rglob("*.gguf"))
        and not workspace.read("gates.json")["r"]["gguf"]["Q8_0"]["passed"]
    )


CHATTY = """
class Chatty:
    def reset(self, seed):
        return {"prompt": f"red {seed}", "turns": 0}

    def step(self, episode, message):
        episode["turns"] += 1
        return [{"role": "user", "content": "stone " * 600}] if episode["turns"] < 4 else None

    def score(self, episode, reply):
        return episode["turns"]
"""


@pytest.mark.slow
def test_a_file_plays_episodes_that_grow_far_past_their_opening(workspace, llama_cpp):  # noqa: F811
    llama.save_base("smol", max_position_embeddings=4096)
    Path("chatty.py").write_text(CHATTY)
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": f"stone {n}", "completion": "red"} for n in range(8)])
    workspace.config["datasets"]["game"] = {"environment": "chatty.py:Chatty", "episodes": {"train": 1, "test": 2}}
    workspace.build(
        models={"m": model({"max_steps": 30, "learning_rate": 0.01}, base="smol")},
        evals={"e": {"data": "game", "metrics": ["environment"], "max_new_tokens": 6}},
        releases={"r": {"model": "m", "gguf": "Q8_0"}},
    )
    assert [each["turns"] for each in read_rows(Path("results/gguf/r/Q8_0/evals/e/predictions.jsonl"))] == [4, 4]
    assert "PARAMETER num_ctx 4096\n" in Path("results/releases/r/Modelfile").read_text()


@pytest.mark.slow
def test_one_config_runs_against_a_real_server(workspace, llama_cpp):  # noqa: F811
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": f"Name one {word}.", "completion": word} for word in tiny.WORDS])
    workspace.write(models={"smol": {"base": llama.SMOL}})
    with serving(workspace, "smol", "--server", "llama.cpp", "--options=--ctx-size 2048 --parallel 2") as (client, _):
        generate = {
            "model": "api",
            "prompts": "chat",
            "samples": 2,
            "max_new_tokens": 48,
            "limit": 4,
            "scores": ["length"],
        }
        workspace.config["datasets"]["made"] = {"generate": generate}
        spec = {"data": "chat", "metrics": ["stop_rate"], "max_new_tokens": 48}
        api = {"endpoint": {"url": str(client.base_url), "model": "smol", "concurrency": 2}}
        workspace.write(models={"api": api, "smol": {"base": llama.SMOL}}, evals={"e": spec})
        said = workspace.snakemake()
    assert "asked api 8 times" in said
    samples = list(read_rows(Path("results/datasets/made/samples.jsonl")))
    assert len({each["reply"]["content"] for each in samples}) > 4
    assert sum("fault" not in each for each in samples) >= workspace.read("datasets/made/summary.json")["train"] > 0
    remote, local = (
        [row["reply"][:30] for row in read_rows(Path(f"results/evals/e/{name}/predictions.jsonl"))]
        for name in ("api", "smol")
    )
    assert remote == local != []


@pytest.mark.slow
def test_a_withheld_file_fails_the_run_that_asks_for_its_release(workspace, monkeypatch):
    """A result that names other tokens stands in for llama.cpp's trial."""
    facts = {"bytes": 1, "tokens_per_second": 1, "tokens_differ": "from token 3", "differences": {}}
    monkeypatch.setattr(run, "make", lambda _, out: (out / "facts.json").write_text(json.dumps(facts)))
    workspace.build(models={"m": model({"max_steps": 1})}, releases={"r": {"model": "m", "gguf": "Q8_0"}})
    assert Path("results/releases/r/model.safetensors").is_file()
    assert "error: releases/r went out without r-Q8_0.gguf" in workspace.snakemake(fails=True)
    assert "went out without" not in workspace.snakemake("models")


def test_check_says_early_that_llama_cpp_is_missing(workspace, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(programs.VARIABLE, str(tmp_path))
    workspace.write(models={"m": model()}, releases={"r": {"model": "m", "gguf": "Q8_0"}})
    assert main(["check", "--json"]) == 1
    assert "releases.r.gguf: llama.cpp's" in json.loads(capsys.readouterr().out)["errors"]["before training"]


@pytest.mark.parametrize(
    ("release", "message"),
    [
        ({"gguf": ["Q4KM"]}, "Did you mean 'Q4_K_M'"),
        ({"gguf": ["Q8_0"], "adapter": True}, "a release of its own"),
        ({"gguf": ["Q8_0"], "require": {"eval": "b", "metric": "arc_easy/acc", "min": 0}}, "llama.cpp cannot run 'b'"),
    ],
)
def test_a_file_that_could_not_be_scored_is_refused(workspace, release, message):
    workspace.write(
        models={"m": model(lora={})},
        evals={"b": {"benchmarks": ["arc_easy"]}},
        releases={"r": {"model": "m"} | release},
    )
    with pytest.raises(UserError, match=message):
        workflow.plan()
