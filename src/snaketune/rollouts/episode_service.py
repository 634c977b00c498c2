"""What a worker process does for the player: it runs the environment's side of one episode at a time."""

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from snaketune.data.messages import Message
from snaketune.data.records import Row
from snaketune.errors import BadRow, UserError
from snaketune.rollouts import environments
from snaketune.rollouts.session import Outcome, Session, describe_error


def preload(names: Iterable[str]) -> None:
    """Import these environments, and what checks their tools' calls, once for all workers."""
    import jsonschema  # noqa: F401

    for name in names:
        environments.factory(name)


class EpisodeService:
    """Plays one episode, or with `reused` one after another on the same instance of the environment."""

    session: Session

    def __init__(self, reused: bool) -> None:
        self.reused, self.name, self.last_reply = reused, "", ""

    def begin(self, row: Row, seed: int) -> Outcome:
        """Reset the environment, and return the episode's opening."""
        self.name, self.last_reply = row["environment"]["name"], ""
        with self._naming_errors():
            self.session = Session.begin(row, seed)
            return Outcome(self.session.messages, self.session.noted)

    def step(self, text: str, message: Message, unreadable: bool, is_last: bool) -> Outcome:
        """Answer the model's message. `text` is that reply as the environment's `score` gets it."""
        self.last_reply = text
        with self._naming_errors():
            outcome = self.session.step(message, unreadable)
        if outcome.answer is None or is_last:
            return self.close()._replace(answer=outcome.answer, noted=outcome.noted)
        return outcome

    def close(self) -> Outcome:
        """End the episode as it stands, and score it."""
        with self._naming_errors():
            outcome = Outcome(None, [], self.session.close(), self.session.score(self.name, self.last_reply))
        if not self.reused:  # the instance's finalizers run before its process is killed
            del self.session
            environments.shared_instance.cache_clear()
            gc.collect()
        return outcome

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (UserError, BadRow):
            raise
        except Exception as error:
            raise UserError(describe_error(error, self.name)) from None
