"""Checks that every name in the config refers to something."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaketune.config.document import Key, Problem
from snaketune.config.evals import BENCHMARK_OPTIONS
from snaketune.config.hub import ADAPTER_CONFIG, hub_model
from snaketune.config.models import PLAIN_TEMPLATE, TEMPLATES
from snaketune.config.playing import Playing
from snaketune.config.releases import PREVIOUS, Best, Gate
from snaketune.config.rewards import OF_A_SET, Reward, is_environments
from snaketune.config.schema import PAIR_METRICS, Config
from snaketune.errors import nearest
from snaketune.system.user_code import user_function

USER_FUNCTION = "my_code.py:function"
NEEDS_ADAPTER = "4-bit weights cannot be trained themselves. Add `lora:`."
NOT_FOR_ADAPTERS = "is for full fine-tuning, and this model trains an adapter. Remove it; see `lora.target_modules`."
QAT_NOT_FOR_ADAPTERS = "is for full fine-tuning, since merging an adapter would undo the rounding. Remove one."
ONLY_FOR_ADAPTERS = "sets the rates of an adapter, and this model has none. Add `lora:`, or remove it."


@dataclass(frozen=True)
class Catalog:
    """The built-in builders, environments and metrics, each with the names of its options."""

    builders: dict[str, Collection[str]]
    environments: dict[str, Collection[str]]
    metrics: dict[str, Collection[str]]
    rewards: Collection[str]
    """The metrics that judge a generated reply."""
    faults: Collection[str] = ()
    """The metrics of which lower is better."""
    of_sets: Collection[str] = ()
    """The metrics of a whole set, which are no mean of rows."""
    of_probabilities: Collection[str] = ()
    """The metrics that read a label's probability."""


def dangling(values: dict[str, Any], valid: Config, catalog: Catalog) -> Iterator[Problem]:
    """Yield the problems of references, among the entries that are valid on their own.

    `values` has the names of the other entries too, so that a reference to one of those is no second error.
    """
    check = _Check(values, valid, catalog)
    for section, defined in check.names.items():
        folded: dict[str, str] = {}
        for name in defined:
            if (twin := folded.setdefault(name.casefold(), name)) != name:
                yield (section, name), f"would share a folder with '{twin}' on some file systems. Rename one."
        for name in getattr(valid, section):
            yield from getattr(check, section)(name, (section, name))


def _refer(key: Key, name: str, noun: str, known: Collection[str]) -> Iterator[Problem]:
    if name not in known:
        yield key, f"there is no {noun} '{name}'. " + nearest(name, known)


