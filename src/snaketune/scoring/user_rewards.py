"""Calls a user's reward or metric as TRL would, with a list for each column."""

import asyncio
import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from snaketune.data.messages import Message
from snaketune.data.rows import before_last_reply
from snaketune.errors import UserError, nearest
from snaketune.rollouts.trajectory import Trajectory
from snaketune.rollouts.trl_instances import Ended

Logged = list[tuple[str, str, Any]]

OPTION = "completion_content"
WHOLE, PARSED = "whole", "parsed"
"""A completion's `content` is the reply as it was generated, as in TRL, or lacks its reasoning and its calls."""


class UserReward:
    """A user's function, with its options. Its parameters or an option decide what `content` holds."""

    def __init__(self, name: str, function: Callable[..., Any], options: dict[str, Any], own: Collection[str]) -> None:
        """Check the options. The function must take those in `own`, which are meant for no other metric."""
        parameters = inspect.signature(function).parameters
        # Sorted, so that reordering them in the config, which is in no key, cannot change a score.
        self.function, self.options = function, {key: options[key] for key in sorted(options) if key != OPTION}
        self.taken = None if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else list(parameters)
        if self.taken is not None and (unknown := [key for key in own if key not in (*self.taken, OPTION)]):
            raise UserError(f"{name} has no option '{unknown[0]}'. {nearest(unknown[0], self.taken)}")
        # TRL gives neither. One holds the whole text already, and the other is there to be compared with the answer.
        self.form = options.get(OPTION, PARSED if parameters.keys() & {"completion_texts", "reference"} else WHOLE)
        if self.form not in (WHOLE, PARSED):
            raise UserError(f"{name}: options.{OPTION} should be {WHOLE} or {PARSED}, not {self.form!r}.")
        self.is_settled = OPTION in options or "completion_texts" in parameters

    def __call__(self, trajectories: list[Trajectory], extras: dict[str, Any], logged: Logged) -> Any:
        found = self._call(self.form, trajectories, extras, logged)
        if not self.is_settled and len(trajectories) > 1 and any(map(_has_parts, trajectories)):
            self._refuse_if_blind(found, trajectories, extras)
        return found

    def _refuse_if_blind(self, found: Any, trajectories: list[Trajectory], extras: dict[str, Any]) -> None:
        """Raise if it scores all replies alike, but pays more for the other form of content. No score changes here."""
        other = PARSED if self.form == WHOLE else WHOLE
        try:
            scores = {float(each) for each in found if each is not None}
            if len(scores) != 1:
                self.is_settled = len(scores) > 1
                return
            best = max(float(each) for each in self._call(other, trajectories, extras, []) if each is not None)
        except Exception:  # it cannot be meant for the other form; a fault in `found` is reported by the caller
            return
        if best > (score := scores.pop()):
            raise UserError(
                f"returned {score:g} for every reply with the {self.form} reply as `content`, but up to {best:g} with "
                f"the {other} one. Say which it reads: `options: {{{OPTION}: {WHOLE}}}` keeps reasoning and calls in "
                f"the text, and `{PARSED}` leaves them out"
            )

    def _call(self, form: str, trajectories: list[Trajectory], extras: dict[str, Any], logged: Logged) -> Any:
        columns = dict.fromkeys(column for each in trajectories for column in each.row if column != "prompt")
        given = {
            "reference": [each.reference for each in trajectories],
            "completion_texts": [each.completion.text or each.reply for each in trajectories],
            **{column: [each.row.get(column) for each in trajectories] for column in columns},
            **_of_episodes(trajectories),
            "prompts": [before_last_reply(each.row) for each in trajectories],
            "completions": [_completion(each, form) for each in trajectories],
            "completion_ids": [each.completion.ids for each in trajectories],
            **{call: partial(lambda *entry: logged.append(entry), call) for call in ("log_metric", "log_extra")},
            **extras,
            **self.options,
        }
        found = self.function(**{key: part for key, part in given.items() if self.taken is None or key in self.taken})
        return asyncio.run(found) if inspect.iscoroutine(found) else found


def _has_parts(made: Trajectory) -> bool:
    """Return whether parsing took reasoning, even an empty one, or calls out of a single reply's text."""
    reply = made.completion
    has_parts = reply.reasoning or reply.tool_calls or "</think>" in reply.text
    return bool(has_parts) and not made.is_episode and reply.text not in ("", reply.content)


def _completion(made: Trajectory, form: str) -> list[Message]:
    if made.is_episode:
        return made.transcript
    return [made.completion.message | ({"content": made.completion.text} if form == WHOLE and _has_parts(made) else {})]


def _of_episodes(trajectories: list[Trajectory]) -> dict[str, Any]:
    """Return the columns of episodes. TRL's `environments` stand for each instance as its episode left it."""
    if not any(each.is_episode for each in trajectories):
        return {}
    ends = [each.episode if each.is_episode else each.row.get("episode") for each in trajectories]
    renamed = {key for each in trajectories for key in each.row if key.startswith("source_")} - {"source_prompt"}
    columns = {key.removeprefix("source_"): [each.row.get(key) for each in trajectories] for key in renamed}
    return columns | {
        "episode": ends,
        "environments": [
            Ended(end) if isinstance(end, dict) and isinstance(end.get("state"), dict) else None for end in ends
        ],
    }
