"""The same work is never done twice, under any name; and whatever can change a result makes it stale."""

import copy
import json
import random
import shutil
import sys
from pathlib import Path

import pytest
import tiny
from peft import AutoPeftModelForCausalLM
from workspaces import crash, model

from snaketune import workflow
from snaketune.build import runner
from snaketune.cli import main
from snaketune.errors import UserError


@pytest.fixture
def workspace(workspace):
    workspace.by_key = True
    return workspace


def test_renames_and_moves_repeat_no_work(workspace):
    def config(data="chat", first="m", source="chat.jsonl", evaluation="e", **more):
        return {
            "datasets": {data: {"source": source, "split": {"test": 0.25}}},
            "models": {first: model(data=data), "child": model(parent=first, data=data, lora={})} | more,
            "evals": {evaluation: {"data": data}},
        }

    workspace.build(**config())
    Path("moved").mkdir()
    Path("chat.jsonl").rename("moved/rows.jsonl")
    workspace.write(**config(source="moved/rows.jsonl"))
    assert not workflow.plan().stale
    renamed = config("talk", "n", "moved/*.jsonl", "f")
    workspace.write(**renamed)
    assert "takes the result of models/m" in workflow.plan().verdicts["models/n"].reason
    assert workspace.build() == ["report"]
    shutil.rmtree("results/models/m")
    assert workspace.read("models/child/adapter_config.json")["base_model_name_or_path"] == "results/models/n"
    AutoPeftModelForCausalLM.from_pretrained("results/models/child")
    assert workspace.build() == []
    sweep = {"s": model(data="talk", matrix={"learning_rate": [3e-3, 1e-3]})}
    assert workspace.build(models=sweep) == ["models/s-learning_rate-1e-3", "evals/f/s-learning_rate-1e-3", "report"]


def test_a_result_that_a_forced_run_replaced_never_returns(workspace):
    Path("mine.py").write_text("def rows(row):\n    return row | {'seen': open('unnamed').read()}\n")
    workspace.config["datasets"]["chat"]["builder"] = "mine.py:rows"
    for text in ("first", "second", "third", "last"):
        Path("unnamed").write_text(text)
        plan = workspace.write() and workflow.plan()
        runner.run(plan.config, plan.stages["datasets/chat"], force=True)
    workspace.build(seed=1)
    workspace.build(seed=42)
    workspace.build(datasets={"talk": workspace.config["datasets"]["chat"]})
    assert all('"last"' in Path(f"results/datasets/{name}/train.jsonl").read_text() for name in ("chat", "talk"))


def test_a_renamed_model_that_git_records_is_not_trained_unasked(workspace):
    workspace.build(models={"m": model()})
    workspace.run("sh", "-c", "git init -q && git add snaketune.lock && git commit -qm trained && rm -r results")
    with pytest.raises(UserError, match="`dvc pull`, as 'm'"):
        workspace.build(models={"n": model()})


def test_a_renamed_reward_model_retrains_nothing(workspace):
    def models(judge):
        sampling = {"num_generations": 4, "max_completion_length": 4, "max_steps": 1}
        return {judge: model(method="reward", data="pairs"), "m": model(sampling, method="grpo", rewards=[judge])}

    workspace.config["datasets"]["pairs"] = {"source": str(tiny.write_rows(Path("pairs.jsonl"), tiny.pairs()))}
    workspace.build(models=models("judge"))
    assert workspace.build(models=models("critic")) == ["report"]


def test_a_renamed_model_resumes_its_checkpoint(workspace, at_step):
    at_step(4, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"m": model({"save_steps": 2})})
    workspace.write(models={"n": model({"save_steps": 2})})
    assert main(["gc", "--delete"]) == 0
    workspace.build()
    assert workspace.read("models/n/training.json")["resumed_from_step"] == 2


@pytest.mark.slow
def test_two_models_of_one_work_train_once_even_side_by_side(workspace):
    workspace.write(models={"a": model(), "b": model(resources={"mem_mb": 900})})
    assert workspace.run("snakemake", "--cores", "2").count("training on") == 1
    assert workspace.weights("a") == workspace.weights("b")


def test_being_offline_changes_no_token_file(workspace):
    workspace.build(models={"m": model()})
    workspace.run("snaketune", "run", "--force", "tokens/m", HF_HUB_OFFLINE="1")
    assert not workflow.plan().stale


@pytest.mark.parametrize("options", [{"a": "~/notes/1.txt"}, {"a": "notes/*.txt"}, {"keys": ["notes"]}], ids=str)
def test_a_file_that_an_option_names_in_any_way_is_watched(workspace, monkeypatch, options):
    monkeypatch.setenv("HOME", str(workspace.folder))
    Path("mine.py").write_text("def rows(row, **options):\n    return row\n")
    Path("notes").mkdir()
    texts = {"long": "字" * 90, "user": "~nobody-at-all/x", "comment": "/**/ a", "pattern": ".*", "all": "**/*.json"}
    workspace.config["datasets"]["chat"] |= {"builder": "mine.py:rows", "options": options | texts}
    done = []
    for text in ("one", "two", "one"):
        Path("notes/1.txt").write_text(text)
        done.append("datasets/chat" in workspace.build())
    assert (done, workflow.plan().stale) == ([True, True, False], [])


