"""Metrics that fit any task."""

from snaketune.tasks.metric import Metric, Prediction, Unscorable


def _answer(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


def _reference(prediction: Prediction) -> str:
    if prediction.reference is None:
        raise Unscorable("no_reference")
    return _answer(prediction.reference)


METRICS = {
    "loss": Metric(lambda prediction: prediction.loss, needs="loss", is_share=False),
    "exact_match": Metric(lambda prediction: _answer(prediction.reply) == _reference(prediction)),
    "label_accuracy": Metric(
        lambda prediction: _answer(prediction.label or "") == _reference(prediction), needs="label"
    ),
    "stop_rate": Metric(lambda prediction: prediction.stopped),
}
