"""Every reply of a model comes from here: `ModelClient` works on messages, and `TokenModel` below it on token ids."""

from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # planning imports this package, for an endpoint's identity
    from snaketune.inference.client import ModelClient
    from snaketune.models.loading import Weights
    from snaketune.models.resolved import ResolvedModel


def client_for(
    model: "ResolvedModel", features: Collection[str] = (), weights: "Weights | None" = None
) -> "ModelClient":
    """Make a model's client, which loads and calls nothing until a reply is uncached.

    `features` are what the rows need of a template. `weights`, such as a release's, take the place of its own.
    """
    if model.spec.endpoint:
        from snaketune.inference.endpoint.client import EndpointClient

        return EndpointClient(model.name, model.spec.endpoint)
    from snaketune.inference.saved_model import cached_client

    return cached_client(model, bool(model.spec.data), list(features), weights)
