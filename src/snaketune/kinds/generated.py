"""The stages of the `datasets` kind that have `generate`: a model writes their rows. See `Kind` for each hook."""

from collections import Counter
from collections.abc import Container, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from snaketune.build.graph import Calls, Graph, Job
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config, inputs
from snaketune.config.generation import Generate
from snaketune.data.output.spec import copy_spec
from snaketune.data.rows import has_turns
from snaketune.kinds import grader_versions, key_parts, used_models
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import RESULTS

if TYPE_CHECKING:
    from snaketune.generate.sampling import GenerateSetup

KEYED = ("limit", "samples", "temperature", "top_p", "max_new_tokens", "min_score", "keep", "max_turns", "step_timeout")


def add(graph: Graph, name: str) -> None:
    spec, asked = _spec(graph.config, name), _asked(graph.config, name)
    needs = [graph.need(f"datasets/{spec.prompts}"), *used_models.to_load(graph, *asked)]
    resources, remote = used_models.to_ask(graph.config, asked, spec.resources)
    graph.add(
        "datasets", name, needs, spec.resources or resources, model=spec.model, remote=remote and not spec.resources
    )


def identify(keys: Keys, name: str, found: Identity) -> None:
    spec, at = _spec(keys.config, name), ("datasets", name, "generate", "scores")
    found.settings = (
        spec.changed(*KEYED) | keys.config.datasets[name].changed("deduplicate") | {"seed": keys.config.seed}
    )
    keys.made(found, "the prompts", f"datasets/{spec.prompts}")
    key_parts.asked(keys, found, "the model", spec.model)
    if spec.scores:
        found.settings["scores"] = key_parts.rewards(keys, found, at, spec.scores)
    found.graders = grader_versions.of_rewards(keys.config, [score.name for score in spec.scores], [name])
    prompts = keys.config.datasets[keys.config.origin(name)]
    if spec.scores or prompts.environment or prompts.functions:
        key_parts.behind_rows(keys, found, name)


def job(config: Config, name: str) -> Job:
    return partial(_make, _setup(config, name))


def preflight(config: Config, name: str) -> None:
    inputs.require_functions(score.name for score in _spec(config, name).scores)
    used_models.require_keys(config, _asked(config, name))


def calls(config: Config, name: str, built: Container[str]) -> Iterator[Calls]:
    from snaketune.generate import sampling
    from snaketune.inference import client_for

    given, known = _setup(config, name), f"datasets/{_spec(config, name).prompts}" in built
    judges = used_models.remote_judges(config, given.graders).values()
    if not judges and not given.model.spec.endpoint:
        return
    requests = sampling.requests(given.spec, sampling.prompts_of(given, Counter()) if known else [])
    if given.model.spec.endpoint:
        later = (given.spec.max_turns - 1) * sum(has_turns(request.row) for request in requests)
        yield Calls(
            given.model.name, client_for(given.model).uncached(requests, given.params), later if known else None
        )
    yield from (Calls(judge, possible=len(requests) if known else None) for judge in judges)


def _make(given: "GenerateSetup", out: Path) -> None:
    from snaketune.generate import run

    copy_spec(given.prompts, out)
    run.make(given, out)


def _spec(config: Config, name: str) -> Generate:
    spec = config.datasets[name].generate
    assert spec
    return spec


def _asked(config: Config, name: str) -> list[str]:
    spec = _spec(config, name)
    return [spec.model, *config.graders(score.name for score in spec.scores).values()]


def _setup(config: Config, name: str) -> "GenerateSetup":
    from snaketune.generate.sampling import GenerateSetup

    spec, once = _spec(config, name), config.datasets[name].deduplicate
    judges = ResolvedModel.graders(config, [score.name for score in spec.scores])
    return GenerateSetup(
        name,
        spec,
        once,
        config.seed,
        ResolvedModel.from_config(config, spec.model),
        judges,
        RESULTS / "datasets" / spec.prompts,
    )
