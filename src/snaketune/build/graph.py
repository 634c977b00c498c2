"""Stages, what a kind of stage must say of itself, and the graph that a config asks for."""

import re
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from snaketune.config import Config
from snaketune.config.document import Document
from snaketune.config.hub import HubRef
from snaketune.config.resources import Resources
from snaketune.inference.endpoint import servers
from snaketune.system import hashes
from snaketune.system.files import LOGS, RESULTS

if TYPE_CHECKING:
    from snaketune.build.keys import Identity, Keys

VERSIONS: dict[str, int] = {}
"""Each kind's `version`, where it has one."""

Job = Callable[[Path], None]
"""Fills an empty folder. Checkpoints go beside that."""


@dataclass(frozen=True)
class Stage:
    kind_name: str
    """Its module in `snaketune.kinds`, and its folder under results/."""
    name: str
    needs: tuple[str, ...] = ()
    resources: Resources = Resources()
    model: str = ""
    """The model that is evaluated; for a baseline, one of those that start from it."""
    baseline: str = ""
    """For an evaluation: the stage that scores the model's start."""
    ref: HubRef | None = None
    remote: bool = False
    """It only asks endpoints, so it runs beside the driver."""

    @property
    def kind(self) -> "Kind":
        return kinds()[self.kind_name]

    @property
    def id(self) -> str:
        return f"{self.kind_name}/{self.name}" if self.name else self.kind_name

    @property
    def result(self) -> Path:
        return RESULTS / f"{self.id}{self.kind.suffix}"

    @property
    def log(self) -> Path:
        return LOGS / f"{self.id}.log"

    @property
    def rule(self) -> str:
        """Snakemake's name for it, as in `snakemake -R train_sql`."""
        return f"{self.kind.verb}_{self.name.replace('/', '+')}" if self.name else self.kind_name

    @property
    def evaluation(self) -> str:
        return self.name.partition("/")[0]

    @property
    def gpus(self) -> int:
        return getattr(self.resources, "gpu", 0)


@dataclass
class Graph:
    config: Config
    stages: dict[str, Stage] = field(default_factory=dict)

    def add(self, kind: str, name: str, needs: Sequence[str], resources: Resources | None = None, **more: Any) -> str:
        stage = Stage(kind, name, tuple(dict.fromkeys(needs)), resources or Resources(), **more)
        return self.stages.setdefault(stage.id, stage).id


class Calls(NamedTuple):
    model: str
    certain: Collection[Hashable] = ()
    """The requests that are known and not in the cache."""
    possible: int | None = 0
    """At most this many more, which depend on replies still to come. None if that is not known yet."""


class Kind:
    """All that the planner, the runner and the engines know of a stage. A kind needs `add`, `identify` and `job`."""

    verb = ""
    """Begins its rules' names."""
    target = ""
    """The Snakemake target that builds it, beside `all`."""
    version: int | None = 1
    """Raise it when the results change: older ones stay current, with a notice. With None there is no stamp, and
    `outdated` judges."""
    suffix = ""
    """Of a result that is one file."""
    priority = 1
    local = False
    """It runs beside the driver, which has the network."""
    in_dvc = True
    any_name = True
    """A result of the same work under another name will do."""
    early = False
    """It needs no weights, so `snaketune check` builds it."""
    costly = False
    """It saves checkpoints, and snaketune.lock records its key, so that a lost result is not made again unasked."""
    gated = False
    reported = True
    """The report waits for it."""
    drawn = True
    """In the report's graph."""
    listed = False
    """The summary gives its results' paths."""

    @property
    def wanted(self) -> bool:
        """A run makes it for its own sake, and not only for a stage that needs it."""
        return bool(self.version or self.in_dvc)

    @property
    def cacheable(self) -> bool:
        """Whether a result can be put aside, or sent elsewhere, and then be used again."""
        return self.in_dvc and self.version is not None

    def add(self, graph: Graph) -> None:
        """Adds the config's stages of this kind, each after those that it needs."""

    def identify(self, keys: "Keys", stage: Stage, found: "Identity") -> None:
        """Puts into `found` whatever can change the result."""

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        """The work function, given its own settings and its inputs' paths. It never gets the config."""
        raise NotImplementedError

    def outdated(self, stage: Stage, identity: "Identity", wanted: bool) -> str:
        """Why a stage that has no stamp must run. `wanted` says that a stage which needs it will run."""
        raise NotImplementedError

    def failed_gates(self, config: Config, stage: Stage) -> tuple[str, ...]:
        """Asked of a `gated` stage once all that it needs is current."""
        return ()

    def refusal(self, config: Config, stage: Stage) -> str:
        """What the user is told of its failed gates."""
        return ""

    def withheld_files(self, config: Config, stage: Stage) -> list[str]:
        """Gives an error for each file that was asked of a current stage, and that a gate kept out of it."""
        return []

    def notices(self, config: Config, document: Document) -> list[str]:
        """For each plan. It may raise for a mistake that the config alone does not show."""
        return []

    def packages(self, config: Config, stage: Stage) -> dict[str, str]:
        """Optional packages that it imports, each with the key that asks for it."""
        return {}

    def preflight(self, config: Config, stage: Stage, may_write: bool) -> None:
        """Tries, before anything runs, what would otherwise fail after hours."""

    def is_early(self, stage: Stage) -> bool:
        return self.early

    def calls(self, config: Config, stage: Stage, built: Container[str]) -> Iterable[Calls]:
        """What it will ask of endpoints, as far as the current stages in `built` tell. It asks nothing."""
        return ()

    def metrics(self, stage: Stage) -> list[str]:
        """Files for `dvc metrics`."""
        return []

    def losses(self, stage: Stage) -> list[str]:
        """Files with the columns `step` and `loss`, for `dvc plots`."""
        return []

    def summary(self, stages: list[Stage]) -> list[str]:
        """Lines about its current stages, for the end of a run."""
        return []


@cache
def kinds() -> dict[str, Kind]:
    found = {name: import_module(f"snaketune.kinds.{name}").KIND for name in import_module("snaketune.kinds").NAMES}
    VERSIONS.update({name: kind.version for name, kind in found.items() if kind.version})
    return found


def build(config: Config) -> dict[str, Stage]:
    """Every stage by its id, each after those that it needs."""
    servers.register(config)
    graph = Graph(config)
    for kind in kinds().values():
        kind.add(graph)
    return graph.stages


def folder_name(name: str, detail: Any) -> str:
    """`detail` tells apart things that would otherwise share it."""
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "--", name).strip(".-")[-80:].lstrip(".-") or "base"
    return readable if detail is None else f"{readable}-{hashes.of_value(detail)[:8]}"
