"""Asks a verifier about a small model's answers, for a curve of accuracy against cost."""

from functools import partial

from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.config.evals import ROLES
from snaketune.evaluation import formatting
from snaketune.kinds import evals, used_models
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import RESULTS


class Cascades(Kind):
    verb, target, priority = "cascade", "evals", 2
    imports = ("snaketune.evaluation.cascade", "snaketune.inference.saved_model")

    def add(self, graph: Graph) -> None:
        for name, spec in graph.config.evals.items():
            if cascade := spec.cascade:
                answers = [f"evals/{name}/{model}" for model in (cascade.proposer, cascade.large)]
                asked = [cascade.verifier] if cascade.verifier else []
                needs = [*evals.inputs_of(graph, name), *answers, *used_models.to_load(graph, *asked)]
                resources, _ = used_models.to_ask(graph.config, asked, spec.resources)
                graph.add("cascades", name, needs, resources)

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        cascade = keys.config.evals[stage.name].cascade
        assert cascade
        found.settings = cascade.model_dump(exclude_defaults=True)
        if cascade.verifier and (dataset := keys.config.verifier_data(cascade.verifier)):
            found.settings |= dataset.changed("options")
            keys.weights(found, "the verifier", cascade.verifier)
        for name in (cascade.proposer, cascade.large):
            keys.made(found, f"the answers of {name}", f"evals/{stage.name}/{name}")
        found.content = [found.settings | dict.fromkeys(ROLES), list(found.earlier.values())]

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        from snaketune.evaluation.cascade import evaluate

        spec = config.evals[stage.name]
        assert spec.cascade
        answers = [RESULTS / "evals" / stage.name / model for model in (spec.cascade.proposer, spec.cascade.large)]
        if not (name := spec.cascade.verifier) or not (dataset := config.verifier_data(name)):
            return partial(evaluate, stage.name, spec, answers, None, {})
        return partial(evaluate, stage.name, spec, answers, ResolvedModel.from_config(config, name), dataset.options)

    def summary(self, stages: list[Stage]) -> list[str]:
        return [line for stage in stages for line in formatting.cascade_lines(stage)]


KIND = Cascades()
