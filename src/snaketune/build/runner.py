"""The one runner, which Snakemake and DVC both call. Work whose result the workspace holds is not done again."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

from snaketune.backends.dvc import dvc_cache
from snaketune.build import graph, option_order, plan, reasons, stamps, store
from snaketune.build.graph import Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config, lockfile
from snaketune.errors import UserError
from snaketune.inference.endpoint import forcing
from snaketune.system import imports, locks
from snaketune.system.files import RESULTS, discard, read_json, write_json
from snaketune.terminal import say

Work = Callable[[Config, Stage, Path, str], None]
"""Given the config, the stage, an empty folder and the key, it has the stage's kind fill the folder."""
WATCHED, ORDER = "watched.json", "order.json"


def run(config: Config, stage: Stage, work: Work, force: bool = False) -> tuple[str, ...]:
    """Returns the failed gates, if they withhold the stage."""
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
    identity = Keys(config, cache(partial(_whole_stamp, stage))).of(stage)
    for error in identity.missing.values():
        raise error
    if identity.unknown:
        raise UserError(f"it needs {identity.unknown[0]}, which is not there yet. Run the whole workflow.")
    return identity


def _failed_gates(config: Config, stages: dict[str, Stage], stage: Stage) -> tuple[str, ...]:
    for need in (stages[need] for need in stage.needs if stages[need].kind.version):
        if need.kind.gated and (failed := _failed_gates(config, stages, need)):
            return failed
        if not stamps.serving(need.result, identify(config, need)):
            raise UserError(f"it needs {need.id}, which is not current. Run the whole workflow.")
    return stage.kind.failed_gates(config, stage)


def _whole_stamp(stage: Stage, earlier: str) -> stamps.Stamp | None:
    stamp = stamps.read(RESULTS / earlier)
    if stamp and (damage := stamps.damage(RESULTS / earlier, stamp)):
        raise UserError(f"{stage.id} needs {earlier}, whose {damage}. Run the whole workflow again.")
    return stamp


def _found(stage: Stage, identity: Identity, scratch: Path) -> bool:
    """Looks for a result of this work: in place, displaced, under another name, or in DVC's cache."""
    now = lockfile.read(stage.kind_name)
    if stamps.current(stage.result, identity):
        say("current: nothing that it depends on has changed")
    elif found := store.Shelf().find(stage, identity):
        say(plan.how_found(stage, identity, found))
        store.take(stage, identity, found, scratch)
    elif not stage.kind.costly or stamps.holds(stage.result, identity.key):  # a file beside the key has changed
        return False
    elif any(
        dvc_cache.restore(Stage(stage.kind_name, name), key, scratch) and stamps.serving(scratch, identity)
        for name, key in now.items()
        if key == identity.key
    ):
        say("restored from DVC's cache")
        stamps.relabel(scratch, identity)
        store.install(stage, identity.key, scratch)
    elif names := [
        name for name, key in lockfile.committed(stage.kind_name).items() if key == identity.key == now.get(name)
    ]:
        pull = "`dvc pull`" if stage.name in names else f"`git checkout dvc.yaml` and `dvc pull`, as '{names[0]}'"
        raise UserError(
            f"git records this model as trained, but {stage.result} is missing or damaged. Fetch it with {pull}, "
            f"or train it anew with `snakemake -R {stage.rule}`."
        )
    else:
        return False
    return True


def _take_up(config: Config, stage: Stage, identity: Identity, folder: Path) -> None:
    """Unfinished work goes on, also from under a name that the config has dropped, unless what it read has changed."""
    for other in store.WORK.glob(f"{store.pattern(stage)}/{identity.key}") if stage.kind.costly else ():
        name = other.parent.relative_to(store.WORK).as_posix()
        if not folder.exists() and name not in graph.build(config):
            with locks.hold_stage(name):
                folder.parent.mkdir(parents=True, exist_ok=True)
                other.rename(folder)
    watched = read_json(folder / WATCHED) if (folder / WATCHED).exists() else identity.watched
    reordered = (folder / ORDER).exists() and option_order.changed(read_json(folder / ORDER), identity.settings)
    if watched != identity.watched or reordered or imports.changed(imports.listed(folder)):
        discard(folder)
    write_json(folder / WATCHED, identity.watched)
    write_json(folder / ORDER, option_order.order_of(identity.settings))


def _make(config: Config, stage: Stage, identity: Identity, out: Path, work: Work) -> None:
    if not stage.kind.cacheable or not stamps.serving(out, identity):
        discard(out)
        out.mkdir()
        if not stage.kind.cacheable:  # it acts outside the workspace, where a failure halfway still changes things
            (stage.result / stamps.NAME).unlink(missing_ok=True)
        with imports.listed_in(out.parent):
            work(config, stage, out, identity.key)
        imported = imports.listed(out.parent)
        if changes := reasons.differences(vars(identity) | {"imported": imported}, identify(config, stage)):
            discard(out.parent)  # its checkpoints, too, may have seen both versions
            raise UserError(f"while it ran, {', '.join(changes)}. Run it again.")
        stamps.write(out, stage.kind_name, identity, imported)
    store.install(stage, identity.key, out)


def _tidy(stage: Stage, folder: Path) -> None:
    """Checkpoints that the config asked for outlive the run, apart from those that a later run could resume."""
    if (folder / store.KEEP_CHECKPOINTS).exists():
        target = store.CHECKPOINTS / stage.name / folder.name
        target.parent.mkdir(parents=True, exist_ok=True)
        discard(target)
        folder.rename(target)
    discard(folder)
