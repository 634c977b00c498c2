"""Metrics that fit any task. Those that read a reply can be rewards too."""

import json
import math
from collections.abc import Sequence

from snaketune.data.rows import reference_reply
from snaketune.errors import UserError
from snaketune.scoring.metric import Metric, Prediction, Unscorable, without_reasoning
from snaketune.tasks import tool_calls


def _reference(prediction: Prediction) -> str:
    if prediction.reference is None:
        raise Unscorable("no_reference")
    return without_reasoning(prediction.reference)


def exact_match(prediction: Prediction) -> bool:
    """The same content, and the same calls in the same order."""
    reference = _reference(prediction)
    if not tool_calls.reference_calls(prediction):
        return prediction.answer == reference and not prediction.tool_calls
    said = without_reasoning(reference_reply(prediction.row) or "")
    copied = reference != said and tool_calls.is_verbatim(prediction)
    return copied or (prediction.answer == said and tool_calls.has_the_same_calls(prediction))


def valid_json(prediction: Prediction, keys: Sequence[str] = ()) -> bool:
    """The whole reply is one object or array. With `keys`, an object that has them."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(without_reasoning(prediction.said), parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    wanted = {keys} if isinstance(keys, str) else set(keys)
    return isinstance(value, dict) and wanted <= value.keys() if wanted else isinstance(value, dict | list)


def length(prediction: Prediction, target: float = 64) -> float:
    """1 for a reply of `target` tokens, and a half for one of twice or half as many."""
    if type(target) not in (int, float) or not 0 < target < math.inf:
        raise UserError(f"options.target: should be a number of tokens above 0, not {target!r}.")
    return min(len(prediction.ids), target) / max(len(prediction.ids), target)


def _sign(margin: float | None) -> float:
    """A tie is half right."""
    if margin is None:
        raise Unscorable("no_pair")
    return 0.5 if margin == 0 else float(margin > 0)


def preference_accuracy(prediction: Prediction) -> float:
    """Whether training moved the model towards the chosen reply: the sign of DPO's and KTO's implicit reward."""
    return _sign(None if prediction.margin is None else prediction.margin - (prediction.margin_before or 0))


METRICS = {
    "loss": Metric(lambda prediction: prediction.loss, needs="loss", is_share=False, lower_is_better=True),
    "exact_match": Metric(exact_match),
    "label_accuracy": Metric(lambda made: without_reasoning(made.label or "") == _reference(made), needs="label"),
    "stop_rate": Metric(lambda prediction: prediction.stopped, trivially_met=True, reward_version=2),
    "valid_json": Metric(valid_json, trivially_met=True, reward_version=2),
    "json_format": Metric(valid_json, trivially_met=True, reward_version=2),
    "length": Metric(length, trivially_met=True, reward_version=2),
    "word_count": Metric(
        lambda prediction: len(prediction.reply.split()), is_share=False, trivially_met=True, reward_version=2
    ),
    "preference_accuracy": Metric(preference_accuracy, needs="margin"),
    "prefers_chosen": Metric(lambda made: _sign(made.margin if "chosen" in made.row else None), needs="margin"),
}
