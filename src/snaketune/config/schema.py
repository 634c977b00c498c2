"""The whole config, and what follows from one model's line of parents."""

from snaketune.config.datasets import Dataset
from snaketune.config.evals import Eval
from snaketune.config.models import Model
from snaketune.config.releases import Release
from snaketune.config.section import Count, Name, Section


class Config(Section):
    seed: Count = 42
    """Seeds splits, samples, row order and starting weights."""
    datasets: dict[Name, Dataset] = {}
    """Raw data, and how it becomes train and test rows."""
    models: dict[Name, Model] = {}
    """What to train."""
    evals: dict[Name, Eval] = {}
    """What to measure."""
    releases: dict[Name, Release] = {}
    """What to export."""

    def lineage(self, name: str) -> list[str]:
        """The model, its parent, and so on up to the one with a base."""
        names = [name]
        while (parent := self.models[names[-1]].parent) is not None:
            names.append(parent)
        return names

    def base_of(self, name: str) -> str:
        return str(self.models[self.lineage(name)[-1]].base)

    def trusts_code(self, name: str) -> bool:
        return any(self.models[ancestor].trust_remote_code for ancestor in self.lineage(name))

    def seed_of(self, name: str) -> int:
        return self.models[name].train.get("seed", self.seed)

    def adapter_owner(self, name: str) -> str | None:
        """The model that created the adapter which this one trains; None for full fine-tuning.

        A child continues its parent's adapter unless it has a different `lora:` of its own.
        """
        owner = None
        for ancestor in reversed(self.lineage(name)):
            lora = self.models[ancestor].lora
            if lora is not None and (owner is None or lora != self.models[owner].lora):
                owner = ancestor
        return owner

    def quantized(self, name: str) -> bool:
        return any(self.models[ancestor].quantize for ancestor in self.lineage(name))

    def models_of(self, evaluation: str) -> list[str]:
        return list(dict.fromkeys(self.evals[evaluation].models or self.models))

    def evals_of(self, model: str) -> list[str]:
        return [name for name, spec in self.evals.items() if not spec.models or model in spec.models]
