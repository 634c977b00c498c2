"""A release's README.md. It names Hub repos and the config's own names, and no local path."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from snaketune.build import reasons, stamps
from snaketune.build.graph import Stage
from snaketune.config.datasets import Dataset
from snaketune.config.hub import hub_model
from snaketune.config.releases import Release
from snaketune.config.spelling import spell
from snaketune.evaluation import gates, results
from snaketune.evaluation.table import ResultTable
from snaketune.hub import pins
from snaketune.models.resolved import ResolvedModel
from snaketune.release import verdict
from snaketune.system.files import read_json

FOLDERS = re.compile(r"[^\s\"'=:,\[{]*/(?=[^\s/\"',\]}]+)")


@dataclass(frozen=True)
class Subject:
    """A release, with all that its card tells of."""

    name: str
    spec: Release
    model: ResolvedModel
    datasets: dict[str, Dataset]
    evaluated: list[Stage]


def text(release: Subject) -> str:
    resolved, evaluated, ref = release.model.ancestors[::-1], release.evaluated, hub_model(release.model.base)
    folders = {name: folder for each in resolved for name, folder in each.datasets.items()}
    start = f"`{ref.repo}` at `{pins.commit_of(ref)}`" if ref else "a local model"
    metadata = yaml.safe_dump(_metadata(release), sort_keys=False)
    parts = [f"---\n{metadata}---", f"# {release.name}", "## Lineage", f"It starts from {start}."]
    parts.append(_table(["Model", "Method", "Data", "Steps", "Settings"], map(_model, resolved)))
    if release.spec.adapter and release.model.quantized:
        parts.append("Load the base in 4-bit NF4 with double quantization, as it was in training.")
    data = (_data(name, dataset, folders[name]) for name, dataset in release.datasets.items())
    parts += ["## Data", _table(["Dataset", "Source", "Train rows", "Test rows"], data)]
    parts.append("## Results")
    if evaluated:
        parts.append(
            _table(results.HEADINGS, (list(map(_without_folders, row)) for row in results.score_rows(evaluated)))
        )
        parts.append("Before is the model that this one started from. The change is paired, row by row.")
        parts += [_escaped(line) for line in results.judge_lines(evaluated)]
        parts += [f"Warning: {_escaped(FOLDERS.sub('', warning))}." for warning in results.warnings(evaluated)]
    else:
        parts.append("This model was not evaluated.")
    parts.append("## Gates")
    judged = verdict.judge(release.name, release.spec)
    if best := release.spec.best:
        among = len(release.spec.model)
        fair = judged.choice.split == "validation"
        how = ", chosen by the validation rows" if fair else ", so its scores there are a little flattering"
        parts.append(f"It is the best of {among} models on `{best.eval}`{how}.")
    if judged.checks:
        rows = ([_without_folders(subject), *cells] for subject, *cells in map(gates.Check.as_row, judged.checks))
        parts.append(_table(gates.HEADINGS, rows))
    else:
        parts.append("This release has no gate: nothing was required of its scores.")
    if files := judged.file_table:
        parts += ["## GGUF", _table([_escaped(_without_folders(each)) for each in files[0]], files[1:])]
        parts.append(
            "Each file was scored under llama.cpp, and is here only if it passed the gates itself. The speed is of one "
            "reply at a time, on the machine that made the file."
        )
    return "\n\n".join(parts) + "\n"


def _metadata(release: Subject) -> dict[str, Any]:
    ref = hub_model(release.model.base)
    task = "text-classification" if release.model.is_reward_model else "text-generation"
    methods = dict.fromkeys(ancestor.spec.method for ancestor in release.model.ancestors)
    scores = [
        {
            "task": {"type": task},
            "dataset": {"name": stage.evaluation, "type": stage.evaluation},
            "metrics": [
                {"type": _without_folders(metric), "value": entry["value"]}
                for metric, entry in ResultTable(stage.result).metrics.items()
                if entry["value"] is not None
            ],
        }
        for stage in release.evaluated
    ]
    found: dict[str, Any] = {
        "library_name": "peft" if release.spec.adapter else "transformers",
        "pipeline_tag": task,
        "tags": ["snaketune", *methods, *["gguf"] * bool(release.spec.gguf)],
        "base_model": ref and ref.repo,
        "datasets": sorted({source.repo for dataset in release.datasets.values() for source in dataset.hub_refs}),
        "model-index": scores and [{"name": release.name, "results": scores}],
    }
    return {key: value for key, value in found.items() if value}


def _model(model: ResolvedModel) -> list[str]:
    spec, folder = model.spec, model.folder
    settings = reasons.flat((stamps.read(folder) or {})["settings"])
    spelt = [FOLDERS.sub("", f"{key}: {spell(value)}") for key, value in settings.items() if key != "method"]
    data = [*spec.data, *(f"{each} (replayed, {share:.0%})" for each, share in spec.replay.items())]
    steps = len(read_json(folder / "training.json")["loss"])
    return [model.name, spec.method, ", ".join(data), f"{steps:,}", ", ".join(spelt)]


def _data(name: str, dataset: Dataset, folder: Path) -> list[str]:
    summary = read_json(folder / "summary.json")
    on_hub = dict.fromkeys(f"{ref.repo} at {pins.commit_of(ref)[:12]}" for ref in dataset.hub_refs)
    source = ", ".join(on_hub) or ("an environment" if dataset.environment else "local files")
    if generate := dataset.generate:
        source = f"written by the model {generate.model}, for the prompts of {generate.prompts}"
    return [name, source, f"{summary['train']:,}", f"{summary['test']:,}"]


def _without_folders(metric: str) -> str:
    """A user's metric is named by its file, and a benchmark's has a slash of its own."""
    return FOLDERS.sub("", metric) if ".py:" in metric else metric


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *([_escaped(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _escaped(words: str) -> str:
    return re.sub(r"([\\|<>`*\[\]])", r"\\\1", " ".join(words.split()))
