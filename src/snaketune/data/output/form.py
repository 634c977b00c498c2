"""What the dataset stage needs of each kind of `output`."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from snaketune.data.output.spec import OutputSpec
from snaketune.errors import BadRow


class Reply(NamedTuple):
    """A reply that a row gives as a right one."""

    split: str
    place: str
    text: str


class ReplyForm(ABC):
    """Reads replies as values, and writes each value in one way."""

    is_given: bool
    """Whether the config gives the labels or the schema. If not, `settle` reads them off the training rows."""

    @abstractmethod
    def read(self, text: str) -> Any:
        """Return a reply's value. It raises `BadRow` for one that has none."""

    @abstractmethod
    def misfit(self, value: Any) -> BadRow | None:
        """Say why the labels or the schema do not allow a value, if they do not."""

    @abstractmethod
    def write(self, value: Any) -> str:
        """Return the text that is trained for a value, also for one that is not allowed."""

    @abstractmethod
    def settle(self, replies: Iterable[Reply]) -> OutputSpec:
        """Go through all replies, those of `train` first, and return what a reply may be."""

    @abstractmethod
    def findings(self) -> tuple[dict[str, Any], list[str]]:
        """Return what was settled: for summary.json, and in words."""
