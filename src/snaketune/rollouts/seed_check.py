"""Checks whether an environment's seed fixes its episode, and whether other seeds give other episodes."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from snaketune.data.records import Row
from snaketune.errors import UserError
from snaketune.rollouts import environments
from snaketune.terminal import first_few

UNSEEDED, ALIKE = "unseeded", "alike"
CAUTIONS = {
    UNSEEDED: "the environment's seed does not fix its episodes, so a group's rollouts, and any two models that are "
    "compared, play different games, and another run gives other scores",
    ALIKE: "the environment's episodes look alike whatever the seed. Unless they differ in something hidden, the "
    "held-out ones repeat the training ones, and a score is that of one game",
}
FIX = "Have `reset` draw the episode from its `seed`, and pass that on to any server."
REPEATS, OTHERS = 5, 12
"""Resets with one seed, and with different ones. Either stops at the first difference."""
OPENING = "the opening"

SeedCase = tuple[int, Row]
"""A seed, and the source's row."""


class SeedCheck(NamedTuple):
    """What is wrong with an environment's use of its seed, if anything is, and how that showed."""

    kind: str = ""
    evidence: str = ""


def check(name: str, environment: Any, make: Callable[[], Any], cases: Sequence[SeedCase]) -> SeedCheck:
    """Reset an environment a few times and compare. `make` gives a new instance, as each episode of an eval gets.

    An episode of our own form is stored in its row, so there only what `reset` leaves on `self` can differ.
    """
    is_live = isinstance(environment, environments.Stateful)
    environment = environment if is_live else make()
    first, others = _look(environment, cases[0]), cases[1:OTHERS]
    alike = is_live and bool(others) and all(_look(environment, case) == first for case in others)
    if (differing := _unrepeated(first, lambda: _look(environment, cases[0]))) and (is_live or differing != [OPENING]):
        fresh = _look(make(), cases[0])
        if anew := _unrepeated(fresh, lambda: _look(make(), cases[0])):
            return SeedCheck(UNSEEDED, f"two resets with seed {cases[0][0]} differ in {first_few(anew)}")
        alike = is_live and bool(others) and all(_look(make(), case) == fresh for case in others[:REPEATS])
        if alike and OPENING in differing:
            raise UserError(
                f"{name}: its `reset` goes by earlier resets and not by the seed, so every new instance plays the same "
                "episode. Choose the episode by the `seed` that `reset` is given, or by `random`, which is seeded."
            )
        if OPENING in differing:
            return SeedCheck(UNSEEDED, f"two resets of one instance with seed {cases[0][0]} differ in {OPENING}")
    if alike and first.get(environments.ONE_TURN) == "true":
        raise UserError(
            f"{name}: {len(others) + 1} seeds gave one and the same question, so every episode, held out or not, would "
            "be that one. Some servers use the seed only beside other keywords: give those in `options.reset`."
        )
    return SeedCheck(ALIKE, f"{len(others) + 1} seeds gave the same opening and state") if alike else SeedCheck()


def _unrepeated(first: dict[str, str], look: Callable[[], dict[str, str]]) -> list[str]:
    """Name what differs at the first repeat that does."""
    for again in (look() for _ in range(REPEATS)):
        if differing := [part for part in first | again if first.get(part) != again.get(part)]:
            return differing
    return []


def _look(environment: Any, case: SeedCase) -> dict[str, str]:
    """Return all that can be seen of a new episode, by name."""
    episode = environments.reset(environment, case[0], deepcopy(case[1]))
    seen = (
        environment.reveal(episode)
        if isinstance(environment, environments.Stateful)
        else environments.attributes(environment)
    )
    return {part: environments.canonical(value) for part, value in ({OPENING: episode["prompt"]} | seen).items()}
