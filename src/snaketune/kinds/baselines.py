"""Scores the model that another starts from. It goes before training, so that an eval that cannot work costs none."""

import re
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from snaketune.build.graph import Calls, Graph, Job, Kind, Stage, folder_name
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config, inputs
from snaketune.config.resources import Resources
from snaketune.config.rewards import is_environments
from snaketune.evaluation import gates, row_selection
from snaketune.evaluation.inputs import Choosing, Evaluation
from snaketune.evaluation.slices import Slice
from snaketune.inference.endpoint import server_identity
from snaketune.kinds import benchmarks, fetch, grader_versions, key_parts, used_models, validation_rows
from snaketune.models.resolved import ResolvedModel, output_sources
from snaketune.scoring.metric import needs_of
from snaketune.system import hashes
from snaketune.system.files import RESULTS
from snaketune.system.user_code import user_function


class Scoring(Kind):
    """What a baseline and an evaluation have in common."""

    version, priority = 5, 2
    imports = ("snaketune.evaluation.run", "snaketune.inference.saved_model")

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        config, at = keys.config, ("evals", stage.evaluation)
        spec = config.evals[stage.evaluation]
        found.settings = spec.changed("benchmarks", "metrics", "limit", "max_new_tokens", "options", "timeout")
        found.settings |= spec.changed("split", "turns", "max_turns", "step_timeout")
        if columns := _sliced_by(config, stage.evaluation):
            found.settings["by"] = columns
        if spec.turns is None and any(map(row_selection.picks_its_turns, spec.metrics)):
            found.settings["turns"] = "those with calls"
        if spec.records_probabilities:
            found.settings["probabilities"] = spec.cascade_metric
        if spec.limit or spec.benchmarks:
            found.settings["seed"] = config.seed
        benchmarks.moved_pins(keys, found, spec)
        if spec.data:
            dataset = config.datasets[config.origin(spec.data)]
            found.settings |= dataset.split.changed("group_by") | dataset.changed("skip_bad_rows")
            if (version := grader_versions.of_environment(config, spec.data)) and any(
                map(is_environments, spec.metrics)
            ):
                found.settings["scoring_version"] = version
            keys.made(found, f"the {spec.split} rows", rows := f"datasets/{spec.data}", f"{spec.split}.*")
            if _chooses(config, stage.evaluation) and keys.has(rows, "validation.*"):
                keys.made(found, "the validation rows", rows, "validation.*")
            key_parts.behind_rows(keys, found, spec.data)
            _identify_labels(keys, found, sources := label_sources(config, stage.evaluation, stage.model))
            for number, data in enumerate(
                dict.fromkeys([spec.data, *sources]) if config.output_of(spec.data) else (), 1
            ):
                keys.made(found, f"the output of dataset {number}", f"datasets/{data}", "output.json")
            if mended := {name: n for name, n in grader_versions.of_metrics(config, spec.metrics).items() if n > 1}:
                found.settings["version of"] = mended
        for index, metric in enumerate(spec.metrics):
            key_parts.scorer(keys, found, (*at, "metrics", index), metric)
        keys.options(found, (*at, "options"), spec.options, built_in=not any(map(user_function, spec.metrics)))
        found.settings |= _reading(config, stage.model)

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        from snaketune.evaluation import run

        return partial(run.evaluate, setup(config, stage.evaluation, stage.model, stage.baseline))

    def packages(self, config: Config, stage: Stage) -> dict[str, str]:
        return {"lm_eval": f"evals.{stage.evaluation}.benchmarks"} if config.evals[stage.evaluation].benchmarks else {}

    def preflight(self, config: Config, stage: Stage, may_write: bool) -> None:
        inputs.require_functions(metrics := config.evals[stage.evaluation].metrics)
        if _scores_itself(config, stage):
            used_models.require_keys(config, [stage.model, *config.graders(metrics).values()])

    def calls(self, config: Config, stage: Stage, built: Container[str]) -> Iterator[Calls]:
        given = setup(config, stage.evaluation, stage.model, stage.baseline)
        judges = used_models.remote_judges(config, given.spec.metrics)
        if _scores_itself(config, stage) and (judges or given.model.spec.endpoint):
            from snaketune.evaluation import forecast

            origin = f"datasets/{config.origin(given.rows.name)}"
            yield from forecast.calls(replace(given, rows=RESULTS / origin), origin in built)


class Baselines(Scoring):
    verb, reported, drawn = "baseline", False, False

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        super().identify(keys, stage, found)
        if keys.config.is_endpoint(stage.model):
            key_parts.asked(keys, found, "the endpoint", stage.model)
            return
        for name in keys.config.ancestry(stage.model):
            key_parts.template(keys, found, name)
        key_parts.start(keys, found, stage.model)


KIND = Baselines()


