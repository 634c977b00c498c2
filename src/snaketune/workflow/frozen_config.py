"""What a Snakemake run hands to its jobs: the config as it was at the start, so that queued jobs ignore later edits."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from snaketune.system.files import STATE, read_json, write_json

FILE = STATE / "plan.json"
FAILURES = STATE / "failures"
THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "GOTO_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)


@dataclass
class Frozen:
    """What every job of a run reads at its start."""

    config: dict[str, Any]
    forced: list[str]
    driver: int | None
    """The process that local jobs die with. None on a cluster."""
    threads: dict[str, str]
    """The user's own thread limits. Snakemake replaces them with those of `--cores`."""

    def save(self) -> None:
        write_json(FILE, asdict(self))

    @classmethod
    def load(cls) -> Self:
        return cls(**read_json(FILE))
