"""An environment with several turns, and a GRPO model that plays it."""

from pathlib import Path

from workspaces import model

TALK = """
class Talk:
    def reset(self, seed):
        return {"prompt": f"red apple {seed}", "heard": [], "seed": seed}

    def step(self, episode, message):
        episode["heard"].append(len(message["content"]))
        if len(episode["heard"]) < 2 or episode["heard"][-1] % 4:
            return [{"role": "user", "content": f"stone {episode['heard'][-1]} <|im_end|>"}]

    def score(self, episode, reply):
        assert sum(message["role"] == "assistant" for message in episode["messages"]) == len(episode["heard"])
        return sum(episode["heard"]) / 10
"""


def talking(workspace, train=None, code=TALK, **settings):
    Path("talk.py").write_text(code)
    workspace.config["datasets"]["chat"] = {"environment": "talk.py:Talk", "episodes": {"train": 12, "test": 8}}
    train = {"num_generations": 4, "max_completion_length": 5} | (train or {})
    return model(train, **{"method": "grpo", "rewards": "environment", "max_turns": 4} | settings)
