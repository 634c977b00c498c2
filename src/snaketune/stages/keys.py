"""What decides each stage's result. Anything else, such as resources, logging and defaults, stays out of its key.

Keys are stored in users' stamps. A change here that alters the key of an existing config retrains their models.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from snaketune.config import Config, training
from snaketune.config.document import Key
from snaketune.config.hub import HubRef, hub_dataset, hub_model
from snaketune.config.models import default_group_size
from snaketune.config.references import user_function
from snaketune.data.splits import DEFAULT_TEST_SHARE
from snaketune.errors import UserError
from snaketune.stages import graph, hashes, inputs, pins, record
from snaketune.stages.graph import Stage

Stamps = Callable[[str], dict[str, Any] | None]
"""The stamp of an earlier stage, or None if that stage has yet to run."""

NOT_WEIGHTS = ("training.json", "loss.csv", "samples.jsonl")


@dataclass
class Identity:
    settings: dict[str, Any] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    """Hashes of the user's files, and commits of Hub names."""
    earlier: dict[str, str] = field(default_factory=dict)
    """Hashes of what earlier stages made, by the part that each plays here."""
    unknown: list[str] = field(default_factory=list)
    """What must be fetched or built before the key is known."""

    @cached_property
    def key(self) -> str:
        return hashes.of_value([self.settings, self.inputs, self.earlier])[:32]


class MissingInput(UserError):
    def __init__(self, key: Key, message: str) -> None:
        super().__init__(f"{'.'.join(map(str, key))}: {message}")
        self.problem = (key, message)


