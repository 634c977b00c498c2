"""The rows that a version trained on, as digests, so that they outlive the datasets' results."""

import struct
from dataclasses import dataclass
from pathlib import Path

from snaketune.build import provenance
from snaketune.data import splits
from snaketune.data.records import Row
from snaketune.data.rows import read_rows

FILE = "rows.bin"
PAIR = struct.Struct("<QQ")


@dataclass(frozen=True)
class TrainedRows:
    """Each row as the digest of its input, and that of its whole content.

    A version's default system message is left out of both, so that rewording it makes no row a new one.
    """

    pairs: frozenset[tuple[int, int]] = frozenset()
    is_complete: bool = False

    @property
    def inputs(self) -> set[int]:
        return {given for given, _ in self.pairs}

    @classmethod
    def traced(cls, model: Path | None, system: str | None) -> "TrainedRows":
        """Digest what a model's result and its ancestors trained on, as far as the workspace still holds that.

        Rows that were drawn from those for validation count too, since they chose or calibrated it.
        """
        if model is None:
            return cls()
        trace = provenance.Trace()
        files = {dataset / "train.jsonl" for dataset in trace.of_model(model)}
        rows = (without_system(row, system) for file in files for row in read_rows(file))
        return cls(frozenset((input_digest(row), splits.content_digest(row)) for row in rows), trace.is_complete)

    @classmethod
    def read(cls, folder: Path, is_complete: bool) -> "TrainedRows":
        return cls(frozenset(PAIR.iter_unpack((folder / FILE).read_bytes())), is_complete)

    def as_bytes(self) -> bytes:
        return b"".join(PAIR.pack(*pair) for pair in sorted(self.pairs))


def input_digest(row: Row) -> int:
    """Digest all that `leaked_rows` compares of two rows."""
    return splits.digest([splits.prompt_digest(row), splits.input_digest(row)])


def without_system(row: Row, system: str | None) -> Row:
    """Return the row without its system message, if that is this one."""
    column = "messages" if "messages" in row else "prompt"
    first = next(iter(row.get(column, ())), None)
    is_default = system and first and (first["role"], first["content"]) == ("system", system)
    return row | {column: row[column][1:]} if is_default else row
