"""One client for every reply that a model is asked for, local or remote, with a cache by row behind it."""

from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # planning imports this package, for an endpoint's identity
    from snaketune.inference.client import ModelClient
    from snaketune.models.resolved import ResolvedModel


def client_for(model: "ResolvedModel", features: Collection[str] = ()) -> "ModelClient":
    """`features` are what the rows need of a template. Nothing is loaded or called until a reply is lacking."""
    if model.spec.endpoint:
        from snaketune.inference.endpoint.remote import EndpointClient

        return EndpointClient(model.name, model.spec.endpoint)
    from snaketune.inference.local import LocalClient

    return LocalClient(model, bool(model.spec.data), list(features))
