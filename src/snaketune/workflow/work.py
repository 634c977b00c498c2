"""The runner's way to have a stage's work done."""

from pathlib import Path

from snaketune.build.graph import Stage
from snaketune.config import Config


def do(config: Config, stage: Stage, out: Path, key: str) -> None:
    stage.kind.job(config, stage, key)(out)
