"""What a reply may be. A prepared dataset stores it, and so do the models and releases that come of that dataset."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaketune.system.files import read_json, write_json

FILE = "output.json"
SEPARATORS = (", ", ": ")
"""Between items, and after a key. JSON replies are trained with these, and the grammar allows no other spacing."""


def dumps(value: Any, sort_keys: bool = False) -> str:
    """Write a value as a JSON reply is trained. DEL is escaped, since the grammar counts it a control character."""
    text = json.dumps(value, separators=SEPARATORS, ensure_ascii=False, allow_nan=False, sort_keys=sort_keys)
    return text.replace("\x7f", "\\u007f")


def copy_spec(folder: Path, out: Path) -> None:
    """Give the result in `out` the `output` of the one in `folder`, if that has one."""
    if (folder / FILE).exists():
        shutil.copyfile(folder / FILE, out / FILE)


@dataclass(frozen=True)
class OutputSpec:
    """One of the `labels`; or `several` of them, as a JSON list in their order; or JSON that fits the `schema`.

    An object's keys come in the order of its schema's `properties`.
    """

    labels: tuple[str, ...] = ()
    several: bool = False
    schema: dict[str, Any] | None = None

    def write(self, folder: Path) -> None:
        stored = {"labels": self.labels, "several": self.several} if self.labels else {"schema": self.schema}
        write_json(folder / FILE, stored)

    @classmethod
    def read(cls, folder: Path) -> "OutputSpec | None":
        """Read that of a dataset, a model or a release, if it has one."""
        if not (folder / FILE).exists():
            return None
        stored = read_json(folder / FILE)
        return cls(tuple(stored.get("labels", ())), stored.get("several", False), stored.get("schema"))
