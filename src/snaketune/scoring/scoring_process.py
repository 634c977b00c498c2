"""The process behind a `Scorer`. It answers each list of predictions with their scores, or with what went wrong."""

import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from snaketune import tasks
from snaketune.config.rewards import is_environments
from snaketune.errors import BadRow, UserError, first_line
from snaketune.scoring.metric import NOT_APPLICABLE, Prediction, Unscorable, finite
from snaketune.scoring.user_rewards import Logged, UserReward
from snaketune.system import process_tree
from snaketune.system.user_code import load_function, user_function, where
from snaketune.tasks import episodes

Function = Callable[[list[Prediction], dict[str, Any], Logged], Any]


def _function(name: str, options: dict[str, Any], own_options: list[str], weight: float | None) -> Function:
    if found := user_function(name):
        return UserReward(name, load_function(*found), options, own_options)
    if is_environments(name):
        one: Callable[[Prediction], Any] = partial(episodes.score, part=name.partition(".")[2])
    else:
        metric = tasks.metrics()[name]
        if metric.prepare:
            metric.prepare()
        taken = {key: options[key] for key in metric.options if key in options}
        one = partial(metric.score, **taken) if weight is None else partial(metric.reward, weight=weight, **taken)

    def score(prediction: Prediction) -> Any:
        try:
            return one(prediction)
        except Unscorable as cause:
            return cause

    return lambda predictions, *_: list(map(score, predictions))


def _checked(found: Any, rows: int) -> list[float | str]:
    if isinstance(found, str | dict) or not hasattr(found, "__len__"):
        raise UserError(f"returned {found!r:.40}, not a list. Return one number for each completion")
    if len(found) != rows:
        raise UserError(f"returned the wrong length: {len(found)} scores for {rows} completions. Return one for each")
    scores: list[float | str] = []
    for value in found:
        if value is None or isinstance(value, Unscorable):
            scores.append(str(value or NOT_APPLICABLE))
        elif hasattr(value, "__float__"):
            scores.append(finite(value))
        else:
            raise UserError(f"returned {value!r:.40}. Return a number, or None where it does not apply")
    return scores


def _serve(pipe: Connection) -> None:
    name, *settings = pipe.recv()
    try:
        function = _function(name, *settings)
    except UserError as error:
        pipe.send(("fault", str(error)))
        return
    pipe.send(("ready", None))
    while True:
        predictions, extras = pipe.recv()
        logged: Logged = []
        try:
            pipe.send(("scores", (_checked(function(predictions, extras, logged), len(predictions)), logged)))
        except (UserError, BadRow) as error:
            pipe.send(("fault", str(error) if str(error).startswith("returned") else f"cannot score it: {error}"))
        except Exception as error:
            traceback.print_exc()
            file = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
            place = where(error, (user_function(name) or [Path(file.name)])[0])
            pipe.send(("fault", f"raised {type(error).__name__} at {place}: {first_line(error).rstrip('.')}. Mend it"))


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a cluster signals every process, and the job must save first
        signal.signal(number, signal.SIG_IGN)
    process_tree.fork_under_keeper(int(sys.argv[2]))
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
