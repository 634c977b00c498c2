"""One play of an episode, and the replies that were drawn in it."""

from dataclasses import dataclass, field

from snaketune.data.records import Row
from snaketune.inference.client import NO_REPLY, Answer
from snaketune.scoring.metric import Played, Prediction


@dataclass
class Rollout:
    place: str
    row: Row
    sample: int = 0
    played: Played | None = None
    """None for a row that has no turns, and gets one reply."""
    turns: list[tuple[list[int], Answer]] = field(default_factory=list)
    """Each reply, after the tokens that it was drawn from. Only training keeps those."""
    unasked: Answer | None = None

    @property
    def answer(self) -> Answer:
        """The last reply, with the tokens and the first fault of them all."""
        answers = [answer for _, answer in self.turns]
        if not answers:
            return self.unasked or Answer(NO_REPLY, [], 0)
        reply = answers[-1].reply._replace(stopped=all(each.reply.stopped for each in answers))
        fault, detail = next(((each.fault, each.detail) for each in answers if each.fault), ("", ""))
        return Answer(reply, [token for each in answers for token in each.ids], answers[0].prompt_tokens, fault, detail)

    def fill(self, prediction: Prediction) -> Prediction:
        prediction.take(self.answer.ids, self.answer.reply)
        prediction.played = self.played
        return prediction
