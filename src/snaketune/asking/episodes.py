"""Plays episodes: the model replies to some while their environments answer others."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

from snaketune.asking.door import GREEDY, NO_REPLY, UNASKED, Answer, Decoding, Door, Question, Talk, unasked
from snaketune.config.playing import Playing
from snaketune.data import leaks, splits
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, has_turns
from snaketune.data.template_kwargs import beside_messages
from snaketune.errors import BadRow, UserError
from snaketune.tasks.metric import (
    FINISHED,
    MAX_TURNS,
    STEP_RAISED,
    STEP_TIMED_OUT,
    Played,
    Prediction,
    without_reasoning,
)
from snaketune.tasks.playing.session import TOOL_ERRORS, Outcome
from snaketune.tasks.playing.workers import Worker, Workers, wait_for_any
from snaketune.tasks.scorer import START_SECONDS, TIMED_OUT
from snaketune.terminal import Progress, count, say
from snaketune.tokens.encoding import TOO_LONG

PATIENCE = 0.25
"""Seconds that a step is waited for. Quicker ones rejoin in a fixed order, so that a run repeats bit for bit."""
WAVE = 0.25
"""The share of episodes that must be ready before their prompts are read, since a pass for one wastes the device."""
BUSY_SECONDS = 600
LATEST, FEWEST_FAILURES, NAMED = 256, 3, 3
"""Failures are counted among the latest episodes, so that a server which dies late in a run is soon noticed."""

Advance = Callable[[], None]


@dataclass
class Rollout:
    place: str
    row: Row
    sample: int = 0
    played: Played | None = None
    """None for a row that has no turns, and gets one reply."""
    turns: list[tuple[list[int], Answer]] = field(default_factory=list)
    """Each reply, after the tokens that it was drawn from."""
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


class Player:
    """Its processes last from one set of episodes to the next."""

    def __init__(self, at: str, spec: Playing, quiet: bool = False) -> None:
        self.at, self.spec, self.quiet = at, spec, quiet
        self.workers = Workers(spec.step_timeout)
        self.latest: deque[bool] = deque(maxlen=LATEST)
        self.named = {STEP_RAISED: 0, STEP_TIMED_OUT: 0, TOOL_ERRORS: 0}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.workers.close()

    def play(self, door: Door, rollouts: Sequence[Rollout], limit: int, decoding: Decoding = GREEDY) -> None:
        """Fills them in. `limit` is that of each reply."""
        advance = (lambda: None) if door.quiet else Progress("episodes", len(rollouts)).advance
        with door.talk(decoding, self.spec.max_turns, min(len(rollouts), self.spec.episodes_at_once)) as talk:
            self.with_talk(talk, rollouts, limit, decoding.seed, advance)

    def with_talk(
        self, talk: Talk, rollouts: Sequence[Rollout], limit: int, seed: int = 0, advance: Advance = lambda: None
    ) -> None:
        if names := {each.row["environment"]["name"] for each in rollouts if has_turns(each.row)}:
            self.workers.start(names)
        _Round(self, talk, rollouts, limit, seed, advance).run()
        if rollouts and all(each.played and each.played.failed for each in rollouts):
            self.require_few_failures(rollouts[-1], 0, fewest=1)

    def name(self, kind: str, place: str, words: str) -> None:
        self.named[kind] += 1
        if self.named[kind] <= NAMED and not self.quiet:
            say(f"warning: {place}: {words}{'; further ones are only counted' * (self.named[kind] == NAMED)}")

    def require_few_failures(self, last: Rollout, under_way: int, fewest: int = FEWEST_FAILURES) -> None:
        failed, total, allowed = sum(self.latest), len(self.latest) + under_way, self.spec.max_failed_episodes
        if last.played and failed > allowed * total and (failed >= fewest or not allowed):
            fix = "raise `step_timeout`" if last.played.ended == STEP_TIMED_OUT else "raise `max_failed_episodes`"
            raise UserError(
                f"{self.at}: the environment failed in {failed:,} of {count(total, 'episode')}, last in {last.place}: "
                f"{last.played.noted[-1][1]}. Mend it, or {fix}."
            )


class _Round:
    def __init__(
        self,
        player: Player,
        talk: Talk,
        rollouts: Sequence[Rollout],
        limit: int,
        seed: int,
        advance: Advance,
    ) -> None:
        self.player, self.talk, self.rollouts = player, talk, rollouts
        self.limit, self.seed, self.advance = limit, seed, advance
        self.waiting, self.live = deque(range(len(rollouts))), dict[int, Worker | None]()
        self.stepping: dict[int, Worker] = {}
        self.late: set[int] = set()
        self.prompts: dict[int, list[int]] = {}
        self.questions: dict[int, Question] = {}
        self.room, self.last_begun = player.spec.episodes_at_once, time.monotonic()

    def run(self) -> None:
        while self.waiting or self.live:
            free = self.room - len(self.live)
            if free >= min(len(self.waiting), WAVE * self.room):
                for _ in range(min(free, len(self.waiting))):
                    self._begin(self.waiting.popleft())
            due = [n for n in sorted(self.stepping) if n not in self.late or self.stepping[n].answers_by(0)]
            if len(due) >= WAVE * (len(due) + self.talk.busy):
                self._collect(due)
            questions, self.questions = self.questions, {}
            self.talk.ask(questions)
            if self.talk.busy:
                for number, answer in sorted(self.talk.listen().items()):
                    self._replied(number, answer)
            elif self.stepping and not due:
                wait_for_any(self.stepping.values())

    def _begin(self, number: int) -> None:
        rollout = self.rollouts[number]
        self.live[number] = worker = self.player.workers.take() if has_turns(rollout.row) else None
        if worker:
            seed = splits.digest([self.seed, leaks.prompt_digest(rollout.row), rollout.sample])
            self._request(number, "begin", rollout.row, seed)
        else:
            self._ask(number, rollout.row)

    def _request(self, number: int, *request: object) -> None:
        worker = self.live[number]
        assert worker
        worker.ask(self.player.spec.step_timeout + START_SECONDS * worker.is_new, *request)
        self.stepping[number] = worker

    def _collect(self, due: list[int]) -> None:
        refused = []
        for number in due:
            worker = self.stepping[number]
            if not worker.answers_by(worker.deadline if worker.is_new else worker.asked_at + PATIENCE):
                self.late.add(number)
                continue
            del self.stepping[number]
            self.late.discard(number)
            kind, found = worker.answer()
            if kind == "done":
                self._answered(number, found)
            elif kind == "busy":
                refused.append((number, found))
            else:
                self._failed(number, kind == TIMED_OUT, found)
        if refused:
            self._wait_for_room(refused)

    def _wait_for_room(self, refused: list[tuple[int, str]]) -> None:
        player = self.player
        for number, _ in reversed(refused):
            player.workers.idle += filter(None, [self.live.pop(number)])
            self.waiting.appendleft(number)
        if self.live:
            self.room = len(self.live)
        elif time.monotonic() - self.last_begun > BUSY_SECONDS:
            raise UserError(f"{player.at}: {refused[0][1]} after {BUSY_SECONDS} s. Close its other sessions.")
        else:
            time.sleep(PATIENCE)

    def _answered(self, number: int, outcome: Outcome) -> None:
        rollout, self.last_begun = self.rollouts[number], time.monotonic()
        if (played := rollout.played) is None:
            played = rollout.played = Played([], len(outcome.answer or ()), {})
        played.messages += outcome.answer or []
        played.noted += outcome.noted
        for words in (words for kind, words in outcome.noted if kind == TOOL_ERRORS):
            self.player.name(TOOL_ERRORS, rollout.place, f"the tool {words}. The model is told so")
        if outcome.episode is None:
            self._ask(number, {"prompt": list(played.messages)} | beside_messages(rollout.row))
            return
        played.episode, played.ended = outcome.episode, played.ended or (MAX_TURNS if outcome.answer else FINISHED)
        played.score = outcome.score
        self.player.latest.append(False)
        self._end(number)

    def _ask(self, number: int, row: Row) -> None:
        rollout = self.rollouts[number]
        try:
            tokens = self.talk.tokens(row, not rollout.turns)
        except BadRow as fault:
            if fault.cause != TOO_LONG and rollout.turns:
                raise UserError(f"{rollout.place}: after {count(len(rollout.turns), 'turn')}: {fault}.") from None
            self._replied(number, unasked(fault))
            return
        self.prompts[number] = tokens or []
        self.questions[number] = Question(row, self.limit, rollout.sample, rollout.place, tokens)

    def _replied(self, number: int, answer: Answer) -> None:
        rollout, played = self.rollouts[number], self.rollouts[number].played
        if answer.fault in UNASKED:
            rollout.unasked = answer
        else:
            rollout.turns.append((self.prompts.pop(number), answer))
        if played is None:
            self._end(number)
        elif rollout.unasked:
            played.ended = answer.fault
            self._request(number, "close")
        else:
            played.messages.append(message := answer.reply.message)
            marked = (
                bool(rollout.row.get("tools") and self.talk.call_mark) and self.talk.call_mark in message["content"]
            )
            request = "last step" if len(rollout.turns) >= self.player.spec.max_turns else "step"
            said = without_reasoning(answer.reply.text if answer.reply.tool_calls else answer.reply.content)
            self._request(number, request, said, message, marked and "tool_calls" not in message)

    def _failed(self, number: int, timed_out: bool, fault: str) -> None:
        rollout, player, worker = self.rollouts[number], self.player, self.live[number]
        opening = before_last_reply(rollout.row)
        played = rollout.played = rollout.played or Played(list(opening), len(opening), {})
        played.ended = STEP_TIMED_OUT if timed_out else STEP_RAISED
        fault = f"took longer than the `step_timeout` of {player.spec.step_timeout:g} s" if timed_out else fault
        when = f"at turn {len(rollout.turns)}" if rollout.turns else "as the episode began"
        played.noted.append((played.ended, f"{rollout.row['environment']['name']}, {when}: {fault}"))
        assert worker
        player.workers.discard(worker)
        self.live[number] = None
        self._end(number)
        player.latest.append(True)
        player.name(played.ended, rollout.place, played.noted[-1][1])
        player.require_few_failures(rollout, len(self.live))

    def _end(self, number: int) -> None:
        self.player.workers.idle += filter(None, [self.live.pop(number)])
        self.talk.forget(number)
        self.advance()
