"""Makes a dataset's rows from an environment: one for each seed, or one for each row of a source."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

from snaketune.config.datasets import Dataset
from snaketune.data import splits
from snaketune.data.builders import Builder
from snaketune.data.columns import NAMES, OTHER_PROMPTS
from snaketune.data.records import Record, Row, each, fold
from snaketune.errors import BadRow, UserError
from snaketune.rollouts import seed_check
from snaketune.rollouts.row_service import RowService
from snaketune.system.workers import Status, WorkerPool
from snaketune.terminal import say

FEW_PROMPTS = 20
"""A source that only repeats so few rows is TRL's way to give a number of episodes."""
TAKEN = {"seed", "episode", "environment", *OTHER_PROMPTS, *(name for names in NAMES.values() for name in names)}
"""A source's column with one of these names gets `source_` in front."""


class EpisodeRows(ExitStack):
    """The rows of a dataset that has an `environment`, which runs in a worker process until the `with` block ends."""

    def __init__(self, dataset: Dataset) -> None:
        super().__init__()
        self.name, self.counts = str(dataset.environment), dataset.episodes
        with ExitStack() as opened:
            self.worker = opened.enter_context(WorkerPool(self.name, RowService)).start_worker(
                self.name, dataset.options
            )
            self.is_stateful, warnings = self._call("load")
            self.push(opened.pop_all())
        for warning in warnings:
            say(warning)
        self.copies, self.first_episodes = Counter[int](), dict[int, int]()
        """For each distinct row of the source: how often it has come, and the digest of its first episode."""

    def by_seed(self, seed: int) -> dict[str, Iterable[Record]]:
        """Return each side's episodes, of consecutive seeds."""
        first = seed if self.counts.seed is None else self.counts.seed
        sizes = {"train": self.counts.train, "test": self.counts.held_out}
        sizes |= {"validation": self.counts.validation} if self.counts.validation else {}
        self._check_seeds([(first + number, {}) for number in range(min(sum(sizes.values()), seed_check.OTHERS))])
        sides: dict[str, Iterable[Record]] = {}
        for side, size in sizes.items():
            sides[side] = map(self._record, range(first, first + size))
            first += size
        return sides

    def builder(self) -> Builder:
        """Return the builder that makes an episode of each row of the source, whose columns are keywords of `reset`."""
        return Builder(self._build, reads_ahead=True)

    def _record(self, seed: int) -> Record:
        try:
            return Record(f"{self.name}:seed {seed}", self._call("row", seed, {}))
        except BadRow as fault:
            return Record(f"{self.name}:seed {seed}", {}, fault)

    def _build(self, records: Iterable[Record], /, **_: Any) -> Iterator[Record]:
        ahead, seen, cases = list[Record](), Counter[int](), list[seed_check.SeedCase]()
        for record in (records := iter(records)):
            ahead.append(record)
            if not record.fault and len(cases) < seed_check.OTHERS:
                cases.append((_seed_of(record.row, seen[splits.digest(record.row)]), record.row))
            seen[splits.digest(record.row)] += 1
            if len(seen) > FEW_PROMPTS:
                break
        counts_episodes = self.is_stateful and len(seen) <= min(FEW_PROMPTS, len(ahead) / 2)
        if not self.copies:
            self._check_seeds(cases)
        return each(chain(ahead, records), partial(self._convert, counts_episodes))

    def _convert(self, counts_episodes: bool, source: Row) -> list[Row]:
        """Make the episode of one row of the source.

        A row that repeats an earlier one has a seed of its own, if that gives another episode or if the source does
        nothing but repeat a few prompts. Otherwise it is a duplicate.
        """
        columns = {f"source_{key}" if fold(key) in TAKEN else key: value for key, value in source.items()}
        copy = self.copies[identity := splits.digest(source)]
        self.copies[identity] += 1
        row = self._call("row", _seed_of(source, copy), source)
        episode = splits.digest(row["episode"] | {"seed": None})
        if copy and counts_episodes:
            row["episode"]["repeat"] = copy
        elif self.first_episodes.setdefault(identity, episode) == episode and copy:
            row = self._call("row", _seed_of(source, 0), source)
        return [columns | row]

    def _check_seeds(self, cases: list[seed_check.SeedCase]) -> None:
        if (found := self._call("check_seeds", cases)).kind:
            say(f"warning: {self.name}: {found.evidence}: {seed_check.CAUTIONS[found.kind]}. {seed_check.FIX}")

    def _call(self, method: str, *arguments: Any) -> Any:
        status, value = self.worker.call(method, *arguments, seconds=None)
        if status is Status.RETURNED:
            return value
        raise value or UserError(f"{self.name}: ended its process, by a crash, an exit or lack of memory. Mend it.")


def _seed_of(source: Row, copy: int) -> int:
    return splits.digest([source, copy] if copy else source) % 2**31
