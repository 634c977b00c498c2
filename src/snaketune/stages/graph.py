"""The stages that a config asks for, and what each needs before it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaketune.config import Config
from snaketune.config.hub import HubRef, hub_dataset, hub_model
from snaketune.config.resources import GpuResources, Resources
from snaketune.stages import hashes, pins
from snaketune.stages.files import LOGS, RESULTS

REPORT = "report"
VERBS = {
    "fetch": "fetch",
    "datasets": "prepare",
    "tokens": "tokenize",
    "models": "train",
    "baselines": "baseline",
    "evals": "evaluate",
    "cascades": "cascade",
    "releases": "release",
    "pushes": "push",
}


@dataclass(frozen=True)
class Stage:
    kind: str
    """One of VERBS, or the report. It is the folder under results/."""
    name: str
    needs: tuple[str, ...] = ()
    resources: Resources = Resources()
    model: str = ""
    """The model that is evaluated; for a baseline, one of those that start from it."""
    baseline: str = ""
    """For an evaluation: the stage that scores the model's start."""
    ref: HubRef | None = None

    @property
    def id(self) -> str:
        return f"{self.kind}/{self.name}" if self.name else self.kind

    @property
    def result(self) -> Path:
        return RESULTS / ("report.html" if self.kind == REPORT else self.id)

    @property
    def log(self) -> Path:
        return LOGS / f"{self.id}.log"

    @property
    def rule(self) -> str:
        """Snakemake's name for it, as in `snakemake -R train_sql`."""
        return f"{VERBS[self.kind]}_{self.name.replace('/', '+')}" if self.name else self.kind

    @property
    def evaluation(self) -> str:
        return self.name.partition("/")[0]

    @property
    def gpus(self) -> int:
        return getattr(self.resources, "gpu", 0)


def dataset_refs(config: Config, name: str) -> list[HubRef]:
    dataset = config.datasets[name]
    return [
        ref for source in dataset.source.train + dataset.source.test if (ref := hub_dataset(source, dataset.subset))
    ]


def view(config: Config, name: str) -> dict[str, Any]:
    """The settings that decide how a model reads a test row. Its baseline must read the row in the same way."""
    model = config.models[name]
    reading = ("template", "template_options", "new_tokens")
    templates = [config.models[each].changed(*reading) for each in config.lineage(name)]
    found = {"templates": [template for template in reversed(templates) if template], **model.changed("train_on")}
    found |= {"max_length": model.setting("max_length"), "reward_model": model.method == "reward"}
    return {key: value for key, value in found.items() if value}


def build(config: Config) -> dict[str, Stage]:
    """Every stage by its id, each after those that it needs."""
    stages: dict[str, Stage] = {}

    def add(kind: str, name: str, needs: list[str], resources: Resources, **details: Any) -> str:
        stage = Stage(kind, name, tuple(dict.fromkeys(needs)), resources, **details)
        return stages.setdefault(stage.id, stage).id

    def fetch(ref: HubRef) -> str:
        plain = (ref.kind, ref.revision, ref.part, ref.subset) == ("model", "main", "", "")
        return add("fetch", _slug(ref.repo, None if plain else repr(ref)), [], Resources(), ref=ref)

    def base(name: str) -> list[str]:
        given = config.base_of(name)
        ref = hub_model(given) or hub_model(pins.below(given) or "")
        return [fetch(ref)] if ref else []

    def weights(name: str) -> list[str]:
        """What a stage that loads this model waits for."""
        model = config.models[name]
        if model.data and f"models/{name}" not in stages:
            earlier = [need for each in config.reward_models(name) for need in weights(each)]
            earlier += weights(model.parent) if model.parent else []
            needs = [f"datasets/{data}" for data in model.datasets]
            needs += [config.tokens_of(model.parent)] if model.parent else []
            reading = config.datasets[model.datasets[0]].resources
            tokens = add("tokens", config.tokens_of(name).partition("/")[2], needs + base(name), reading)
            add("models", name, [tokens, *earlier, *base(name)], model.resources)
        return [*([f"models/{name}"] if model.data else []), *base(name)]

    for name, dataset in config.datasets.items():
        add("datasets", name, list(map(fetch, dataset_refs(config, name))), dataset.resources)
    for name in sorted(config.models, key=lambda name: len(config.lineage(name))):
        if config.models[name].data:
            weights(name)
    for evaluation, spec in config.evals.items():
        scored = set(config.models_of(evaluation))
        inputs = [f"datasets/{spec.data}"] if spec.data else []
        inputs += [need for judge in filter(config.is_reward_model, spec.metrics) for need in weights(judge)]
        for name in sorted(config.models_of(evaluation), key=lambda name: len(config.lineage(name))):
            parent, seen = config.models[name].parent, view(config, name)
            resources = spec.resources or _one_card(config.models[name].resources)
            # A parent's own preference accuracy is measured from its start, not from itself.
            if parent in scored and view(config, parent) == seen and "preference_accuracy" not in spec.metrics:
                baseline = f"evals/{evaluation}/{parent}"
            else:
                start = parent or config.base_of(name)
                needs = [*inputs, *(weights(parent) if parent else base(name))]
                plain = not seen and (parent or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", start))
                label = _slug(start, None if plain else [start, seen, bool(parent)])
                baseline = add("baselines", f"{evaluation}/{label}", needs, resources, model=name)
            # A model that is not trained here is its own baseline, whose scores only need copying.
            asked = resources if config.models[name].data else Resources()
            needs = [*inputs, baseline, *weights(name)]
            add("evals", f"{evaluation}/{name}", needs, asked, model=name, baseline=baseline)
        if cascade := spec.cascade:
            needs = [f"evals/{evaluation}/{name}" for name in (cascade.proposer, cascade.large)]
            resources = spec.resources or _one_card(config.models[cascade.verifier].resources)
            add("cascades", evaluation, [*inputs, *needs, *weights(cascade.verifier)], resources)
    reported = [stage.id for stage in stages.values() if stage.kind not in ("fetch", "baselines")]
    for name, release in config.releases.items():
        evals = [f"evals/{evaluation}/{model}" for model in release.model for evaluation in config.evals_of(model)]
        add(
            "releases", name, [*(need for model in release.model for need in weights(model)), *evals], release.resources
        )
    add(REPORT, "", reported, Resources())
    for name, release in config.releases.items():
        if release.hub:
            add("pushes", name, [f"releases/{name}"], Resources())
    return stages


def _one_card(resources: GpuResources) -> GpuResources:
    return resources.model_copy(update={"gpu": min(resources.gpu, 1)})


def _slug(name: str, detail: Any) -> str:
    """A folder's name. `detail` tells apart things that would otherwise share it."""
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "--", name).strip(".-")[-80:].lstrip(".-") or "base"
    return readable if detail is None else f"{readable}-{hashes.of_value(detail)[:8]}"
