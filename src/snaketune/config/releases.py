"""The `releases:` section."""

from snaketune.config.resources import Resources
from snaketune.config.section import Section


class Release(Section):
    model: str
    """The model to export."""
    resources: Resources = Resources()
    """For merging and checking, which run on the CPU."""
