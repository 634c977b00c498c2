"""Traces a folder of weights back to the rows that it was trained on, by the stamps of the workspace's results."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from snaketune.build import stamps, store
from snaketune.build.keys import hash_of_weights
from snaketune.system import hashes
from snaketune.system.files import RESULTS

WEIGHTS = ".safetensors"


def datasets_behind(folder: Path) -> list[Path]:
    """Find the datasets' results, in place or displaced, that these weights or their ancestors were trained on.

    The weights are known by their bytes, so they may be a model or a release of this workspace, or a copy of one.
    """
    trace = _Trace()
    if not trace.results("models"):
        return []
    files = (file.resolve() for file in folder.glob(f"*{WEIGHTS}"))
    digests = {file.name if file.parent.name == "blobs" else hashes.of_file(file) for file in files}  # as on the Hub
    return list(dict.fromkeys(trace.of_weights(digests)))


class _Trace:
    def __init__(self) -> None:
        self.results = cache(_results)
        self.visited: set[Path] = set()

    def of_weights(self, digests: set[str]) -> Iterator[Path]:
        for folder, stamp in self.results("models").items():
            if _holds(stamp, digests):
                yield from self.of_model(folder, stamp)
        for stamp in self.results("releases").values():
            if _holds(stamp, digests):
                yield from self.of_models(
                    {each for part, each in stamp["earlier"].items() if part.startswith("the model")}
                )

    def of_models(self, wanted: set[str]) -> Iterator[Path]:
        """Trace the models that later stages know by these hashes."""
        for folder, stamp in self.results("models").items():
            if wanted & {hash_of_weights(stamp, labels) for labels in (True, False)}:
                yield from self.of_model(folder, stamp)

    def of_model(self, folder: Path, model: stamps.Stamp) -> Iterator[Path]:
        if folder in self.visited:
            return
        self.visited.add(folder)
        rows = {hashes.of_value(stamp["files"]): result for result, stamp in self.results("datasets").items()}
        for tokens in self.results("tokens").values():
            files = {name: digest for name, digest in tokens["files"].items() if name.startswith("train.")}
            found = [rows[digest] for digest in tokens["earlier"].values() if digest in rows]
            if found and hashes.of_value(files) == model["earlier"].get("the training tokens"):
                yield from found
                break
        yield from self.of_models({model["earlier"].get("the parent", "")})
        yield from self.of_weights({digest for name, digest in model["inputs"].items() if name.endswith(WEIGHTS)})


def _results(kind: str) -> dict[Path, stamps.Stamp]:
    folders = sorted([*RESULTS.glob(f"{kind}/[!.]*"), *store.KEPT.glob(f"{kind}/*/[!.]*")])
    return {folder: stamp for folder in folders if (stamp := stamps.read(folder))}


def _holds(stamp: stamps.Stamp, digests: set[str]) -> bool:
    """Return whether all of a result's own weights are among these. One shard may be the same in two models."""
    own = {digest for name, digest in stamp["files"].items() if name.endswith(WEIGHTS) and "/" not in name}
    return bool(own) and own <= digests
