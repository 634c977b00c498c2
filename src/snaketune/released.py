"""Calls that were written against a release, in today's terms. Nothing in the package uses them; see `compat.py`."""

from collections.abc import Callable
from typing import Any

from snaketune.config import Config
from snaketune.data.rows import require_test_rows
from snaketune.kinds import baselines, models, releases, report
from snaketune.stages import graph
from snaketune.stages.files import RESULTS
from snaketune.stages.lineage import Lineage


def _job(config: Config, stage_id: str) -> tuple[Any, ...]:
    stage = graph.build(config)[stage_id]
    job: Any = stage.does.job(config, stage, "")
    return job.args


def _evaluation(config: Config, name: str) -> tuple[Any, ...]:
    return (baselines.setup(config, name, config.models_of(name)[0]),)


def _model(config: Config, name: str) -> tuple[Any, ...]:
    return (Lineage.of(config, name),)


def _test_rows(config: Config, evaluation: str) -> None:
    if data := config.evals[evaluation].data:
        require_test_rows(evaluation, RESULTS / "datasets" / data)


FIRST_ARGUMENTS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "stages.gates": lambda config, name: (config.releases[name],),
    "evaluation.run.evaluate": lambda config, stage: _job(config, stage.id),
    "evaluation.scores": lambda config, evaluation: _evaluation(config, evaluation),
    "evaluation.benchmarks": _evaluation,
    "evaluation.cascade": lambda config, name: _job(config, f"cascades/{name}"),
    "release.card": lambda config, name, model: (releases.subject(config, name, model),),
    "release.export": lambda config, name: _job(config, f"releases/{name}"),
    "release.hub.push": lambda config, name: _job(config, f"pushes/{name}"),
    "release.hub.require_access": lambda config, name: (name, config.releases[name].hub),
    "report.page": lambda config: (report.contents(config),),
}
"""By function or module: from the first arguments of the release to today's. Any other function took a model's name."""

MOVED: dict[str, Callable[..., Any]] = {
    "stages.graph.view": baselines.reading_of,
    "stages.graph.dataset_refs": lambda config, name: config.datasets[name].hub_refs,
    "stages.plan.report_key": report.key_in,
    "workflow.preflight.require_adapter": lambda config, name: models.require_adapter(Lineage.of(config, name)),
    "workflow.work.require_test_rows": _test_rows,
    "workflow.markers.forget_snakemakes_records": lambda: None,  # they are no longer in the way
    "workflow.failures.worth_showing": lambda record: record.levelname not in ("DEBUG", "INFO"),
}


def translator(function: Callable[..., Any]) -> Callable[..., tuple[Any, ...]]:
    module = function.__module__.removeprefix("snaketune.")
    return FIRST_ARGUMENTS.get(f"{module}.{function.__name__}") or FIRST_ARGUMENTS.get(module, _model)


def call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    translate, own = translator(function), int(function.__name__ == "__init__")
    names = translate.__code__.co_varnames[: translate.__code__.co_argcount]
    first = translate(*arguments[own : own + len(names)], **{n: keywords.pop(n) for n in names if n in keywords})
    return function(*arguments[:own], *first, *arguments[own + len(names) :], **keywords)
