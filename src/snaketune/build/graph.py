"""Stages, what a kind of stage must say of itself, and the graph that a config asks for."""

import re
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.config.document import Document
from snaketune.config.hub import HubRef
from snaketune.config.resources import Resources
from snaketune.inference.endpoint import server_identity
from snaketune.system import hashes
from snaketune.system.files import LOGS, RESULTS

Job = Callable[[Path], None]
"""Fills an empty folder. Checkpoints go beside that."""


@dataclass(frozen=True)
class Stage:
    """One unit of work, with one result."""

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
    def dvc_name(self) -> str:
        """Its name in dvc.yaml, which allows no slash or dot. Where two names could become one, a hash parts them."""
        name = self.id.replace("/", "_").replace(".", "-")
        return f"{name}__{hashes.of_value(self.id)[:8]}" if {"_", "."} & set(self.id) else name

    @property
    def evaluation(self) -> str:
        return self.name.partition("/")[0]

    @property
    def gpus(self) -> int:
        """On each of its nodes."""
        return getattr(self.resources, "gpu", 0)

    @property
    def nodes(self) -> int:
        return getattr(self.resources, "nodes", 1)

    def identity(self, keys: Keys) -> Identity:
        """Collect what its result depends on."""
        found = Identity()
        self.kind.identify(keys, self, found)
        return found


@dataclass
class Graph:
    """The stages of a config, as its kinds add them."""

    config: Config
    stages: dict[str, Stage] = field(default_factory=dict)

    def add(self, kind: str, name: str, needs: Sequence[str], resources: Resources | None = None, **more: Any) -> str:
        """Add a stage unless it is there, and return its id."""
        stage = Stage(kind, name, tuple(dict.fromkeys(needs)), resources or Resources(), **more)
        return self.stages.setdefault(stage.id, stage).id

    def need(self, stage_id: str) -> str:
        """Return a stage's id, after having its kind add it if it is not there yet."""
        if stage_id not in self.stages:
            kind, _, name = stage_id.partition("/")
            kinds()[kind].add_needed(self, name)
        return stage_id


class Calls(NamedTuple):
    """The calls that a stage will make to one endpoint."""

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
    improves = True
    """False if a result of an earlier version is as good as today's, and so needs no notice."""
    suffix = ""
    """Of a result that is one file."""
    priority = 1
    local = False
    """It runs beside the driver, which has the network."""
    imports: tuple[str, ...] = ()
    """The modules of its work that take seconds to import. A local run imports them once, and forks its stages."""
    in_dvc = True
    any_name = True
    """A result of the same work under another name will do."""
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
        """Add the config's stages of this kind, each after those that it needs."""

    def add_needed(self, graph: Graph, name: str) -> None:
        """Add one stage for `Graph.need`. Datasets and models are made from each other, so neither can go first."""
        raise NotImplementedError

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        """Put into `found` whatever can change the result."""

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        """Return the work function, given its own settings and its inputs' paths. It never gets the config."""
        raise NotImplementedError

    def outdated(self, stage: Stage, identity: Identity, wanted: bool) -> str:
        """Say why a stage that has no stamp must run. `wanted` says that a stage which needs it will run."""
        raise NotImplementedError

    def failed_gates(self, config: Config, stage: Stage) -> tuple[str, ...]:
        """List the failed gates of a `gated` stage. It is asked once all that the stage needs is current."""
        return ()

    def refusal(self, config: Config, stage: Stage) -> str:
        """Word the error for its failed gates."""
        return ""

    def withheld_files(self, config: Config, stage: Stage) -> list[str]:
        """Return an error for each file that was asked of a current stage, and that a gate kept out of it."""
        return []

    def notices(self, config: Config, document: Document) -> list[str]:
        """List notices for the plan. It may raise for a mistake that the config alone does not show."""
        return []

    def packages(self, config: Config, stage: Stage) -> dict[str, str]:
        """Name the optional packages that it imports, each with the key that asks for it."""
        return {}

    def preflight(self, config: Config, stage: Stage, may_write: bool) -> None:
        """Try, before anything runs, what would otherwise fail after hours."""

    def is_early(self, stage: Stage) -> bool:
        """Return whether a stage needs no weights, so that `snaketune check` builds it."""
        return False

    def calls(self, config: Config, stage: Stage, built: Container[str]) -> Iterable[Calls]:
        """Count what it will ask of endpoints, as far as the current stages in `built` tell. It asks nothing."""
        return ()

    def metrics(self, stage: Stage) -> list[str]:
        """List its files for `dvc metrics`."""
        return []

    def losses(self, stage: Stage) -> list[str]:
        """List its files with the columns `step` and `loss`, for `dvc plots`."""
        return []

    def summary(self, stages: list[Stage]) -> list[str]:
        """Return lines about its current stages, for the end of a run."""
        return []


@cache
def kinds() -> dict[str, Kind]:
    """Return each kind by its name. They are plugins: a module for each name in `snaketune.kinds.NAMES`."""
    return {name: import_module(f"snaketune.kinds.{name}").KIND for name in import_module("snaketune.kinds").NAMES}


def build(config: Config) -> dict[str, Stage]:
    """Return every stage by its id, each after those that it needs."""
    server_identity.register(config)
    graph = Graph(config)
    for kind in kinds().values():
        kind.add(graph)
    return graph.stages


def folder_name(name: str, detail: Any) -> str:
    """Make a name fit for a folder. `detail` tells apart things that would otherwise share it."""
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "--", name).strip(".-")[-80:].lstrip(".-") or "base"
    return readable if detail is None else f"{readable}-{hashes.of_value(detail)[:8]}"
