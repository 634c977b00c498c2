"""One door for every reply that a model is asked for, local or remote, with a cache by row behind it."""

from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # planning imports this package, for an endpoint's identity
    from snaketune.inference.client import Door
    from snaketune.models.resolved import Lineage


def door_to(model: "Lineage", features: Collection[str] = ()) -> "Door":
    """`features` are what the rows need of a template. Nothing is loaded or called until a reply is lacking."""
    if model.spec.endpoint:
        from snaketune.inference.endpoint.remote import Remote

        return Remote(model.name, model.spec.endpoint)
    from snaketune.inference.local import Local

    return Local(model, bool(model.spec.data), list(features))
