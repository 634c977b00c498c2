"""Names the episodes that fail, and stops the stage when they are too many."""

from collections import Counter, deque

from snaketune.config.playing import Playing
from snaketune.errors import UserError
from snaketune.rollouts.trajectory import KILLED, STEP_TIMED_OUT, Trajectory
from snaketune.terminal import count, say

LATEST, FEWEST, NAMED = 256, 3, 3
FIXES = {
    STEP_TIMED_OUT: "Mend it, or raise `step_timeout`",
    KILLED: "Give the stage more memory, or mend the environment",
}


class EpisodeFailures:
    """A stage's count of failed episodes.

    Training counts among its latest episodes, so that a server which dies late in a run is soon noticed. Any other
    stage counts among all of its episodes, so that whether it stops does not depend on their order.
    """

    def __init__(self, at: str, spec: Playing, quiet: bool, training: bool) -> None:
        self.at, self.allowed, self.quiet = at, spec.max_failed_episodes, quiet
        self.ended: deque[bool] = deque(maxlen=LATEST if training else None)
        self.named = Counter[str]()
        self.recovered = self.stalled_alone = 0
        """Episodes that were played again, by how that went."""

    @property
    def stalls_are_real(self) -> bool:
        """Whether playing alone has never helped. Each further try would only hold up the stage."""
        return not self.recovered and self.stalled_alone >= FEWEST

    def name(self, kind: str, place: str, words: str) -> None:
        """Warn of the first few of each kind."""
        self.named[kind] += 1
        if self.named[kind] <= NAMED and not self.quiet:
            say(f"warning: {place}: {words}{'; further ones are only counted' * (self.named[kind] == NAMED)}")

    def require_few(self, last: Trajectory, to_come: int, fewest: int = FEWEST) -> None:
        """Raise if too many episodes have failed, even if all those `to_come` go well."""
        failed, total = sum(self.ended), len(self.ended) + to_come
        if failed > self.allowed * total and (failed >= fewest or not self.allowed):
            raise UserError(
                f"{self.at}: the environment failed in {failed:,} of {count(total, 'episode')}, last in {last.place}: "
                f"{last.noted[-1][1]}. {FIXES.get(last.ended, 'Mend it, or raise `max_failed_episodes`')}."
            )