class _Check:
    """The checks of one entry: a method for each section of the config, which yields its problems."""

    def __init__(self, values: dict[str, Any], config: Config, catalog: Catalog) -> None:
        self.config, self.catalog = config, catalog
        self.names = {
            section: dict.fromkeys(values[section]) if isinstance(values.get(section), dict) else {}
            for section in ("datasets", "models", "judges", "evals", "releases")
        }

    def datasets(self, name: str, at: Key) -> Iterator[Problem]:
        dataset = self.config.datasets[name]
        for key, known in (("builder", self.catalog.builders), ("environment", self.catalog.environments)):
            if (maker := getattr(dataset, key)) and not user_function(maker):
                yield from _refer((*at, key), maker, key, [*known, USER_FUNCTION])
                for option in dataset.options if maker in known else ():
                    yield from _refer((*at, "options", option), option, f"{maker} option", known[maker])
        if generate := dataset.generate:
            at = (*at, "generate")
            yield from _refer((*at, "prompts"), generate.prompts, "dataset", self.names["datasets"])
            yield from self._writer((*at, "model"), generate.model)
            yield from self._rewards((*at, "scores"), generate.scores, "score", [generate.prompts])
            yield from self._playing(at, generate, [generate.prompts])
            endpoint = self.config.models[generate.model].endpoint if generate.model in self.config.models else None
            for field in ("temperature", "top_p", "seed") if endpoint else ():
                if endpoint and endpoint.options.get(field) is not None:
                    yield (*at, "model"), f"its `options.{field}` would overrule this sampling. Remove that option."
            if f"datasets/{name}" in _waits_for(self.config, f"datasets/{name}"):
                yield at, f"its prompts, its model or a score is itself made from '{name}'. Name an earlier one."

    def judges(self, name: str, at: Key) -> Iterator[Problem]:
        yield from self._writer((*at, "model"), self.config.judges[name].model)
        if name in self.catalog.metrics or is_environments(name) or self.config.is_reward_model(name):
            yield at, "is also the name of a built-in metric or a reward model. Rename the judge."

    def _playing(self, at: Key, spec: Playing, data: list[str]) -> Iterator[Problem]:
        datasets = [self.config.datasets.get(self.config.origin(name)) for name in data]
        if all(each and not (each.environment or each.functions) for each in datasets):
            for key in spec.playing:
                yield (
                    (*at, key),
                    "is for episodes, which come from an `environment` or functions in `tools`. Remove it.",
                )

    def _writer(self, key: Key, name: str) -> Iterator[Problem]:
        yield from _refer(key, name, "model", self.names["models"])
        if self.config.is_reward_model(name):
            yield key, "a reward model writes nothing. Name a language model."

    def _rewards(self, at: Key, rewards: list[Reward], noun: str, data: list[str]) -> Iterator[Problem]:
        for index, reward in enumerate(rewards):
            key = (*at, index, "name")
            if reward.name in self.catalog.of_sets:
                yield key, f"{reward.name} {OF_A_SET}"
                continue
            yield from self._scorer(key, reward.name, noun, self.catalog.rewards, data)
            for option in () if user_function(reward.name) else reward.options:
                known = self.catalog.metrics.get(reward.name, ())
                yield from _refer((*at, index, "options", option), option, f"{reward.name} option", known)
            if reward.name in self.catalog.faults and reward.weight > 0:
                yield key, f"{reward.name} counts faults, which this would reward. Give a weight below 0."

    def models(self, name: str, at: Key) -> Iterator[Problem]:
        model = self.config.models[name]
        for key in ("data", "replay"):
            for data in getattr(model, key):
                yield from _refer((*at, key), data, "dataset", self.names["datasets"])
        if model.parent is not None:
            yield from self._trained((*at, "parent"), model.parent, "Give this model the same `base` instead.")
        if model.teacher is not None:
            yield from _refer((*at, "teacher"), model.teacher, "model", self.names["models"])
            if self.config.is_reward_model(model.teacher):
                yield (*at, "teacher"), "a reward model has no token probabilities. Name a language model."
            elif self.config.is_endpoint(model.teacher):
                yield (*at, "teacher"), "an endpoint gives no logits. Train on its replies, with a `generate` dataset."
            elif _needs(self.config, model.teacher, name):
                yield (*at, "teacher"), f"'{model.teacher}' is itself trained from '{name}'. Name another model."
        if model.template_file and not Path(model.template_file).is_file():
            yield from _refer((*at, "template"), model.template_file, "template or file", [*TEMPLATES, PLAIN_TEMPLATE])
        yield from self._rewards((*at, "rewards"), model.rewards, "reward", model.datasets)
        yield from self._playing(at, model, model.datasets)
        for index, reward in enumerate(model.rewards):
            if any(_needs(self.config, each, name) for each in self.config.graders([reward.name]).values()):
                key_of: Key = (*at, "rewards", index, "name")
                yield key_of, f"'{reward.name}' is itself trained from '{name}'. Give it another start."
        if stopping := model.early_stopping:
            key_of, metric, known = (*at, "early_stopping"), stopping.metric, self.catalog.metrics
            yield from self._scorer((*key_of, "metric"), metric, "metric", known, list(model.data))
            for option in () if user_function(metric) else stopping.options:
                yield from _refer((*key_of, "options", option), option, f"{metric} option", known.get(metric, ()))
            if model.method_spec.has_score_head and metric not in PAIR_METRICS:
                yield (*key_of, "metric"), f"a reward model writes nothing. Use one of {', '.join(PAIR_METRICS)}."
            elif any(_needs(self.config, each, name) for each in self.config.graders([metric]).values()):
                yield (*key_of, "metric"), f"'{metric}' is itself trained from '{name}'. Give it another start."
        yield from _lineage_problems(self.config, name)

    def evals(self, name: str, at: Key) -> Iterator[Problem]:
        spec, config = self.config.evals[name], self.config
        if spec.data:
            yield from _refer((*at, "data"), spec.data, "dataset", self.names["datasets"])
            yield from self._playing(at, spec, [spec.data])
        dataset = config.datasets.get(config.origin(spec.data or ""))
        if dataset and (dataset.split.test == 0 if spec.split == "test" else dataset.lacks_validation):
            yield (*at, "data"), f"'{spec.data}' has no {spec.split} rows. Raise its `split.{spec.split}` above 0."
        for index, scored in enumerate(spec.models):
            yield from _refer((*at, "models", index), scored, "model", self.names["models"])
            if config.is_reward_model(scored) and not config.suits_reward_models(name):
                yield (*at, "models", index), f"a reward model writes nothing. Score it with {', '.join(PAIR_METRICS)}."
        for scored in filter(config.is_endpoint, config.models_of(name)):
            if spec.benchmarks or all(map(self._needs_log_probs, spec.metrics)):
                yield (
                    at,
                    f"'{scored}' is an endpoint, which gives replies only. Add a metric of replies, or leave it out.",
                )
        if len(config.models) == len(self.names["models"]) and not config.models_of(name):
            yield at, "there is no model to score. Add one under `models:`."
        for index, metric in enumerate(spec.metrics):
            yield from self._scorer((*at, "metrics", index), metric, "metric", self.catalog.metrics, [spec.data or ""])
        for metric in spec.lower_is_better:
            yield from self._metric_of((*at, "lower_is_better"), name, metric)
        options = {option for metric in spec.metrics for option in self.catalog.metrics.get(metric, ())}
        for option in () if any(map(user_function, spec.metrics)) else spec.options:
            known = BENCHMARK_OPTIONS if spec.benchmarks else options
            yield from _refer((*at, "options", option), option, "option of these metrics called", known)
        if spec.resources and spec.resources.processes > 1:
            key = "gpu" if spec.resources.gpu > 1 else "nodes"
            yield (*at, "resources", key), "an evaluation uses one GPU. Set 1, or remove this."
        if spec.cascade:
            for role in spec.cascade.roles:
                yield from _refer((*at, "cascade", role), getattr(spec.cascade, role), "model", self.names["models"])
            if not spec.cascade.costs and any(map(config.is_endpoint, (spec.cascade.proposer, spec.cascade.large))):
                yield (*at, "cascade"), "an endpoint's size is not known. Give the `costs` of its models."
            if spec.cascade.verify_below and config.is_endpoint(spec.cascade.proposer):
                yield (*at, "cascade", "verify_below"), "an endpoint as the proposer gives no probabilities. Remove it."
            if not spec.cascade.verifier and config.is_endpoint(spec.cascade.proposer):
                yield (*at, "cascade"), "an endpoint as the proposer gives no probabilities. Add a `verifier`."
            if spec.cascade.verifier in config.models and not config.verifier_data(spec.cascade.verifier):
                yield (*at, "cascade", "verifier"), "must train on a dataset with `builder: verifier`. Give it one."

    def releases(self, name: str, at: Key) -> Iterator[Problem]:
        release, config = self.config.releases[name], self.config
        for model in release.model:
            yield from self._trained((*at, "model"), model, "Release a model that has `data`.")
        readers: dict[Key, Gate | Best] = {(*at, "require", n): gate for n, gate in enumerate(release.require)}
        for key, reader in (readers | ({(*at, "best"): release.best} if release.best else {})).items():
            yield from _refer((*key, "eval"), reader.eval, "eval", self.names["evals"])
            if reader.eval in config.evals:
                yield from self._metric_of((*key, "metric"), reader.eval, reader.metric)
                scored = config.models_of(reader.eval)
                for model in [model for model in release.model if model in config.models and model not in scored][:1]:
                    yield (*key, "eval"), f"'{reader.eval}' does not score '{model}'. Add it to that eval's `models`."
        for index, gate in enumerate(release.require):
            yield from self._gate((*at, "require", index), gate, release.model)
        if release.gguf and any(map(config.is_reward_model, release.model)):
            yield (*at, "gguf"), "llama.cpp cannot score a reward model. Remove this."
        for gate in release.require if release.gguf else ():
            if gate.eval in config.evals and config.evals[gate.eval].benchmarks:
                fix = "Give the files a release of their own"
                yield (*at, "gguf"), f"a file must pass every gate, and llama.cpp cannot run '{gate.eval}'. {fix}."
        others = [other for other, entry in config.releases.items() if entry.hub and release.hub and other < name]
        for other in others:
            if release.hub and getattr(config.releases[other].hub, "repo", "").lower() == release.hub.repo.lower():
                yield (*at, "hub", "repo"), f"release '{other}' pushes there too. Give each a repo of its own."
        for model in release.model if release.adapter else ():
            if not _reaches_a_base(config, model):
                continue
            owner = config.adapter_owner(model)
            if owner is None and not _may_be_adapter(config.base_of(model)):
                yield (*at, "adapter"), f"'{model}' has no adapter. Remove this, or give it `lora:`."
            elif release.hub and owner and (config.models[owner].parent or not hub_model(config.base_of(model))):
                yield (*at, "adapter"), "the weights below it are not on the Hub, so nobody could load it. Remove this."

    def _gate(self, at: Key, gate: Gate, released: list[str]) -> Iterator[Problem]:
        config = self.config
        if gate.eval in config.evals and config.evals[gate.eval].split != "test":
            yield (*at, "eval"), f"'{gate.eval}' scores validation rows, by which models are chosen. Gate on test rows."
        if gate.where and gate.eval in config.evals and config.evals[gate.eval].benchmarks:
            yield (*at, "where"), f"'{gate.eval}' runs benchmarks, whose rows have no columns. Remove this."
        if gate.against is None or gate.previous_of:
            return
        yield from _refer((*at, "against"), gate.against, "model", [*self.names["models"], PREVIOUS])
        if released == [gate.against]:
            yield (*at, "against"), "is the model that is released. Name another, or remove this."
        elif config.is_endpoint(gate.against) and self._needs_log_probs(gate.metric):
            yield (
                (*at, "metric"),
                f"'{gate.against}' is an endpoint, which has no {gate.metric}. Use a metric of replies.",
            )
        elif config.is_reward_model(gate.against) != config.is_reward_model(released[0]):
            yield (*at, "against"), "a reward model's scores do not compare with a language model's. Name another."

    def _needs_log_probs(self, metric: str) -> bool:
        return metric in PAIR_METRICS or metric in self.catalog.of_probabilities

    def _trained(self, key: Key, name: str, fix: str) -> Iterator[Problem]:
        yield from _refer(key, name, "model", self.names["models"])
        if name in self.config.models and not self.config.models[name].data:
            yield key, f"'{name}' has no `data`, so it is not trained here. {fix}"

    def _scorer(self, key: Key, name: str, noun: str, known: Collection[str], data: list[str]) -> Iterator[Problem]:
        faulty = self.names["models"].keys() - self.config.models.keys()
        if is_environments(name):
            for each in map(self.config.origin, data):
                if each in self.config.datasets and not self.config.datasets[each].environment:
                    yield key, f"'{each}' does not come from an environment. Give that dataset an `environment`."
        elif name in known and self.config.is_reward_model(name):
            yield key, f"is both a built-in {noun} and a model. Rename the model."
        elif not user_function(name) and name not in faulty and name not in known:
            judges = [*self.names["judges"], *filter(self.config.is_reward_model, self.config.models)]
            yield from _refer(key, name, noun, [*known, *judges, USER_FUNCTION])

    def _metric_of(self, key: Key, evaluation: str, metric: str) -> Iterator[Problem]:
        spec = self.config.evals[evaluation]
        if not spec.benchmarks:
            yield from _refer(key, metric, f"metric of '{evaluation}' called", spec.metrics)
        elif "/" not in metric:
            yield key, f"a benchmark's metric is TASK/METRIC, as in '{spec.benchmarks[0]}/acc'."


