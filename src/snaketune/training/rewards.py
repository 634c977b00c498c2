"""A GRPO model's rewards for one step's replies, and the record of them."""

import math
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
from accelerate.utils import gather_object

from snaketune.data.images.content import as_text
from snaketune.data.rows import before_last_reply
from snaketune.errors import UserError
from snaketune.models.resolved import ResolvedModel
from snaketune.rollouts import episode_stats
from snaketune.rollouts.trajectory import FAILED, Trajectory
from snaketune.scoring import unscored
from snaketune.scoring.metric import NOT_APPLICABLE
from snaketune.scoring.scorer import Scorer
from snaketune.training.history import History

SAMPLED_STEPS = 10
SHOWN_CHARACTERS = 4000
FLAT_GROUPS, FLAT_STEPS = 32, 4
"""A run stops once it has made this many groups in this many steps, and every one was flat."""


class Rewards:
    """A GRPO model's rewards, until `held` closes."""

    def __init__(self, model: ResolvedModel, held: ExitStack) -> None:
        self.name, self.spec = model.name, model.spec
        self.scorer = held.enter_context(Scorer.for_rewards(self.spec.rewards, model.judges))
        self.scorer.load()
        self.causes = {reward.name: Counter[str]() for reward in self.spec.rewards}
        """Why replies had no score, since this process began."""

    def table(self, trajectories: list[Trajectory], mine: slice, history: History, state: Any) -> np.ndarray:
        """Return a row for each trajectory, a column for each reward, and last their sum. NaN where there is none.

        This rank scores those in `mine`, and gets the others' scores from the other ranks.
        """
        plain_state = SimpleNamespace(**vars(state))  # or the scoring process would have to import transformers
        columns = []
        for name, own in self.scorer.score(trajectories[mine], trainer_state=plain_state).items():
            column = replace(own, trajectories=trajectories, scores=gather_object(own.scores))
            column.require_finite()
            for cause in column.scores:
                if isinstance(cause, str) and cause not in (NOT_APPLICABLE, *FAILED):
                    words = f"{name} gave no score ({cause})"
                    history.unscored[words] = history.unscored.get(words, 0) + 1
                    self.causes[name][cause] += 1
            columns.append(column.as_rewards(self.spec.setting("num_generations")))
        table = np.array(columns).T
        totals = np.nansum(table * [reward.weight for reward in self.spec.rewards], axis=1).tolist()
        totals = list(map(self.spec.reward_sum.apply, totals)) if self.spec.reward_sum else totals
        return np.column_stack((table, np.where(np.isnan(table).all(axis=1), np.nan, totals)))

    def record(
        self, history: History, replies: list[Trajectory], table: np.ndarray, flat: np.ndarray, steps: int
    ) -> None:
        """Add a step's figures and samples to the history, and raise if nothing can be learnt.

        `flat` says of each group whether it teaches nothing.
        """
        names, step = [reward.name for reward in self.spec.rewards], len(history.loss) + 1
        means = [float(known.mean()) if len(known := column[~np.isnan(column)]) else None for column in table.T]
        figures = {
            "reward": means[-1] or 0.0,
            **{f"reward {name}": mean for name, mean in zip(names, means, strict=False)},
            "reply tokens": float(np.mean([len(reply.completion.ids) for reply in replies])),
            "flat groups": float(flat.mean()),
            "clipped replies": float(np.mean([not reply.completion.stopped for reply in replies])),
        }
        if played := [reply for reply in replies if reply.is_episode]:
            history.episodes = episode_stats.tally(played, history.episodes)
            history.curves.setdefault("turns", [None] * (step - 1))
        if "turns" in history.curves:
            figures["turns"] = float(np.mean([len(each.turns) for each in played])) if played else None
        for name, figure in figures.items():
            history.curves.setdefault(name, []).append(figure)
        if (step - 1) % math.ceil(steps / SAMPLED_STEPS) == 0 or step == steps:
            totals = np.nan_to_num(table[: len(replies) // len(flat), -1])
            for index in dict.fromkeys((int(totals.argmax()), int(totals.argmin()))):  # of the first group
                history.samples.append({"step": step} | _sample(replies[index], names, table[index]))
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


def _sample(made: Trajectory, names: list[str], rewards: np.ndarray) -> dict[str, Any]:
    """Return a reply with its rewards, for samples.jsonl and the report."""
    *parts, total = (None if math.isnan(score) else score for score in rewards.tolist())
    reply = made.completion.text if made.completion.reasoning else made.reply_with_calls
    return {
        "asked": as_text(before_last_reply(made.row)[-1])[-SHOWN_CHARACTERS:],
        "reply": reply[:SHOWN_CHARACTERS],
        **episode_stats.entry(made),
        "reward": total,
        "parts": dict(zip(names, parts, strict=True)),
    }
