"""Traces a folder of weights back to the rows that it was trained on, by the stamps of the workspace's results."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from snaketune.build import stamps, store
from snaketune.build.keys import hash_of_weights
from snaketune.system import hashes
from snaketune.system.files import RESULTS

WEIGHTS = ".safetensors"
PARENT = "the parent"
"""In the `earlier` of a model's stamp."""


def datasets_behind(folder: Path) -> list[Path]:
    """Find the datasets' results, in place or displaced, that these weights or their ancestors were trained on.

    The weights are known by their bytes, so they may be a model or a release of this workspace, or a copy of one.
    """
    trace = Trace()
    if not trace.results("models"):
        return []
    files = (file.resolve() for file in folder.glob(f"*{WEIGHTS}"))
    digests = {file.name if file.parent.name == "blobs" else hashes.of_file(file) for file in files}  # as on the Hub
    return list(dict.fromkeys(trace.of_weights(digests)))


class Trace:
    """One walk back through the workspace's results, in place or displaced."""

    def __init__(self) -> None:
        self.results = cache(_results)
        self.visited: set[Path] = set()
        self.is_complete = True
        """False once a model was met whose parent or datasets are gone."""

    def of_weights(self, digests: set[str]) -> Iterator[Path]:
        """Trace the models whose weights, or those of a release of theirs, have these hashes."""
        models = [folder for folder, stamp in self.results("models").items() if _holds(stamp, digests)]
        for stamp in self.results("releases").values():
            if _holds(stamp, digests):
                models += self.models_known_as(set(_released(stamp).values()))
        for folder in models:
            yield from self.of_model(folder)

    def model_of_release(self, release: stamps.Stamp, chosen: str) -> Path | None:
        """Find the model that a release exported. `chosen` is its name, which tells only where there were several."""
        parts = _released(release)
        wanted = {digest for part, digest in parts.items() if len(parts) == 1 or part == f"the model {chosen}"}
        return next(self.models_known_as(wanted), None)

    def models_known_as(self, wanted: set[str]) -> Iterator[Path]:
        """Find the models that later stages know by these hashes: of their weights, alone or with a calibration."""
        calibrations = {hashes.of_value(stamp["files"]) for stamp in self.results("calibrations").values()}
        for folder, stamp in self.results("models").items():
            alone = {hash_of_weights(stamp, labels) for labels in (True, False)}
            if wanted & {*alone, *(hashes.of_value([weights, each]) for weights in alone for each in calibrations)}:
                yield folder

    def of_model(self, folder: Path) -> Iterator[Path]:
        """Trace a model's result: its own datasets, its parent's, and those of a base that was made here."""
        if folder in self.visited:
            return
        self.visited.add(folder)
        model = self.results("models")[folder]
        yield from self._datasets_of(model)
        if PARENT in model["earlier"]:
            parents = list(self.models_known_as({model["earlier"][PARENT]}))
            self.is_complete &= bool(parents)
            for parent in parents:
                yield from self.of_model(parent)
        yield from self.of_weights({digest for name, digest in model["inputs"].items() if name.endswith(WEIGHTS)})

    def _datasets_of(self, model: stamps.Stamp) -> list[Path]:
        """Find the datasets behind a model's tokens, or as many of them as are left."""
        rows = {hashes.of_value(stamp["files"]): result for result, stamp in self.results("datasets").items()}
        some: list[Path] = []
        for tokens in self.results("tokens").values():
            files = {name: digest for name, digest in tokens["files"].items() if name.startswith("train.")}
            if hashes.of_value(files) == model["earlier"].get("the training tokens"):
                found = [rows[digest] for digest in tokens["earlier"].values() if digest in rows]
                if found and len(found) >= sum(part.startswith("the rows of") for part in tokens["earlier"]):
                    return found
                some = some or found
        self.is_complete = False
        return some


def _released(release: stamps.Stamp) -> dict[str, str]:
    """Return the hashes of the models that a release chose among."""
    return {part: digest for part, digest in release["earlier"].items() if part.startswith("the model")}


def _results(kind: str) -> dict[Path, stamps.Stamp]:
    folders = sorted([*RESULTS.glob(f"{kind}/[!.]*"), *store.KEPT.glob(f"{kind}/*/[!.]*")])
    return {folder: stamp for folder in folders if (stamp := stamps.read(folder))}


def _holds(stamp: stamps.Stamp, digests: set[str]) -> bool:
    """Return whether all of a result's own weights are among these. One shard may be the same in two models."""
    own = {digest for name, digest in stamp["files"].items() if name.endswith(WEIGHTS) and "/" not in name}
    return bool(own) and own <= digests
