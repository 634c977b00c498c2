"""Our stages in dvc.yaml, generated from the config. Whatever else the file holds is the user's, and stays.

DVC only stores. Every stage calls the runner and keeps its output (`persist`). The first stage, `plan`, always runs:
it writes a fingerprint of each stage's own settings and files, so that DVC calls the runner whenever a key may differ.
The last, `close`, always runs too: it pushes, which DVC must never take for done, and reports withheld releases.
"""

import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from snaketune.build import dvc_lock, option_order, stamps, store
from snaketune.build.graph import Stage
from snaketune.build.migrations import trl_defaults
from snaketune.build.plan import Plan
from snaketune.config import DEFAULT_CONFIG
from snaketune.config.document import LOADER
from snaketune.errors import UserError
from snaketune.system import hashes, imports
from snaketune.system.files import RESULTS, STATE, write_text

FILE = Path("dvc.yaml")
FINGERPRINTS = STATE / "fingerprints"
GUARD, LAST = "plan", "close"
HEADER = "# snaketune rewrites the stages that call `snaketune run`, from config/config.yaml. Your own are kept.\n"
CURVES = "training loss"


def stored(plan: Plan) -> list[Stage]:
    """List the stages whose results DVC keeps."""
    return [stage for stage in plan.stages.values() if stage.kind.in_dvc]


def read() -> dict[str, Any]:
    return dvc_lock.parse(FILE)


def _own_stages(document: dict[str, Any]) -> list[str]:
    stages = (document.get("stages") or {}).items()
    return [name for name, entry in stages if re.fullmatch(r"snaketune run \S+", str((entry or {}).get("cmd")))]


def users_outputs() -> list[str]:
    """List the outputs of the user's own stages."""
    document = read()
    own, stages = set(_own_stages(document)), document.get("stages") or {}
    outs = (out for name in stages if name not in own for out in stages[name].get("outs", []))
    return [path for out in outs for path in ([out] if isinstance(out, str) else out)]


def order() -> dict[str, list[str]]:
    """Return the results and missing files that each of our stages waits for. DVC goes by what it read at its start."""
    document, made = read(), (f"{RESULTS}/", *users_outputs())
    deps = {name: document["stages"][name].get("deps", []) for name in _own_stages(document) if name != LAST}
    return {
        name: sorted(dep for dep in each if dep.startswith(made) or not Path(dep).exists())
        for name, each in deps.items()
    }


def notices() -> list[str]:
    """Warn of a date without quotes in the config, on which `dvc params diff` and `dvc exp show` fail."""
    events = yaml.parse(DEFAULT_CONFIG.read_bytes(), LOADER) if dvc_lock.in_use() and DEFAULT_CONFIG.exists() else ()
    with suppress(yaml.YAMLError):  # the run had another config
        for event in (each for each in events if isinstance(each, yaml.ScalarEvent) and not each.style):
            if event.start_mark and re.fullmatch(r"\d{4}-\d\d-\d\d([ T]\d+:\d\d:\d\d.*)?", event.value):
                place = f"{DEFAULT_CONFIG}:{event.start_mark.line + 1}"
                return [f"{place}: `dvc exp show` cannot read {event.value}. Put quotes round each date."]
    return []


def _fingerprint(stage: Stage) -> Path:
    return FINGERPRINTS / f"{stage.id}.txt"


def _raw_files(plan: Plan, stage: Stage) -> list[str]:
    """List the user's files and folders that a stage reads. `~` differs by machine, so is left to the fingerprint."""
    identity, found = plan.verdicts[stage.id].identity, []
    for named, files in identity.paths.items():
        whole = named in identity.missing or (files and Path(named).is_dir() and not RESULTS.is_relative_to(named))
        found += [] if named.startswith("~") else [Path(named)] if whole else files
    return [path.as_posix().replace("${", "\\${") for path in found]


def _merged(document: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Put our part into the document, in place."""
    fingerprints = [{str(FINGERPRINTS): {"cache": False}}]
    ours: dict[str, Any] = {GUARD: {"cmd": "snaketune run --dvc-plan", "always_changed": True, "outs": fingerprints}}
    for stage in stored(plan):
        earlier = [str(plan.stages[need].result) for need in stage.needs if plan.stages[need].kind.in_dvc]
        ours[stage.dvc_name] = {
            "cmd": f"snaketune run {stage.id}",
            "deps": list(dict.fromkeys([str(_fingerprint(stage)), *earlier, *_raw_files(plan, stage)])),
            "outs": [{str(stage.result): {"persist": True}}],
        }
    needed = {need for stage in stored(plan) for need in stage.needs}
    last = [str(stage.result) for stage in stored(plan) if stage.id not in needed]
    ours[LAST] = {"cmd": "snaketune run --dvc-close", "always_changed": True, "deps": last}
    own, stages = set(_own_stages(document)), document.get("stages") or {}
    if taken := next((name for name in ours if name in stages and name not in own), None):
        raise UserError(f"{FILE}: your stage '{taken}' has the name of one of snaketune's. Rename yours.")
    for name in own - ours.keys():
        del stages[name]
    stages.update({name: entry for name, entry in ours.items() if stages.get(name) != entry})
    document["stages"] = stages
    curves = {file: "loss" for stage in stored(plan) for file in stage.kind.losses(stage)}
    sections: dict[str, list[Any]] = {
        "params": [DEFAULT_CONFIG.as_posix()],
        "metrics": [file for stage in stored(plan) for file in stage.kind.metrics(stage)],
        "plots": [{CURVES: {"x": "step", "y": curves}}] if curves else [],
    }
    for section, entries in sections.items():
        entries += [each for each in document.get(section) or [] if not _is_ours(each)]
        if not entries:
            document.pop(section, None)
        elif document.get(section) != entries:
            document[section] = entries
    return document


def _is_ours(entry: Any) -> bool:
    if isinstance(entry, str):
        return entry == DEFAULT_CONFIG.as_posix() or Path(entry).match(f"{RESULTS}/*/*/*/metrics.json")
    return CURVES in entry


def text(plan: Plan) -> str:
    """Return dvc.yaml as it should be, with the user's comments and spelling."""
    from ruamel.yaml import YAML

    before, written, editor = FILE.read_text() if FILE.exists() else "", io.StringIO(), YAML()
    editor.width, editor.preserve_quotes = 4096, True
    editor.dump(_merged(editor.load(re.sub(r"\A# (Generated by )?snaketune .*\n", "", before)) or {}, plan), written)
    return HEADER + written.getvalue()


def refresh(plan: Plan) -> bool:
    """Bring dvc.yaml up to date, and return whether it had to be written."""
    if changes := _merged(read(), plan) != read():
        write_text(FILE, text(plan))
    return changes


def write_fingerprints(plan: Plan) -> None:
    """Write a hash of all that can make each stage stale and that is no earlier result, which DVC watches itself."""
    for stage in stored(plan):
        identity = plan.verdicts[stage.id].identity
        stamp = store.stamp_for(stage.result, identity)
        if stamp and plan.verdicts[stage.id].current and trl_defaults.stands_in(stamp, identity):
            identity = trl_defaults.former(identity) or identity  # which dvc.lock knows it by
        others = [
            identity.labels,
            stamp and imports.changed(stamp["imported"]),
            stamp and stamps.changed_images(stamp, identity),
            sorted(identity.must_hold),
            identity.endpoints,
            identity.changed_outside,
            option_order.order_of(identity.settings),
        ]
        parts = [identity.settings, identity.inputs, *filter(None, others)]
        write_text(_fingerprint(stage), hashes.of_value(parts) + "\n")
