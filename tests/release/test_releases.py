"""Gates, sweeps, exports, and pushes by the real Hub client to a local server."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from hub_server import READ_TOKEN, TOKEN
from huggingface_hub import ModelCard, hf_hub_download
from transformers import AutoModelForCausalLM
from weights import plain_loss
from workspaces import model

from snaketune import workflow
from snaketune.backends.dvc import dvc_file
from snaketune.build import runner
from snaketune.errors import UserError
from snaketune.models.loaded import LoadedModel

EVALS = {"e": {"data": "chat"}}
REPO = "models/me/out"


def gate(**bound):
    return {"eval": "e", "metric": "loss", **bound}


def test_a_failed_gate_withholds_its_release_alone_under_both_engines(workspace, hub):
    workspace.build(models={"m": model()}, evals=EVALS)
    value = workspace.read("evals/e/m/metrics.json")["loss"]["value"]
    Path("results/report.html").unlink()
    releases = {
        "bad": {"model": "m", "require": [gate(max=0.5)], "hub": "me/bad"},
        "good": {"model": "m", "require": [gate(max_regression=0)], "hub": "me/out"},
    }
    workspace.write(releases=releases).run("dvc", "init", "--no-scm")
    dvc_file.refresh(workflow.plan())
    for command in (("dvc", "repro"), workspace.SNAKEMAKE):
        said = workspace.run(*command, fails=True, **hub.variables())
        assert f"e: loss is {value:.5g}, and must be at most 0.5" in said
        assert [path.name for path in Path("results/releases").iterdir()] == ["good"]
        assert "withheld" in Path("results/report.html").read_text()
        assert (list(hub.repos), len(hub.messages)) == ([REPO], 1)


@pytest.mark.slow
def test_a_gate_that_fails_during_a_run_stops_no_other_stage(workspace, hub):
    releases = {"bad": {"model": "m", "require": [gate(max=0.5)], "hub": "me/bad"}, "free": {"model": "m"}}
    workspace.write(models={"m": model()}, evals=EVALS, releases=releases)
    said = workspace.snakemake(fails=True, **hub.variables(token=READ_TOKEN))
    assert "releases.bad.hub: cannot write to the Hub" in said
    assert not Path("results/models").exists()

    assert "releases/bad is withheld" in workspace.snakemake(fails=True, **hub.variables())
    assert "has no gate" in Path("results/releases/free/README.md").read_text()
    assert Path("results/report.html").exists()
    assert not hub.messages
    written = [path for top in ("results", "logs", ".snaketune", ".snakemake") for path in Path(top).rglob("*")]
    assert not [path for path in written if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_a_stricter_gate_stops_the_push_of_a_release_that_was_already_exported(workspace, local_hub):
    workspace.build(models={"m": model()}, evals=EVALS, releases={"r": {"model": "m"}})
    stricter = {"r": {"model": "m", "require": [gate(max=0.5)], "hub": "me/out"}}
    assert workspace.build(releases=stricter) == ["gates", "report"]
    assert not local_hub.repos


def test_a_metric_that_is_nan_fails_its_gate_and_stops_nothing_else(workspace):
    Path("mine.py").write_text("def odd(completions):\n    return [float('nan')] + [1] * len(completions[1:])\n")
    workspace.build(
        models={"m": model()},
        evals={"e": {"data": "chat", "metrics": ["loss", "mine.py:odd"], "max_new_tokens": 2}},
        releases={"bad": {"model": "m", "require": [gate(metric="mine.py:odd", min=0)]}, "free": {"model": "m"}},
    )
    assert workspace.read("evals/e/m/metrics.json")["mine.py:odd"]["value"] is None
    assert [path.name for path in Path("results/releases").iterdir()] == ["free"]
    assert "it returned NaN or an infinity for chat.jsonl:" in Path("results/report.html").read_text()


def test_a_release_run_by_itself_is_never_judged_on_an_earlier_models_scores(workspace):
    workspace.build(models={"m": model()}, evals=EVALS)
    workspace.write(models={"m": model({"max_steps": 1})}, releases={"r": {"model": "m", "require": [gate(max=99)]}})
    plan = workflow.plan()
    runner.run(plan.config, plan.stages["models/m"])
    with pytest.raises(UserError, match="evals/e/m, which is not current"):
        runner.run(plan.config, plan.stages["releases/r"])


def test_losses_over_different_tokens_choose_no_best_model(workspace):
    releases = {"r": {"model": "m", "best": {"eval": "e", "metric": "loss"}}}
    workspace.build(models={"m": model(matrix={"train_on": ["last", "all"]})}, evals=EVALS, releases=releases)
    assert "other rows or tokens" in workflow.plan().verdicts["releases/r"].withheld[0]


@pytest.mark.slow
def test_a_sweep_shares_its_data_and_a_release_takes_the_best(workspace):
    done = workspace.build(
        models={"m": model(matrix={"learning_rate": [1e-5, 3e-3], "train.max_steps": [2, 6]})},
        evals=EVALS,
        releases={"r": {"model": "m", "best": {"eval": "e", "metric": "loss"}}},
    )
    kinds = [stage.partition("/")[0] for stage in done]
    assert [kinds.count(kind) for kind in ("datasets", "tokens", "baselines", "models")] == [1, 1, 1, 4]
    best = workspace.weights("m-learning_rate-3e-3-max_steps-6")
    assert Path("results/releases/r/model.safetensors").read_bytes() == best
    workspace.config["models"]["m"]["matrix"]["learning_rate"].insert(0, 1e-4)
    assert sum(stage.startswith("models/") for stage in workspace.build()) == 2


@pytest.mark.parametrize("settings", [{}, {"lora": {}, "quantize": "nf4"}], ids=["full", "qlora"])
def test_pushed_files_load_with_plain_transformers_and_give_the_evaluated_loss(workspace, local_hub, settings):
    workspace.build(
        models={"m": model({"max_steps": 20}, base=str(Path("base").resolve()), **settings)},
        evals=EVALS,
        releases={"r": {"model": "m", "hub": {"repo": "me/out", "message": "Mine", "tag": "v1"}}},
    )
    files, repo = local_hub.files(REPO), local_hub.repos[REPO]
    assert (repo["private"], local_hub.messages, repo["tags"]) == (True, ["Mine"], {"v1": repo["main"]})
    assert files.keys() ^ {path.name for path in Path("results/releases/r").iterdir()} == {
        ".gitattributes",
        "stamp.json",
    }
    assert not any(secret.encode() in data for data in files.values() for secret in (TOKEN, str(workspace.folder)))

    (folder,) = {Path(hf_hub_download("me/out", name, revision="v1")).parent for name in files}
    loss = workspace.read("evals/e/m/metrics.json")["loss"]
    assert plain_loss(AutoModelForCausalLM.from_pretrained(folder), folder) == pytest.approx(loss["value"], rel=1e-3)
    assert loss["value"] < 0.9 * loss["baseline"]
    config = json.loads(files["config.json"])
    assert config["use_cache"]
    assert "quantization_config" not in config
    assert "\n## Lineage\n" in files["README.md"].decode()
    assert ModelCard.load(folder / "README.md").data.eval_results[0].metric_value == loss["value"]


def test_a_push_retries_loses_nothing_and_leaves_nothing_stale(workspace, local_hub):
    local_hub.commit(
        REPO, {"model-00001-of-00002.safetensors": b"old", "adapter_config.json": b"{}", "LICENSE": b"mine"}
    )
    local_hub.failures = {"/commit/": [503] * 6}
    with pytest.raises(UserError, match=r"\(503\). Run again; nothing is lost"):
        workspace.build(models={"m": model()}, releases={"r": {"model": "m", "hub": "me/out"}})
    local_hub.failures = {"/commit/": [429, 500], "/tag/": [502]}
    assert workspace.build() == ["pushes/r"]
    first = local_hub.files(REPO)
    assert first.keys() - workspace.read("releases/r/stamp.json")["files"].keys() == {"LICENSE"}
    assert (len(local_hub.messages), len(local_hub.repos[REPO]["tags"])) == (1, 1)

    local_hub.requests.clear()
    assert (workspace.build(), local_hub.requests) == ([], [])
    assert "pushes/r" in workspace.build(releases={"r": {"model": "m", "hub": {"repo": "me/out", "message": "Again"}}})
    assert len(local_hub.messages) == 1

    workspace.build(models={"m": model({"max_steps": 2})})
    assert local_hub.files(REPO) != first
    assert workspace.build(models={"m": model()}) == ["report", "pushes/r"]
    assert local_hub.files(REPO) == first


def test_a_push_that_failed_after_its_commit_is_not_forgotten(workspace, local_hub):
    workspace.build(models={"m": model()}, releases={"r": {"model": "m", "hub": {"repo": "me/out", "tag": "v1"}}})
    first = local_hub.files(REPO)
    with pytest.raises(UserError, match="a tag is never moved"):
        workspace.build(models={"m": model({"max_steps": 2})})
    with pytest.raises(UserError, match="the release is pushed"):
        workspace.build(models={"m": model()})
    assert local_hub.files(REPO) == first


def test_an_adapter_on_local_weights_is_not_pushed_even_if_it_was_exported_first(workspace, local_hub):
    workspace.build(models={"first": model(lora={})})
    shutil.copytree("results/models/first", "adapter")
    workspace.build(models={"m": model(base="adapter")}, releases={"r": {"model": "m", "adapter": True}})
    with pytest.raises(UserError, match="not on the Hub"):
        workspace.build(releases={"r": {"model": "m", "adapter": True, "hub": "me/out"}})
    assert not local_hub.messages


def test_nothing_is_uploaded_to_a_repo_that_is_public(workspace, local_hub):
    local_hub.commit(REPO, {}, private=False)
    with pytest.raises(UserError, match="exists and is public"):
        workspace.build(models={"m": model()}, releases={"r": {"model": "m", "hub": "me/out"}})
    assert not [path for path in local_hub.requests if "upload" in path or "commit" in path]


def test_a_bf16_export_is_checked_too(workspace):
    workspace.build(models={"m": model(lora={})}, evals=EVALS, releases={"r": {"model": "m", "dtype": "bfloat16"}})
    released = AutoModelForCausalLM.from_pretrained("results/releases/r")
    assert str(released.dtype) == "torch.bfloat16"
    loss = workspace.read("evals/e/m/metrics.json")["loss"]["value"]
    assert plain_loss(released, "results/releases/r") == pytest.approx(loss, rel=0.01)


def test_an_export_that_differs_from_the_model_is_withheld(workspace, monkeypatch):
    monkeypatch.setattr("snaketune.models.adapters.merged", lambda adapted: LoadedModel(adapted.model.unload()))
    with pytest.raises(UserError, match="the export's scores differ"):
        workspace.build(models={"m": model(lora={})}, releases={"r": {"model": "m"}})
    assert not Path("results/releases").exists()


@pytest.mark.slow
def test_a_top_up_that_forgets_is_withheld_and_replay_does_better(workspace):
    for name, mark, reply in (("earlier", "red", "yes"), ("supplement", "blue", "stone")):
        tiny.write_rows(Path(f"{name}.jsonl"), [{"prompt": f"{n} {mark}", "completion": reply} for n in range(60)])
    train, top_ups = {"max_steps": 40}, {"forgets": {}, "replays": {"replay": {"earlier": 0.25}}}
    keeps = {"eval": "e", "metric": "exact_match", "max_regression": 0.1, "allow_trivial": True}
    workspace.build(
        datasets={name: {"source": f"{name}.jsonl", "split": {"test": 0.25}} for name in ("earlier", "supplement")},
        models={"v3": model(train, data="earlier")}
        | {name: model(train, parent="v3", data="supplement", **more) for name, more in top_ups.items()},
        evals={"e": {"data": "earlier", "metrics": ["exact_match"], "max_new_tokens": 3}},
        releases={name: {"model": name, "require": [keeps]} for name in top_ups},
    )
    assert [stage.name for stage in workflow.plan().withheld] == ["forgets"]
    forgets, replays = (workspace.read(f"evals/e/{name}/metrics.json")["exact_match"] for name in top_ups)
    assert forgets["high"] < replays["low"]
    epoch = workspace.read("tokens/replays/summary.json")["train"]["rows_per_epoch"]
    assert epoch["earlier"] / sum(epoch.values()) == pytest.approx(0.25, abs=0.01)
