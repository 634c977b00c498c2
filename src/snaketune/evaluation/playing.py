"""The cases that are episodes with turns: played by the model, and by each way of answering that needs none."""

from dataclasses import replace
from functools import partial

from snaketune.config.playing import Playing
from snaketune.data.messages import Completion
from snaketune.data.rows import has_turns
from snaketune.evaluation import trivial
from snaketune.evaluation.cases import Case
from snaketune.inference.client import ChatSession, ModelClient
from snaketune.inference.request import Request
from snaketune.rollouts.player import Player, Rollout

MAX_COPIED = 20_000
"""Characters of a message that a trivial reply copies. A tool may return far more than any model writes."""


def play(player: Player, client: ModelClient, cases: list[Case], limit: int) -> None:
    """Those of the cases that have turns."""
    if cases := [case for case in cases if has_turns(case.prediction.row)]:
        player.play(client, rollouts := _rollouts(cases), limit)
        for case, rollout in zip(cases, rollouts, strict=True):
            case.take(rollout.answer)
            case.prediction.played = rollout.played


def play_trivially(at: str, spec: Playing, cases: list[Case], encode: trivial.Encode) -> None:
    """The same reply at every turn, or each time a copy of the last message."""
    cases = [case for case in cases if case.prediction.played and not case.left_out]
    with Player(at, spec.model_copy(update={"max_failed_episodes": 1}), quiet=True) as player:
        for way, made in trivial.replies(cases, "reply", encode).items() if cases else ():
            first = made[0]
            fixed = Completion(first.reply, "", first.tool_calls, first.text, True, first.ids)
            session = ChatSession(partial(_answers, None if way == trivial.COPY else fixed, encode))
            player.with_session(session, rollouts := _rollouts(cases), 1)
            for case, rollout in zip(cases, rollouts, strict=True):
                case.trivially[way] = rollout.fill(replace(case.prediction))


def _rollouts(cases: list[Case]) -> list[Rollout]:
    return [Rollout(case.prediction.place, case.prediction.row) for case in cases]


def _answers(fixed: Completion | None, encode: trivial.Encode, requests: list[Request]) -> list[Completion]:
    texts = (request.row["prompt"][-1]["content"][:MAX_COPIED] for request in requests)
    return [fixed or Completion(text, "", [], text, True, encode(text)) for text in texts]
