"""The harness's data is pinned and fetched before any scoring, and a task's code runs only if that is allowed."""

import json
import shutil
from pathlib import Path

import pytest
from workspaces import model

from snaketune import workflow
from snaketune.config import lockfile
from snaketune.errors import UserError
from snaketune.evaluation import benchmark_data

PIN = "datasets/them/quiz@main"
TASK = """
task: quiz
dataset_path: them/quiz
test_split: test
output_type: multiple_choice
doc_to_text: "{{question}}"
doc_to_choice: [stone, "yes"]
doc_to_target: right
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""
SPEC = {"benchmarks": ["quiz"], "options": {"include_path": "tasks"}}


@pytest.fixture
def quiz(workspace):
    Path("tasks").mkdir()
    Path("tasks/quiz.yaml").write_text(TASK)
    return workspace.write(evals={"e": SPEC | {"models": ["./base"]}})


def baseline():
    plan = workflow.plan()
    (stage,) = (stage for stage in plan.stages.values() if stage.kind_name == "baselines")
    return stage, plan.verdicts[stage.id].identity


def unpin():
    lock = json.loads(lockfile.RECORD.read_text())
    lockfile.RECORD.write_text(json.dumps(lock | {"hub": {}}))


def test_a_first_pin_changes_no_key_and_a_moved_one_does(quiz):
    stage, before = baseline()
    assert (stage.needs, workflow.plan().stages["benchmarks/e"].kind.local) == (("benchmarks/e",), True)
    lockfile.write("hub", PIN, "a" * 40)
    lockfile.write("benchmarks", f"quiz {PIN}", "a" * 40)
    assert baseline()[1].key == before.key
    unpin()
    assert baseline()[1].unknown == ["them/quiz"]
    lockfile.write("hub", PIN, "b" * 40)
    assert baseline()[1].key != before.key


@pytest.mark.slow
def test_scoring_needs_no_network_and_keeps_to_the_pinned_rows(quiz, hub):
    def publish(count):
        rows = "".join(json.dumps({"question": f"red {n}", "right": n % 2}) + "\n" for n in range(count))
        return hub.commit("datasets/them/quiz", {"test.jsonl": rows.encode()}, private=False)

    first = publish(6)
    quiz.snakemake("download_e", **hub.variables())
    assert (lockfile.read("hub"), Path("results/baselines").exists()) == ({PIN: first}, False)
    publish(8)
    hub.requests.clear()
    quiz.snakemake("evals", **hub.variables("another cache"))
    assert (quiz.read("evals/e/base/metrics.json")["quiz/acc"]["n"], hub.requests) == (6, [])

    shutil.rmtree(".snaketune/benchmarks")  # as in a clone, and with no stage that fetches, as under DVC
    quiz.run("snaketune", "run", "--force", baseline()[0].id, **hub.variables())
    assert quiz.read(f"{baseline()[0].id}/metrics.json")["quiz/acc"]["n"] == 6
    unpin()
    quiz.snakemake("evals", **hub.variables())
    assert quiz.read("evals/e/base/metrics.json")["quiz/acc"]["n"] == 8


@pytest.mark.slow
def test_a_task_that_runs_code_is_refused_before_training_unless_that_is_allowed(quiz, monkeypatch):
    monkeypatch.setenv("HF_ALLOW_CODE_EVAL", "0")
    Path("tasks/rows.jsonl").write_text('{"question": "red", "right": 1}\n' * 3)
    local = "json\ndataset_kwargs: {data_files: {test: tasks/rows.jsonl}, cache_dir: cache}\nunsafe_code: true"
    Path("tasks/quiz.yaml").write_text(TASK.replace("them/quiz", local))
    said = quiz.write(models={"m": model()}, evals={"e": SPEC}).snakemake(fails=True)
    assert ("confirm_run_unsafe_code: true" in said, Path("results/models").exists()) == (True, False)
    with pytest.raises(UserError, match="should be true or false"):
        quiz.build(evals={"e": SPEC | {"options": SPEC["options"] | {"confirm_run_unsafe_code": "never"}}})
    quiz.build(evals={"e": SPEC | {"options": SPEC["options"] | {"confirm_run_unsafe_code": True}}})
    assert quiz.read("evals/e/m/metrics.json")["quiz/acc"]["n"] == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "grader", ["minerva_math.utils", "putnam_axiom.utils", "leaderboard.math.utils", "score.math.utils_math"]
)
def test_a_task_whose_grader_needs_another_antlr_than_dvc_is_refused_with_the_cause(quiz, grader):
    from lm_eval.tasks import TaskManager

    Path("tasks/rows.jsonl").write_text('{"question": "red", "right": 1}\n')
    local = "json\ndataset_kwargs: {data_files: {test: tasks/rows.jsonl}, cache_dir: cache}"
    graded = f"process_results: !function lm_eval.tasks.{grader}.process_results\n"
    Path("tasks/quiz.yaml").write_text(TASK.replace("them/quiz", local) + graded)
    with pytest.raises(UserError, match="'quiz' cannot run .* DVC needs 4.9.* `math_answer`"):
        benchmark_data._load("e", TaskManager(include_path="tasks", include_defaults=False), "quiz", False)
