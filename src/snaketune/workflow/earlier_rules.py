"""What the Snakefile and rules of earlier releases call, and today's do not. A workspace may hold a copy of them."""

from snaketune.build.graph import Kind, Stage
from snaketune.workflow import markers


class RuleStage(Stage):
    """A stage as rules see it."""

    @property
    def does(self) -> Kind:
        return self.kind


class EarlierRules:
    """A part of `Driver`."""

    stages: dict[str, Stage]

    def of(self, kind: str) -> list[Stage]:
        return [stage for stage in self.stages.values() if stage.kind_name == kind]

    def all_done(self, *kinds: str) -> list[str]:
        return [str(markers.marker(stage.id)) for kind in kinds for stage in self.of(kind)]

    def start(self) -> None:
        """Do nothing. A run follows Snakemake's events, and needs no hook."""

    finish = start
