"""Translates a config of Axolotl or LLaMA-Factory, by the tables in `config/foreign/`.

It reads no data and uses no network. Each key is translated, left out with its reason, or refused.
"""

import codecs
import textwrap
from pathlib import Path
from typing import NamedTuple

from snaketune.config import foreign
from snaketune.config.document import Document
from snaketune.config.formats import format_by_ending
from snaketune.errors import UserError
from snaketune.importing import axolotl, llama_factory
from snaketune.importing.draft import Draft
from snaketune.importing.foreign_keys import Findings, ForeignKeys

REVISIONS = ("model_revision", "revision_of_model")


class Translation(NamedTuple):
    text: str
    """Our config, as YAML."""
    notes: list[str]
    """A line for the keys that are left out for each reason, and for each that means something else here."""


def translate(path: Path, workspace: Path | None = None, base: str | None = None) -> Translation:
    """Translate a config, or raise with every key that is refused.

    Its paths are relative to the current folder, as they are for both tools. With `workspace`, they are rewritten to
    hold there. `base` takes the place of its own.
    """
    if not path.exists():
        raise UserError(f"{path}: there is no such file. Name a config of Axolotl or LLaMA-Factory.")
    if is_data(path):
        raise UserError(
            f"{path}: looks like data, and only a config of Axolotl or LLaMA-Factory is translated. "
            "For a config that trains on it, run `snaketune init DIR --from FILE`."
        )
    document = Document()
    document.read(path)
    if "base_model" in document.values:
        table, fill, base_key = foreign.axolotl.KEYS, axolotl.fill, "base_model"
    elif "dataset_name" in document.values:
        raise UserError(
            f"{path}: is a config of TRL, whose settings go under a model's `train:`. See docs/migrating.md."
        )
    elif "model_name_or_path" in document.values:
        table, fill, base_key = foreign.llama_factory.KEYS, llama_factory.fill, "model_name_or_path"
    else:
        raise UserError(
            f"{path}: has neither Axolotl's `base_model` nor LLaMA-Factory's `model_name_or_path`. "
            f"Name a training config of one of the two.{document.slips()}"
        )
    if base:
        document.values = {name: value for name, value in document.values.items() if name not in REVISIONS}
        document.values[base_key] = base
    findings = Findings(document)
    keys = ForeignKeys(document.values, table, findings)
    draft = Draft(keys, path, workspace)
    fill(keys, draft)
    keys.settle()
    draft.check()
    if findings.refusals:
        fix = "Change or remove these keys, where the model may do without them."
        raise UserError(
            "\n".join([f"{path} is not imported, since the model would differ. {fix}", *findings.refused()])
        )
    return Translation(_heading(table.tool, findings) + draft.text(), findings.noted())


def is_data(path: Path) -> bool:
    """Tell rows from a config by the ending. JSON may be either, and is a config if it names a base."""
    if path.is_dir() or path.suffix != ".json":
        return path.is_dir() or bool(format_by_ending(path))
    try:
        with path.open("rb") as file:
            start = file.read(10_000).removeprefix(codecs.BOM_UTF8).lstrip()
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}. Name a file that you may read.") from None
    return not (start.startswith(b"{") and (b'"model_name_or_path"' in start or b'"base_model"' in start))


def _heading(tool: str, findings: Findings) -> str:
    """Write the comment that opens our config. It keeps the names of what differs, once stderr has scrolled away."""
    names = ", ".join(sorted(".".join(map(str, key)) for key in findings.differing))
    text = f"Imported from a config of {tool}. `snaketune import` says how these of its keys differ here: {names}."
    return textwrap.fill(text, 120, initial_indent="# ", subsequent_indent="# ", break_on_hyphens=False) + "\n"
