"""The process behind a `Scorer`. It answers each list of predictions with their scores, or with what went wrong."""

import asyncio
import inspect
import math
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from snaketune import tasks
from snaketune.config.references import user_function
from snaketune.config.rewards import is_environments
from snaketune.data.builders import load_function, where
from snaketune.data.messages import Message
from snaketune.data.rows import before_last_reply
from snaketune.errors import BadRow, UserError, first_line, nearest
from snaketune.tasks import episodes, tag_readers
from snaketune.tasks.metric import NOT_APPLICABLE, Prediction, Unscorable, finite

Logged = list[tuple[str, str, Any]]
Function = Callable[[list[Prediction], dict[str, Any], Logged], Any]


def _function(name: str, options: dict[str, Any], own_options: list[str]) -> Function:
    if found := user_function(name):
        function = load_function(*found)
        if (taken := _names_taken(function)) is not None and (unknown := [o for o in own_options if o not in taken]):
            raise UserError(f"{name} has no option '{unknown[0]}'. {nearest(unknown[0], taken)}")
        return partial(_as_trl_calls_it, function, options, tag_readers.tags_sought(found[0], function))
    if is_environments(name):
        one: Callable[[Prediction], Any] = partial(episodes.score, part=name.partition(".")[2])
    else:
        metric = tasks.metrics()[name]
        one = partial(metric.score, **{key: options[key] for key in metric.options if key in options})

    def score(prediction: Prediction) -> Any:
        try:
            return one(prediction)
        except Unscorable as cause:
            return cause

    return lambda predictions, *_: list(map(score, predictions))


def _names_taken(function: Callable[..., Any]) -> list[str] | None:
    """None if it takes any keyword."""
    parameters = inspect.signature(function).parameters
    return None if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) else list(parameters)


def _as_trl_calls_it(
    function: Callable[..., Any],
    options: dict[str, Any],
    tags: set[str],
    predictions: list[Prediction],
    extras: dict[str, Any],
    logged: Logged,
) -> Any:
    columns = dict.fromkeys(column for each in predictions for column in each.row if column != "prompt")
    given = {
        "reference": [each.reference for each in predictions],
        "completion_texts": [each.text or each.reply for each in predictions],
        **{column: [each.row.get(column) for each in predictions] for column in columns},
        **_of_episodes(predictions),
        "prompts": [before_last_reply(each.row) for each in predictions],
        "completions": [_completion(each, tags) for each in predictions],
        "completion_ids": [each.ids for each in predictions],
        **{call: partial(lambda *entry: logged.append(entry), call) for call in ("log_metric", "log_extra")},
        **extras,
    }
    if (taken := _names_taken(function)) is not None:
        given, options = ({key: value for key, value in part.items() if key in taken} for part in (given, options))
    found = function(**given | options)
    return asyncio.run(found) if inspect.iscoroutine(found) else found


def _completion(prediction: Prediction, tags: set[str]) -> list[Message]:
    return prediction.played.transcript if prediction.played else [tag_readers.message_for(prediction, tags)]


def _of_episodes(predictions: list[Prediction]) -> dict[str, Any]:
    """TRL's `environments` are here the plain attributes that each had at its episode's end."""
    if not any(each.played for each in predictions):
        return {}
    ends = [each.played.episode if each.played else each.row.get("episode") for each in predictions]
    states = [end.get("state") if isinstance(end, dict) else None for end in ends]
    renamed = {key for each in predictions for key in each.row if key.startswith("source_")} - {"source_prompt"}
    columns = {key.removeprefix("source_"): [each.row.get(key) for each in predictions] for key in renamed}
    return columns | {
        "episode": ends,
        "environments": [SimpleNamespace(**s) if isinstance(s, dict) else None for s in states],
    }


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
    name, options, own_options, timeout = pipe.recv()
    try:
        function = _function(name, options, own_options)
    except UserError as error:
        pipe.send(("fault", str(error)))
        return
    pipe.send(("ready", None))
    while True:
        predictions, extras = pipe.recv()
        # Should the job be killed meanwhile, the kernel ends a call that hangs.
        signal.alarm(min(math.ceil(timeout) + 5, 2**30))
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
        signal.alarm(0)


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a cluster signals every process, and the job must save first
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
