"""One self-contained page. Jinja escapes every value, so users' and models' text stays text."""

import json
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from snaketune.config import Config
from snaketune.data import prepare as datasets
from snaketune.evaluation import results
from snaketune.stages import graph, reasons, stamps
from snaketune.stages.files import RESULTS, read_json
from snaketune.tokens import prepare as tokens

EXAMPLES = 4
CURVE_POINTS = 300
WIDTH, HEIGHT = 560, 150


def render(config: Config, key: str) -> str:
    evaluations = [stage for stage in graph.build(config).values() if stage.kind == "evals"]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8")).render(
        key=key,
        headings=results.HEADINGS,
        scores=results.score_rows(evaluations),
        warnings=results.warnings(evaluations),
        models=[_model(config, name) for name in config.models],
        datasets={n: datasets.describe(read_json(RESULTS / "datasets" / n / "summary.json")) for n in config.datasets},
        examples={stage.name: found for stage in evaluations if (found := _examples(stage))},
        releases={name: release.model for name, release in config.releases.items()},
        width=WIDTH,
        height=HEIGHT,
    )


def _model(config: Config, name: str) -> dict[str, Any]:
    spec, folder = config.models[name], RESULTS / "models" / name
    training = read_json(folder / "training.json")
    loss = training["loss"]
    stride = -(-len(loss) // CURVE_POINTS)
    means = [sum(part) / len(part) for part in (loss[at : at + stride] for at in range(0, len(loss), stride))]
    top = max(means) or 1
    points = [
        f"{WIDTH * n / max(1, len(means) - 1):.1f},{HEIGHT * (1 - mean / top):.1f}" for n, mean in enumerate(means)
    ]
    settings = reasons.flat((stamps.read(folder) or {})["settings"])
    return {
        "name": name,
        "start": spec.parent or spec.base,
        "data": ", ".join(spec.data),
        "tokens": tokens.describe(read_json(RESULTS / "tokens" / name / "summary.json")),
        "settings": ", ".join(f"{key}: {reasons.spell(value)}" for key, value in settings.items()),
        "training": training,
        "curve": " ".join(points),
        "top": top,
    }


def _examples(stage: graph.Stage) -> list[dict[str, Any]]:
    """Replies that got worse come first, since they are what a table hides."""
    kinds: dict[str, list[dict[str, Any]]] = {"worse": [], "better": [], "same score": []}
    paths = [RESULTS / stage.baseline / "predictions.jsonl", stage.result / "predictions.jsonl"]
    with paths[0].open("rb") as earlier, paths[1].open("rb") as later:
        for before, after in zip(map(json.loads, earlier), map(json.loads, later), strict=True):
            field = next((field for field in ("reply", "label") if after.get(field) is not None), None)
            if field is None or not after["prompt"]:
                continue
            change = _right(after) - _right(before)
            kind = "better" if change > 0 else "worse" if change < 0 else "same score"
            if len(kinds[kind]) < EXAMPLES:
                asked = after["prompt"][-1]["content"]
                texts = {"asked": asked, "expected": after["reference"], "before": before[field], "after": after[field]}
                kinds[kind].append({"kind": kind} | {part: (text or "")[:600] for part, text in texts.items()})
    return [example for examples in kinds.values() for example in examples][: 2 * EXAMPLES]


def _right(prediction: dict[str, Any]) -> float:
    return sum(score for name, score in prediction["scores"].items() if name != "loss" and not isinstance(score, str))
