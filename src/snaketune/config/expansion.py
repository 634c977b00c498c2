"""Short forms that stand for models: a `matrix:`, and a Hub name or folder among an eval's models or in a gate.

They are written out in the document, so that the schema and every stage see ordinary models. A gate's
`previous` gets the name of its release, unless a model is called so.
"""

import copy
import hashlib
import itertools
import math
import re
from pathlib import Path
from typing import Any

from snaketune.config import training
from snaketune.config.document import MAX_VALUES, Document, Key, Problem
from snaketune.config.library_table import LORA, fields
from snaketune.config.models import Model
from snaketune.config.releases import PREVIOUS
from snaketune.config.section import listed
from snaketune.config.spelling import as_text, spell

MAX_SWEEP = 1000
LONGEST_NAME = 100

Axes = dict[tuple[str, ...], list[Any]]


def expand(document: Document) -> list[Problem]:
    """Write the short forms out in the document, and return their problems."""
    sections = {name: entries for name, entries in document.values.items() if isinstance(entries, dict)}
    models = sections.get("models", {})
    problems: list[Problem] = []
    expanded: dict[str, Any] = {}
    sweeps: dict[str, list[str]] = {}
    for name, model in models.items():
        if not isinstance(model, dict) or model.get("matrix") is None:
            expanded[name] = model
            continue
        model = dict(model)
        try:
            members = _members(document, name, model, _axes(model.pop("matrix")))
            if taken := next((member for member in members if member in models or member in expanded), None):
                raise ValueError(f"would make a second model called '{taken}'. Rename one.")
            expanded |= members
            sweeps[name] = list(members)
        except ValueError as error:
            problems.append((("models", name, "matrix"), str(error)))
            expanded[name] = model
    for name, model in expanded.items():
        if isinstance(model, dict) and str(model.get("parent")) in sweeps:
            one = sweeps[str(model["parent"])][0]
            problems.append((("models", name, "parent"), f"is a sweep. Name one of its models, such as '{one}'."))
    for section, key in (("evals", "models"), ("releases", "model")):
        for name, entry in sections.get(section, {}).items():
            if isinstance(entry, dict) and entry.get(key) is not None:
                entry[key] = [each for given in listed(entry[key]) for each in sweeps.get(str(given), [given])]
                if section == "evals":
                    entry[key] = [
                        _outside(document, (section, name, key), given, expanded) for given in as_text(entry[key])
                    ]
    for name, release in sections.get("releases", {}).items():
        for gate in listed(release.get("require")) if isinstance(release, dict) else ():
            if isinstance(gate, dict) and gate.get("against") is not None:
                gate["against"] = _outside(document, ("releases", name), as_text(gate["against"]), expanded)
                if gate["against"] == PREVIOUS and PREVIOUS not in expanded:
                    gate["against"] = f"{PREVIOUS}/{name}"
    if expanded and isinstance(document.values.get("models"), dict | None):
        document.values["models"] = expanded
    return problems


def _axes(matrix: Any, path: tuple[str, ...] = ()) -> Axes:
    """Read a matrix. `train.learning_rate`, `train: {learning_rate: ...}` and `learning_rate` are one setting."""
    if not isinstance(matrix, dict) or not matrix:
        where = f"{'.'.join(path)} should be" if path else "should give settings, each"
        raise ValueError(f"{where} a list of values, as in {{train.learning_rate: [1e-4, 2e-4]}}.")
    axes: Axes = {}
    for name, values in matrix.items():
        key = (*path, *str(name).split("."))
        if len(key) == 1 and key[0] not in Model.model_fields:
            key = ("train" if key[0] in training.every_name() or key[0] not in fields(LORA) else "lora", *key)
        found = {key: values} if isinstance(values, list) and values else _axes(values, key)
        if axes.keys() & found.keys():
            raise ValueError(f"varies {'.'.join(key)} twice. Remove one.")
        axes |= found
    return axes


def _members(document: Document, name: str, model: dict[str, Any], axes: Axes) -> dict[str, Any]:
    if (size := math.prod(map(len, axes.values()))) > MAX_SWEEP:
        raise ValueError(f"would make {size:,} models, and {MAX_SWEEP:,} is the most. Give fewer values.")
    places = {key[2:]: place for key, place in document.places.items() if key[:2] == ("models", name)}
    places |= dict.fromkeys(axes, places.get(("matrix",), places[()]))
    if len(document.places) + size * len(places) > MAX_VALUES:
        raise ValueError(f"would take the config past {MAX_VALUES:,} values. Make fewer models.")
    members = {}
    for values in itertools.product(*axes.values()):
        member = copy.deepcopy(model) | {"sweep": name}
        for key, value in zip(axes, values, strict=True):
            holder: Any = member
            for part in key[:-1]:
                holder[part] = holder[part] if isinstance(holder.get(part), dict) else {}
                holder = holder[part]
            holder[key[-1]] = value
        label = "-".join([name, *map(_part, axes, values)])
        if len(label) > LONGEST_NAME:
            label = f"{label[: LONGEST_NAME - 9]}-{hashlib.sha256(label.encode()).hexdigest()[:8]}"
        if label in members:
            raise ValueError(f"gives the values of '{label}' twice. Remove one.")
        members[label] = member
        document.places |= {("models", label, *key): place for key, place in places.items()}
    return members


def _part(key: tuple[str, ...], value: Any) -> str:
    """Spell one setting for a member's name. A number has one spelling, unless it is itself a name."""
    is_name = key[-1] in ("base", "parent", "data", "template")
    return f"{key[-1]}-{_word(spell(as_text(value) if is_name else value))}"


def _outside(document: Document, at: Key, given: Any, models: dict[str, Any]) -> Any:
    """Add a model that is given by its Hub name or folder, under a name that can be a folder's, and return that."""
    if not isinstance(given, str) or given in models or not ("/" in given or Path(given, "config.json").is_file()):
        return given
    name, entry = _word(given.replace("/", "--"))[-90:].lstrip("._-"), {"base": given}
    while models.setdefault(name, entry) != entry:
        name += "_"
    document.places["models", name] = document.places[at]
    return name


def _word(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", text).strip("_")
