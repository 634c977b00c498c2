"""What a worker process does for a `Scorer`: it runs one metric, reward function or environment's score."""

import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from snaketune.config.rewards import OF_A_SET, is_environments
from snaketune.errors import BadRow, Unscorable, UserError, first_line, nearest
from snaketune.rollouts import environments
from snaketune.rollouts.trajectory import Trajectory, without_reasoning
from snaketune.scoring import set_metrics
from snaketune.scoring.metric import NOT_APPLICABLE, Score, ScoreSpec, built_in_metrics, score_or_cause
from snaketune.scoring.user_rewards import Logged, UserReward
from snaketune.system.user_code import load_function, user_function, where


class FunctionService:
    """One function. A user's file is imported here and not before the fork, since it may start threads or use a GPU."""

    function: UserReward | Callable[[Trajectory], Any]

    def __init__(self, spec: ScoreSpec) -> None:
        self.spec, self.gives_counts = spec, False

    def load(self) -> None:
        """Import what the function needs. That is outside its `timeout`."""
        name, options = self.spec.name, self.spec.options
        if found := user_function(name):
            self.function = UserReward(name, load_function(*found), options, self.spec.own_options)
            self.gives_counts = hasattr(self.function.function, set_metrics.ATTRIBUTE)
            if self.gives_counts and self.spec.is_reward:
                raise UserError(f"{name} {OF_A_SET}")
        elif is_environments(name):
            self.function = partial(environment_score, part=name.partition(".")[2])
        else:
            metric = built_in_metrics()[name]
            self.gives_counts = bool(metric.aggregate)
            if metric.prepare:
                metric.prepare()
            taken = {key: options[key] for key in metric.options if key in options}
            function = partial(metric.reward, weight=self.spec.weight) if self.spec.is_reward else metric.score
            self.function = partial(function, **taken)

    def score(self, trajectories: list[Trajectory], extras: dict[str, Any]) -> tuple[list[Score], Logged]:
        """Return the scores, and what a user's function logged. An error's words follow the function's name."""
        logged: Logged = []
        try:
            if isinstance(self.function, UserReward):
                return _checked(
                    self.function(trajectories, extras, logged), len(trajectories), self.gives_counts
                ), logged
            found = [score_or_cause(self.function, each) for each in trajectories]
            return _checked(found, len(trajectories), self.gives_counts), logged
        except (UserError, BadRow) as error:
            raise UserError(str(error) if str(error).startswith("returned") else f"cannot score it: {error}") from None
        except Exception as error:
            traceback.print_exc()
            file = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
            place = where(error, (user_function(self.spec.name) or [Path(file.name)])[0])
            words = f"raised {type(error).__name__} at {place}: {first_line(error).rstrip('.')}. Mend it"
            raise UserError(words) from None


def environment_score(trajectory: Trajectory, part: str) -> Any:
    """Return one part of the environment's score, or with no `part` its one number or the mean of its parts."""
    origin, found = trajectory.row["environment"], trajectory.environment_score
    if not trajectory.is_episode:
        environment, reply = (
            environments.shared_instance(origin["name"], origin["options"]),
            trajectory.reply_with_calls,
        )
        reply = reply.strip() if getattr(environment, "scores_all_content", False) else without_reasoning(reply)
        found = environment.score(trajectory.row["episode"], reply)
    elif isinstance(found, Exception):
        raise found
    parts = found if isinstance(found, Mapping) else {}
    if part and part not in parts:
        raise UserError(f"{origin['name']}: its score has no part '{part}'. {nearest(part, parts)}")
    return parts[part] if part else sum(parts.values()) / len(parts) if parts else found


def _checked(found: Any, rows: int, gives_counts: bool) -> list[Score]:
    if isinstance(found, str | dict) or not hasattr(found, "__len__"):
        raise UserError(f"returned {found!r:.40}, not a list. Return one number for each completion")
    if len(found) != rows:
        raise UserError(f"returned the wrong length: {len(found)} scores for {rows} completions. Return one for each")
    scores: list[Score] = []
    for value in found:
        if value is None or isinstance(value, Unscorable):
            scores.append(str(value or NOT_APPLICABLE))
        elif gives_counts:
            scores.append(_counts(value))
        elif isinstance(value, dict):
            raise UserError(f"returned {value!r:.40}. Return a number, or give the function an `aggregate` of counts")
        elif hasattr(value, "__float__"):
            scores.append(float(value))
        else:
            raise UserError(f"returned {value!r:.40}. Return a number, or None where it does not apply")
    return scores


def _counts(value: Any) -> set_metrics.Counts:
    if not isinstance(value, dict) or not all(isinstance(k, str) and hasattr(n, "__float__") for k, n in value.items()):
        raise UserError(f"returned {value!r:.40}. With an `aggregate`, return a dict from text to numbers for each row")
    return {name: number if type(number) is int else float(number) for name, number in value.items()}