@pytest.mark.parametrize(
    "loading",
    [
        "import sys\nsys.path.append('lib')\nimport far_wording as wording",
        "import importlib\nwording = importlib.import_module('lib.far_' + 'wording')",
        "import runpy, types\nwording = types.SimpleNamespace(**runpy.run_path('lib/far_wording.py'))",
    ],
    ids=["sys.path", "importlib", "runpy"],
)
def test_a_module_that_is_reached_in_any_way_is_watched(workspace, monkeypatch, loading):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lib").mkdir()
    Path("lib/far_wording.py").write_text("END = '?'\n")
    Path("mine.py").write_text(f"{loading}\n\ndef rows(row):\n    return row | {{'end': wording.END}}\n")
    workspace.config["datasets"]["chat"]["builder"] = "mine.py:rows"
    workspace.build()
    Path("lib/far_wording.py").write_text("END = '!'\n")
    assert workflow.plan().verdicts["datasets/chat"].reason == "lib/far_wording.py changed"
    workspace.build()
    assert '"!"' in Path("results/datasets/chat/train.jsonl").read_text()
    Path("lib/far_wording.py").write_text("END = '?'\n")
    assert workspace.build() == ["report"]
    sys.modules.pop("lib", None)


def test_a_module_behind_a_reward_retrains_and_its_checkpoints_are_dropped(workspace, at_step):
    Path("lib").mkdir()
    Path("lib/far.py").write_text("SIGN = 1\n")
    Path("mine.py").write_text(
        "import sys\nsys.path.append('lib')\n\ndef reward(completion_ids):\n"
        "    import far\n    return [far.SIGN * sum(ids) for ids in completion_ids]\n"
    )
    sampling = {"num_generations": 4, "max_completion_length": 3, "max_steps": 2, "save_steps": 1}
    at_step(2, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"m": model(sampling, method="grpo", rewards=["mine.py:reward"])})
    Path("lib/far.py").write_text("SIGN = -1\n")
    workspace.build()
    assert workspace.read("models/m/training.json")["resumed_from_step"] == 0
    Path("lib/far.py").write_text("SIGN = 10\n")
    assert workflow.plan().verdicts["models/m"].reason == "lib/far.py changed"
    assert "models/m" in workspace.build()


def test_gc_deletes_nothing_that_the_config_reaches(workspace):
    workspace.build(models={"m": model({"save_steps": 2}), "other": model({"save_steps": 2, "max_steps": 3})})
    checkpoint = next(Path(".snaketune/checkpoints/m").glob("*/checkpoint-2"))
    workspace.build(seed=1, models={})
    rows = next(Path(".snaketune/displaced/datasets/chat").glob("*/train.jsonl"))
    workspace.write(datasets={"chat": {"source": str(rows)}}, models={"next": model(base=str(checkpoint.resolve()))})
    assert main(["gc", "--delete"]) == 0
    assert not list(Path(".snaketune/checkpoints/other").iterdir())
    assert "models/next" in workspace.build()


HARMLESS = [
    ("datasets.chat.resources", {"mem_mb": 900}),
    ("datasets.chat.deduplicate", True),
    ("datasets.chat.source", "copy.jsonl"),
    ("datasets.chat.split.seed", 42),
    ("models.m.resources", {"gpu": 0, "runtime": 5}),
    ("models.m.method", "sft"),
    ("models.m.save_minutes", 1),
    ("models.m.train.logging_steps", 3),
    ("models.m.train.weight_decay", 0.0),
    ("models.m.train.learning_rate", "3e-3"),
    ("models.m.base", "copy"),
    ("evals.e.metrics", ["loss"]),
    ("evals.e.resources", {"gpu": 0}),
    ("user", {"anything": 1}),
]
TELLING = {
    "datasets": [("seed", 1), ("datasets.chat.split.test", 0.5), ("datasets.chat.source", "other.jsonl")],
    "tokens": [("models.m.train_on", "all"), ("models.m.template", "plain"), ("models.m.new_tokens", ["<A>"])],
    "models": [
        *(("models.m.train.max_steps", 3), ("models.m.train.seed", 7), ("models.m.train.warmup_steps", 2)),
        *(("models.m.lora", {}), ("models.m.base", "other"), ("models.m.train.max_grad_norm", 0.1)),
    ],
    "evals": [("evals.e.limit", 3), ("evals.e.metrics", ["loss", "length"]), ("evals.e.lower_is_better", ["loss"])],
}


def test_random_edits_rerun_a_stage_exactly_when_they_can_change_it(workspace):
    shutil.copyfile("chat.jsonl", "copy.jsonl")
    shutil.copytree("base", "copy")
    tiny.write_rows(Path("other.jsonl"), tiny.rows(seed=1))
    tiny.save(Path("other"), initializer_range=0.05)
    shutil.copyfile("base/config.json", "other/config.json")
    workspace.build(models={"m": model()}, evals={"e": {"data": "chat"}})
    start, draw = copy.deepcopy(workspace.config), random.Random(0)
    for _ in range(200):
        kind = draw.choice([None, *TELLING])
        edits = draw.sample(HARMLESS, draw.randint(0, 5)) + ([draw.choice(TELLING[kind])] if kind else [])
        edits = [edit for edit in edits if edits[-1][0] != "seed" or edit[0] != "datasets.chat.split.seed"]
        config = copy.deepcopy(start)
        for key, value in edits:
            holder = config
            for part in key.split(".")[:-1]:
                holder = holder[part]
            holder[key.split(".")[-1]] = value
        text = json.dumps(config)
        for name in draw.sample(["chat", "m", "e"], draw.randint(0, 3)):
            text = text.replace(f'"{name}"', f'"{name}-{draw.randrange(99)}"')
        Path("config/config.yaml").write_text(text)
        plan = workflow.plan()
        working = [
            stage.kind_name for stage in plan.stale if not plan.verdicts[stage.id].kept and stage.kind_name != "report"
        ]
        assert next((each.replace("baselines", "evals") for each in working), None) == kind, text
