"""What snaketune uses of DVC's Python internals, for which DVC promises nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def cache_paths() -> Iterator[Callable[[str], Path]]:
    """Give a function from an md5 of dvc.lock to its file in the cache. It takes no lock, so works inside `repro`."""
    from dvc.repo import Repo

    with Repo() as repo:
        yield lambda digest: Path(repo.cache.local.oid_to_path(digest))


def cache_is_copies() -> bool:
    """Return whether the user has set `cache.type` to `copy`."""
    from dvc.config import Config

    return Config.from_cwd()["cache"].get("type") == ["copy"]
