"""The harness's tasks load their data through us, and say what they need in order to grade."""

import datasets
import pytest

from snaketune.upstream import lm_eval

TASK = """
task: quiz
dataset_path: rows-of-this-test
test_split: test
output_type: generate_until
doc_to_text: question
doc_to_target: right
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""
MATHS = "process_results: !function lm_eval.tasks.score.math.utils_math.process_results"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "expected"), [("", (False, False)), ("unsafe_code: true", (True, False)), (MATHS, (False, True))]
)
def test_a_task_reads_our_rows_and_says_what_it_needs(tmp_path, monkeypatch, line, expected):
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "quiz.yaml").write_text(TASK + line)
    own, rows = datasets.load_dataset, datasets.Dataset.from_list([{"question": "red", "right": "yes"}])
    with lm_eval.loading_data_with(lambda *_, **__: datasets.DatasetDict(test=rows)):
        task = TaskManager(include_path=str(tmp_path), include_defaults=False).load(["quiz"])["tasks"]["quiz"]
    assert (list(task.eval_docs), datasets.load_dataset) == (list(rows), own)
    assert (lm_eval.runs_code(task), lm_eval.grades_with_antlr(task)) == expected
