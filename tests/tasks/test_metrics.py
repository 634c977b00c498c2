"""What each metric makes of a reply, and how two models are compared."""

import json
from pathlib import Path

import pytest
import tiny
from scripted import replied
from workspaces import model

from snaketune.data.rows import read_rows
from snaketune.errors import Unscorable, UserError
from snaketune.scoring.metric import built_in_metrics

CALL = {"name": "find", "arguments": {"id": 1, "tags": ["a"]}}
LOCAL_TASK = """
task: last_word
dataset_path: json
dataset_kwargs: {data_files: {test: tasks/rows.jsonl}, cache_dir: cache}
test_split: test
output_type: multiple_choice
doc_to_text: "<|im_start|>user\\n{{question}}<|im_end|>\\n<|im_start|>assistant\\n"
target_delimiter: ""
doc_to_choice: [stone, "yes"]
doc_to_target: right
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


def score(metric, reply, reference=None, row=None, **options):
    return built_in_metrics()[metric].score(replied(reply, reference, row or {}), **options)


def test_gold_sql_scores_one_on_every_spider_dev_query(public_data):
    databases, scores = str(public_data / "spider/database"), []
    for row in read_rows(public_data / "spider/dev.jsonl"):
        scores.append(score("sql_execution", f"```sql\n{row['query']}\n```", row["query"], row, databases=databases))
    assert set(scores) == {1}


@pytest.mark.parametrize(
    ("reply", "right"), [('{"a": 1}', True), ("[1]", True), ('{"a": NaN}', False), ('{"a": 1} ok', False), ("4", False)]
)
def test_valid_json_is_one_whole_object_or_array(reply, right):
    assert score("valid_json", reply) == right


@pytest.mark.parametrize(
    ("calls", "options", "right"),
    [
        ([{"arguments": {"tags": ["a"], "id": 1.0}, "name": "find"}], {}, True),
        ([CALL | {"arguments": {"id": "1", "tags": ["a"]}}], {}, False),
        ([CALL | {"arguments": {}}], {"arguments": False}, True),
        ([CALL, CALL], {}, False),
        ([], {}, False),
    ],
)
def test_tool_calls_match_by_name_and_arguments(calls, options, right):
    row = {"messages": [{"role": "assistant", "content": "", "tool_calls": [{"function": CALL}]}]}
    reply = "".join(f"<tool_call>{json.dumps(call)}</tool_call>" for call in calls)
    assert score("tool_call_match", reply, json.dumps(CALL), row, **options) == right


@pytest.mark.parametrize("metric", ["tool_call_match", "tool_name", "exact_match"])
def test_as_a_reward_the_words_beside_a_call_do_not_pass_for_the_call(metric):
    row = {"messages": [{"role": "assistant", "content": "Let me check.", "tool_calls": [{"function": CALL}]}]}
    assert not score(metric, "Let me check.", "Let me check.", row)


def test_a_row_with_no_reference_is_counted_apart():
    with pytest.raises(Unscorable, match="no_reference"):
        score("math_answer", "4")


def test_a_model_that_is_not_trained_here_is_scored_by_a_users_metric(workspace):
    Path("mine.py").write_text("def size(reference, factor, **_):\n    return [factor * len(r) for r in reference]\n")
    spec = {"data": "chat", "models": ["./base"], "metrics": ["loss", "mine.py:size"], "options": {"factor": 2}}
    workspace.build(evals={"e": spec | {"max_new_tokens": 2, "limit": 5}})
    rows = list(read_rows(Path("results/evals/e/base/predictions.jsonl")))
    size = workspace.read("evals/e/base/metrics.json")["mine.py:size"]
    assert (size["n"], size["value"]) == (5, pytest.approx(2 * sum(len(row["reference"]) for row in rows) / 5))
    assert not Path("results/models").exists()


@pytest.mark.slow
def test_a_local_task_of_the_harness_is_run_paired_and_gated(workspace):
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": f"red {n}", "completion": "yes"} for n in range(30)])
    tiny.write_rows(Path("tasks/rows.jsonl"), [{"question": f"red {n}", "right": 1} for n in range(30, 60)])
    Path("tasks/last_word.yaml").write_text(LOCAL_TASK)
    spec = {"benchmarks": ["last_word"], "options": {"include_path": "tasks"}, "limit": 20}
    workspace.build(
        models={"m": model({"max_steps": 12}, lora={})},
        evals={"e": spec},
        releases={"r": {"model": "m", "require": [{"eval": "e", "metric": "last_word/acc", "min": 0.9}]}},
    )
    found = workspace.read("evals/e/m/metrics.json")["last_word/acc"]
    assert (found["value"], found["n"]) == (1, 20)
    assert workspace.read("evals/e/m/summary.json")["changes"]["last_word/acc"]["value"] == 1 - found["baseline"]
    assert "last_word/acc" in Path("results/releases/r/README.md").read_text()
    with pytest.raises(UserError, match="Did you mean 'last_word'"):
        workspace.build(evals={"e": spec | {"benchmarks": ["last_wort"]}})
