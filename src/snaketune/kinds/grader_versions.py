"""The versions of the graders behind metrics and rewards, by which a stored result is known to rest on a wrong one."""

from collections.abc import Iterable

from snaketune.config import Config
from snaketune.config.rewards import is_environments
from snaketune.rollouts.environments import built_in_environments
from snaketune.scoring.metric import built_in_metrics

JUDGE_VERSION = 2
"""Of how a judge's verdict is asked for and read."""


def of_metrics(config: Config, names: Iterable[str]) -> dict[str, int]:
    """Return the version of each judge and built-in metric among these names."""
    known = built_in_metrics()
    return {
        name: known[name].version if name in known else JUDGE_VERSION
        for name in names
        if name in known or name in config.judges
    }


def of_environment(config: Config, data: str) -> int | None:
    """Return the version of the scores of a dataset's built-in environment, if it has one."""
    environment = config.datasets[config.origin(data)].environment
    return getattr(built_in_environments().get(environment or ""), "scoring_version", None)


def of_rewards(config: Config, names: list[str], data: Iterable[str]) -> dict[str, int]:
    """Return the version of each grader that trains a model or selects rows of these datasets."""
    found, known = of_metrics(config, names), built_in_metrics()
    found |= {name: found[name] + known[name].reward_version - 1 for name in names if name in known}
    version = max((of_environment(config, each) or 1 for each in data), default=1)
    return found | dict.fromkeys(filter(is_environments, names), version)
