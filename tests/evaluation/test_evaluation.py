import json
from pathlib import Path

import pytest
import tiny
from scripted import replied
from workspaces import model

from snaketune.data.records import Record
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.samples import shop
from snaketune.tasks.actions.proposals import next_action
from snaketune.tasks.sql.execution import sql_execution


def test_whole_labels_are_scored_and_one_baseline_serves_all_models(workspace):
    labels = {"red": "ACCEPT IT", "blue": "ACCEPT NOT"}
    rows = [{"prompt": f"{n} {word}", "completion": label} for n in range(40) for word, label in labels.items()]
    tiny.write_rows(Path("chat.jsonl"), rows)
    done = workspace.build(
        models={"good": model({"max_steps": 60}), "weak": model({"max_steps": 2})},
        evals={"e": {"data": "chat", "metrics": ["label_accuracy", "exact_match"], "limit": 12}},
    )
    good = workspace.read("evals/e/good/metrics.json")
    assert (good["label_accuracy"]["value"], good["exact_match"]["value"], good["exact_match"]["n"]) == (1, 1, 12)
    assert good["label_accuracy"]["baseline"] < 0.8
    assert sum(stage.startswith("baselines/") for stage in done) == 1


def test_rows_that_do_not_fit_are_counted_and_an_ancestors_leak_is_reported(workspace):
    tiny.write_rows(Path("held.jsonl"), [*tiny.rows()[:9], {"prompt": "red " * 600, "completion": "x"}])
    tiny.write_rows(Path("other.jsonl"), tiny.rows(8, seed=9))
    datasets = {
        name: {"source": f"{name}.jsonl", "split": {"test": int(name == "held")}} for name in ("chat", "other", "held")
    }
    models = {"a": model(), "b": model(parent="a", data="other")}
    workspace.build(datasets=datasets, models=models, evals={"e": {"data": "held", "models": ["b"]}})
    loss = workspace.read("evals/e/b/metrics.json")["loss"]
    assert (loss["n"], loss["too_long"]) == (9, 1)
    assert "its ancestor a trained on 9 of the 10" in Path("results/report.html").read_text()


def test_a_start_that_reads_other_prompts_than_its_model_is_reported(workspace):
    tiny.save(Path("base"), template="{% if enable_thinking %}red {% endif %}" + tiny.CHATML)
    reply = {"role": "assistant", "content": "yes", "reasoning_content": "blue"}
    tiny.write_rows(Path("r.jsonl"), [{"messages": [{"role": "user", "content": f"{n}"}, reply]} for n in range(9)])
    workspace.config["datasets"]["thinks"] = {"source": "r.jsonl", "split": {"test": 0}}
    models = {"m": model(data="thinks"), "set": model(data="thinks", template_options={"enable_thinking": True})}
    workspace.build(models=models, evals={"e": {"data": "chat", "metrics": ["stop_rate"], "max_new_tokens": 2}})
    warned = ["thinking on" in str(workspace.read(f"evals/e/{name}/summary.json")["warnings"]) for name in models]
    assert warned == [True, False]


def test_an_eval_with_no_test_rows_is_refused_before_training(workspace):
    workspace.config["datasets"]["chat"]["split"] = {"test": 0}
    with pytest.raises(UserError, match="no test rows"):
        workspace.build(models={"m": model()}, evals={"e": {"data": "chat"}})
    assert not Path("results/models").exists()


def test_users_text_stays_text_in_the_report(workspace):
    tiny.write_rows(
        Path("chat.jsonl"), [{"prompt": f"<script>alert({n})</script>", "completion": "<b>"} for n in range(20)]
    )
    workspace.build(models={"m": model()}, evals={"e": {"data": "chat", "metrics": ["exact_match"]}})
    page = Path("results/report.html").read_text()
    assert "&lt;script&gt;" in page
    assert "<script" not in page


def test_the_demos_test_queries_are_unseen_and_all_run(workspace):
    shop.write()
    source = {
        "source": "data/shop/questions.jsonl",
        "builder": "text2sql",
        "options": {"databases": "data/shop/database"},
    }
    workspace.build(datasets={"shop": source | {"split": {"test": 0.2, "group_by": "meaning"}}})
    train, test = (list(read_rows(Path(f"results/datasets/shop/{side}.jsonl"))) for side in ("train", "test"))
    queries = [row["messages"][-1]["content"] for row in test]
    assert not set(queries) & {row["messages"][-1]["content"] for row in train}
    assert {sql_execution(replied(query, query, row)) for row, query in zip(test, queries, strict=True)} == {1}
    assert (
        Path("data/shop/questions.jsonl").read_text()
        == (Path(__file__).parents[2] / "data/shop/questions.jsonl").read_text()
    )


def test_each_of_an_agents_turns_becomes_a_row_whose_only_reply_is_the_action():
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "find", "arguments": {"id": 1}}}]}
    said = [{"role": role, "content": "abcdef"} for role in ("user", "tool", "assistant")]
    rows = [
        record.row
        for record in next_action([Record("f:1", {"messages": [said[0], call, *said[1:]]})], max_characters=3)
    ]
    assert [[message["content"] for message in row["messages"]] for row in rows] == [
        ["abc", "find"],
        ["abc", "", "abc", "respond"],
    ]
    assert json.dumps(rows[1]).count('"weight": 0') == 1
