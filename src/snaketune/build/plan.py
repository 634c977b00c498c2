"""Judges every stage of a config: is its result current, and if not, why not. It uses no network."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from snaketune.build import graph, reasons, stamps, store
from snaketune.build.graph import Stage
from snaketune.build.keys import Identity, Keys
from snaketune.build.migrations import older_results, trl_defaults
from snaketune.config import Config
from snaketune.config.document import Document
from snaketune.errors import UserError
from snaketune.system import hashes
from snaketune.terminal import first_few


@dataclass(frozen=True)
class StageStatus:
    """Whether a stage is current, and if not, why it will run."""

    identity: Identity
    reason: str = ""
    """Why the stage will run. Empty if it is current."""
    certain: bool = True
    """False if it only waits for earlier stages, and will do nothing should they give the same bytes."""
    kept: bool = False
    """The workspace holds its result, displaced or under another name, and that only needs putting into place."""
    withheld: tuple[str, ...] = ()
    """The failed gates of this stage, or of one that it needs."""
    found: Path | None = None
    """Where the `kept` result lies."""

    @property
    def current(self) -> bool:
        return not self.reason and not self.withheld


class Plan:
    """Every stage of a config, each with its status."""

    def __init__(self, config: Config, document: Document, lenient: bool = False) -> None:
        """If `lenient`, a missing file is no error until `require_files`, since a user's own rule may make it."""
        self.config, self.document, self.stages = config, document, graph.build(config)
        self.verdicts: dict[str, StageStatus] = {}
        self._older: list[str] = []
        self._by_trl: list[str] = []
        self._misgraded: list[str] = []
        self._stamps: dict[str, stamps.Stamp] = {}
        self._shelf = store.Shelf()
        keys = Keys(config, self._stamps.get)
        for stage in self.stages.values():
            self.verdicts[stage.id] = self._judge(stage, stage.identity(keys))
        self.notices = [notice for kind in graph.kinds().values() for notice in kind.notices(config, document)]
        self.notices += older_results.notices(config)
        if not lenient:
            self.require_files()
        for need in {need for stage in self.stale if not self.verdicts[stage.id].kept for need in stage.needs}:
            if not (stage := self.stages[need]).kind.version:
                identity = self.verdicts[need].identity
                self.verdicts[need] = StageStatus(identity, stage.kind.outdated(stage, identity, wanted=True))
        self.notices += self._misgraded
        if self._by_trl:
            self.notices.append(
                f"trained with TRL's defaults, and still current: {first_few(self._by_trl)}. The next training takes "
                "the values that snaketune chooses. CHANGELOG.md has the lines that keep TRL's."
            )
        if older := self._older:
            self.notices.append(
                f"made by an older snaketune, and still current: {first_few(older)}. "
                f"To rebuild one: snaketune run --force {older[0]}"
            )

    def anew(self) -> "Plan":
        """Judge the same config again, by the results as they now are."""
        return Plan(self.config, self.document, lenient=True)

    @property
    def stale(self) -> list[Stage]:
        return [stage for stage in self.stages.values() if self.verdicts[stage.id].reason]

    @property
    def withheld(self) -> list[Stage]:
        """The stages whose own gates failed."""
        held = [stage for stage in self.stages.values() if self.verdicts[stage.id].withheld]
        return [stage for stage in held if not any(self.verdicts[need].withheld for need in stage.needs)]

    def require_files(self, to_be_made: Callable[[str], object] = lambda _: False) -> None:
        """Raise for each file that the config names and that is missing, unless it is yet to be made."""
        missing = (entry for verdict in self.verdicts.values() for entry in verdict.identity.missing.items())
        if problems := [self.document.describe(error.problem) for path, error in missing if not to_be_made(path)]:
            raise UserError("\n".join(dict.fromkeys(problems)))

    @cached_property
    def twins(self) -> dict[str, str]:
        """Each stage that would do the very work of an earlier one, and so should wait for that one's result."""
        first: dict[str, str] = {}
        work: dict[str, str] = {}
        for stage in self.stages.values():
            identity, needs = self.verdicts[stage.id].identity, [work[need] for need in stage.needs]
            own = [stage.kind_name, identity.settings, identity.inputs, needs]
            work[stage.id] = first.setdefault(hashes.of_value(own), stage.id) if stage.kind.any_name else stage.id
        return {stage: twin for stage, twin in work.items() if twin != stage}

    def _judge(self, stage: Stage, identity: Identity) -> StageStatus:
        if not stage.kind.version:
            return StageStatus(identity, stage.kind.outdated(stage, identity, wanted=False))
        needs = [self.verdicts[need] for need in stage.needs if self.stages[need].kind.version]
        if withheld := next((need.withheld for need in needs if need.withheld), None):
            return StageStatus(identity, withheld=withheld)
        # Gates go before the stamp: an export that passed an earlier snaketune's may fail today's.
        if all(need.current for need in needs) and (withheld := stage.kind.failed_gates(self.config, stage)):
            return StageStatus(identity, withheld=withheld)
        if stamp := store.current(stage.result, identity):
            self._stamps[stage.id] = stamp
            if stamp["version"] < stage.kind.version and stage.kind.improves:
                self._older.append(stage.id)
            if trl_defaults.stands_in(stamp, identity):
                self._by_trl.append(stage.id)
            if mended := _mended_graders(stage, identity):
                self._misgraded.append(
                    f"{stage.id} was made when {', '.join(mended)} could give wrong scores, and is still current. "
                    f"To make it with the mended ones: snaketune run --force {stage.id}"
                )
            return StageStatus(identity)
        if found := self._shelf.find(stage, identity):
            self._stamps[stage.id] = stamps.read(found) or {}
            return StageStatus(identity, how_found(stage, identity, found), kept=True, found=found)
        if reason := why(stage, identity):
            return StageStatus(identity, reason)
        return StageStatus(
            identity, f"only if {' or '.join(identity.unknown[:3])} comes out differently", certain=False
        )


def _mended_graders(stage: Stage, identity: Identity) -> list[str]:
    """Name the graders that have been mended since they shaped a stage's result."""
    stamp = store.stamp_for(stage.result, identity) if identity.graders else None
    used = stamp["graders"] if stamp else {}
    return [name for name, version in identity.graders.items() if used.get(name, version) < version]


def why(stage: Stage, identity: Identity) -> str:
    """Say what sets a stage apart from its result, as far as is known."""
    stamp = store.stamp_for(stage.result, identity)
    if stamp is None:
        return "its stamp is missing or damaged" if stage.result.exists() else "not built yet"
    found = reasons.differences(stamp, identity)
    if not found and not identity.unknown and stamp["key"] != identity.key:
        return "its inputs changed"
    if not found and older_results.is_lacking(stage.result, stamp, identity):
        return "an older snaketune made it, without all that is now read of it"
    return ", ".join(found) or stamps.damage(stage.result, stamp) or ""


def how_found(stage: Stage, identity: Identity, found: Path) -> str:
    """Say why a stage needs no work, though it is not current."""
    if found == stage.result:
        return "a path that it names has moved, and is rewritten"
    if store.owner(found) == stage.id:
        return f"{why(stage, identity)}; the earlier result returns"
    return f"it takes the result of {store.owner(found)}, which is the same work"
