"""Scores a model's saved files, and compares them with its baseline."""

from snaketune.build.graph import Graph, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.build.migrations import older_results
from snaketune.data.splits import drawn_validation
from snaketune.evaluation import formatting
from snaketune.kinds import baselines, benchmarks, key_parts, used_models, validation_rows
from snaketune.scoring.metric import needs_of
from snaketune.terminal import table


class Evals(baselines.Scoring):
    verb, target = "evaluate", "evals"

    def add(self, graph: Graph) -> None:
        config = graph.config
        for evaluation in config.evals:
            inputs = inputs_of(graph, evaluation)
            for name in sorted(config.models_of(evaluation), key=lambda name: len(config.ancestry(name))):
                spec = config.evals[evaluation]
                resources, remote = used_models.to_ask(
                    config, [name, *config.graders(spec.metrics).values()], spec.resources
                )
                baseline = baselines.add_stage(graph, evaluation, name, inputs, resources, remote)
                # A model that is not trained here is its own baseline, whose scores only need copying.
                asked = resources if config.models[name].data else None
                needs = [*inputs, baseline, *used_models.to_load(graph, name)]
                needs += [f"datasets/{data}" for data in baselines.label_sources(config, evaluation, name)]
                if draw := validation_rows.for_best(config, evaluation, name):
                    needs.append(f"datasets/{draw.folder.name}")
                # Forced, an endpoint's eval asks again, so it runs where its baseline does.
                graph.add("evals", f"{evaluation}/{name}", needs, asked, model=name, baseline=baseline, remote=remote)

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        super().identify(keys, stage, found)
        if keys.config.models[stage.model].data:
            key_parts.asked(
                keys, found, "the model", stage.model, replies=bool(keys.config.evals[stage.evaluation].data)
            )
        found.settings |= keys.config.evals[stage.evaluation].changed("lower_is_better")
        keys.made(found, "the baseline's scores", stage.baseline, "[mp]*.json*")
        spec, releases = keys.config.evals[stage.evaluation], keys.config.releases.values()
        if keys.config.models[stage.model].new_tokens and "loss" in spec.metrics and spec.data:
            found.settings["the start's loss"] = "per token of the model"
        # Any other model's key has the training rows already, for its labels.
        asks_labels = spec.data and keys.config.is_endpoint(stage.model) and "label" in map(needs_of, spec.metrics)
        if asks_labels and not older_results.predates_classical(stage.result):
            keys.made(found, "the rows that `classical` trains on", f"datasets/{spec.data}", "train.jsonl")
        draw = validation_rows.for_best(keys.config, stage.evaluation, stage.model)
        has_own = keys.has(f"datasets/{spec.data}", "validation.*")
        if draw and not has_own and keys.has(f"models/{stage.model}", drawn_validation.RECORD):
            metrics = validation_rows.metrics_of(keys.config, stage.evaluation)
            found.settings["drawn"] = {"group_by": draw.group_by, "seed": draw.seed, "metrics": metrics}
            keys.made(found, "the rows to choose by", f"datasets/{draw.folder.name}", "*.jsonl")
        gates = (gate for each in releases if stage.model in each.model for gate in each.require)
        read = {needs_of(gate.metric) for gate in gates if gate.eval == stage.evaluation}
        if spec.data and read & {"reply", "label"}:
            found.must_hold.add("trivial scores")
        if spec.data and keys.config.models[stage.model].data:
            if keys.config.datasets[keys.config.origin(spec.data)].split.shares_inputs:
                found.settings["drop_leaks"] = False
            chosen_by = (each.best.eval for each in releases if each.best and stage.model in each.model)
            if read or stage.evaluation in chosen_by:
                found.must_hold.add("leaked rows")

    def metrics(self, stage: Stage) -> list[str]:
        return [f"{stage.result}/metrics.json"]

    def summary(self, stages: list[Stage]) -> list[str]:
        warnings = [f"warning: {warning}" for warning in formatting.warnings(stages)]
        return [
            table(formatting.score_table(stages)),
            "",
            *formatting.classical_lines(stages),
            *formatting.slice_lines(stages),
            *formatting.judge_lines(stages),
            *warnings,
        ]


KIND = Evals()


def inputs_of(graph: Graph, evaluation: str) -> list[str]:
    """List the stages that an eval needs, whichever model it scores."""
    spec = graph.config.evals[evaluation]
    judges = used_models.to_load(graph, *graph.config.graders(spec.metrics).values())
    return [f"datasets/{spec.data}", *judges] if spec.data else benchmarks.add_stages(graph, evaluation)
