"""An `output` as llama.cpp takes it: a GBNF grammar, which for JSON it makes of the schema itself."""

import json
from typing import Any

from snaketune.data.output.label_rules import ordered_subsets
from snaketune.data.output.spec import OutputSpec
from snaketune.inference.llama_cpp.server import LlamaServer

FILE = "output.gbnf"


def fields(spec: OutputSpec) -> dict[str, Any]:
    """Return the fields of a request that hold its reply to an `output`."""
    return {"grammar": _of_labels(spec)} if spec.labels else {"json_schema": spec.schema}


def gbnf(spec: OutputSpec, llama: LlamaServer) -> str:
    """Return the grammar for `--grammar-file`. With `--json-schema-file`, the server refuses every chat request."""
    answer = llama.call("/completion", {"prompt": "-", "n_predict": 1} | fields(spec))
    return answer["generation_settings"]["grammar"]


def _of_labels(spec: OutputSpec) -> str:
    """Some tokenizers begin a reply's first token with a space."""
    if spec.several:
        rules = [("root", '" "? "[" from0? "]"'), *ordered_subsets(spec, _literal)]
    else:
        rules = [("root", f'" "? ({" | ".join(map(_literal, spec.labels))})')]
    return "".join(f"{name} ::= {rule}\n" for name, rule in rules)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