class Keys:
    """Reads each of the user's files once, however many stages use it."""

    def __init__(self, config: Config, stamps: Stamps) -> None:
        self.config, self.stamps, self.commits = config, stamps, record.read("hub")
        self.adapters = record.read("adapters")
        self._hashed: dict[tuple[Any, ...], dict[str, str]] = {}

    def of(self, stage: Stage) -> Identity:
        found = Identity()
        getattr(self, f"_{stage.kind}")(stage, found)
        return found

    def _fetch(self, stage: Stage, found: Identity) -> None:
        assert stage.ref
        self._pin(stage.ref, found)

    def _datasets(self, stage: Stage, found: Identity) -> None:
        dataset, at = self.config.datasets[stage.name], ("datasets", stage.name)
        names = "source format encoding sheet subset columns builder options split deduplicate skip_bad_rows"
        found.settings = dataset.changed(*names.split(), "where", "system", "tools")
        for key, file in dataset.files.items():
            found.inputs |= self._files((*at, key), inputs.source_files, file)
        split = found.settings.pop("split", {})
        if (
            split.get("test") == DEFAULT_TEST_SHARE
            and len(dataset.source.train) == 1
            and _is_file(dataset.source.train)
        ):
            del split["test"]
        if dataset.environment:
            episodes = dataset.episodes
            first = self.config.seed if episodes.seed is None else episodes.seed
            found.settings["environment"] = dataset.environment
            found.settings["episodes"] = {"train": episodes.train, "test": episodes.held_out, "seed": first}
        elif not dataset.source.test and dataset.split.test not in (0, 1):
            split.setdefault("seed", self.config.seed)
        found.settings["split"] = split
        for source in dataset.source.train + dataset.source.test:
            if ref := hub_dataset(source, dataset.subset):
                self._pin(ref, found)
            else:
                found.inputs |= self._files((*at, "source"), inputs.source_files, source)
        self._code((*at, "builder"), dataset.builder, found)
        self._behind_rows(stage.name, found)

    def _tokens(self, stage: Stage, found: Identity) -> None:
        model = self.config.models[stage.name]
        found.settings = model.tokenizing | ({"seed": self.config.seed} if model.replay else {})
        if skipping := [name for name in model.datasets if self.config.datasets[name].skip_bad_rows]:
            found.settings["skip_bad_rows"] = skipping
        self._template(stage.name, found)
        self._base(stage.name, found, weights=False)
        for name in model.datasets:
            self._made(found, f"the rows of {name}", f"datasets/{name}")
        if model.parent:
            self._made(found, "the parent's tokenizer", self.config.tokens_of(model.parent), "tokenizer/*")

    def _models(self, stage: Stage, found: Identity) -> None:
        model, tokens = self.config.models[stage.name], self.config.tokens_of(stage.name)
        names = "method lora quantize share_prefixes stochastic_rounding reward_sum"
        found.settings = model.changed(*names.split()) | {
            "train": training.learning_settings(model.train),
            "rows_per_step": model.rows_per_step,
            "seed": self.config.seed_of(stage.name),
        }
        if model.group_size not in (None, default_group_size(model.rows_per_step)):
            found.settings["group_size"] = model.group_size
        self._made(found, "the training tokens", tokens, "train.*")
        self._made(found, "the tokenizer or template", tokens, "tokenizer/*")
        if training.steered_by_test_loss(model.train):
            self._made(found, "the test tokens", tokens, "test.*")
        for index, reward in enumerate(model.rewards):
            at = ("models", stage.name, "rewards", index)
            found.settings.setdefault("rewards", {})[reward.name] = {"weight": reward.weight} | reward.changed(
                "options"
            )
            self._scorer((*at, "name"), reward.name, found)
            found.inputs |= self._option_files((*at, "options"), reward.options)
        for name in model.datasets if model.rewards else ():
            self._behind_rows(name, found)
        self._start(stage.name, found)

    def _baselines(self, stage: Stage, found: Identity) -> None:
        self._scoring(stage, found)
        found.settings |= graph.view(self.config, stage.model)
        for name in self.config.lineage(stage.model):
            self._template(name, found)
        self._start(stage.model, found)

    def _evals(self, stage: Stage, found: Identity) -> None:
        self._scoring(stage, found)
        found.settings |= graph.view(self.config, stage.model)
        if self.config.models[stage.model].data:
            self._weights(found, "the model", stage.model)
        found.settings |= self.config.evals[stage.evaluation].changed("lower_is_better")
        self._made(found, "the baseline's scores", stage.baseline, "[mp]*.json*")

    def _cascades(self, stage: Stage, found: Identity) -> None:
        cascade = self.config.evals[stage.name].cascade
        dataset = cascade and self.config.verifier_data(cascade.verifier)
        assert cascade and dataset
        found.settings = cascade.model_dump(exclude_defaults=True) | dataset.changed("options")
        self._weights(found, "the verifier", cascade.verifier)
        for name in (cascade.proposer, cascade.large):
            self._made(found, f"the answers of {name}", f"evals/{stage.name}/{name}")

    def _releases(self, stage: Stage, found: Identity) -> None:
        release = self.config.releases[stage.name]
        found.settings = release.changed("model", "best", "require", "adapter", "dtype")
        for model in release.model:
            self._weights(found, f"the model {model}", model)
            for name in self.config.evals_of(model):
                self._made(found, f"{model}'s scores on {name}", f"evals/{name}/{model}", "[ms]*.json")

    def _pushes(self, stage: Stage, found: Identity) -> None:
        found.settings = self.config.releases[stage.name].changed("hub")
        self._made(found, "the release", f"releases/{stage.name}")

    def _report(self, stage: Stage, found: Identity) -> None:
        found.settings = {
            name: each.changed("model", "best", "require", "hub") for name, each in self.config.releases.items()
        }
        for need in stage.needs:
            self._made(found, need, need)

    def _scoring(self, stage: Stage, found: Identity) -> None:
        spec = self.config.evals[stage.evaluation]
        found.settings = spec.changed("benchmarks", "metrics", "limit", "max_new_tokens", "options", "timeout")
        if spec.limit or spec.benchmarks:
            found.settings["seed"] = self.config.seed
        if spec.data:
            dataset = self.config.datasets[spec.data]
            found.settings |= dataset.split.changed("group_by") | dataset.changed("skip_bad_rows")
            self._made(found, "the test rows", f"datasets/{spec.data}", "test.*")
            self._behind_rows(spec.data, found)
        for index, metric in enumerate(spec.metrics):
            self._scorer(("evals", stage.evaluation, "metrics", index), metric, found)
        found.inputs |= self._option_files(("evals", stage.evaluation, "options"), spec.options)

    def _behind_rows(self, name: str, found: Identity) -> None:
        """Rows may name files that a metric or reward then opens: their database, or their environment."""
        dataset = self.config.datasets[name]
        self._code(("datasets", name, "environment"), dataset.environment, found)
        found.inputs |= self._option_files(("datasets", name, "options"), dataset.options)

    def _scorer(self, at: Key, name: str, found: Identity) -> None:
        self._code(at, name, found)
        if self.config.is_reward_model(name):
            self._weights(found, f"the reward model {name}", name)

    def _code(self, at: Key, name: str | None, found: Identity) -> None:
        if function := user_function(name or ""):
            found.inputs |= self._files(at, inputs.code_files, function[0])

    def _start(self, name: str, found: Identity) -> None:
        if parent := self.config.models[name].parent:
            self._weights(found, "the parent", parent)
        else:
            self._base(name, found, weights=True)

    def _base(self, name: str, found: Identity, weights: bool) -> None:
        base, at = self.config.base_of(name), ("models", self.config.lineage(name)[-1], "base")
        for whose, given in (("the base's", base), ("the adapter's base's", pins.below(base, self.adapters))):
            if given and (ref := hub_model(given)):
                self._pin(ref, found)
            elif given:
                files = self._files(at, inputs.model_files, given, weights)
                found.inputs |= {f"{whose} {Path(path).name}": digest for path, digest in files.items()}

    def _template(self, name: str, found: Identity) -> None:
        if file := self.config.models[name].template_file:
            found.inputs |= self._files(("models", name, "template"), inputs.source_files, file)

    def _pin(self, ref: HubRef, found: Identity) -> None:
        if commit := self.commits.get(ref.pin):
            found.inputs[f"{ref.kind}s/{ref.repo}@{commit}"] = commit
        else:
            found.unknown.append(ref.repo)

    def _weights(self, found: Identity, part: str, name: str) -> None:
        """An adapter's files say nothing of the weights below it, so the model's key counts too."""
        if stamp := self.stamps(f"models/{name}"):
            files = {file: digest for file, digest in stamp["files"].items() if file not in NOT_WEIGHTS}
            found.earlier[part] = hashes.of_value([stamp["key"], files])
        else:
            found.unknown.append(f"models/{name}")

    def _made(self, found: Identity, part: str, stage: str, pattern: str = "*") -> None:
        if stamp := self.stamps(stage):
            files = {file: digest for file, digest in stamp["files"].items() if fnmatchcase(file, pattern)}
            found.earlier[part] = hashes.of_value(files)
        elif stage not in found.unknown:
            found.unknown.append(stage)

    def _option_files(self, at: Key, options: dict[str, Any]) -> dict[str, str]:
        groups = [self._files(at, inputs.source_files, path) for path in inputs.option_paths(options)]
        return {path: digest for group in groups for path, digest in group.items()}

    def _files(self, at: Key, find: Callable[..., list[Path]], *arguments: Any) -> dict[str, str]:
        if (find, *arguments) not in self._hashed:
            try:
                self._hashed[find, *arguments] = hashes.of_files(find(*arguments))
            except UserError as error:
                raise MissingInput(at, str(error)) from None
        return self._hashed[find, *arguments]


def _is_file(sources: list[str]) -> bool:
    """Other sources may bring test rows of their own, which a share that is written out replaces."""
    return Path(sources[0]).is_file()
