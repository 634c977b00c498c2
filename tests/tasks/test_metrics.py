"""What each metric makes of a reply, and how two models are compared."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import tiny
from scripted import replied
from workspaces import model

from snaketune.data.rows import read_rows
from snaketune.errors import Unscorable, UserError
from snaketune.evaluation import figures, intervals
from snaketune.scoring.metric import Metric, built_in_metrics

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


@pytest.mark.parametrize("size", [1, 8])
def test_paired_intervals_cover_the_true_difference_95_times_in_100(size):
    draw, covered = np.random.default_rng(1), np.zeros(2)
    for _ in range(1000):
        hardness, gain = (draw.random(200 // size).repeat(size) for _ in range(2))
        luck, tokens = draw.random(200), draw.integers(1, 30, 200).tolist()
        sides = [
            [
                {"scores": {"right": float(right), "loss": loss}, "group": row // size, "tokens": tokens[row]}
                for row, (right, loss) in enumerate(zip(rights, losses, strict=True))
            ]
            for rights, losses in (
                (luck < 0.6 * hardness + 0.3 * gain, 3 * hardness + gain + draw.random(200)),
                (luck < 0.6 * hardness, 3 * hardness + draw.random(200)),
            )
        ]
        found = [(figures.difference(*sides, metric), truth) for metric, truth in (("right", 0.15), ("loss", 0.5))]
        covered += [each["low"] <= truth <= each["high"] for each, truth in found]
    assert all(0.93 <= rate <= 0.97 for rate in covered / 1000), covered / 1000


def test_pairing_finds_a_small_steady_gain_and_calls_a_shuffle_noise():
    draw = random.Random(0)
    losses = [draw.uniform(1, 5) for _ in range(50)]
    first, steady, shuffled = (
        [{"scores": {"loss": loss}, "group": row, "tokens": 1} for row, loss in enumerate(column)]
        for column in (losses, [x - draw.uniform(0, 0.1) for x in losses], [x - 0.05 for x in draw.sample(losses, 50)])
    )
    assert [figures.difference(other, first, "loss")["noise"] for other in (steady, shuffled)] == [False, True]


def scored(metric, scores):
    return figures.summarize("e", [{"scores": {metric: each}, "group": row} for row, each in enumerate(scores)], metric)


def test_a_metric_says_whether_it_is_a_share_and_otherwise_its_scores_do(monkeypatch):
    monkeypatch.setitem(built_in_metrics(), "calls", Metric(len, is_share=False))
    highs = [scored(metric, [1, 1, 1, 0])["high"] for metric in ("exact_match", "mine.py:f", "calls")]
    assert highs == pytest.approx([0.9544, 0.9544, 2.1666], abs=1e-3)
    assert scored("length", [0.9, 1, 0.7])["high"] == 1 < scored("mine.py:f", [0.9, 1, 0.7])["high"]


def test_students_t_is_that_of_the_tables():
    assert [intervals.student(n) for n in (1, 5, 30)] == pytest.approx([12.706205, 2.570582, 2.042272], abs=1e-6)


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
