"""Pushes a release to the Hub: one commit, then a tag. The token comes from the Hub client's own login only."""

from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RevisionNotFoundError

from snaketune.build import stamps
from snaketune.config.releases import Hub
from snaketune.errors import UserError
from snaketune.hub import retries
from snaketune.release import screening
from snaketune.system.files import write_json
from snaketune.terminal import say

LEFT_ALONE = (".gitattributes", "license*", "notice*", "*.png", "*.jpg", "*.jpeg", "*.gif", "*.svg")
"""What people add to a model's repo themselves, and no loader reads. Every other file that a release lacks goes."""

T = TypeVar("T")


def require_access(name: str, hub: Hub) -> None:
    """Create the repo, empty, and check that the token may write to it.

    Creating one that exists succeeds for anyone who can read it, so the Hub is asked.
    """
    api = _logged_in(name)
    _tried(name, partial(_open, api, hub, name))
    _tried(name, lambda: api.auth_check(hub.repo, write=True))


def push(name: str, hub: Hub, folder: Path, out: Path) -> None:
    """Push the release in `folder`, tag the commit, and record both in `out`."""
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
    try:
        return retries.patiently(call)
    except UserError:
        raise
    except Exception as error:
        fix = "Run again"
        if retries.is_full(error):
            fix = retries.FULL
        elif retries.status(error) in (401, 403, 404):
            fix = "Check the repo's name, and `hf auth login` with a token that may write"
        raise UserError(
            f"releases.{name}.hub: cannot write to the Hub: {retries.problem(error)}. {fix}; nothing is lost."
        ) from error
