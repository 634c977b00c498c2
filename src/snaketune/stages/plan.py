"""Judges every stage of a config: is its result current, and if not, why not. It uses no network."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from snaketune.config import Config
from snaketune.config.document import Document, Problem
from snaketune.config.hub import hub_model
from snaketune.config.references import NEEDS_ADAPTER
from snaketune.errors import UserError
from snaketune.stages import gates, graph, pins, reasons, record, stamps, store
from snaketune.stages.graph import Stage
from snaketune.stages.keys import Identity, Keys, MissingInput

OLDER_SHOWN = 8


@dataclass(frozen=True)
class Verdict:
    identity: Identity
    reason: str = ""
    """Why the stage will run. Empty if it is current."""
    certain: bool = True
    """False if it only waits for earlier stages, and will do nothing should they give the same bytes."""
    kept: bool = False
    """A displaced result has its key, and only needs bringing back."""
    withheld: tuple[str, ...] = ()
    """The failed gates of a release, or of the release that a push would send. Neither will run."""

    @property
    def current(self) -> bool:
        return not self.reason and not self.withheld


class Plan:
    def __init__(self, config: Config, document: Document) -> None:
        self.config, self.document, self.stages = config, document, graph.build(config)
        self.verdicts: dict[str, Verdict] = {}
        self.notices: list[str] = []
        self._older: list[str] = []
        self._stamps: dict[str, stamps.Stamp] = {}
        keys, problems = Keys(config, self._stamps.get), []
        for stage in self.stages.values():
            try:
                self.verdicts[stage.id] = self._judge(stage, keys.of(stage))
            except MissingInput as error:
                problems.append(document.describe(error.problem))
        problems += map(document.describe, self._nothing_to_train())
        if problems:
            raise UserError("\n".join(dict.fromkeys(problems)))
        self._fetch_what_is_needed()
        if older := self._older:
            named = ", ".join(older[:OLDER_SHOWN]) + (
                f" and {more:,} more" if (more := len(older[OLDER_SHOWN:])) else ""
            )
            self.notices.append(
                f"made by an older snaketune, and still current: {named}. "
                f"To rebuild one: snaketune run --force {older[0]}"
            )

    @property
    def stale(self) -> list[Stage]:
        return [stage for stage in self.stages.values() if self.verdicts[stage.id].reason]

    @property
    def withheld(self) -> list[Stage]:
        return [s for s in self.stages.values() if s.kind == "releases" and self.verdicts[s.id].withheld]

    def _nothing_to_train(self) -> Iterator[Problem]:
        """`quantize` without `lora` needs a base that is an adapter, which a Hub name alone does not tell."""
        for name, model in self.config.models.items():
            ref = hub_model(self.config.base_of(name))
            if not ref or not model.quantize or self.config.adapter_owner(name):
                continue
            if (is_adapter := pins.known_as_adapter(ref)) is None:
                self.notices.append(
                    f"models.{name}.quantize: 4-bit weights cannot be trained themselves, so this stops once "
                    f"'{ref.repo}' is fetched, unless that is an adapter. Add `lora:`, or run `snaketune check`."
                )
            elif not is_adapter:
                yield ("models", name, "quantize"), NEEDS_ADAPTER

    def _judge(self, stage: Stage, identity: Identity) -> Verdict:
        if stage.kind == "fetch":
            return Verdict(identity, "its commit is not pinned yet" if identity.unknown else "")
        if stage.kind == graph.REPORT:
            current = not identity.unknown and report_key(stage) == identity.key
            return Verdict(identity, "" if current else "results changed" if stage.result.exists() else "not built yet")
        if stage.kind == "pushes" and (withheld := self.verdicts[stage.needs[0]].withheld):
            return Verdict(identity, withheld=withheld)
        stamp = stamps.read(stage.result)
        if stamp and not identity.unknown and stamp["key"] == identity.key and not stamps.damage(stage.result, stamp):
            self._stamps[stage.id] = stamp
            if stamp["version"] < stamps.VERSIONS[stage.kind]:
                self._older.append(stage.id)
            return Verdict(identity)
        scored = stage.kind == "releases" and all(
            self.verdicts[need].current for need in stage.needs if need.startswith(("models/", "evals/"))
        )
        if scored and (withheld := gates.failed(self.config, stage.name)):
            return Verdict(identity, withheld=withheld)
        reason = why(stage, identity)
        kept = store.kept_folder(stage, identity.key)
        if stage.kind != "pushes" and not identity.unknown and stamps.holds(kept, identity.key):
            self._stamps[stage.id] = stamps.read(kept) or {}
            return Verdict(identity, f"{reason}; the earlier result returns", kept=True)
        if reason:
            return Verdict(identity, reason)
        return Verdict(identity, f"only if {' or '.join(identity.unknown[:3])} comes out differently", certain=False)

    def _fetch_what_is_needed(self) -> None:
        """A pinned input is downloaded again only if a stage may read it."""
        wanted = {need for stage in self.stale if not self.verdicts[stage.id].kept for need in stage.needs}
        commits = record.read("hub")
        for stage in self.stages.values():
            pinned = stage.ref and commits.get(stage.ref.pin)
            if stage.ref and pinned and stage.id in wanted and not pins.downloaded(stage.ref, pinned):
                self.verdicts[stage.id] = Verdict(self.verdicts[stage.id].identity, "not downloaded yet")


def why(stage: Stage, identity: Identity) -> str:
    """What sets the stage apart from its result, as far as is known."""
    stamp = stamps.read(stage.result)
    if stamp is None:
        return "its stamp is missing or damaged" if stage.result.exists() else "not built yet"
    found = reasons.differences(stamp, identity)
    if not found and not identity.unknown and stamp["key"] != identity.key:
        return "its inputs changed"
    return ", ".join(found) or stamps.damage(stage.result, stamp) or ""


def report_key(stage: Stage) -> str | None:
    """The page is one file, so it carries its own key."""
    if not stage.result.is_file():
        return None
    page = stage.result.read_bytes()
    found = re.search(rb'name="snaketune-key" content="(\w+)"', page[:1000])
    return found[1].decode() if found and page.rstrip().endswith(b"</html>") else None
