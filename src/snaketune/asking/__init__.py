"""One door for every reply that a model is asked for, local or remote, with a cache by row behind it."""

from collections.abc import Collection

from snaketune.asking.door import Door
from snaketune.stages.lineage import Lineage


def door_to(model: Lineage, features: Collection[str] = ()) -> Door:
    """`features` are what the rows need of a template. Nothing is loaded or called until a reply is lacking."""
    if model.spec.endpoint:
        from snaketune.asking.remote import Remote

        return Remote(model.name, model.spec.endpoint)
    from snaketune.asking.local import Local

    return Local(model, bool(model.spec.data), list(features))
