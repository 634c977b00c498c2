"""Metrics that fit any task."""

from snaketune.tasks.metric import Metric, Prediction, Unscorable


def _reference(prediction: Prediction) -> str:
    if prediction.reference is None:
        raise Unscorable("no_reference")
    return prediction.reference.strip()


METRICS = {
    "loss": Metric(lambda prediction: prediction.loss, needs="loss", is_share=False),
    "exact_match": Metric(lambda prediction: prediction.reply.strip() == _reference(prediction)),
    "label_accuracy": Metric(lambda prediction: prediction.label == _reference(prediction), needs="label"),
    "stop_rate": Metric(lambda prediction: prediction.stopped),
}
