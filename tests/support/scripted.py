"""Plays a dataset's episodes with replies that are written down, through the real processes of its environment."""

from pathlib import Path

from snaketune.config.playing import Playing
from snaketune.data.messages import Completion
from snaketune.data.rows import placed_rows
from snaketune.inference.client import ChatSession
from snaketune.rollouts.player import Player, Rollout
from snaketune.scoring.metric import Prediction
from snaketune.scoring.scorer import Scorer


def call(name, /, **arguments):
    return [{"type": "function", "function": {"name": name, "arguments": arguments}}]


def play(workspace, dataset, policy, samples=1, **settings):
    """`policy` is a list of replies, each text or calls, or a function from the messages to one."""
    workspace.make("datasets/chat", datasets={"chat": dataset})

    def answer(request):
        messages = request.row["prompt"]
        said = policy(messages) if callable(policy) else policy[sum(m["role"] == "assistant" for m in messages)]
        text, calls = (said, []) if isinstance(said, str) else ("", said)
        return Completion(text, "", calls, text, True, [1])

    rows = placed_rows(Path("results/datasets/chat"), "train")
    rollouts = [Rollout(place, row, sample) for place, row in rows for sample in range(samples)]
    with Player("evals.e", Playing(**settings)) as player:
        player.with_session(ChatSession(lambda requests: list(map(answer, requests))), rollouts, 9)
    return rollouts


def answers(rollout):
    return [message["content"] for message in rollout.played.transcript if message["role"] != "assistant"]


def scores(rollouts, name="environment"):
    with Scorer(name, {}, 30) as scorer:
        return scorer.score([each.fill(Prediction(each.row, place=each.place)) for each in rollouts])
