"""Encodes an eval's rows as the tokens that training would have made of them."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from snaketune.data.checks.bad_rows import BadRows
from snaketune.data.records import Row
from snaketune.data.rows import last_reply
from snaketune.data.shapes import as_conversation
from snaketune.errors import BadRow
from snaketune.evaluation.row_selection import EvalTurn
from snaketune.rollouts.trajectory import Trajectory
from snaketune.scoring.metric import needs_of
from snaketune.tokens import row_encoding
from snaketune.tokens.encoding import TOO_LONG, Encoded, Encoder
from snaketune.tokens.store import Tokens


@dataclass
class Case:
    """A row or turn that is scored: its tokens, and the trajectory that holds what the model makes of it."""

    trajectory: Trajectory
    sequences: list[Tokens] = field(default_factory=list)
    """What the loss is taken over."""
    sides: list[tuple[Tokens, int]] = field(default_factory=list)
    """What the margin is taken over: each good reply with +1, each bad one with -1."""
    prompt: list[int] = field(default_factory=list)
    reference: list[int] = field(default_factory=list)
    left_out: str = ""
    """The name under which a row that cannot be scored is counted."""
    turn: EvalTurn | None = None
    """Without one, it is a whole row that every metric is about."""
    trivially: dict[str, Trajectory] = field(default_factory=dict)
    """An episode, as each way of answering without a model played it."""

    @property
    def prompt_tokens(self) -> int | None:
        """The length of its prompt. None if it is not put to the model."""
        if self.prompt:
            return len(self.prompt)
        return self.trajectory.completion.prompt_tokens if self.trajectory.was_asked else None

    def is_for(self, metric: str) -> bool:
        return self.turn is None or metric in self.turn.metrics

    def needs(self, part: str) -> bool:
        return self.turn is None or part in map(needs_of, self.turn.metrics)


def reference_of(row: Row, encoder: Encoder) -> tuple[str, list[int]]:
    """Return the last reply as text and as tokens. A tool call's text is what the template makes of it."""
    messages = row["messages"][: last_reply(row["messages"]) + 1]
    ids = encoder.for_row(row).reply(messages, row.get("tools"))
    return encoder.tokenizer.decode(ids[:-1]) if "tool_calls" in messages[-1] else messages[-1]["content"], ids


def prepare(
    rows: list[tuple[str, Row]],
    encoder: Encoder,
    needs: Collection[str],
    may_skip: bool,
    for_reward_model: bool,
    out: Path,
) -> list[Case]:
    """Encode what these `needs` take of each row. One that is too long, or bad and may be skipped, is `left_out`."""
    refused = BadRows(out / "refused.jsonl")
    cases = [Case(Trajectory(row, place=place)) for place, row in rows]
    answers = [None if for_reward_model else answered(row) for _, row in rows]
    encodings = encoder.encode(filter(None, answers))
    for case, whole in zip(cases, answers, strict=True):
        row = case.trajectory.row
        try:
            if whole:
                case.sequences = _tokens(next(encodings))
            if whole and "messages" in whole:
                case.trajectory.reference, case.reference = reference_of(whole, encoder)
            if "chosen" in row and (for_reward_model or "margin" in needs):
                pair = (
                    row_encoding.scored_pair(encoder, row)
                    if for_reward_model
                    else next(row_encoding.pairs(encoder, [row]))
                )
                case.sides = list(zip(_tokens(pair), (1, -1), strict=True))
            elif "label" in row and "margin" in needs and not for_reward_model:
                labelled = _tokens(next(encoder.encode([as_conversation(row)])))
                case.sides = [(sequence, 1 if row["label"] else -1) for sequence in labelled]
            if {"reply", "label"} & set(needs) and "text" not in row:
                case.prompt, _ = encoder.prompt(row, max(1, len(case.reference)))
        except BadRow as fault:
            case.left_out = "too_long" if fault.cause == TOO_LONG else "skipped"
            if fault.cause != TOO_LONG and not may_skip:
                refused.add(case.trajectory.place, fault)
    if refused.causes:
        raise refused.stop("Mend them, or set `skip_bad_rows: true` on the dataset to count them apart.")
    return cases


def encode_turns(
    turns: list[EvalTurn], encoder: Encoder, may_skip: bool, for_reward_model: bool, out: Path
) -> list[Case]:
    """Encode each turn for its own metrics."""
    needs = {needs_of(metric) for turn in turns for metric in turn.metrics}
    cases = prepare([(turn.place, turn.row) for turn in turns], encoder, needs, may_skip, for_reward_model, out)
    return [replace(case, turn=turn) for case, turn in zip(cases, turns, strict=True)]


def sample(cases: list[Case]) -> list[Tokens]:
    """Return sequences to try prefix sharing on. Empty if no case is for a model."""
    usable = [case for case in cases if not case.left_out]
    prompts = [Tokens(np.array(case.prompt), np.zeros(0)) for case in usable if case.prompt][:2]
    others = (case.sequences or [side for side, _ in case.sides[:1]] for case in usable)
    return prompts or next(filter(None, others), [])


def answered(row: Row) -> Row | None:
    """Return the row with the reply that it holds to be right, if it has one."""
    if "chosen" in row or row.get("label"):
        return as_conversation(row)
    return row if row.keys() & {"messages", "text"} else None


def _tokens(encoded: Encoded) -> list[Tokens]:
    if encoded.fault:
        raise encoded.fault
    return list(map(Tokens.from_sequence, encoded.sequences))
