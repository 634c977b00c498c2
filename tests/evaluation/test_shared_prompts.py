"""Each turn's line of predictions.jsonl holds only what is new in its prompt."""

import random
from pathlib import Path

import pytest
import tiny

from snaketune.data.rows import read_rows
from snaketune.evaluation import diff, shared_prompts
from snaketune.evaluation.table import ResultTable


@pytest.mark.unit
def test_whole_prompts_come_back_from_any_lines():
    draw = random.Random(0)
    for _ in range(200):
        prompts = ([{"content": draw.choice("ab")} for _ in range(draw.randint(1, 5))] for _ in range(6))
        entries = [{"prompt": prompt, "turn": draw.randrange(4)} for prompt in prompts]
        stored = list(shared_prompts.shortened(entries))
        assert list(shared_prompts.whole(stored)) == entries == list(shared_prompts.whole(entries))
        assert [each["prompt"][-1] for each in stored] == [each["prompt"][-1] for each in entries]


def test_predictions_grow_with_the_turns_and_not_with_their_square(workspace, server):
    said = [{"role": role, "content": f"{role} {n}"} for n in range(20) for role in ("user", "assistant")]
    tiny.write_rows(Path("chat.jsonl"), [{"messages": said}])
    workspace.build(
        datasets={"chat": {"source": "chat.jsonl", "split": {"test": 1}}},
        models={"api": server.model()},
        evals={"e": {"data": "chat", "metrics": "exact_match", "turns": "all"}},
    )
    lines = list(read_rows((folder := Path("results/evals/e/api")) / "predictions.jsonl"))
    assert sum(len(line["prompt"]) for line in lines) < 2 * len(said)
    assert [len(line["prompt"]) for line in shared_prompts.whole(lines)] == list(range(1, 40, 2))
    asked = [each.asked for each in diff.row_diffs(ResultTable(folder), ResultTable(folder), ["exact_match"])]
    assert asked == [message["content"] for message in said[::2]]
