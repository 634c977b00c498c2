"""DPO, KTO and reward models: they learn, chain, resume and reload."""

import json
import math
import random
from pathlib import Path

import pytest
import tiny
import torch
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from weights import distance
from workspaces import crash, model

from snaketune.cli import main
from snaketune.data.records import Record
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.tasks.oasst import oasst_pairs

QLORA = {"lora": {"r": 4}, "quantize": "nf4"}
SAVES_SCORE = {"lora": {"r": 4, "modules_to_save": ["score"]}}


@pytest.fixture
def workspace(workspace):
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(80))
    workspace.config["datasets"]["pairs"] = {"source": "pairs.jsonl", "split": {"test": 0.25}}
    return workspace


def preferring(method, train=None, **settings):
    return model(train, method=method, data="pairs", **settings)


@pytest.mark.parametrize("settings", [{}, pytest.param(QLORA, marks=pytest.mark.slow)], ids=["full", "qlora"])
def test_each_method_learns_a_planted_preference(workspace, settings):
    models = {
        method: preferring(method, {"max_steps": 24, "bf16": True}, **settings) for method in ("dpo", "kto", "reward")
    }
    workspace.build(models=models, evals={"e": {"data": "pairs", "metrics": ["preference_accuracy"]}})
    for name in models:
        accuracy = workspace.read(f"evals/e/{name}/metrics.json")["preference_accuracy"]
        assert accuracy["baseline"] == 0.5 < 0.8 < accuracy["value"], name
        assert workspace.read(f"models/{name}/training.json")["shared_prefixes"]


def test_a_childs_preference_is_measured_from_its_parent_though_that_is_scored_too(workspace):
    models = {"a": preferring("dpo", {"max_steps": 12}), "b": preferring("dpo", parent="a")}
    workspace.build(models=models, evals={"e": {"data": "pairs", "metrics": ["preference_accuracy"]}})
    a, b = (workspace.read(f"evals/e/{name}/metrics.json")["preference_accuracy"] for name in models)
    assert a["value"] > b["baseline"] == 0.5


def test_a_child_continues_its_parents_adapter_and_the_parent_is_its_reference(workspace):
    still = {"learning_rate": 1e-7}
    workspace.build(
        models={
            "sft": model({"max_steps": 12}, lora={"r": 4}),
            "dpo": preferring("dpo", still, parent="sft"),
            "grpo": model(
                still | {"beta": 1, "num_generations": 4, "max_completion_length": 8, "loss_type": "grpo"},
                method="grpo",
                parent="dpo",
                rewards=["word_count"],
            ),
        }
    )
    assert workspace.read("models/dpo/training.json")["loss"] == pytest.approx([math.log(2)] * 4, abs=1e-4)
    assert workspace.read("models/grpo/training.json")["loss"] == pytest.approx([0] * 4, abs=1e-4)
    assert 0 < distance(workspace, "sft", "dpo") < 1e-5
    assert 0 < distance(workspace, "dpo", "grpo") < 1e-5
    assert not [path for path in Path("results/models").glob("*/*") if path.is_dir()]


@pytest.mark.parametrize(
    ("method", "settings"), [("dpo", {}), ("kto", QLORA), pytest.param("reward", SAVES_SCORE, marks=pytest.mark.slow)]
)
def test_after_a_resume_the_reference_is_still_the_start(workspace, at_step, monkeypatch, method, settings):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    train = {"max_steps": 6, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 3, "bf16": method == "reward"}
    spec = preferring(method, train, **settings)
    workspace.build(models={"whole": spec})
    at_step(5, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"whole": spec, "broken": spec})
    for scores in Path(".snaketune/work").rglob("reference.npz"):
        scores.unlink()
    workspace.build()
    whole, broken = (workspace.read(f"models/{name}/training.json") for name in ("whole", "broken"))
    assert (broken["resumed_from_step"], broken["test_loss"]) == (4, whole["test_loss"])
    assert whole["test_loss"][0]["loss"] != whole["test_loss"][1]["loss"]
    assert workspace.weights("whole") == workspace.weights("broken")