def add_stage(graph: Graph, evaluation: str, name: str, needs: list[str], resources: Resources, remote: bool) -> str:
    """Add the stage that scores a model's start, and return its id. Models that read rows alike share it."""
    config = graph.config
    if endpoint := config.models[name].endpoint:
        label = folder_name(endpoint.model, server_identity.identity(endpoint))
        return graph.add("baselines", f"{evaluation}/{label}", needs, resources, model=name, remote=remote)
    parent, reading = config.models[name].parent, _reading(config, name)
    labels = label_sources(config, evaluation, name)
    # A parent's own preference accuracy is measured from its start, not from itself.
    reusable = parent and "preference_accuracy" not in config.evals[evaluation].metrics
    reusable = reusable and parent and label_sources(config, evaluation, parent) == labels
    if parent and (output_sources(config, parent) or config.output_of(config.evals[evaluation].data or "")):
        # A start is held to the `output` too, and never abstains.
        reusable = reusable and bool(output_sources(config, parent)) and not config.models[parent].abstain_below
    if parent and reusable and evaluation in config.evals_of(parent) and _reading(config, parent) == reading:
        return f"evals/{evaluation}/{parent}"
    start = parent or config.base_of(name)
    needs = [*needs, *(used_models.to_load(graph, parent) if parent else fetch.of_base(graph, name))]
    needs += [f"datasets/{data}" for data in labels]
    reading |= {"labels": labels} if len(labels) > 1 else {}
    plain = not reading and (parent or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", start))
    label = folder_name(start, None if plain else [start, reading, bool(parent)])
    return graph.add("baselines", f"{evaluation}/{label}", needs, resources, model=name)


def label_sources(config: Config, evaluation: str, name: str) -> list[str]:
    """Name the datasets whose training labels a model chooses among, in an eval that has a metric of labels.

    What a model that is not trained here has learnt is not known, so it gets the labels of all that are.
    """
    spec = config.evals[evaluation]
    if not spec.data or "label" not in map(needs_of, spec.metrics) or config.is_endpoint(name):
        return []
    trained = [name] if config.models[name].data else config.models_of(evaluation)
    ancestors = (config.models[each] for model in trained for each in config.ancestry(model))
    return sorted({spec.data, *(data for model in ancestors for data in model.datasets)})


def _identify_labels(keys: Keys, found: Identity, sources: list[str]) -> None:
    own = Identity(unknown=found.unknown)
    if sources:  # DVC's fingerprint has the settings alone, and must differ from that of a score without those labels
        found.settings["labels"] = "of training too"
    for data in sources:
        keys.made(own, data, f"datasets/{data}", "train.jsonl")
    if sources and len(own.earlier) == len(sources):
        found.earlier["the labels of training"] = hashes.of_value(sorted(own.earlier.values()))


def _reading(config: Config, name: str) -> dict[str, Any]:
    """Return the settings that decide how a model reads a test row. Its baseline must read it in the same way."""
    model, reading = config.models[name], ("template", "template_options", "new_tokens")
    templates = [config.models[each].changed(*reading) for each in config.ancestry(name)]
    found = {"templates": [template for template in reversed(templates) if template], **model.changed("train_on")}
    found |= {"max_length": model.setting("max_length"), "reward_model": model.method_spec.has_score_head}
    return {key: value for key, value in found.items() if value} | key_parts.image_size(config, name)


def setup(config: Config, name: str, model: str, baseline: str = "") -> Evaluation:
    """Collect all that scoring a model needs; without a `baseline`, scoring its start."""
    spec = config.evals[name].model_copy(update={"by": _sliced_by(config, name)})
    judges = ResolvedModel.graders(config, spec.metrics)
    dataset, rows = config.datasets.get(config.origin(spec.data or "")), RESULTS / "datasets" / (spec.data or "")
    before = RESULTS / baseline if baseline else None
    given = Evaluation(name, spec, config.seed, ResolvedModel.from_config(config, model), judges, dataset, rows, before)
    labels = [RESULTS / "datasets" / data for data in label_sources(config, name, model)]
    if baseline and (draw := validation_rows.for_best(config, name, model)):
        how = Choosing(draw, config.datasets[draw.folder.name], validation_rows.metrics_of(config, name))
        given = replace(given, choosing=how)
    return replace(given, chooses=_chooses(config, name), labels=labels, gated_slices=_gated_slices(config, name))


def _gated_slices(config: Config, name: str) -> list[Slice]:
    own = (gate for release in config.releases.values() for gate in release.require if gate.eval == name)
    return list(filter(None, map(gates.slice_of, own)))


def _sliced_by(config: Config, name: str) -> list[str]:
    """Name the columns of an eval's `by`, and those that its gates name, whether it lists them or not."""
    return sorted({*config.evals[name].by, *(column for column, _ in _gated_slices(config, name))})


def _scores_itself(config: Config, stage: Stage) -> bool:
    """Return whether a stage asks its model. One that is not trained here only copies its baseline's scores."""
    return not stage.baseline or bool(config.models[stage.model].data)


def _chooses(config: Config, name: str) -> bool:
    """Return whether a release chooses its best model by this eval, which then scores validation rows too."""
    return (
        bool(validation_rows.metrics_of(config, name))
        and config.evals[name].split == "test"
        and not config.evals[name].benchmarks
    )
