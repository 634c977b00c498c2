"""Scores a release's previous version on an eval, for the gates that have `against: previous`."""

from dataclasses import replace
from functools import partial

from snaketune.build import graph, stamps
from snaketune.build.graph import Graph, Job, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.evaluation import gates
from snaketune.kinds import baselines
from snaketune.release.history import record, versions
from snaketune.system import hashes

PART = "the previous version"


class Previous(baselines.Scoring):
    verb, target, version = "score_previous", "releases", 1
    any_name = drawn = False

    def add(self, graph: Graph) -> None:
        """It waits for the candidates, since which version is previous depends on their weights and on `best`."""
        for name, release in graph.config.releases.items():
            for evaluation in dict.fromkeys(gate.eval for gate in release.require if gate.previous_of):
                scored = [graph.stages[f"evals/{evaluation}/{model}"] for model in release.model]
                needs = [need for each in scored for need in each.needs] + _choosing(graph.config, name)
                needs += [f"datasets/{data}" for model in release.model for data in graph.config.models[model].data]
                first = scored[0]
                graph.add(
                    "previous",
                    f"{evaluation}/{name}",
                    needs,
                    first.resources,
                    model=first.model,
                    baseline=first.baseline,
                )

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        super().identify(keys, stage, found)
        name, config = _release(stage), keys.config
        found.settings |= config.evals[stage.evaluation].changed("lower_is_better")
        if waiting := [need for need in _choosing(config, name) if not stamps.is_in_place(keys, need)]:
            found.unknown += waiting
            return
        model = gates.chosen(config.releases[name])
        if model != stage.model:
            super().identify(keys, replace(stage, model=model), own := Identity(unknown=found.unknown))
            found.earlier["the chosen model's labels or reading"] = own.key
        for number, data in enumerate(config.models[model].data, 1):  # they give today's system message
            keys.made(found, f"the training rows of dataset {number}", f"datasets/{data}", "train.jsonl")
        if "preference_accuracy" in config.evals[stage.evaluation].metrics:
            keys.made(found, "the baseline's scores", _baseline(config, stage, model), "predictions.jsonl")
        if not (candidate := keys.stamps(f"models/{model}")):
            found.unknown.append(f"models/{model}")
        elif lost := versions.missing(name):
            found.unknown.append(str(lost))
        else:
            version = versions.previous(name, candidate)
            found.earlier[PART] = hashes.of_value(version and [version.number, version.date, version.exports[-1]])
            if (stamp := stamps.read(stage.result)) and stamp["earlier"].get(PART) != found.earlier[PART]:
                found.changed_outside = found.earlier[PART]

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        from snaketune.release.history import scoring

        model = gates.chosen(config.releases[_release(stage)])
        given = baselines.setup(config, stage.evaluation, model, _baseline(config, stage, model))
        return partial(scoring.score, _release(stage), given)

    def preflight(self, config: Config, stage: Stage, may_write: bool) -> None:
        super().preflight(config, stage, may_write)
        record.require(_release(stage))


KIND = Previous()


def _release(stage: Stage) -> str:
    return stage.name.partition("/")[2]


def _choosing(config: Config, name: str) -> list[str]:
    """List the stages whose scores choose a release's model."""
    release = config.releases[name]
    return [f"evals/{release.best.eval}/{model}" for model in release.model] if release.best else []


def _baseline(config: Config, stage: Stage, model: str) -> str:
    return stage.baseline if model == stage.model else graph.build(config)[f"evals/{stage.evaluation}/{model}"].baseline
