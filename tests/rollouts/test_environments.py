from pathlib import Path

from workspaces import model

from snaketune.data.rows import read_rows

GAME = """
class Game:
    def __init__(self, word):
        self.word = word

    def reset(self, seed):
        return {"prompt": f"{self.word} {seed}", "secret": seed % 3}

    def score(self, episode, reply):
        return len(reply) + episode["secret"]
"""


def test_a_users_environment_gives_rows_a_reward_and_a_metric(workspace):
    Path("game.py").write_text(GAME)
    episodes = {"environment": "game.py:Game", "options": {"word": "red"}, "episodes": {"train": 8, "test": 4}}
    train = {"num_generations": 4, "max_completion_length": 6}
    workspace.build(
        datasets={"chat": episodes},
        models={"m": model(train, method="grpo", rewards=["environment"])},
        evals={"e": {"data": "chat", "metrics": ["environment"], "max_new_tokens": 4}},
    )
    assert [row["seed"] for row in read_rows(Path("results/datasets/chat/train.jsonl"))] == list(range(42, 50))
    rows = list(read_rows(Path("results/evals/e/m/predictions.jsonl")))
    assert [row["scores"]["environment"] - len(row["reply"].strip()) for row in rows] == [2, 0, 1, 2]
    Path("game.py").write_text(GAME.replace("len(reply)", "-len(reply)"))
    assert "models/m" in workspace.build()
