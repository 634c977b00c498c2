"""Finds the weights below an exported adapter, as they were when it was trained."""

from pathlib import Path

from snaketune.build import provenance
from snaketune.config import inputs
from snaketune.config.hub import ADAPTER_CONFIG
from snaketune.errors import UserError
from snaketune.models.resolved import MERGED_START
from snaketune.release.history.versions import Export
from snaketune.system import hashes
from snaketune.system.files import read_json


def on_hub(export: Path) -> tuple[str, str] | None:
    """Return the repo and the commit that an adapter names, if its base is on the Hub."""
    adapter = read_json(export / ADAPTER_CONFIG)
    return (adapter["base_model_name_or_path"], adapter["revision"]) if adapter.get("revision") else None


def files_below(export: Export) -> dict[str, Path]:
    """Return the files of a local base, by their names. Raise if they are gone or have changed."""
    trace, named = provenance.Trace(), read_json(export.folder / ADAPTER_CONFIG)["base_model_name_or_path"]
    model = export.model
    while model:
        stamp = trace.results("models")[model]
        if (model / MERGED_START).is_dir() or ADAPTER_CONFIG not in stamp["files"]:
            whole = model / MERGED_START if ADAPTER_CONFIG in stamp["files"] else model
            return {file.name: file for name in stamp["files"] if (file := model / name).parent == whole}
        if provenance.PARENT not in stamp["earlier"]:
            files = inputs.model_files(named, weights=True) if Path(named).expanduser().is_dir() else []
            if files and {*map(hashes.of_file, files)} <= {*stamp["inputs"].values()}:
                return {file.name: file for file in files}
            raise UserError(f"{named}, which lay below its adapter, has changed or is gone")
        model = next(trace.models_known_as({stamp["earlier"][provenance.PARENT]}), None)
    raise UserError(f"its model is gone, so it is not known which weights of {named} lay below its adapter")
