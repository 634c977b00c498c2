"""Replies that are written down: played through the real processes of a dataset's environment, and scored."""

from pathlib import Path

from snaketune.config.playing import Playing
from snaketune.data.messages import Completion
from snaketune.data.rows import placed_rows
from snaketune.inference.client import ChatSession
from snaketune.rollouts.player import Player
from snaketune.rollouts.trajectory import Likelihoods, Trajectory
from snaketune.scoring.metric import ScoreSpec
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
    rollouts = [Trajectory(row, None, place, sample) for place, row in rows for sample in range(samples)]
    with Player("evals.e", Playing(**settings)) as player:
        player.with_session(ChatSession(lambda requests: list(map(answer, requests))), rollouts, 9)
    return rollouts


def answers(rollout):
    return [message["content"] for message in rollout.transcript if message["role"] != "assistant"]


def replied(reply, reference=None, row=None, place="", **others):
    """A trajectory of one reply. `others` are further fields of its `Completion`."""
    return Trajectory({"prompt": []} if row is None else row, reference, place).with_reply(Completion(reply, **others))


def labelled(label, reference, probability=None):
    """A trajectory of a label that was chosen."""
    return Trajectory({"prompt": []}, reference, likelihoods=Likelihoods(label=label, probability=probability))


def replies(*texts):
    return [replied(text, place=f"rows:{number}") for number, text in enumerate(texts, 1)]


def scores(trajectories, name="environment", timeout=30, **settings):
    with Scorer([ScoreSpec(name, {}, timeout, **settings)], {}) as scorer:
        return scorer.column(name, trajectories).scores
