"""An `output` as llama.cpp takes it: a GBNF grammar for labels, and for JSON the schema, of which it makes one."""

import json
from pathlib import Path
from typing import Any

from snaketune.data.output.label_rules import ordered_subsets
from snaketune.data.output.spec import OutputSpec
from snaketune.system.files import write_json, write_text

GRAMMAR, SCHEMA = "output.gbnf", "output.schema.json"


def fields(spec: OutputSpec) -> dict[str, Any]:
    """Return the fields of a request that hold its reply to an `output`."""
    return {"grammar": _gbnf(spec)} if spec.labels else {"json_schema": spec.schema}


def write(spec: OutputSpec, folder: Path) -> list[str]:
    """Write its file into the folder, and return the options of `llama-server` that make it every reply's."""
    if spec.labels:
        write_text(folder / GRAMMAR, _gbnf(spec))
        return ["--grammar-file", GRAMMAR]
    write_json(folder / SCHEMA, spec.schema)
    return ["--json-schema-file", SCHEMA]


def _gbnf(spec: OutputSpec) -> str:
    """Some tokenizers begin a reply's first token with a space."""
    if spec.several:
        rules = [("root", '" "? "[" from0? "]"'), *ordered_subsets(spec, _literal)]
    else:
        rules = [("root", f'" "? ({" | ".join(map(_literal, spec.labels))})')]
    return "".join(f"{name} ::= {rule}\n" for name, rule in rules)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
