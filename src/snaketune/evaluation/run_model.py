"""Runs a model on an eval's rows, here or behind its endpoint."""

from functools import partial
from pathlib import Path

from snaketune.data.rows import has_turns, placed_rows
from snaketune.evaluation import encoded_rows, endpoints, labels, predict, row_selection, trivial
from snaketune.evaluation.inputs import Evaluation
from snaketune.inference import client_for, decision
from snaketune.inference.local import LocalClient
from snaketune.inference.saved_model import cached_client
from snaketune.rollouts.player import Player
from snaketune.rollouts.trajectory import Trajectory
from snaketune.system.files import read_json
from snaketune.terminal import count, say


def local(
    given: Evaluation, asked: list[row_selection.EvalTurn], out: Path
) -> tuple[list[encoded_rows.Case], trivial.Encode, int]:
    """Run a local model. Return the cases, filled in; how it would spell a reply; and its size."""
    spec, is_reward_model = given.spec, given.model.is_reward_model
    may_skip = bool(given.dataset and given.dataset.skip_bad_rows)
    features = read_json(given.rows / "summary.json")["features"][spec.split]
    client: LocalClient = (given.client or cached_client)(given.model, not given.is_of_start, features)
    if given.is_of_start:  # a trained model decides as it ships
        client.decision = decision.of_datasets([given.rows, *given.labels])
    encoder, parameters = client.encoder, 0
    sent = [turn._replace(row=given.as_sent(turn.row)) for turn in asked]
    prepared = encoded_rows.encode_turns(sent, encoder, may_skip, is_reward_model, out)
    # A reward model's start has no score layer yet, and so prefers neither reply.
    if (sample := encoded_rows.sample(prepared)) and is_reward_model == client.model.is_reward_model:
        noun = "turn" if any(turn.number for turn in asked) else "row"
        say(f"scoring {count(len(asked), noun)} on {client.model.device}")
        client.model.load(sample)
        parameters, every = client.model.parameters, placed_rows(given.rows, spec.split)
        choices = partial(labels.candidates, every, given.labels, spec, encoder, may_skip)
        predict.measure(client, prepared, choices)
        if waiting := predict.to_answer(prepared, bool(client.decision)):
            with Player(f"evals.{given.name}", spec) as player:
                predict.replies(client, player, waiting, spec.max_new_tokens)
        if spec.records_probabilities and spec.cascade_metric == "exact_match":
            predict.probabilities(client.model, prepared)
    for case, turn in zip(prepared, asked, strict=True):
        case.trajectory.row, case.turn = turn.row, turn
    return (
        prepared,
        lambda text: [*encoder.tokenizer.encode(text, add_special_tokens=False), encoder.stop_id],
        parameters,
    )


def endpoint(
    given: Evaluation, asked: list[row_selection.EvalTurn]
) -> tuple[list[encoded_rows.Case], trivial.Encode, int]:
    """Ask an endpoint, and return what `local` does."""
    prepared = [
        encoded_rows.Case(Trajectory(turn.row, endpoints.reference(turn), turn.place), turn=turn) for turn in asked
    ]
    waiting = [prepared[index] for index in endpoints.requests(given.spec, asked)]
    with Player(f"evals.{given.name}", given.spec) as player:
        predict.replies(client_for(given.model), player, waiting, given.spec.max_new_tokens or endpoints.LIMIT)
    for made in (case.trajectory for case in waiting if not has_turns(case.trajectory.row)):
        made.likelihoods.label = made.answer
    for made in [case.trajectory for case in waiting if case.left_out][:1]:
        say(f"warning: {made.place}: the server rejects it: {made.completion.detail}")
    return prepared, lambda _: [], 0
