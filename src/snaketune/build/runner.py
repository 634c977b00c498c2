"""The one runner, which Snakemake and DVC both call. Work whose result the workspace holds is not done again."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

from snaketune.build import dvc_cache, graph, image_files, plan, reasons, stamps, store
from snaketune.build.graph import Stage
from snaketune.build.keys import Identity, Keys
from snaketune.build.migrations import format_1, trl_defaults
from snaketune.config import Config, lockfile
from snaketune.errors import UserError
from snaketune.inference.endpoint import forcing
from snaketune.system import imports, locks
from snaketune.system.files import RESULTS, discard
from snaketune.terminal import say

Work = Callable[[Config, Stage, Path, str], None]


def do_work(config: Config, stage: Stage, out: Path, key: str) -> None:
    """Have the stage's kind fill the empty folder `out`."""
    stage.kind.job(config, stage, key)(out)


def run(config: Config, stage: Stage, work: Work = do_work, force: bool = False) -> tuple[str, ...]:
    """Make a stage current. Return the failed gates, if they withhold it."""
    with locks.hold_stage(stage.id), forcing.forced() if force else nullcontext():
        if force and stage.baseline and config.is_endpoint(stage.model):  # it only copies its baseline's scores
            run(config, graph.build(config)[stage.baseline], work, force)
        if stage.kind.gated and (failed := _failed_gates(config, graph.build(config), stage)):
            say(f"withheld: {'; '.join(failed)}")
            return failed
        identity = identify(config, stage)
        if not stage.kind.version:
            if force or stage.kind.outdated(stage, identity, wanted=True):
                work(config, stage, stage.result, identity.key)
            return ()
        folder = store.work_folder(stage, identity.key)
        if force or not _found(stage, identity, folder / "result"):
            say(f"running: {'forced' if force else plan.why(stage, identity)}")
            _take_up(config, stage, identity, folder)
            _make(config, stage, identity, folder / "result", work)
        if stage.kind.costly:
            lockfile.write(stage.kind_name, stage.name, identity.key)
        _tidy(stage, folder)
    return ()


def identify(config: Config, stage: Stage) -> Identity:
    """Return a stage's identity from the results that are in place. Raise if one that it needs is not."""
    identity = stage.identity(Keys(config, cache(partial(_whole_stamp, stage))))
    for error in identity.missing.values():
        raise error
    if identity.unknown:
        raise UserError(f"it needs {identity.unknown[0]}, which is not there yet. Run the whole workflow.")
    return identity


def _failed_gates(config: Config, stages: dict[str, Stage], stage: Stage) -> tuple[str, ...]:
    for need in (stages[need] for need in stage.needs if stages[need].kind.version):
        if need.kind.gated and (failed := _failed_gates(config, stages, need)):
            return failed
        if not store.serving(need.result, identify(config, need)):
            raise UserError(f"it needs {need.id}, which is not current. Run the whole workflow.")
    return stage.kind.failed_gates(config, stage)


def _whole_stamp(stage: Stage, earlier: str) -> stamps.Stamp | None:
    stamp = stamps.read(RESULTS / earlier)
    if stamp and (damage := stamps.damage(RESULTS / earlier, stamp)):
        raise UserError(f"{stage.id} needs {earlier}, whose {damage}. Run the whole workflow again.")
    return stamp


def _found(stage: Stage, identity: Identity, scratch: Path) -> bool:
    """Look for a result of this work, and put it into place: displaced, under another name, or in DVC's cache."""
    if store.current(stage.result, identity):
        say("current: nothing that it depends on has changed")
        return True
    if found := store.Shelf().find(stage, identity):
        say(plan.how_found(stage, identity, found))
        store.take(stage, identity, found, scratch)
        return True
    return stage.kind.costly and _restored(stage, identity, scratch)


def _restored(stage: Stage, identity: Identity, scratch: Path) -> bool:
    """Take a lost result that snaketune.lock records out of DVC's cache. Raise if only `dvc pull` can bring it."""
    keys = trl_defaults.keys_for(identity)

    def is_at_hand(folder: Path) -> bool:
        """Such a result is not lost, but stale or of other work."""
        return bool((stamp := stamps.whole(folder)) and format_1.keys_of(stamp).intersection(keys))

    if is_at_hand(stage.result):
        return False
    recorded = []
    for other in (Stage(stage.kind_name, name) for name, key in lockfile.read(stage.kind_name).items() if key in keys):
        if (is_cached := dvc_cache.restore(other, keys, scratch)) and store.serving(scratch, identity):
            say("restored from DVC's cache")
            stamps.relabel(scratch, identity)
            store.install(stage, identity.key, scratch)
            return True
        if not is_at_hand(scratch if is_cached else other.result):
            recorded.append(other.name)
    if names := [name for name, key in lockfile.committed(stage.kind_name).items() if key in keys and name in recorded]:
        pull = "`dvc pull`" if stage.name in names else f"`git checkout dvc.yaml` and `dvc pull`, as '{names[0]}'"
        raise UserError(
            f"git records this model as trained, but {stage.result} is missing or damaged. Fetch it with {pull}, "
            f"or train it anew with `snakemake -R {stage.rule}`."
        )
    return False


def _take_up(config: Config, stage: Stage, identity: Identity, folder: Path) -> None:
    """Go on with unfinished work, also from under a name that the config has dropped, unless its code has changed."""
    trl_defaults.upgrade_work(folder.parent, identity)
    keys = trl_defaults.keys_for(identity) if stage.kind.costly else []
    for other in (other.parent for key in keys for other in store.WORK.glob(f"{store.pattern(stage)}/{key}")):
        name = other.relative_to(store.WORK).as_posix()
        if not folder.exists() and name not in graph.build(config):
            with locks.hold_stage(name):
                trl_defaults.upgrade_work(other, identity)
                if (other / identity.key).exists():
                    folder.parent.mkdir(parents=True, exist_ok=True)
                    (other / identity.key).rename(folder)
    if imports.changed(imports.listed(folder)):
        discard(folder)
    format_1.mark_work(folder)


def _make(config: Config, stage: Stage, identity: Identity, out: Path, work: Work) -> None:
    assert stage.kind.version
    if not stage.kind.cacheable or not store.serving(out, identity):
        discard(out)
        out.mkdir()
        if not stage.kind.cacheable:  # it acts outside the workspace, where a failure halfway still changes things
            (stage.result / stamps.NAME).unlink(missing_ok=True)
        with imports.listed_in(out.parent):
            work(config, stage, out, identity.key)
        imported, images = imports.listed(out.parent), image_files.listed(out.parent)
        as_read = vars(identity) | {"imported": imported, "image_files": images}
        if changes := reasons.differences(as_read, identify(config, stage)):
            discard(out.parent)  # its checkpoints, too, may have seen both versions
            raise UserError(f"while it ran, {', '.join(changes)}. Run it again.")
        stamps.write(out, *trl_defaults.as_trained(out, stage.kind.version, identity), imported, images)
    store.install(stage, identity.key, out)


def _tidy(stage: Stage, folder: Path) -> None:
    """Delete the work folder, or move it aside if the config asked to keep its checkpoints."""
    if (folder / store.KEEP_CHECKPOINTS).exists():
        target = store.CHECKPOINTS / stage.name / folder.name
        target.parent.mkdir(parents=True, exist_ok=True)
        discard(target)
        folder.rename(target)
    discard(folder)
