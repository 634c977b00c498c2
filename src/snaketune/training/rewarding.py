"""A GRPO model's rewards for one step's replies, and the record of them."""

import math
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from snaketune.config.rewards import Reward
from snaketune.data.rows import before_last_reply
from snaketune.errors import UserError
from snaketune.models.resolved import ResolvedModel
from snaketune.rollouts import accounts
from snaketune.scoring import judging, unscored
from snaketune.scoring.metric import FAILED, NOT_APPLICABLE, NOT_FINITE, Prediction, finite
from snaketune.scoring.scorer import Score, Scorer
from snaketune.training.trainer import History

SAMPLED_STEPS = 10
SHOWN_CHARACTERS = 4000
FLAT_GROUPS, FLAT_STEPS = 32, 4
"""A run stops once it has made this many groups in this many steps, and every one was flat."""


class Rewards:
    def __init__(self, model: ResolvedModel, held: ExitStack) -> None:
        self.name, self.spec = model.name, model.spec
        names = {reward.name for reward in self.spec.rewards}
        self.judges = {name: judging.grader(judge) for name, judge in model.judges.items() if name in names}
        self.rubrics = {name: judge.rubric for name, judge in model.judges.items()}
        self.causes = {name: Counter[str]() for name in names}
        """Why replies had no score, since this process began."""
        self.scorers = {
            reward.name: held.enter_context(
                Scorer(reward.name, reward.options, reward.timeout, reward.options, reward.weight)
            )
            for reward in self.spec.rewards
            if reward.name not in self.judges
        }

    def of(self, replies: list[Prediction], mine: slice, history: History, state: Any) -> np.ndarray:
        """A row for each reply, a column for each reward, and last their sum. NaN where there is none."""
        failures = [each.played.ended if each.played and each.played.failed else "" for each in replies]
        own, columns = [each for each, failure in zip(replies[mine], failures[mine], strict=True) if not failure], []
        plain_state = SimpleNamespace(**vars(state))  # or the scoring process would have to import transformers
        for reward in self.spec.rewards:
            if reward.name in self.judges:
                part = self.judges[reward.name].score([each.context for each in own], [each.said for each in own])
            else:
                part = self.scorers[reward.name].score(own, trainer_state=plain_state)
            given = (score if isinstance(score, str) else finite(score) for score in gather_object(part))
            scores: list[Score] = [failure or next(given) for failure in failures]
            if NOT_FINITE in scores:
                raise UserError(
                    f"{replies[scores.index(NOT_FINITE)].place}: {reward.name} returned NaN or an infinity. "
                    "Return a finite number, or None where it does not apply."
                )
            for cause in (
                score for score in scores if isinstance(score, str) and score not in (NOT_APPLICABLE, *FAILED)
            ):
                words = f"{reward.name} gave no score ({cause})"
                history.unscored[words] = history.unscored.get(words, 0) + 1
                self.causes[reward.name][cause] += 1
            columns.append(self._filled(scores, reward, replies))
        table = np.array(columns).T
        totals = np.nansum(table * [reward.weight for reward in self.spec.rewards], axis=1).tolist()
        totals = list(map(self.spec.reward_sum.of, totals)) if self.spec.reward_sum else totals
        return np.column_stack((table, np.where(np.isnan(table).all(axis=1), np.nan, totals)))

    def _filled(self, scores: list[Score], reward: Reward, replies: list[Prediction]) -> list[float]:
        """Gives a reply that could not be scored the reward's worst value, or else the worst of its group.

        So defeating a reward never pays. A group with no score at all is not rewarded.
        """
        size, filled = self.spec.setting("num_generations"), []
        for first in range(0, len(scores), size):
            group = scores[first : first + size]
            ends = unscored.range_of(reward.name, self.rubrics.get(reward.name), replies[first].row)
            numbers = [score for score in group if not isinstance(score, str)]
            worst = (ends or unscored.Range(min(numbers), max(numbers))).worst(reward.weight) if numbers else math.nan
            filled += [math.nan if s == NOT_APPLICABLE else worst if isinstance(s, str) else s for s in group]
        return filled

    def record(
        self, history: History, replies: list[Prediction], table: np.ndarray, flat: np.ndarray, steps: int
    ) -> None:
        """`flat` says of each group whether it teaches nothing."""
        names, step = [reward.name for reward in self.spec.rewards], len(history.loss) + 1
        means = [float(known.mean()) if len(known := column[~np.isnan(column)]) else None for column in table.T]
        figures = {
            "reward": means[-1] or 0.0,
            **{f"reward {name}": mean for name, mean in zip(names, means, strict=False)},
            "reply tokens": float(np.mean([len(reply.ids) for reply in replies])),
            "flat groups": float(flat.mean()),
            "clipped replies": float(np.mean([not reply.stopped for reply in replies])),
        }
        if played := [reply.played for reply in replies if reply.played]:
            history.episodes = accounts.tally(played, history.episodes)
            history.curves.setdefault("turns", [None] * (step - 1))
        if "turns" in history.curves:
            figures["turns"] = float(np.mean([each.turns for each in played])) if played else None
        for name, figure in figures.items():
            history.curves.setdefault(name, []).append(figure)
        if (step - 1) % -(-steps // SAMPLED_STEPS) == 0 or step == steps:
            totals = np.nan_to_num(table[: len(replies) // len(flat), -1])
            for index in dict.fromkeys((int(totals.argmax()), int(totals.argmin()))):
                scores = [None if math.isnan(score) else score for score in table[index].tolist()]
                made = replies[index]
                asked, reply = before_last_reply(made.row)[-1]["content"], made.text if made.reasoning else made.said
                texts: dict[str, Any] = {"asked": asked[-SHOWN_CHARACTERS:], "reply": reply[:SHOWN_CHARACTERS]}
                texts |= accounts.entry(made.played) if made.played else {}
                history.samples.append(
                    {"step": step, **texts, "reward": scores[-1], "parts": dict(zip(names, scores, strict=False))}
                )
        enough = step == steps or (step >= FLAT_STEPS and step * len(flat) >= FLAT_GROUPS)
        for name, causes in self.causes.items() if enough else ():
            if causes and set(history.curves[f"reward {name}"]) == {None}:
                raise UserError(
                    f"models.{self.name}: {name} has scored no reply so far ({unscored.in_words(causes)}), so no model "
                    f"was saved. {unscored.cure(causes, name) or 'Check its rows'}."
                )
        if enough and set(history.curves["flat groups"]) == {1}:
            last = ", ".join(
                f"{name} {'none' if mean is None else f'{mean:.3g}'}" for name, mean in zip(names, means, strict=False)
            )
            raise UserError(
                f"models.{self.name}: no signal: in all {step * len(flat)} groups so far, every reply got the same "
                f"reward ({last}), and {figures['clipped replies']:.0%} of the last ones were clipped. Nothing could "
                "be learnt, so no model was saved. Check the rewards, give partial credit, or start from an SFT parent."
            )
