"""Our config while it is being filled in: one model, its datasets and their evals."""

from itertools import count
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from snaketune.config import methods, training
from snaketune.config.document import Key
from snaketune.config.foreign.rules import Translated
from snaketune.config.inputs import seen_from
from snaketune.config.schema import Config
from snaketune.config.section import as_name, problems_of
from snaketune.config.spelling import plain
from snaketune.importing.foreign_keys import ForeignKeys

MODEL_ORDER = ("base", "method", "data", "template", "quantize", "lora", "loraplus_lr_ratio", "train_only", "train")


class Draft:
    """Remembers the key behind each setting, so that a value which our schema rejects is refused under that key."""

    def __init__(self, keys: ForeignKeys, file: Path, workspace: Path | None) -> None:
        self.keys, self.file, self.workspace = keys, file, workspace
        self.name = as_name(file.stem) or "model"
        self.model: dict[str, Any] = {"train": {}}
        self.datasets: dict[str, dict[str, Any]] = {}
        self.evals: dict[str, dict[str, Any]] = {}
        self.seed = keys.number("seed", 42)
        self._origins: dict[Key, Key] = {("seed",): ("seed",)}

    @property
    def method(self) -> str:
        return self.model.get("method", methods.DEFAULT_METHOD)

    @property
    def method_spec(self) -> type[methods.MethodSpec]:
        return methods.find(self.method)

    @property
    def takes_pairs(self) -> bool:
        return self.method_spec.shapes[0] == "preference"

    @property
    def train(self) -> dict[str, Any]:
        return self.model["train"]

    def has_setting(self, name: str) -> bool:
        return training.has_setting(name, self.method)

    def set_method(self, name: str, origin: str) -> None:
        if name != methods.DEFAULT_METHOD:
            self.set("method", name, origin)

    def set(self, setting: str, value: Any, origin: str) -> None:
        """Give the model a setting, such as `lora.r`, that comes from the key `origin`. None sets nothing."""
        if value is not None:
            *section, name = setting.split(".")
            (self.model.setdefault(section[0], {}) if section else self.model)[name] = plain(value)
            self._origins["models", self.name, *section, name] = (origin,)
            if section != ["train"]:  # of which no one key is the origin
                self._origins.setdefault(("models", self.name, *(section or [name])), (origin,))

    def copy(self, section: str, defaults: dict[str, Any]) -> None:
        """Copy the keys that the table sends to a section of the model, with the tool's defaults for absent ones."""
        for name, rule in self.keys.table.names.items():
            if isinstance(rule, Translated) and rule.to and rule.to.rpartition(".")[0] == section:
                self.set(rule.to, self.keys.take(name, defaults.get(name)), name)

    def add_dataset(self, wanted: str, dataset: dict[str, Any], origin: Key) -> str:
        """Add a dataset, and return its name, which is `wanted` as far as that is possible."""
        stem, taken = as_name(wanted) or "data", {name.casefold() for name in self.datasets}
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        name = next(name for name in names if name.casefold() not in taken)
        self.datasets[name], self._origins["datasets", name] = dataset, origin
        return name

    def path(self, given: str | Path) -> str:
        """Spell a path so that it holds in the workspace, if there is one."""
        return seen_from(self.workspace, given) if self.workspace else str(given)

    def check(self) -> None:
        """Refuse what our schema rejects."""
        refusals = self.keys.findings.refusals
        is_whole = not refusals
        try:
            Config.model_validate(self._values())
        except ValidationError as error:
            for key, problem in problems_of(error):
                origins = (self._origins.get(key[:length]) for length in range(len(key), 0, -1))
                if (origin := next(filter(None, origins), None)) or is_whole:
                    refusals.setdefault(origin or key, f"as `{'.'.join(map(str, key[2:] or key))}`: {problem}")

    def text(self) -> str:
        """Write the config as YAML, with a line for each setting of `train:`."""
        return yaml.dump(self._values(), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)

    def _values(self) -> dict[str, Any]:
        model = {name: self.model[name] for name in MODEL_ORDER if name in self.model} | self.model
        values = {"seed": self.seed, "datasets": self.datasets, "models": {self.name: model}}
        return values | ({"evals": self.evals} if self.evals else {})


class _Dumper(yaml.SafeDumper):
    """Writes lists and short mappings of plain values on one line, and no aliases."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, flow_style=True)

    def represent_mapping(self, tag: str, mapping: Any, flow_style: bool | None = None) -> yaml.MappingNode:
        is_short = len(str(mapping)) < 90 and not any(isinstance(value, dict) for value in mapping.values())
        return super().represent_mapping(tag, mapping, flow_style=is_short)
