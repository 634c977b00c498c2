"""Renders the report as one self-contained page. Jinja escapes every value, so users' and models' text stays text."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from snaketune.build.graph import Stage
from snaketune.config.releases import Release
from snaketune.config.spelling import spell
from snaketune.data import prepare as datasets
from snaketune.data.rows import read_rows
from snaketune.data.splits import drawn_validation
from snaketune.evaluation import gates, rivals
from snaketune.evaluation.table import ResultTable
from snaketune.models.resolved import ResolvedModel
from snaketune.release import verdict
from snaketune.report import charts, episodes, evals
from snaketune.report.thumbnails import Thumbnails
from snaketune.system.files import read_json
from snaketune.terminal import count
from snaketune.tokens import prepare as tokens
from snaketune.training import summaries


@dataclass(frozen=True)
class Contents:
    """What the report tells of."""

    stages: list[Stage]
    datasets: dict[str, Path]
    models: dict[str, ResolvedModel]
    """Those that are trained."""
    evals: dict[str, list[Stage]]
    cascades: dict[str, Stage | None]
    releases: dict[str, Release]


def render(shown: Contents, key: str) -> str:
    """Return the page's HTML. `key` goes into its head, by which a later run tells whether it is current."""
    releases = {name: verdict.judge(name, release) for name, release in shown.releases.items()}
    sections = {
        name: evals.section(stages, shown.cascades[name], _rivals(releases.values(), name))
        | {"baselines": [_baseline(shown.models[stage.model]) for stage in stages if stage.model in shown.models]}
        for name, stages in shown.evals.items()
    }
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["thumbnails"] = Thumbnails()
    return environment.get_template("page.html").render(
        key=key,
        gate_headings=gates.HEADINGS,
        releases=releases,
        withheld=[name for name, release in releases.items() if not release.passed],
        evals=sections,
        colors=charts.COLORS,
        all_runs=_all_runs(shown.models),
        models={name: _model(model) for name, model in shown.models.items()},
        datasets={n: datasets.describe(read_json(folder / "summary.json")) for n, folder in shown.datasets.items()},
        graph=charts.graph(shown.stages),
    )


def _rivals(releases: Iterable[verdict.ReleaseVerdict], evaluation: str) -> dict[tuple[str, str], ResultTable]:
    held = ((release.choice.model, gate) for release in releases for gate in release.spec.require if gate.against)
    found = {(model, str(gate.against)): rivals.result_of(gate) for model, gate in held if gate.eval == evaluation}
    return {names: result for names, result in found.items() if not rivals.is_absent(result)}


def _baseline(model: ResolvedModel) -> str:
    words = f"For {model.name}, Before is its {f'parent {model.parent.name}' if model.parent else f'base {model.base}'}"
    if model.parent and model.parent.quantized:
        return f"{words}. Both are scored over 4-bit weights."
    if model.quantized:
        return (
            f"{words}, unquantized. After is scored over 4-bit weights, so the change includes what quantizing costs."
        )
    return f"{words}."


def _model(model: ResolvedModel) -> dict[str, Any]:
    spec, folder = model.spec, model.folder
    training, samples = read_json(folder / "training.json"), folder / "samples.jsonl"
    settings = summaries.settings(folder)
    ran = f"{count(len(training['loss']), 'step')} on {training['hardware']}"
    held_out = (folder / drawn_validation.RECORD).exists() and read_json(folder / drawn_validation.RECORD)["rows"]
    return {
        "spec": spec,
        "settings": ", ".join(f"{key}: {spell(value)}" for key, value in settings.items()),
        "lines": [
            *tokens.describe(read_json(model.tokens / "summary.json")),
            *([f"{count(held_out, 'row')} of those held out, to choose by"] if held_out else []),
            f"{ran}, which changed {training['weights_changed']:.0%} of the trainable weights",
            *summaries.describe(training),
        ],
        "charts": _curves(training),
        "samples": [
            sample | {"episode": "transcript" in sample and episodes.shown(sample, [])}
            for sample in (read_rows(samples) if samples.exists() else ())
        ],
    }


def _all_runs(models: dict[str, ResolvedModel]) -> list[dict[str, Any]]:
    """Draw the losses of several runs together. Held-out losses get a chart of their own."""
    runs = {name: read_json(model.folder / "training.json") for name, model in models.items()}
    shown = {
        "Training loss of all runs": {name: charts.by_step(run["loss"]) for name, run in runs.items()},
        "Held-out loss of all runs": {name: _held_out_loss(run) for name, run in runs.items()},
    }
    return [charts.lines(title, "step", own) for title, own in shown.items() if sum(map(bool, own.values())) > 1]


def _held_out_loss(training: dict[str, Any]) -> charts.Points:
    return [(entry["step"], entry["loss"]) for entry in training["test_loss"]]


def _curves(training: dict[str, Any]) -> list[dict[str, Any]]:
    curves = {name: charts.by_step(values) for name, values in training["curves"].items()}
    side = training.get("held_out", "test")
    shown = {"Loss": {"training": charts.by_step(training["loss"]), side: _held_out_loss(training)}}
    if curves:
        shown = {
            **{f"R{name[1:]}": {name: points} for name, points in curves.items() if name.startswith("reward")},
            "Reply length in tokens": {"mean": curves["reply tokens"]},
            **({"Turns of an episode": {"mean": curves["turns"]}} if "turns" in curves else {}),
            "Share": {name: curves[name] for name in ("flat groups", "clipped replies")},
            **shown,
        }
    if (metric := training.get("early_stopping", {}).get("metric", "loss")) != "loss":
        shown[metric] = {side: [(check["step"], check["value"]) for check in training["checks"]]}
    return [*(charts.lines(title, "step", series) for title, series in shown.items()), *_trials(training)]


def _trials(training: dict[str, Any]) -> list[dict[str, Any]]:
    """Draw the validation loss of each rate that `auto` tried, and mark the one that went on."""
    trials = training.get("trials", ())
    if not (losses := {each["learning_rate"]: each["loss"] for each in trials if each["loss"] is not None}):
        return []
    title = f"Validation loss after {count(max(each['steps'] for each in trials), 'step')}"
    points, marks = sorted(losses.items()), {"chosen": (rate := training["learning_rate"], losses[rate])}
    return [charts.lines(title, "learning rate", {"trials": points}, marks, from_zero=False, log_x=sorted(losses))]
