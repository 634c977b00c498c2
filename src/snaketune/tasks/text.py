"""Metrics that fit any task. Those that read a reply can be rewards too."""

import math

from snaketune.data.rows import reference_reply
from snaketune.errors import Unscorable, UserError
from snaketune.rollouts.trajectory import Trajectory, without_reasoning
from snaketune.scoring.metric import Metric
from snaketune.tasks import tool_calls


def reference_text(trajectory: Trajectory) -> str:
    """Return the row's own reply without its reasoning. A row that has none cannot be scored."""
    if trajectory.reference is None:
        raise Unscorable("no_reference")
    return without_reasoning(trajectory.reference)


def exact_match(trajectory: Trajectory) -> bool:
    """Return whether the reply has the reference's content, and its calls in the same order."""
    reference = reference_text(trajectory)
    if not tool_calls.reference_calls(trajectory):
        return trajectory.answer == reference and not trajectory.completion.tool_calls
    said = without_reasoning(reference_reply(trajectory.row) or "")
    copied = reference != said and tool_calls.is_verbatim(trajectory)
    return copied or (trajectory.answer == said and tool_calls.has_the_same_calls(trajectory))


def length(trajectory: Trajectory, target: float = 64) -> float:
    """Give 1 to a reply of `target` tokens, and a half to one of twice or half as many."""
    if type(target) not in (int, float) or not 0 < target < math.inf:
        raise UserError(f"options.target: should be a number of tokens above 0, not {target!r}.")
    return min(len(trajectory.completion.ids), target) / max(len(trajectory.completion.ids), target)


def _sign(margin: float | None) -> float:
    """A tie is half right."""
    if margin is None:
        raise Unscorable("no_pair")
    return 0.5 if margin == 0 else float(margin > 0)


def preference_accuracy(trajectory: Trajectory) -> float:
    """Return whether training moved the model towards the chosen reply: the sign of DPO's and KTO's implicit reward."""
    margin, before = trajectory.likelihoods.margin, trajectory.likelihoods.margin_before
    return _sign(None if margin is None else margin - (before or 0))


METRICS = {
    "loss": Metric(lambda trajectory: trajectory.likelihoods.loss, needs="loss", is_share=False, lower_is_better=True),
    "exact_match": Metric(exact_match),
    "stop_rate": Metric(lambda trajectory: trajectory.completion.stopped, trivially_met=True, reward_version=2),
    "length": Metric(length, trivially_met=True, reward_version=2),
    "word_count": Metric(
        lambda trajectory: len(trajectory.reply.split()), is_share=False, trivially_met=True, reward_version=2
    ),
    "preference_accuracy": Metric(preference_accuracy, needs="margin"),
    "prefers_chosen": Metric(
        lambda made: _sign(made.likelihoods.margin if "chosen" in made.row else None), needs="margin"
    ),
}
