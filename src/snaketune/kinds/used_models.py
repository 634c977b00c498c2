"""What a stage needs for the models that it loads or asks: earlier stages, a machine, and endpoints' API keys."""

from collections.abc import Iterable

from snaketune.build.graph import Graph
from snaketune.config import Config
from snaketune.config.resources import GpuResources, Resources
from snaketune.kinds import fetch
from snaketune.models.resolved import output_sources


def to_load(graph: Graph, *names: str, replies: bool = True) -> list[str]:
    """List the stages that one which loads these models waits for. Without `replies`, it only reads their weights."""
    needs = []
    for name in (name for name in names if not graph.config.is_endpoint(name)):
        needs += [graph.need(f"models/{name}")] if graph.config.models[name].data else []
        needs += [graph.need(f"calibrations/{name}")] if replies and output_sources(graph.config, name) else []
        needs += fetch.of_base(graph, name)
    return needs


def to_ask(config: Config, names: list[str], given: GpuResources | None) -> tuple[Resources, bool]:
    """Return what a stage that asks these models needs of a machine, and whether they are all endpoints."""
    local = [config.models[name].resources for name in names if not config.is_endpoint(name)]
    if not local:
        return Resources(), True
    return given or local[0].model_copy(update={"gpu": min(local[0].gpu, 1), "nodes": 1}), False


def remote_judges(config: Config, scorers: Iterable[str]) -> dict[str, str]:
    """Return the judges among these scorers that are endpoints, each with its model."""
    return {name: model for name, model in config.graders(scorers).items() if config.is_endpoint(model)}


def require_keys(config: Config, models: Iterable[str]) -> None:
    """Raise if the API key of one of these models' endpoints is not set."""
    for name in models:
        if endpoint := config.models[name].endpoint:
            from snaketune.inference.endpoint.connection import key_of

            key_of(name, endpoint)
