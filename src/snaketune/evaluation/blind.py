"""The blind score: the same model on the same rows, each with another row's image. It shows whether pixels are used."""

from snaketune.data import splits
from snaketune.data.images import content
from snaketune.evaluation.inputs import Evaluation
from snaketune.evaluation.row_selection import EvalTurn
from snaketune.scoring.metric import needs_of

FIELD = "blind"


def shuffled(given: Evaluation, asked: list[EvalTurn]) -> dict[int, EvalTurn]:
    """Return the turns that have images, by their numbers, with those exchanged. No image keeps its place."""
    distinct = {name for turn in asked for name in content.images_of(turn.row)}
    if len(distinct) < 2 or given.alone or given.is_for_choice or given.client or not (metrics := metrics_of(given)):
        return {}
    ring = sorted(distinct, key=lambda name: splits.digest([given.seed, name]))
    other = dict(zip(ring, [*ring[1:], ring[0]], strict=True))
    return {
        number: turn._replace(
            row=content.with_images(turn.row, other.__getitem__), conversation=-1 - turn.conversation, metrics=own
        )
        for number, turn in enumerate(asked)
        if content.images_of(turn.row) and (own := [metric for metric in turn.metrics if metric in metrics])
    }


def metrics_of(given: Evaluation) -> list[str]:
    """A margin is measured from the start's, which is for the true image."""
    return [metric for metric in given.spec.metrics if needs_of(metric) != "margin"]
