"""A cascade's accuracy against its cost: a small model proposes, a verifier judges, a large one takes rejections."""

from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from snaketune.config.evals import ROLES, Eval
from snaketune.errors import BadRow, UserError
from snaketune.evaluation import intervals
from snaketune.evaluation.table import ABSENT_ROW, ResultTable, is_scored, join
from snaketune.inference import likelihoods, saved_model
from snaketune.inference.torch_model import TorchModel
from snaketune.models import loading
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import write_json
from snaketune.tasks.actions.verdicts import VerdictFormat
from snaketune.terminal import count, say
from snaketune.tokens.encoding import Encoder

POINTS = 101


def evaluate(
    name: str, spec: Eval, folders: list[Path], verifier: ResolvedModel | None, options: dict[str, Any], out: Path
) -> None:
    """Ask the verifier about the proposer's answers, and write cascade.json.

    `folders` are the results of the proposer and the large model. `options` say how to ask the verifier.
    Without one, the proposer's own probabilities take the place of its.
    """
    cascade = spec.cascade
    assert cascade
    metric, field = spec.cascade_metric, "label" if spec.cascade_metric == "label_accuracy" else "reply"
    answers = [ResultTable(folder) for folder in folders]
    everyone = join(*(result.rows() for result in answers), absent=ABSENT_ROW)
    rows = [pair for pair in everyone if all(is_scored(entry, metric) for entry in pair)]
    if not rows:
        raise UserError(f"evals.{name}.cascade: no row was scored for both models. Give them one `max_length`.")
    proposals = [(e["prompt"], e["text" if field == "reply" and "tool_calls" in e else field]) for e, _ in rows]
    sure = np.array([entry.get("probability", 0) >= (cascade.verify_below or np.inf) for entry, _ in rows])
    accepting, asking = np.ones(len(rows)), np.zeros(len(rows))
    if not verifier:
        accepting = np.array([entry.get("probability", 0.0) for entry, _ in rows])
    elif not sure.all():
        accepting[~sure], asking[~sure] = _verify(
            verifier, VerdictFormat.from_options(options), list(compress(proposals, ~sure))
        )
    right = np.array([[entry["scores"][metric] for entry in pair] for pair in rows]).T
    sizes = [result.summary["parameters"] for result in answers]
    small, large = (
        np.array([[e["prompt_tokens"] + e["reply_tokens"] for e in pair] for pair in rows], float) * sizes
    ).T
    if cascade.costs:
        small, asking, large = (np.full(len(rows), cascade.costs.get(role, 0)) for role in ROLES)  # type: ignore[call-overload]
    references = [entry["reference"] for entry, _ in rows]
    found = curve(accepting, right, np.array([small, asking, large]), [entry["group"] for entry, _ in rows], sure)
    found |= {} if verifier else {"verified": 0.0}
    found |= {"commonest": max(map(references.count, set(references))) / len(rows), "n": len(rows)}
    write_json(out / "cascade.json", found | {"left_out": len(everyone) - len(rows), "accepting": accepting.tolist()})
    if unasked := int((accepting < 0).sum()):
        say(f"warning: the verifier could not read {count(unasked, 'proposal')}, which count as rejected")


def curve(
    accepting: np.ndarray, right: np.ndarray, costs: np.ndarray, groups: list[Any], sure: np.ndarray | None = None
) -> dict[str, Any]:
    """Return accuracy against cost at each threshold of the verifier, where the large model alone costs 1.

    `right` has a line for the small and the large model, and `costs` one for each role.
    The proposals that are `sure` stand at every threshold, and cost no call of the verifier.
    """
    every = np.ones(len(accepting), bool)
    sure = ~every if sure is None else sure

    def point(accepted: np.ndarray, cost: np.ndarray) -> dict[str, Any]:
        accuracy = intervals.for_share(np.where(accepted, right[0], right[1]).tolist(), groups)
        shares = {"cost": float(cost.sum() / costs[2].sum()), "accepted": float(accepted.mean())}
        return {"accuracy": accuracy.value, "low": accuracy.low, "high": accuracy.high} | shares

    def taken(threshold: float) -> np.ndarray:
        return sure | (accepting >= threshold)

    def at(threshold: float) -> dict[str, Any]:
        accepted = taken(threshold)
        wrong = accepted[right[0] == 0]
        found = point(accepted, costs[0] + costs[1] * ~sure + costs[2] * ~accepted)
        return {"threshold": threshold, **found, "false_accepts": float(wrong.mean()) if len(wrong) else None}

    # A verifier's probabilities may crowd together, so the thresholds follow them.
    between = np.quantile(accepting.clip(min=0), np.linspace(0, 1, POINTS), method="nearest").tolist()
    small, half = point(every, costs[0]), at(0.5)
    return {
        "small": small,
        "large": point(~every, costs[2]),
        "at_half": half,
        "over_mix": _over_mix(taken(0.5), right, half["cost"], small["cost"], groups).as_change(),
        "verified": float((~sure).mean()),
        "curve": [at(threshold) for threshold in sorted({0.0, 0.5, *between, float(np.nextafter(1, 2))})],
    }


def _over_mix(
    accepted: np.ndarray, right: np.ndarray, cost: float, small_cost: float, groups: list[Any]
) -> intervals.Interval:
    """The lead over the plain way to spend as much: sending a random share of the rows to the large model."""
    sent = (cost - small_cost) / (1 - small_cost) if cost < 1 else 1
    cascade, mix = np.where(accepted, right[0], right[1]), (1 - sent) * right[0] + sent * right[1]
    return intervals.for_difference((cascade - mix).tolist(), [1.0] * len(groups), groups, shares=True)


def _verify(
    verifier: ResolvedModel, form: VerdictFormat, proposals: list[tuple[Any, str]]
) -> tuple[np.ndarray, np.ndarray]:
    """The probability of accepting each proposal, -1 where it cannot be asked; and the cost of asking."""
    weights = loading.trained_weights(verifier)
    limit = verifier.spec.setting("max_length") or saved_model.context_for(weights)
    encoder = Encoder(saved_model.tokenizer_for(verifier, True, ["tools"]), limit)
    verdicts = [encoder.reply(form.row([], "-", right)["messages"], None) for right in (True, False)]
    prompts: dict[int, list[int]] = {}
    for index, (context, proposal) in enumerate(proposals):
        try:
            prompts[index], _ = encoder.prompt(form.row(context, proposal, True), max(map(len, verdicts)))
        except BadRow:
            continue
    if not prompts:
        raise UserError(f"models.{verifier.name}: can read none of the proposals. Raise its `train.max_length`.")
    model = TorchModel(weights)
    scores = likelihoods.label_log_probs(model, list(prompts.values()), verdicts)
    accepting, costs = np.full(len(proposals), -1.0), np.zeros(len(proposals))
    accepting[list(prompts)] = np.exp(scores[:, 0] - np.logaddexp(scores[:, 0], scores[:, 1]))
    parameters = model.parameters
    costs[list(prompts)] = [len(prompt) * parameters for prompt in prompts.values()]
    return accepting, costs
