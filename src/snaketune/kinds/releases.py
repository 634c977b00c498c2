"""If its gates pass: merges, exports and checks a model."""

from functools import partial

from snaketune.build import graph, stamps
from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.evaluation import gates, rivals
from snaketune.kinds import comparisons, key_parts, used_models
from snaketune.models.resolved import ResolvedModel
from snaketune.release.gguf import verdicts
from snaketune.release.resolved import ResolvedRelease


class Releases(Kind):
    verb, target, gated, listed, reported = "release", "releases", True, True, False
    version, imports = 3, ("snaketune.release.export",)
    any_name = False  # its card holds the name

    def add(self, graph: Graph) -> None:
        for name, release in graph.config.releases.items():
            needs = used_models.to_load(graph, *release.model)
            graph.add("releases", name, needs + results_for(graph.config, name), release.resources)

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        release = keys.config.releases[stage.name]
        found.settings = release.changed("model", "best", "require", "adapter", "dtype")
        for model in release.model:
            keys.weights(found, f"the model {model}", model, labels=release.adapter)
            key_parts.decision(keys, found, f"the model {model}", model)
            for name in keys.config.evals_of(model):
                keys.made(found, f"{model}'s scores on {name}", f"evals/{name}/{model}", "[ms]*.json")
                if release.best and keys.has(f"evals/{name}/{model}", "validation/*"):
                    keys.made(found, f"{model}'s validation scores on {name}", f"evals/{name}/{model}", "validation/*")
        for need in (*comparisons.stage_ids(keys.config, stage.name), *_files(keys.config, stage.name)):
            keys.made(found, need, need)
        for gate in (gate for gate in release.require if gate.previous_of):
            keys.made(found, f"the previous version's scores on {gate.eval}", rivals.scores_stage(gate), "[ms]*.json")

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        from snaketune.release import export

        return partial(export.export, subject(config, stage.name, gates.chosen(config.releases[stage.name])))

    def withheld_files(self, config: Config, stage: Stage) -> list[str]:
        return verdicts.refusals(stage.name, config.releases[stage.name])

    def failed_gates(self, config: Config, stage: Stage) -> tuple[str, ...]:
        return gates.failed(config.releases[stage.name])

    def refusal(self, config: Config, stage: Stage) -> str:
        failed = "".join(f"\n  {check}" for check in self.failed_gates(config, stage))
        earlier = f" {stage.result} still holds the earlier release." if stamps.read(stage.result) else ""
        return (
            f"{stage.id} is withheld, since '{gates.chosen(config.releases[stage.name])}' fails a gate:{failed}\n"
            f"Improve the model, or change releases.{stage.name}.require.{earlier}"
        )


KIND = Releases()


def scores_for(config: Config, name: str) -> list[str]:
    """List the stages whose scores a release's gates and model card read."""
    evaluated = [f"evals/{each}/{model}" for model in config.releases[name].model for each in config.evals_of(model)]
    others = [rivals.scores_stage(gate) for gate in config.releases[name].require if gate.against]
    return evaluated + others + comparisons.stage_ids(config, name)


def results_for(config: Config, name: str) -> list[str]:
    """List the stages whose results a release reads: its scores and its GGUF files."""
    return scores_for(config, name) + _files(config, name)


def _files(config: Config, name: str) -> list[str]:
    return [f"gguf/{name}/{kind}" for kind in config.releases[name].gguf]


def subject(config: Config, name: str, chosen: str) -> ResolvedRelease:
    """Collect all that exporting the chosen model of a release needs."""
    model, stages = ResolvedModel.from_config(config, chosen), graph.build(config)
    datasets = {data: config.datasets[data] for each in reversed(model.ancestors) for data in each.datasets}
    evaluated = [stages[f"evals/{evaluation}/{chosen}"] for evaluation in config.evals_of(chosen)]
    return ResolvedRelease(name, config.releases[name], model, datasets, evaluated)
