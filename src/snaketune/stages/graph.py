"""The stages that a config asks for, and what each needs before it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaketune.config import Config
from snaketune.config.hub import HubRef, hub_dataset, hub_model
from snaketune.config.resources import GpuResources, Resources
from snaketune.stages import hashes
from snaketune.stages.files import LOGS, RESULTS

REPORT = "report"
VERBS = {
    "fetch": "fetch",
    "datasets": "prepare",
    "tokens": "tokenize",
    "models": "train",
    "baselines": "baseline",
    "evals": "evaluate",
    "releases": "release",
}


@dataclass(frozen=True)
class Stage:
    kind: str
    """fetch, datasets, tokens, models, baselines, evals, releases or report. It is the folder under results/."""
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
    templates = [config.models[each].changed("template", "template_options") for each in config.lineage(name)]
    found = {"templates": [template for template in reversed(templates) if template], **model.changed("train_on")}
    return {key: value for key, value in (found | {"max_length": model.setting("max_length")}).items() if value}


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
        return [fetch(ref)] if (ref := hub_model(config.base_of(name))) else []

    for name, dataset in config.datasets.items():
        add("datasets", name, list(map(fetch, dataset_refs(config, name))), dataset.resources)
    for name in sorted(config.models, key=lambda name: len(config.lineage(name))):
        model = config.models[name]
        needs = [f"datasets/{data}" for data in model.data] + ([f"tokens/{model.parent}"] if model.parent else [])
        tokens = add("tokens", name, needs + base(name), config.datasets[next(iter(model.data))].resources)
        add(
            "models",
            name,
            [tokens, *([f"models/{model.parent}"] if model.parent else []), *base(name)],
            model.resources,
        )
    for evaluation, spec in config.evals.items():
        scored = set(config.models_of(evaluation))
        for name in sorted(config.models_of(evaluation), key=lambda name: len(config.lineage(name))):
            parent, seen, data = config.models[name].parent, view(config, name), f"datasets/{spec.data}"
            resources = spec.resources or _one_card(config.models[name].resources)
            if parent in scored and view(config, parent) == seen:
                baseline = f"evals/{evaluation}/{parent}"
            else:
                start = parent or config.base_of(name)
                needs = [data, *([f"models/{parent}"] if parent else []), *base(name)]
                plain = not seen and (parent or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", start))
                label = _slug(start, None if plain else [start, seen, bool(parent)])
                baseline = add("baselines", f"{evaluation}/{label}", needs, resources, model=name)
            needs = [data, f"models/{name}", baseline, *base(name)]
            add("evals", f"{evaluation}/{name}", needs, resources, model=name, baseline=baseline)
    for name, release in config.releases.items():
        evals = [f"evals/{evaluation}/{release.model}" for evaluation in config.evals_of(release.model)]
        needs = [f"models/{release.model}", *evals, *base(release.model)]
        add("releases", name, needs, release.resources, model=release.model)
    add(REPORT, "", [stage.id for stage in stages.values() if stage.kind not in ("fetch", "baselines")], Resources())
    return stages


def _one_card(resources: GpuResources) -> GpuResources:
    return resources.model_copy(update={"gpu": min(resources.gpu, 1)})


def _slug(name: str, detail: Any) -> str:
    """A folder's name. `detail` tells apart things that would otherwise share it."""
    readable = re.sub(r"[^A-Za-z0-9_.-]+", "--", name).strip(".-")[-80:].lstrip(".-") or "base"
    return readable if detail is None else f"{readable}-{hashes.of_value(detail)[:8]}"
