"""A release's README.md. It names Hub repos and the config's own names, and no local path."""

import yaml

from snaketune.config import Config
from snaketune.config.hub import hub_model
from snaketune.evaluation import results
from snaketune.stages import graph, pins, reasons, stamps
from snaketune.stages.files import RESULTS, read_json


def text(config: Config, name: str) -> str:
    model = config.releases[name].model
    ref = hub_model(config.base_of(model))
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation", "tags": ["snaketune"]}
    base = f"`{ref.repo}` at `{pins.commit_of(ref)}`" if ref else "a local model"
    lines = ["---", yaml.safe_dump(metadata | ({"base_model": ref.repo} if ref else {})) + "---", "", f"# {name}", ""]
    lines += [
        "## Lineage",
        "",
        f"It starts from {base}.",
        "",
        "| Model | Data | Steps | Settings |",
        "|---|---|---|---|",
    ]
    for ancestor in reversed(config.lineage(model)):
        folder = RESULTS / "models" / ancestor
        settings = reasons.flat((stamps.read(folder) or {})["settings"])
        spelt = ", ".join(f"`{key}: {reasons.spell(value)}`".replace("|", "\\|") for key, value in settings.items())
        steps = len(read_json(folder / "training.json")["loss"])
        lines.append(f"| {ancestor} | {', '.join(config.models[ancestor].data)} | {steps:,} | {spelt} |")
    evaluated = [stage for stage in graph.build(config).values() if stage.kind == "evals" and stage.model == model]
    lines += ["", "## Results", ""]
    if evaluated:
        rows = [results.HEADINGS, ["---"] * len(results.HEADINGS), *results.score_rows(evaluated)]
        lines += [f"| {' | '.join(row)} |" for row in rows]
        lines += [
            "",
            "Before is the model that this one started from.",
            *(f"\nWarning: {w}." for w in results.warnings(evaluated)),
        ]
    else:
        lines.append("This model was not evaluated.")
    return "\n".join(lines) + "\n"
