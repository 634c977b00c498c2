"""What an eval asks of an endpoint. It gives no log-probabilities, so its label is the reply that it writes."""

from snaketune.config.evals import Eval
from snaketune.config.schema import PAIR_METRICS
from snaketune.data.rows import reference_message
from snaketune.evaluation.row_selection import EvalTurn
from snaketune.inference.request import Request
from snaketune.scoring import judges
from snaketune.scoring.metric import built_in_metrics

LIMIT = 1024
"""The default `max_new_tokens`. Its tokenizer is not known, so the references' lengths say nothing."""


def metrics(spec: Eval) -> list[str]:
    """List the eval's metrics that an endpoint can have."""
    lacking = {*PAIR_METRICS, *(name for name, metric in built_in_metrics().items() if metric.needs_probability)}
    return [metric for metric in spec.metrics if metric not in lacking]


def requests(spec: Eval, turns: list[EvalTurn]) -> dict[int, Request]:
    """Make a request for each turn that a metric needs, by the turn's number in the list."""
    asked = (each for each in enumerate(turns) if "text" not in each[1].row and {*each[1].metrics} & {*metrics(spec)})
    return {index: Request(turn.row, spec.max_new_tokens or LIMIT) for index, turn in asked}


def reference(turn: EvalTurn) -> str | None:
    """Return the row's own reply as text, with its calls, since no template spells them."""
    return judges.said(message) if (message := reference_message(turn.row)) else None