@pytest.mark.parametrize("settings", [{}, {"lora": {"r": 4}}], ids=["full", "lora"])
def test_a_reward_model_reloads_to_the_same_scores_with_plain_libraries(workspace, settings):
    workspace.build(
        models={"sft": model(**settings), "judge": preferring("reward", parent="sft")},
        evals={"e": {"data": "pairs", "models": ["judge"]}},
        releases={"r": {"model": "judge"}},
    )
    margins = [row["margin"] for row in read_rows(Path("results/evals/e/judge/predictions.jsonl"))]
    own = AutoPeftModelForSequenceClassification if settings else AutoModelForSequenceClassification
    for kind, folder in ((own, "results/models/judge"), (AutoModelForSequenceClassification, "results/releases/r")):
        judge, tokenizer = kind.from_pretrained(folder, num_labels=1), AutoTokenizer.from_pretrained(folder)
        scores = torch.tensor(
            [
                [
                    judge(**tokenizer.apply_chat_template(row["prompt"] + row[side], return_tensors="pt")).logits.item()
                    for side in ("chosen", "rejected")
                ]
                for row in read_rows(Path("results/datasets/pairs/test.jsonl"))
            ]
        )
        assert (scores[:, 0] - scores[:, 1]).tolist() == pytest.approx(margins, abs=1e-4)


def test_check_and_show_know_every_method(workspace, capsys):
    models = {method: preferring(method) for method in ("dpo", "kto", "reward")}
    workspace.write(
        models=models
        | {"grpo": preferring("grpo", {"num_generations": 4, "max_completion_length": 8}, rewards=["reward"])}
    )
    assert main(["check"]) == 0
    assert "4 steps of 2 prompts with 4 replies each" in capsys.readouterr().out
    for name, words in {"dpo": "⟦Repeat", "kto": "labelled bad", "reward": "rejected", "grpo": "0 trained"}.items():
        assert main(["show", name]) == 0
        assert words in capsys.readouterr().out


def test_rows_of_the_wrong_shape_are_refused_before_training(workspace):
    with pytest.raises(UserError, match="dpo cannot use 'chat', which has conversations"):
        workspace.build(models={"m": model(method="dpo")})


def pairs_of(rows, **options):
    records = (Record(f"f:{number}", row) for number, row in enumerate(rows))
    return [record.row for record in oasst_pairs(records, **options) if not record.fault]


def test_a_pair_is_the_best_and_worst_usable_reply_in_any_order_and_layout():
    flaws = [
        {"rank": 0, "deleted": True},
        {"rank": 1},
        {"rank": 2},
        {"rank": 10},
        {"rank": 11, "review_result": False},
        {},
    ]
    trees = [
        {
            "message_id": lang,
            "text": "Why?",
            "lang": lang,
            "replies": [{"message_id": f"{lang}{n}", "text": f"reply {n}"} | flaw for n, flaw in enumerate(flaws)],
        }
        for lang in ("en", "fi")
    ]
    flat = [reply | {"parent_id": tree["message_id"]} for tree in trees for reply in tree["replies"]]
    flat += [tree | {"replies": None} for tree in trees]
    expected = pairs_of([{"prompt": tree} for tree in trees])
    assert [(pair["chosen"], pair["rejected"]) for pair in expected] == [("reply 1", "reply 3")] * 2
    for seed in range(10):
        assert pairs_of(random.Random(seed).sample(flat, len(flat))) == expected
    assert (pairs_of(flat, language="FI"), pairs_of(flat, limit=1)) == (expected[1:], expected[:1])


def test_real_openassistant_files_give_pairs_and_every_message_is_counted(workspace, public_data):
    messages = list(map(json.loads, (public_data / "oasst1/messages.jsonl").open()))
    tiny.write_rows(Path("shuffled.jsonl"), random.Random(0).sample(messages, len(messages)))
    sources = {"flat": public_data / "oasst1/messages.jsonl", "trees": public_data / "oasst1/trees.jsonl"}
    how = {"builder": "oasst_pairs", "split": {"test": 0}, "deduplicate": False}
    workspace.build(datasets={n: {"source": str(s)} | how for n, s in (sources | {"mixed": "shuffled.jsonl"}).items()})
    flat, mixed = (list(read_rows(Path(f"results/datasets/{name}/train.jsonl"))) for name in ("flat", "mixed"))
    assert flat == mixed
    assert workspace.read("datasets/flat/summary.json")["left_out_by_builder"] + 3 * len(flat) == len(messages)
    assert workspace.read("datasets/trees/summary.json")["train"] > 10
    for pair in flat:
        replies = [m for m in messages if m.get("parent_id") == pair["message_tree_id"] and m.get("rank") is not None]
        ranks = {m["text"]: m["rank"] for m in replies if not m.get("deleted") and m.get("review_result") is not False}
        found = [ranks[pair[side][0]["content"]] for side in ("chosen", "rejected")]
        assert found == [min(ranks.values()), max(ranks.values())]
