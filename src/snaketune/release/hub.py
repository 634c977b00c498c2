"""Pushes a release to the Hub: one commit, then a tag. The token comes from the Hub client's own login only."""

from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RevisionNotFoundError
from tenacity import Retrying, retry_if_exception, stop_after_attempt

from snaketune import compat
from snaketune.config.releases import Hub
from snaketune.errors import UserError, first_line
from snaketune.release import screening
from snaketune.stages import stamps
from snaketune.stages.files import write_json
from snaketune.terminal import say

PAUSES = (1, 2, 4, 8, 16)
LONGEST_PAUSE = 300
LEFT_ALONE = (".gitattributes", "license*", "notice*", "*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg")
"""What people add to a model's repo themselves, and no loader reads. Every other file that a release lacks goes."""

T = TypeVar("T")


@compat.or_by_name
def require_access(name: str, hub: Hub) -> None:
    """Creates the repo, empty, and asks where a file would go, which only a token that may write is told."""
    api = _logged_in(name)
    _tried(name, partial(_open, api, hub, name))
    _tried(name, lambda: api.preupload_lfs_files(hub.repo, [CommitOperationAdd("README.md", b"\n")]))


@compat.or_by_name
def push(name: str, hub: Hub, folder: Path, out: Path) -> None:
    api, files = _logged_in(name), list((stamps.read(folder) or {})["files"])
    screening.screen(name, folder, pushed=True)

    def send() -> str:
        """Each attempt looks at the repo anew, since a commit may have landed though its answer was lost."""
        head, present = _open(api, hub, name)
        stale = [
            file for file in present if file not in files and not any(fnmatch(file.lower(), p) for p in LEFT_ALONE)
        ]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(file, str(folder / file)) for file in files),
            *map(CommitOperationDelete, stale),
        ]
        # The client leaves out files that the repo already has, and makes no commit if none is left.
        commit = api.create_commit(hub.repo, operations, commit_message=hub.message or f"Release {name}").oid
        removed = f"; removed {', '.join(stale)}" if stale else ""
        say(f"{hub.repo} already holds this release" if commit == head else f"pushed to {hub.repo}{removed}")
        return commit

    commit = _tried(name, send)
    tag = hub.tag or f"snaketune-{commit[:8]}"
    _tried(name, lambda: api.create_tag(hub.repo, tag=tag, revision=commit, exist_ok=True))
    if hub.tag and (tagged := _tried(name, partial(_commit_of, api, hub.repo, tag))) not in (None, commit):
        raise UserError(
            f"releases.{name}.hub.tag: the release is pushed, but '{tag}' already names the earlier commit "
            f"{str(tagged)[:8]}, and a tag is never moved. Give a new one; the next run only tags."
        )
    write_json(out / "push.json", {"repo": hub.repo, "commit": commit, "tag": tag})


def _logged_in(name: str) -> HfApi:
    if not get_token():
        raise UserError(f"releases.{name}.hub: you are not logged in. Run `hf auth login` with a token that may write.")
    return HfApi()


def _open(api: HfApi, hub: Hub, name: str) -> tuple[str | None, list[str]]:
    """The repo's newest commit and its files, once it is known to be as private as the config says."""
    api.create_repo(hub.repo, private=hub.private, exist_ok=True)
    info = api.model_info(hub.repo, revision="main")
    if bool(info.private) != hub.private:
        raise UserError(
            f"releases.{name}.hub: {hub.repo} exists and is {'private' if info.private else 'public'}, so nothing was "
            f"uploaded. Change that on the Hub, name another repo, or set `private: {str(not hub.private).lower()}`."
        )
    return info.sha, [sibling.rfilename for sibling in info.siblings or []]


def _commit_of(api: HfApi, repo: str, tag: str) -> str | None:
    try:
        return api.model_info(repo, revision=tag).sha
    except RevisionNotFoundError:
        return None


def _tried(name: str, call: Callable[[], T]) -> T:
    """Again after a 429, a 5xx or a broken connection."""
    again = Retrying(retry=retry_if_exception(_passing), stop=stop_after_attempt(len(PAUSES) + 1), wait=_pause)
    try:
        return again.copy(reraise=True, before_sleep=_announce)(call)
    except UserError:
        raise
    except Exception as error:
        denied = getattr(_response(error), "status_code", None) in (401, 403, 404)
        fix = "Check the repo's name, and `hf auth login` with a token that may write" if denied else "Run again"
        raise UserError(
            f"releases.{name}.hub: cannot write to the Hub: {_problem(error)}. {fix}; nothing is lost."
        ) from error


def _response(error: Any) -> Any:
    """The client wraps a failed upload, and a refused card, in errors of its own."""
    return getattr(error, "response", getattr(error.__cause__, "response", None))


def _passing(error: BaseException) -> bool:
    if (response := _response(error)) is None:
        return type(error.__cause__ or error).__module__.startswith(("httpx", "httpcore"))
    return response.status_code == 429 or response.status_code >= 500


def _problem(error: Any) -> str:
    said = getattr(error, "server_message", getattr(error.__cause__, "server_message", None)) or first_line(error)
    return said.rstrip(".") + ("" if _response(error) is None else f" ({_response(error).status_code})")


def _pause(state: Any) -> int:
    asked = getattr(_response(state.outcome.exception()), "headers", {}).get("Retry-After", "")
    return min(int(asked), LONGEST_PAUSE) if asked.isdigit() else (*PAUSES, 0)[state.attempt_number - 1]


def _announce(state: Any) -> None:
    say(f"the Hub: {_problem(state.outcome.exception())}; trying again in {state.upcoming_sleep:g} s")
