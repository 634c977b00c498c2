"""Makes one type of GGUF file for a release, and scores it. It is not made for a model that fails a gate."""

from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path

from snaketune.build import graph, stamps
from snaketune.build.graph import Calls, Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.errors import UserError
from snaketune.evaluation import gates, rivals
from snaketune.hub import pins
from snaketune.inference.llama_cpp import programs
from snaketune.kinds import baselines, key_parts, releases, used_models
from snaketune.release.gguf import verdicts
from snaketune.system.files import write_json
from snaketune.terminal import say


class Gguf(Kind):
    verb, target, any_name = "quantize", "releases", False  # the file holds the release's name
    version, imports = 2, ("snaketune.release.gguf.run",)

    def add(self, graph: Graph) -> None:
        for name, release in graph.config.releases.items():
            if release.gguf:
                needs = used_models.to_load(graph, *release.model)
                scored = releases.scores_for(graph.config, name)
                earlier = [need for each in scored for need in graph.stages[each].needs]
                for kind in release.gguf:
                    graph.add("gguf", f"{name}/{kind}", [*needs, *scored, *earlier], release.resources)

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        name, _, kind = stage.name.partition("/")
        release, scored = keys.config.releases[name], releases.scores_for(keys.config, name)
        found.must_hold.add("prompt and decoding")
        found.settings = {"type": kind, "release": name} | release.changed("dtype")
        # The gates decide whether it is made, and of which model. A result that is about to return cannot be read yet.
        found.unknown += [need for need in scored if not stamps.is_in_place(keys, need)]
        if found.unknown:
            return
        if gates.failed(release):
            found.settings["withheld"] = True
            return
        keys.weights(found, "the model", model := gates.chosen(release))
        key_parts.decision(keys, found, "the model", model)
        for evaluation in _evaluations(keys.config, model):
            found.earlier[f"the eval {evaluation}"] = (keys.stamps(f"evals/{evaluation}/{model}") or {})["key"]
        for gate in (gate for gate in release.require if gate.against):
            keys.made(found, f"the rival {gate.eval}/{gate.rival}", rivals.scores_stage(gate), "predictions.jsonl")

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        name, _, kind = stage.name.partition("/")
        if gates.failed(config.releases[name]):
            return _nothing
        from snaketune.release.gguf import run

        subject = releases.subject(config, name, gates.chosen(config.releases[name]))
        scored = _scored(config, [subject.model.name])
        setups = [baselines.setup(config, each.evaluation, each.model, each.baseline) for each in scored]
        return partial(run.make, run.GgufSetup(subject, kind, setups))

    def preflight(self, config: Config, stage: Stage, may_write: bool) -> None:
        name = stage.name.partition("/")[0]
        try:
            programs.require()
            for base in dict.fromkeys(map(config.base_of, config.releases[name].model)):
                programs.require_architecture(pins.base_folder(base, weights=False))
        except UserError as error:
            raise UserError(f"releases.{name}.gguf: {error}") from None
        for each in _scored(config, config.releases[name].model):
            used_models.require_keys(config, config.graders(config.evals[each.evaluation].metrics).values())

    def calls(self, config: Config, stage: Stage, built: Container[str]) -> Iterator[Calls]:
        """Count the calls of judges, which read a file's replies as they do the model's."""
        name = stage.name.partition("/")[0]
        for each in _scored(config, config.releases[name].model[:1]):
            yield from each.kind.calls(config, each, built)


KIND = Gguf()


def _evaluations(config: Config, model: str) -> list[str]:
    """Name the evals that score a file. The harness cannot drive llama.cpp, and validation rows choose nothing."""
    return [name for name in config.evals_of(model) if config.evals[name].data and config.evals[name].split == "test"]


def _scored(config: Config, released: list[str]) -> list[Stage]:
    stages = graph.build(config)
    return [stages[f"evals/{name}/{model}"] for model in released for name in _evaluations(config, model)]


def _nothing(out: Path) -> None:
    say("not made, since the model fails a gate")
    write_json(out / verdicts.FACTS, {})
