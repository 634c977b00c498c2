"""The one runner, which Snakemake and DVC both call. If a stage's stamp has its key, it does nothing."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from snaketune.config import Config
from snaketune.errors import UserError
from snaketune.stages import dvc_cache, gates, graph, locks, plan, reasons, record, stamps, store
from snaketune.stages.files import RESULTS, discard
from snaketune.stages.graph import Stage
from snaketune.stages.keys import Identity, Keys
from snaketune.terminal import say

Work = Callable[[Config, Stage, Path, str], None]
"""Given the config, the stage, an empty folder and the key, it fills the folder. Checkpoints go beside that."""


def run(config: Config, stage: Stage, work: Work, force: bool = False) -> None:
    with locks.hold_stage(stage.id):
        if stage.kind == "fetch":
            work(config, stage, Path(), "")
            return
        if stage.kind in ("releases", "pushes") and _withheld(config, stage):
            return
        identity = _identify(config, stage)
        if stage.kind == graph.REPORT:
            if force or plan.report_key(stage) != identity.key:
                work(config, stage, RESULTS, identity.key)
            return
        folder = store.work_folder(stage, identity.key)
        if force or not _found(stage, identity, folder / "result"):
            say(f"running: {'forced' if force else plan.why(stage, identity)}")
            _make(config, stage, identity, folder / "result", work)
        if stage.kind == "models":
            record.write("models", stage.name, identity.key)
        _tidy(stage, folder)


def _withheld(config: Config, stage: Stage) -> bool:
    """A failed gate is no failure of the job, so that other releases and the report go on. The run ends non-zero."""
    stages = graph.build(config)
    release = stages[f"releases/{stage.name}"]
    key = _identify(config, release).key
    for need in (stages[need] for need in release.needs if need.startswith(("models/", "evals/"))):
        if not stamps.holds(need.result, _identify(config, need).key):
            raise UserError(f"it needs {need.id}, which is not current. Run the whole workflow.")
    if failed := gates.failed(config, stage.name):
        say(f"withheld: {'; '.join(failed)}" if stage.kind == "releases" else "nothing is pushed")
    elif stage.kind == "pushes" and not stamps.holds(release.result, key):
        raise UserError(f"it needs {release.id}, which is not current. Run the whole workflow.")
    return bool(failed)


def _identify(config: Config, stage: Stage) -> Identity:
    identity = Keys(config, cache(partial(_whole_stamp, stage))).of(stage)
    if identity.unknown:
        raise UserError(f"it needs {identity.unknown[0]}, which is not there yet. Run the whole workflow.")
    return identity


def _whole_stamp(stage: Stage, earlier: str) -> stamps.Stamp | None:
    stamp = stamps.read(RESULTS / earlier)
    if stamp and (damage := stamps.damage(RESULTS / earlier, stamp)):
        raise UserError(f"{stage.id} needs {earlier}, whose {damage}. Run the whole workflow again.")
    return stamp


def _found(stage: Stage, identity: Identity, scratch: Path) -> bool:
    """Looks for a result with this key: in place, displaced, or in DVC's cache."""
    if stamps.holds(stage.result, identity.key):
        say("current: nothing that it depends on has changed")
    elif stage.kind == "pushes":  # the Hub may hold something else by now
        return False
    elif stamps.holds(store.kept_folder(stage, identity.key), identity.key):
        say(f"the earlier result returns: {plan.why(stage, identity)}")
        store.bring_back(stage, identity.key)
    elif stage.kind != "models" or record.read("models").get(stage.name) != identity.key:
        return False
    elif dvc_cache.restore(stage, identity.key, scratch):
        say("restored from DVC's cache")
        store.install(stage, identity.key, scratch)
    elif record.committed("models").get(stage.name) == identity.key:
        raise UserError(
            f"git records this model as trained, but {stage.result} is missing or damaged. Fetch it with `dvc pull`, "
            f"or train it anew with `snakemake -R {stage.rule}`."
        )
    else:
        return False
    return True


def _make(config: Config, stage: Stage, identity: Identity, out: Path, work: Work) -> None:
    if stage.kind == "pushes" or not stamps.holds(out, identity.key):
        discard(out)
        out.mkdir(parents=True)
        if stage.kind == "pushes":  # one that fails halfway has still changed what the Hub holds
            (stage.result / stamps.NAME).unlink(missing_ok=True)
        work(config, stage, out, identity.key)
        after = _identify(config, stage)
        if after.key != identity.key:
            # Its checkpoints, too, may have seen both versions.
            discard(out.parent)
            before = {"settings": identity.settings, "inputs": identity.inputs, "earlier": identity.earlier}
            raise UserError(f"while it ran, {', '.join(reasons.differences(before, after))}. Run it again.")
        stamps.write(out, stage.kind, identity)
    store.install(stage, identity.key, out)


def _tidy(stage: Stage, folder: Path) -> None:
    """Checkpoints that the config asked for outlive the run, apart from those that a later run could resume."""
    if (folder / store.KEEP_CHECKPOINTS).exists():
        target = store.CHECKPOINTS / stage.name / folder.name
        target.parent.mkdir(parents=True, exist_ok=True)
        discard(target)
        folder.rename(target)
    discard(folder)
