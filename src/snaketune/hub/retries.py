"""What a failed call to the Hub means, and whether and when to make it again."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from snaketune.errors import first_line
from snaketune.terminal import say

PAUSES = (1, 2, 4, 8, 16)
LONGEST_PAUSE = 3660
"""The Hub counts commits by the hour."""
SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400}
FULL = "Free some of your storage on the Hub, or raise its limit"

T = TypeVar("T")


def _causes(error: BaseException | None) -> Iterator[Any]:
    """Yield an error and its causes. The client wraps a refusal in errors of its own, which blame the network."""
    while error is not None:
        yield error
        error = error.__cause__


def _answered(error: BaseException) -> Any:
    return next((each for each in _causes(error) if getattr(each, "response", None) is not None), None)


def _from_xet(error: BaseException) -> bool:
    """Xet, which moves large files, raises Python's own errors, with the status in their text."""
    return any(type(each) is ConnectionError or type(each).__module__ == "hf_xet" for each in _causes(error))


def is_the_hubs(error: BaseException) -> bool:
    """Return whether an error came from the Hub or the way to it."""
    modules = (type(each).__module__ for each in _causes(error))
    return _from_xet(error) or any(module.startswith(("huggingface_hub", "httpx", "httpcore")) for module in modules)


def status(error: BaseException) -> int | None:
    """Return the HTTP status, if the Hub answered."""
    if answered := _answered(error):
        return answered.response.status_code
    found = re.search(r"HTTP status \w+ error \((\d{3})", str(error))
    return int(found[1]) if found else None


def problem(error: BaseException) -> str:
    """Say what went wrong, in the Hub's own words where it gave any."""
    answered = _answered(error)
    said = (getattr(answered, "server_message", None) or first_line(error)).strip().splitlines()[0]
    return said[:300].rstrip(".") + (f" ({status(error)})" if answered else "")


def is_full(error: BaseException) -> bool:
    return "storage limit" in problem(error).lower()


def busy(error: BaseException) -> bool:
    """Return whether the Hub answered with a timeout, a rate limit or a fault of its own."""
    return (code := status(error) or 0) in (408, 429) or code >= 500


def passing(error: BaseException) -> bool:
    """Return whether a later try may succeed: the Hub is busy, or the connection broke."""
    if status(error):
        return busy(error)
    kinds = [type(each) for each in _causes(error)]
    return any(kind in (ConnectionError, TimeoutError) or kind.__module__.startswith("http") for kind in kinds)


def asked_pause(error: BaseException) -> int | None:
    """Return the seconds that the Hub asks to wait.

    The limit on commits may come with requests to spare in `RateLimit`, and its time only in words.
    """
    if not (answered := _answered(error)):
        return None
    headers = answered.response.headers
    if spent := re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", "")):
        return int(spent[1]) + 1
    if headers.get("Retry-After", "").isdigit():
        return int(headers["Retry-After"])
    words = re.search(r"retry this action in \D*(\d+) (second|minute|hour|day)", problem(error))
    return int(words[1]) * SECONDS[words[2]] if words else None


def patiently(call: Callable[[], T], worth_it: Callable[[BaseException], bool] = passing) -> T:
    """Make a call to the Hub, and again after a pause for as long as its error is `worth_it`."""
    from tenacity import Retrying, retry_if_exception, stop_after_attempt

    again = retry_if_exception(lambda error: worth_it(error) and (asked_pause(error) or 0) <= LONGEST_PAUSE)
    stop = stop_after_attempt(len(PAUSES) + 1)
    return Retrying(retry=again, stop=stop, wait=_pause, before_sleep=_announce, reraise=True)(call)


def _pause(state: Any) -> int:
    asked = asked_pause(state.outcome.exception())
    return (*PAUSES, 0)[state.attempt_number - 1] if asked is None else asked


def _announce(state: Any) -> None:
    say(f"the Hub: {problem(state.outcome.exception())}; trying again in {state.upcoming_sleep:g} s")