def _reaches_a_base(config: Config, name: str) -> bool:
    """Tell whether the model's line of parents is valid up to a base."""
    return name in config.models and config.models[config.ancestry(name)[-1]].parent is None


def _needs(config: Config, name: str, other: str) -> bool:
    """Tell whether a model is another, or waits for it."""
    return name == other or f"models/{other}" in _waits_for(config, f"models/{name}")


def _waits_for(config: Config, first: str) -> set[str]:
    """Find the models and datasets that one is made from, however indirectly, each as SECTION/NAME."""
    found, waiting = set[str](), [first]
    while waiting:
        section, _, name = waiting.pop().partition("/")
        models, data = list[str | None](), []
        if section == "models" and (model := config.models.get(name)):
            models, data = [model.parent, model.teacher, *config.graders(model.scorers).values()], model.datasets
        elif section == "datasets" and name in config.datasets and (generate := config.datasets[name].generate):
            graders = config.graders(score.name for score in generate.scores)
            models, data = [generate.model, *graders.values()], [generate.prompts]
        earlier = {*(f"models/{each}" for each in models if each), *(f"datasets/{each}" for each in data)} - found
        found |= earlier
        waiting += earlier
    return found


def _may_be_adapter(base: str) -> bool:
    """What a Hub name holds is not known before it is fetched."""
    return bool(hub_model(base)) or Path(base, ADAPTER_CONFIG).expanduser().is_file()


