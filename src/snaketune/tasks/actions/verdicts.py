"""The `verifier` builder: is a proposed action the right one? Only the verdict is trained."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from typing import Any, Self

from snaketune.data import splits
from snaketune.data.conversations.reader import read_conversation
from snaketune.data.json_values import text_of
from snaketune.data.messages import Message
from snaketune.data.records import Record, Row, cell, each, fold
from snaketune.data.shapes import VERDICTS
from snaketune.errors import BadRow, LeftOut, Unscorable, UserError
from snaketune.rollouts.trajectory import Trajectory
from snaketune.scoring.metric import NOT_APPLICABLE
from snaketune.tasks.actions import proposals


@dataclass(frozen=True)
class VerdictFormat:
    """How a verifier is asked, in training and in a cascade."""

    system: str = "You check an agent's next action. Answer {accept} if the proposed action is right, or else {reject}."
    question: str = "Proposed action: {proposal}"
    accept: str = "ACCEPT"
    reject: str = "REJECT"
    last_messages: int | None = 6
    max_characters: int | None = 400

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        return cls(**{each.name: options[each.name] for each in fields(cls) if each.name in options})

    def row(self, context: list[Message], proposal: str, right: bool) -> Row:
        """Make the row that asks about one proposal, with its verdict as the only trained reply."""
        recent = [proposals.as_context(m, self.max_characters) for m in context[-(self.last_messages or 0) :]]
        # Many templates take one system message only, so the agent's own follows the verifier's task.
        task = [self.system.replace("{accept}", self.accept).replace("{reject}", self.reject)]
        task += [message["content"] for message in recent if message["role"] == "system"]
        messages = [
            {"role": "system", "content": "\n\n".join(task)},
            *(message for message in recent if message["role"] != "system"),
            {"role": "user", "content": self.question.replace("{proposal}", proposal)},
            {"role": "assistant", "content": self.accept if right else self.reject},
        ]
        return {"messages": messages, "proposal": proposal, "proposal_is_right": right}


def verifier(
    records: Iterable[Record],
    system: str = VerdictFormat.system,
    question: str = VerdictFormat.question,
    accept: str = VerdictFormat.accept,
    reject: str = VerdictFormat.reject,
    last_messages: int | None = VerdictFormat.last_messages,
    max_characters: int | None = VerdictFormat.max_characters,
    arguments: bool = False,
    wrong_proposals: int = 1,
) -> Iterator[Record]:
    """Make a verifier's rows from rows of `context`, `proposal` and `label`, or from whole conversations.

    Each turn of a conversation gives its right action and `wrong_proposals` others. Those are drawn as often as they
    occur, so that a verifier cannot tell them by their rarity.
    """
    proposals.check_options(
        arguments, last_messages=last_messages, max_characters=max_characters, wrong_proposals=wrong_proposals or 0
    )
    for name, text in (("system", system), ("question", question), ("accept", accept), ("reject", reject)):
        if not isinstance(text, str) or not text.strip():
            raise UserError(f"options.{name}: should be text, not {text!r}. Put quotes round it.")
    if "{proposal}" not in question or accept == reject:
        raise UserError("options: `question` must hold {proposal}, and `accept` must differ from `reject`.")
    form, records = VerdictFormat(system, question, accept, reject, last_messages, max_characters), list(records)
    conversations = [r.row for r in records if not r.fault and "messages" in r.row and cell(r.row, "proposal") is None]
    actions = Counter(action for row in conversations for _, action in proposals.turns(row, arguments))

    def rows(row: Row) -> Iterator[Row]:
        if cell(row, "proposal") is not None:
            yield _judged(row, form)
            return
        turns = proposals.turns(row, arguments)
        if not turns:
            raise LeftOut("the agent takes no turn after the first message")
        others = proposals.identified(row["messages"], row)
        others |= {key: value for key, value in row.items() if key != "tools"}
        for at, action in turns:
            wrong = {other: actions[other] for other in sorted(actions) if other != action}
            if not wrong:
                raise UserError(f"every action in the source is '{action}', so no wrong proposal can be drawn.")
            yield others | form.row(row["messages"][:at], action, True)
            draw = random.Random(splits.digest([others[proposals.CONVERSATION], at]))
            for _ in range(min(wrong_proposals, len(wrong))):
                (drawn,) = draw.choices(list(wrong), list(wrong.values()))
                del wrong[drawn]
                yield others | form.row(row["messages"][:at], drawn, False)

    return each(records, rows)


def _judged(row: Row, form: VerdictFormat) -> Row:
    context = read_conversation(cell(row, "context"), "context")
    if not (proposal := text_of(cell(row, "proposal"), "proposal")).strip():
        raise BadRow("is empty", "proposal")
    if (right := VERDICTS.get(str(cell(row, "label")).strip().lower())) is None:
        raise BadRow("should be 1 for a right proposal, or 0", "label")
    others = {key: value for key, value in row.items() if fold(key) not in ("context", "proposal", "label")}
    return proposals.identified(context, row) | others | form.row(context, proposal, right)


def false_accepts(trajectory: Trajectory) -> bool:
    """Return whether the model fails to reject a wrong proposal."""
    if trajectory.row.get("proposal_is_right", (trajectory.reference or "").strip() != VerdictFormat.reject):
        raise Unscorable(NOT_APPLICABLE)
    return trajectory.likelihoods.label != trajectory.reference
