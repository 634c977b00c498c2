"""Scores a model's saved files, and compares them with its baseline."""

from contextlib import suppress
from pathlib import Path

from snaketune.build import stamps
from snaketune.build.graph import Graph, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.config.resources import GpuResources
from snaketune.data.splits import drawn_validation
from snaketune.evaluation import results
from snaketune.kinds import baselines, benchmarks, choosing, datasets, models
from snaketune.scoring.metric import needs_of
from snaketune.system.files import read_json
from snaketune.terminal import table

WITH_TRIVIAL = 3
"""The first version whose results have trivial scores."""
WITH_LEAKED_ROWS = 4
"""The first whose results mark the rows that the model trained on."""


class Evals(baselines.Scoring):
    verb, target = "evaluate", "evals"

    def add(self, graph: Graph) -> None:
        config = graph.config
        for evaluation in config.evals:
            inputs = inputs_of(graph, evaluation)
            for name in sorted(config.models_of(evaluation), key=lambda name: len(config.resolved(name))):
                spec = config.evals[evaluation]
                resources, remote = models.to_ask(
                    config, [name, *config.graders(spec.metrics).values()], spec.resources
                )
                baseline = baselines.add_stage(graph, evaluation, name, inputs, resources, remote)
                # A model that is not trained here is its own baseline, whose scores only need copying.
                asked = resources if config.models[name].data else None
                needs = [*inputs, baseline, *models.to_load(graph, name)]
                needs += [f"datasets/{data}" for data in baselines.label_sources(config, evaluation, name)]
                if draw := choosing.for_best(config, evaluation, name):
                    needs.append(f"datasets/{draw.folder.name}")
                # Forced, an endpoint's eval asks again, so it runs where its baseline does.
                graph.add("evals", f"{evaluation}/{name}", needs, asked, model=name, baseline=baseline, remote=remote)

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        super().identify(keys, stage, found)
        if keys.config.models[stage.model].data:
            models.weights(keys, found, "the model", stage.model)
        found.settings |= keys.config.evals[stage.evaluation].changed("lower_is_better")
        keys.made(found, "the baseline's scores", stage.baseline, "[mp]*.json*")
        spec, releases = keys.config.evals[stage.evaluation], keys.config.releases.values()
        if keys.config.models[stage.model].new_tokens and "loss" in spec.metrics and spec.data:
            found.settings["the start's loss"] = "per token of the model"
        draw = choosing.for_best(keys.config, stage.evaluation, stage.model)
        has_own = keys.has(f"datasets/{spec.data}", "validation.*")
        if draw and not has_own and keys.has(f"models/{stage.model}", drawn_validation.RECORD):
            metrics = choosing.metrics_of(keys.config, stage.evaluation)
            found.settings["drawn"] = {"group_by": draw.group_by, "seed": draw.seed, "metrics": metrics}
            keys.made(found, "the rows to choose by", f"datasets/{draw.folder.name}", "*.jsonl")
        gates = (gate for each in releases if stage.model in each.model for gate in each.require)
        read = {needs_of(gate.metric) for gate in gates if gate.eval == stage.evaluation}
        if spec.data and read & {"reply", "label"}:
            found.least_version = WITH_TRIVIAL
        if spec.data and keys.config.models[stage.model].data:
            if keys.config.datasets[keys.config.origin(spec.data)].split.shares_inputs:
                found.watched[datasets.KEEPS_LEAKS] = "false"
                found.watched_since[datasets.KEEPS_LEAKS] = WITH_LEAKED_ROWS
            chosen_by = (each.best.eval for each in releases if each.best and stage.model in each.model)
            if (read or stage.evaluation in chosen_by) and _has_unmarked_leaks(stage.result):
                found.least_version = WITH_LEAKED_ROWS

    def metrics(self, stage: Stage) -> list[str]:
        return [f"{stage.result}/metrics.json"]

    def summary(self, stages: list[Stage]) -> list[str]:
        warnings = [f"warning: {warning}" for warning in results.warnings(stages)]
        return [table([results.HEADINGS, *results.score_rows(stages)]), "", *results.judge_lines(stages), *warnings]


KIND = Evals()


def _has_unmarked_leaks(result: Path) -> bool:
    """Whether a stored result warns of rows that the model trained on, and does not say which they are."""
    if not (stamp := stamps.read(result)) or stamp["version"] >= WITH_LEAKED_ROWS:
        return False
    with suppress(OSError, ValueError):  # a damaged result is made again in any case
        return any(warning.startswith("leak:") for warning in read_json(result / "summary.json").get("warnings", ()))
    return False


def inputs_of(graph: Graph, evaluation: str) -> list[str]:
    spec = graph.config.evals[evaluation]
    judges = [need for judge in graph.config.graders(spec.metrics).values() for need in models.to_load(graph, judge)]
    return [f"datasets/{spec.data}", *judges] if spec.data else benchmarks.add_stages(graph, evaluation)


def resources_of(config: Config, evaluation: str, model: str) -> GpuResources:
    own = config.models[model].resources
    return config.evals[evaluation].resources or own.model_copy(update={"gpu": min(own.gpu, 1)})
