"""A release's README.md. It names Hub repos and the config's own names, and no local path."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import yaml

from snaketune.config import Config
from snaketune.config.hub import hub_model
from snaketune.config.spelling import spell
from snaketune.evaluation import results
from snaketune.stages import gates, graph, pins, reasons, stamps
from snaketune.stages.files import RESULTS, read_json
from snaketune.stages.graph import Stage

FOLDERS = re.compile(r"[^\s\"'=:,\[{]*/(?=[^\s/\"',\]}]+)")


def text(config: Config, name: str, model: str) -> str:
    lineage = config.lineage(model)[::-1]
    datasets = list(dict.fromkeys(data for ancestor in lineage for data in config.models[ancestor].datasets))
    evaluated = [stage for stage in graph.build(config).values() if stage.kind == "evals" and stage.model == model]
    ref = hub_model(config.base_of(model))
    start = f"`{ref.repo}` at `{pins.commit_of(ref)}`" if ref else "a local model"
    metadata = yaml.safe_dump(_metadata(config, name, model, datasets, evaluated), sort_keys=False)
    parts = [f"---\n{metadata}---", f"# {name}", "## Lineage", f"It starts from {start}."]
    parts.append(_table(["Model", "Method", "Data", "Steps", "Settings"], (_model(config, each) for each in lineage)))
    if config.releases[name].adapter and config.quantized(model):
        parts.append("Load the base in 4-bit NF4 with double quantization, as it was in training.")
    parts += ["## Data", _table(["Dataset", "Source", "Train rows", "Test rows"], (_data(config, d) for d in datasets))]
    parts.append("## Results")
    if evaluated:
        parts.append(
            _table(results.HEADINGS, (list(map(_without_folders, row)) for row in results.score_rows(evaluated)))
        )
        parts.append("Before is the model that this one started from. The change is paired, row by row.")
        parts += [f"Warning: {_escaped(FOLDERS.sub('', warning))}." for warning in results.warnings(evaluated)]
    else:
        parts.append("This model was not evaluated.")
    parts.append("## Gates")
    if best := config.releases[name].best:
        among = len(config.releases[name].model)
        parts.append(f"It is the best of {among} models on `{best.eval}`, so its scores there are a little flattering.")
    if checks := gates.checks(config, name):
        rows = ([_without_folders(check.metric), check.value, check.threshold, "passed"] for check in checks)
        parts.append(_table(["Metric", "Value", "Must be", "Result"], rows))
    else:
        parts.append("This release has no gate: nothing was required of its scores.")
    return "\n\n".join(parts) + "\n"


def _metadata(config: Config, name: str, model: str, datasets: list[str], evaluated: list[Stage]) -> dict[str, Any]:
    release, ref = config.releases[name], hub_model(config.base_of(model))
    task = "text-classification" if config.is_reward_model(model) else "text-generation"
    methods = dict.fromkeys(config.models[ancestor].method for ancestor in config.lineage(model))
    scores = [
        {
            "task": {"type": task},
            "dataset": {"name": stage.evaluation, "type": stage.evaluation},
            "metrics": [
                {"type": _without_folders(metric), "value": entry["value"]}
                for metric, entry in read_json(stage.result / "metrics.json").items()
                if entry["value"] is not None
            ],
        }
        for stage in evaluated
    ]
    found: dict[str, Any] = {
        "library_name": "peft" if release.adapter else "transformers",
        "pipeline_tag": task,
        "tags": ["snaketune", *methods],
        "base_model": ref and ref.repo,
        "datasets": sorted({source.repo for data in datasets for source in graph.dataset_refs(config, data)}),
        "model-index": scores and [{"name": name, "results": scores}],
    }
    return {key: value for key, value in found.items() if value}


def _model(config: Config, name: str) -> list[str]:
    spec, folder = config.models[name], RESULTS / "models" / name
    settings = reasons.flat((stamps.read(folder) or {})["settings"])
    spelt = [FOLDERS.sub("", f"{key}: {spell(value)}") for key, value in settings.items() if key != "method"]
    data = [*spec.data, *(f"{each} (replayed, {share:.0%})" for each, share in spec.replay.items())]
    steps = len(read_json(folder / "training.json")["loss"])
    return [name, spec.method, ", ".join(data), f"{steps:,}", ", ".join(spelt)]


def _data(config: Config, name: str) -> list[str]:
    summary = read_json(RESULTS / "datasets" / name / "summary.json")
    on_hub = dict.fromkeys(f"{ref.repo} at {pins.commit_of(ref)[:12]}" for ref in graph.dataset_refs(config, name))
    source = ", ".join(on_hub) or ("an environment" if config.datasets[name].environment else "local files")
    return [name, source, f"{summary['train']:,}", f"{summary['test']:,}"]


def _without_folders(metric: str) -> str:
    """A user's metric is named by its file, and a benchmark's has a slash of its own."""
    return FOLDERS.sub("", metric) if ".py:" in metric else metric


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *([_escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(words: str) -> str:
    return re.sub(r"([\\|<>`*\[\]])", r"\\\1", " ".join(words.split()))
