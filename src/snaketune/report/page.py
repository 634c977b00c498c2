"""One self-contained page. Jinja escapes every value, so users' and models' text stays text."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from snaketune.config import Config
from snaketune.config.spelling import spell
from snaketune.data import prepare as datasets
from snaketune.data.rows import read_rows
from snaketune.report import charts, comparisons
from snaketune.stages import gates, graph, reasons, stamps
from snaketune.stages.files import RESULTS, read_json
from snaketune.terminal import count
from snaketune.tokens import prepare as tokens
from snaketune.training import summaries


def render(config: Config, key: str) -> str:
    stages = graph.build(config)
    evals = {
        name: comparisons.section(
            [stages[f"evals/{name}/{model}"] for model in config.models_of(name)], stages.get(f"cascades/{name}")
        )
        | {"baselines": [_baseline(config, model) for model in config.models_of(name) if config.models[model].data]}
        for name in config.evals
    }
    releases = {
        name: {"model": gates.chosen(config, name), "checks": gates.checks(config, name), "spec": release}
        for name, release in config.releases.items()
    }
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        key=key,
        releases=releases,
        withheld=[name for name in config.releases if gates.failed(config, name)],
        evals=evals,
        models={name: _model(config, name) for name, model in config.models.items() if model.data},
        datasets={n: datasets.describe(read_json(RESULTS / "datasets" / n / "summary.json")) for n in config.datasets},
        graph=charts.graph(stages.values()),
    )


def _baseline(config: Config, name: str) -> str:
    spec = config.models[name]
    words = f"For {name}, Before is its {f'parent {spec.parent}' if spec.parent else f'base {spec.base}'}"
    if spec.parent and config.quantized(spec.parent):
        return f"{words}. Both are scored over 4-bit weights."
    if config.quantized(name):
        return (
            f"{words}, unquantized. After is scored over 4-bit weights, so the change includes what quantizing costs."
        )
    return f"{words}."


def _model(config: Config, name: str) -> dict[str, Any]:
    spec, folder = config.models[name], RESULTS / "models" / name
    training, samples = read_json(folder / "training.json"), folder / "samples.jsonl"
    settings = reasons.flat((stamps.read(folder) or {})["settings"])
    ran = f"{count(len(training['loss']), 'step')} on {training['hardware']}"
    return {
        "spec": spec,
        "settings": ", ".join(f"{key}: {spell(value)}" for key, value in settings.items()),
        "lines": [
            *tokens.describe(read_json(RESULTS / config.tokens_of(name) / "summary.json")),
            f"{ran}, which changed {training['weights_changed']:.0%} of the trainable weights",
            *summaries.describe(training),
        ],
        "charts": _curves(training),
        "samples": list(read_rows(samples)) if samples.exists() else [],
    }


def _curves(training: dict[str, Any]) -> list[dict[str, Any]]:
    curves = {name: charts.by_step(values) for name, values in training["curves"].items()}
    tested = [(entry["step"], entry["loss"]) for entry in training["test_loss"]]
    drawn = {"Loss": {"training": charts.by_step(training["loss"]), "test": tested}}
    if curves:
        drawn = {
            **{f"R{name[1:]}": {name: points} for name, points in curves.items() if name.startswith("reward")},
            "Reply length in tokens": {"mean": curves["reply tokens"]},
            "Share": {name: curves[name] for name in ("flat groups", "clipped replies")},
            **drawn,
        }
    return [charts.lines(title, "step", series) for title, series in drawn.items()]
