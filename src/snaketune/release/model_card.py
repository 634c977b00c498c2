"""Writes a release's README.md. It names Hub repos and the config's own names, and no local path.

`history/card.py` reads it back.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from snaketune.build.graph import Stage
from snaketune.config.datasets import Dataset
from snaketune.config.hub import hub_model
from snaketune.config.spelling import spell
from snaketune.evaluation import formatting, gates, rivals
from snaketune.evaluation.table import ResultTable
from snaketune.hub import pins
from snaketune.models.resolved import ResolvedModel
from snaketune.release import older_transformers, verdict
from snaketune.release.history.card import DEFAULT_SYSTEM, IN_4_BITS, VARIES
from snaketune.release.request_defaults import RequestDefaults
from snaketune.release.resolved import ResolvedRelease
from snaketune.release.weights import GENERATION
from snaketune.system.files import read_json
from snaketune.training import summaries

FOLDERS = re.compile(r"[^\s\"'=:,\[{]*/(?=[^\s/\"',\]}]+)")


def text(release: ResolvedRelease) -> str:
    """Return the card up to its section on use."""
    ancestors, ref = release.model.ancestors[::-1], hub_model(release.model.base)
    folders = {name: folder for each in ancestors for name, folder in each.datasets.items()}
    start = f"`{ref.repo}` at `{pins.commit_of(ref)}`" if ref else "a local model"
    metadata = yaml.safe_dump(_metadata(release), sort_keys=False)
    parts = [f"---\n{metadata}---", f"# {release.name}", "## Lineage", f"It starts from {start}."]
    parts.append(_table(["Model", "Method", "Data", "Steps", "Settings"], map(_model, ancestors)))
    if release.spec.adapter and release.model.quantized:
        parts.append(IN_4_BITS)
    data = (_data(name, dataset, folders[name]) for name, dataset in release.datasets.items())
    parts += ["## Data", _table(["Dataset", "Source", "Train rows", "Test rows"], data)]
    parts += ["## Results", *_results(release.evaluated)]
    parts += ["## Gates", *_gates(verdict.judge(release.name, release.spec))]
    return "\n\n".join(parts) + "\n"


def usage(out: Path, defaults: RequestDefaults, notes: list[str]) -> str:
    """Return the section on use, for the export in `out`. `notes` are what else its users must know."""
    config = read_json(out / "config.json") if (out / "config.json").is_file() else {}
    lowest = config.get(older_transformers.LOWEST, older_transformers.installed())
    parts = ["## Use", f"Load it with transformers {lowest} or later. An older version may give other logits."]
    if (out / GENERATION).is_file():
        if defaults.system:
            fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", defaults.system))])
            parts.append(DEFAULT_SYSTEM)
            parts.append(f"{fence}text\n{defaults.system}\n{fence}")
        parts += [VARIES] * defaults.varies
        parts.append(
            "It was evaluated with greedy decoding, which is its default. vLLM samples unless a request has "
            "`temperature: 0`."
        )
    if (out / "Modelfile").is_file():
        context = read_json(out / GENERATION)["max_length"]
        parts.append(
            f"For Ollama, run `ollama create NAME` in this folder. Its context is {context:,} tokens, and Ollama cuts "
            "a longer prompt unless a request has `truncate: false` or a larger `num_ctx`. To sample there, set "
            "`top_k` beside `temperature`."
        )
    return "\n\n".join([*parts, *notes]) + "\n"


def _results(evaluated: list[Stage]) -> list[str]:
    if not evaluated:
        return ["This model was not evaluated."]
    headings, *rows = formatting.score_table(evaluated)
    return [
        _table(headings, (list(map(_without_folders, row)) for row in rows)),
        "Before is the model that this one started from. The change is paired, row by row.",
        *map(_escaped, formatting.classical_lines(evaluated)),
        *map(_escaped, formatting.judge_lines(evaluated)),
        *(f"Warning: {_escaped(FOLDERS.sub('', warning))}." for warning in formatting.warnings(evaluated)),
    ]


def _gates(judged: verdict.ReleaseVerdict) -> Iterator[str]:
    if best := judged.spec.best:
        fair = judged.choice.split == "validation"
        how = ", chosen by the validation rows" if fair else ", so its scores there are a little flattering"
        yield f"It is the best of {len(judged.spec.model)} models on `{best.eval}`{how}."
    rows = [[_without_folders(subject), *cells] for subject, *cells in map(gates.Check.as_row, judged.checks)]
    yield _table(gates.HEADINGS, rows) if rows else "This release has no gate: nothing was required of its scores."
    if previous := judged.previous:
        yield f"Here {_escaped(previous['words'])}."
        yield from (f"Warning: {warning}." for warning in rivals.warnings(judged.spec))
    if files := judged.file_table:
        yield "## GGUF"
        yield _table([_escaped(_without_folders(each)) for each in files[0]], files[1:])
        yield (
            "Each file was scored under llama.cpp, and is here only if it passed the gates itself. The speed is of one "
            "reply at a time, on the machine that made the file."
        )


def _metadata(release: ResolvedRelease) -> dict[str, Any]:
    ref = hub_model(release.model.base)
    task = "text-classification" if release.model.is_reward_model else "text-generation"
    task = "image-text-to-text" if release.model.reads_images else task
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
    settings = summaries.settings(folder) | spec.changed("min_length")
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