def _lineage_problems(config: Config, name: str) -> Iterator[Problem]:
    model, chain = config.models[name], config.ancestry(name)
    if config.models[chain[-1]].parent == name == min(chain):
        cycle = " -> ".join([*chain, name])
        yield ("models", name, "parent"), f"the parents form a cycle: {cycle}. Give one of them a `base`."
    if not _reaches_a_base(config, name):
        return
    owner = config.adapter_owner(name)
    if model.parent and config.is_reward_model(model.parent) and not model.method_spec.has_score_head:
        yield ("models", name, "parent"), "a reward model has no output layer to write with. Name it in `rewards`."
    if model.quantize and owner is None and not _may_be_adapter(config.base_of(name)):
        yield ("models", name, "quantize"), NEEDS_ADAPTER
    if model.parent and owner == name and config.adapter_owner(model.parent) and config.quantized(name):
        yield (
            ("models", name, "lora"),
            "the parent's adapter would be rounded away in 4-bit weights. Remove `lora:` to continue that adapter.",
        )
    if model.stochastic_rounding and owner:
        yield ("models", name, "stochastic_rounding"), "is for full fine-tuning; an adapter is small. Remove it."
    if model.train_only and owner:
        yield ("models", name, "train_only"), NOT_FOR_ADAPTERS
    if model.qat and owner:
        yield ("models", name, "qat"), QAT_NOT_FOR_ADAPTERS
    if model.train_only and model.images.train != "none":
        yield ("models", name, "train_only"), "names weights of the language model alone. Remove it, or `images.train`."
    if model.loraplus_lr_ratio and owner is None and not _may_be_adapter(config.base_of(name)):
        yield ("models", name, "loraplus_lr_ratio"), ONLY_FOR_ADAPTERS
