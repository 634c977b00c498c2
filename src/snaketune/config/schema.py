"""The whole config, and what follows from one model's line of parents."""

from collections.abc import Iterable
from functools import cached_property

from snaketune.config import foreign
from snaketune.config.datasets import Dataset
from snaketune.config.evals import Eval
from snaketune.config.judges import Judge
from snaketune.config.models import Model
from snaketune.config.output import Output
from snaketune.config.releases import Release
from snaketune.config.section import Count, Free, Name, Section
from snaketune.config.training import adapter_settings

PAIR_METRICS = ("loss", "preference_accuracy", "prefers_chosen")
"""All that a reward model can be scored by."""


class Config(Section):
    """A workspace's whole config, checked."""

    foreign_keys = foreign.KEYS

    seed: Count = 42
    """Seeds splits, samples, row order and starting weights."""
    datasets: dict[Name, Dataset] = {}
    """Raw data, and how it becomes train and test rows."""
    models: dict[Name, Model] = {}
    """What to train."""
    judges: dict[Name, Judge] = {}
    """Models with a rubric. Each is a metric, a reward and a score by its name."""
    evals: dict[Name, Eval] = {}
    """What to measure."""
    releases: dict[Name, Release] = {}
    """What to export, if it passes its gates, and where to push it."""
    user: dict[str, Free] = {}
    """Anything, for your own Snakemake rules. It is in no key."""

    def ancestry(self, name: str) -> list[str]:
        """List the model, its parent, and so on up to the one with a base. A cycle or an unknown name ends the list."""
        names = [name]
        while (parent := self.models[names[-1]].parent) in self.models and parent not in names:
            names.append(parent)
        return names

    def base_of(self, name: str) -> str:
        return str(self.models[self.ancestry(name)[-1]].base)

    def trusts_code(self, name: str) -> bool:
        return any(self.models[ancestor].trust_remote_code for ancestor in self.ancestry(name))

    def seed_of(self, name: str) -> int:
        return self.models[name].train.get("seed", self.seed)

    def adapter_owner(self, name: str) -> str | None:
        """Return the model that created the adapter which this one trains; None for full fine-tuning.

        A child continues its parent's adapter unless it has a different `lora:` of its own.
        """
        owner, settings = None, None
        for ancestor in reversed(self.ancestry(name)):
            if (lora := self.models[ancestor].lora) is not None and adapter_settings(lora) != settings:
                owner, settings = ancestor, adapter_settings(lora)
        return owner

    def quantized(self, name: str) -> bool:
        return any(self.models[ancestor].quantize for ancestor in self.ancestry(name))

    def models_of(self, evaluation: str) -> list[str]:
        """List the models that an eval scores."""
        return list(self._scored[evaluation])

    def evals_of(self, model: str) -> list[str]:
        """List the evals that score a model."""
        return [name for name in self.evals if model in self._scored[name]]

    def rivals(self, evaluation: str) -> list[str]:
        """List the models that gates on this eval compare with. It scores them, whether it lists them or not."""
        gates = (gate for release in self.releases.values() for gate in release.require if gate.eval == evaluation)
        return list(dict.fromkeys(gate.against for gate in gates if gate.against and not gate.previous_of))

    def is_reward_model(self, name: str) -> bool:
        return name in self.models and self.models[name].method_spec.has_score_head

    def is_endpoint(self, name: str) -> bool:
        return name in self.models and self.models[name].endpoint is not None

    def graders(self, scorers: Iterable[str]) -> dict[str, str]:
        """Return the judges and reward models among these names, each with the model that it asks."""
        found = (name for name in scorers if name in self.judges or self.is_reward_model(name))
        return {name: self.judges[name].model if name in self.judges else name for name in found}

    def origin(self, data: str) -> str:
        """Return the dataset whose held-out rows this one has: itself, unless it is generated."""
        seen = []
        while data in self.datasets and data not in seen and (generate := self.datasets[data].generate):
            seen.append(data)
            data = generate.prompts
        return data

    def output_of(self, data: str) -> Output | None:
        """Return a dataset's `output`. A generated one has that of the dataset whose prompts it answers."""
        dataset = self.datasets.get(self.origin(data))
        return dataset.output if dataset else None

    def suits_reward_models(self, evaluation: str) -> bool:
        """Tell whether all of an eval's metrics can score a reward model."""
        spec = self.evals[evaluation]
        return not spec.benchmarks and set(spec.metrics) <= set(PAIR_METRICS)

    def verifier_data(self, name: str) -> Dataset | None:
        """Return the dataset that taught a model to verify, whose options say how to ask it."""
        datasets = (self.datasets.get(self.origin(data)) for data in self.models[name].data)
        return next((dataset for dataset in datasets if dataset and dataset.builder == "verifier"), None)

    def tokens_of(self, name: str) -> str:
        """Name the stage that holds a model's tokens. Models of one sweep share it where they can."""
        return f"tokens/{self._first_alike.get(name, name)}"

    @cached_property
    def _first_alike(self) -> dict[str, str]:
        first: dict[str, str] = {}
        return {
            name: first.setdefault(repr([model.sweep, model.base, model.parent, model.tokenizing]), name)
            for name, model in self.models.items()
            if model.sweep
        }

    @cached_property
    def _scored(self) -> dict[str, dict[str, None]]:
        found = {}
        for name, spec in self.evals.items():
            if spec.cascade:
                models = [*spec.models, spec.cascade.proposer, spec.cascade.large]
            else:
                pairs = self.suits_reward_models(name) and spec.metrics != ["loss"]
                models = [model for model in self.models if pairs or not self.is_reward_model(model)]
                reads_replies = not spec.benchmarks and set(spec.metrics).isdisjoint(PAIR_METRICS)
                # An endpoint costs money, so one that is there to judge is scored only on request.
                judges = self.graders(self.judges).values()
                unasked = [each for each in filter(self.is_endpoint, models) if not reads_replies or each in judges]
                models = spec.models or [model for model in models if model not in unasked]
            found[name] = dict.fromkeys([*models, *(each for each in self.rivals(name) if each in self.models)])
        return found
