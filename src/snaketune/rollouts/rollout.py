"""One play of an episode, and the replies that were drawn in it."""

from dataclasses import dataclass, field

from snaketune.data.messages import Completion
from snaketune.data.records import Row
from snaketune.scoring.metric import Played, Prediction


@dataclass
class Rollout:
    place: str
    row: Row
    sample: int = 0
    played: Played | None = None
    """None for a row that has no turns, and gets one reply."""
    turns: list[tuple[list[int], Completion]] = field(default_factory=list)
    """Each reply, after the tokens that it was drawn from. Only training keeps those."""
    unasked: Completion | None = None

    @property
    def answer(self) -> Completion:
        """The last reply, with the tokens and the first fault of them all."""
        answers = [answer for _, answer in self.turns]
        if not answers:
            return self.unasked or Completion()
        fault, detail = next(((each.fault, each.detail) for each in answers if each.fault), ("", ""))
        return answers[-1]._replace(
            stopped=all(each.stopped for each in answers),
            ids=[token for each in answers for token in each.ids],
            prompt_tokens=answers[0].prompt_tokens,
            fault=fault,
            detail=detail,
        )

    def fill(self, prediction: Prediction) -> Prediction:
        prediction.take(self.answer)
        prediction.played = self.played
        return prediction
