"""Plays episodes: the model replies to some while their environments answer others."""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Self

from snaketune.config.playing import Playing
from snaketune.data import splits
from snaketune.data.messages import Completion
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, has_turns
from snaketune.data.splits import leaks
from snaketune.data.template_kwargs import beside_messages
from snaketune.errors import BadRow, UserError
from snaketune.inference.client import UNASKED, ChatSession, ModelClient, unasked
from snaketune.inference.request import GREEDY, Request, SamplingParams
from snaketune.rollouts.failures import EpisodeFailures
from snaketune.rollouts.rollout import Rollout
from snaketune.rollouts.session import MALFORMED_CALLS, OVERGROWN, Outcome
from snaketune.rollouts.workers import STALLED, TRIES, CannotStart, Worker, Workers, wait_for_any
from snaketune.scoring.metric import FINISHED, KILLED, MAX_TURNS, STEP_RAISED, STEP_TIMED_OUT, Played, without_reasoning
from snaketune.scoring.scorer import TIMED_OUT
from snaketune.terminal import Progress, count
from snaketune.tokens.encoding import TOO_LONG

PATIENCE = 0.25
"""Seconds that a step is waited for, where it need not be waited out. Quicker ones rejoin in a fixed order."""
WAVE = 0.25
"""The share of episodes that must be ready before their prompts are read, since a pass for one wastes the device."""
BUSY_SECONDS = 600

Advance = Callable[[], None]


class Player:
    """Plays sets of episodes. Unless it is for `training`, no episode's result depends on the others or on the load.

    Training gives up some of that for speed: it uses an environment's instance again, as TRL does, and goes on without
    a slow step.
    """

    def __init__(self, at: str, spec: Playing, quiet: bool = False, training: bool = False) -> None:
        self.at, self.spec, self.training = at, spec, training
        self.workers, self.failures = Workers(spec.step_timeout), EpisodeFailures(at, spec, quiet, training)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.workers.close()

    def play(
        self, client: ModelClient, rollouts: Sequence[Rollout], limit: int, params: SamplingParams = GREEDY
    ) -> None:
        """Fills them in. `limit` is that of each reply."""
        advance = (lambda: None) if client.quiet else Progress("episodes", len(rollouts)).advance
        with client.session(params, self.spec.max_turns, min(len(rollouts), self.spec.episodes_at_once)) as session:
            self.with_session(session, rollouts, limit, params.seed, advance)

    def with_session(
        self,
        session: ChatSession,
        rollouts: Sequence[Rollout],
        limit: int,
        seed: int = 0,
        advance: Advance = lambda: None,
    ) -> None:
        if names := {each.row["environment"]["name"] for each in rollouts if has_turns(each.row)}:
            self.workers.start(names)
        _Round(self, session, rollouts, limit, seed, advance).run()
        if rollouts and (last := rollouts[-1].played) and all(each.played and each.played.failed for each in rollouts):
            self.failures.require_few(rollouts[-1].place, last, 0, fewest=1)


class _Round:
    def __init__(
        self,
        player: Player,
        session: ChatSession,
        rollouts: Sequence[Rollout],
        limit: int,
        seed: int,
        advance: Advance,
    ) -> None:
        self.player, self.session, self.rollouts = player, session, rollouts
        self.limit, self.seed, self.advance = limit, seed, advance
        self.waiting, self.live = deque(range(len(rollouts))), dict[int, Worker | None]()
        self.stepping: dict[int, Worker] = {}
        self.late: set[int] = set()
        self.prompts: dict[int, list[int]] = {}
        self.requests: dict[int, Request] = {}
        self.room, self.last_begun = player.spec.episodes_at_once, time.monotonic()
        self.again: list[int] = []
        """Episodes that the machine may have spoilt. Each is played anew with no other under way."""
        self.alone, self.tries, self.failed_starts = -1, Counter[int](), 0

    def run(self) -> None:
        while self.waiting or self.live or self.again:
            self._admit()
            due = [n for n in sorted(self.stepping) if n not in self.late or self.stepping[n].answers_by(0)]
            if len(due) >= WAVE * (len(due) + self.session.busy):
                self._collect(due)
            requests, self.requests = self.requests, {}
            self.session.submit(requests)
            if self.session.busy:
                for number, answer in sorted(self.session.step().items()):
                    self._replied(number, answer)
            elif self.stepping and not due:
                wait_for_any(self.stepping.values())

    def _admit(self) -> None:
        if self.player.failures.stalls_are_real:
            self.waiting.extendleft(self.again.pop() for _ in range(len(self.again)))
        if not self.live and self.again:
            self.alone = self.again.pop(0)
            self._begin(self.alone)
        elif not self.again and self.alone not in self.live:
            free = self.room - len(self.live)
            for _ in range(min(free, len(self.waiting)) if free >= min(len(self.waiting), WAVE * self.room) else 0):
                if not self._begin(self.waiting.popleft()):
                    return

    def _begin(self, number: int) -> bool:
        """Start an episode, or put it back and return False if it can have no process now."""
        rollout, player = self.rollouts[number], self.player
        try:
            self.live[number] = worker = player.workers.take() if has_turns(rollout.row) else None
        except CannotStart as cause:
            self.failed_starts += not self.live
            if self.failed_starts >= TRIES:
                raise UserError(
                    f"{player.at}: no process could be started for an episode, in {TRIES} tries: {cause}. "
                    "Free some memory or processes, and run again."
                ) from None
            self._wait_for_room([number])
            return False
        self.failed_starts = 0
        if worker:
            seed = splits.digest([self.seed, leaks.prompt_digest(rollout.row), rollout.sample])
            self._request(number, "begin", rollout.row, seed, not player.training)
        else:
            self._ask(number, rollout.row)
        return True

    def _request(self, number: int, *request: object) -> None:
        worker = self.live[number]
        assert worker
        self.player.workers.ask(worker, *request)
        self.stepping[number] = worker

    def _collect(self, due: list[int]) -> None:
        player, refused = self.player, {}
        for number in due:
            worker = self.stepping[number]
            # Batches that formed by the clock would round differently, and so could change a reply.
            waits_out = worker.is_new if player.training else self.session.is_batched
            if not worker.answers_by(None if waits_out else worker.asked_at + PATIENCE):
                self.late.add(number)
                continue
            del self.stepping[number]
            self.late.discard(number)
            kind, found = player.workers.answer(worker)
            if kind == "done":
                self._answered(number, found)
            elif kind == "busy":
                refused[number] = found
                player.workers.idle.append(worker)
                del self.live[number]
            else:
                self._failed(number, kind, found)
        if refused and not self.live and time.monotonic() - self.last_begun > BUSY_SECONDS:
            raise UserError(f"{player.at}: {min(refused.values())} after {BUSY_SECONDS} s. Close its other sessions.")
        if refused:
            self._wait_for_room(list(refused))

    def _wait_for_room(self, refused: list[int]) -> None:
        self.again[:0] = [number for number in refused if self.tries[number]]
        self.waiting.extendleft(number for number in reversed(refused) if not self.tries[number])
        if self.live:
            self.room = len(self.live)
        else:
            time.sleep(PATIENCE * 4**self.failed_starts)

    def _answered(self, number: int, outcome: Outcome) -> None:
        rollout, self.last_begun = self.rollouts[number], time.monotonic()
        if (played := rollout.played) is None:
            played = rollout.played = Played([], len(outcome.answer or ()), {})
        played.messages += outcome.answer or []
        played.noted += outcome.noted
        for kind, words in outcome.noted:
            played.ended = kind if kind == OVERGROWN else played.ended
            if words and kind != MALFORMED_CALLS:
                self.player.failures.name(kind, rollout.place, words)
        if outcome.episode is None:
            self._ask(number, {"prompt": list(played.messages)} | beside_messages(rollout.row))
            return
        played.episode, played.ended = outcome.episode, played.ended or (MAX_TURNS if outcome.answer else FINISHED)
        played.score = outcome.score
        self.player.failures.ended.append(False)
        self.player.failures.recovered += number == self.alone
        self._end(number)

    def _ask(self, number: int, row: Row) -> None:
        rollout = self.rollouts[number]
        try:
            tokens = self.session.prompt_ids(row, not rollout.turns)
        except BadRow as fault:
            if fault.cause != TOO_LONG and rollout.turns:
                raise UserError(f"{rollout.place}: after {count(len(rollout.turns), 'turn')}: {fault}.") from None
            self._replied(number, unasked(fault))
            return
        self.prompts[number] = tokens if tokens and self.player.training else []
        self.requests[number] = Request(row, self.limit, rollout.sample, rollout.place, tokens)

    def _replied(self, number: int, answer: Completion) -> None:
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
            played.messages.append(message := answer.message)
            marked = (
                bool(rollout.row.get("tools") and self.session.call_mark)
                and self.session.call_mark in message["content"]
            )
            request = "last step" if len(rollout.turns) >= self.player.spec.max_turns else "step"
            said = without_reasoning(answer.text if answer.tool_calls else answer.content)
            self._request(number, request, said, message, marked and "tool_calls" not in message)

    def _failed(self, number: int, kind: str, fault: str) -> None:
        rollout, player = self.rollouts[number], self.player
        ended = {TIMED_OUT: STEP_TIMED_OUT, STALLED: STEP_TIMED_OUT, KILLED: KILLED}.get(kind, STEP_RAISED)
        if ended == STEP_TIMED_OUT:
            fault = f"took longer than the `step_timeout` of {player.spec.step_timeout:g} s"
        elif ended == KILLED:
            fault = "its process was killed, often for lack of memory"
        when = f"at turn {len(rollout.turns)}" if rollout.turns else "as the episode began"
        words = f"{rollout.row['environment']['name']}, {when}: {fault}"
        self.live[number] = None
        self.tries[number] += 1
        player.failures.stalled_alone += kind == STALLED and number == self.alone
        if self.tries[number] < {KILLED: TRIES, STALLED: 1 if player.failures.stalls_are_real else 2}.get(kind, 0):
            player.failures.name("again", rollout.place, f"{words}. It is played again, alone")
            self._put_back(number)
            return
        opening = before_last_reply(rollout.row)
        played = rollout.played = rollout.played or Played(list(opening), len(opening), {})
        played.ended = ended
        played.noted.append((ended, words))
        self._end(number)
        player.failures.ended.append(True)
        player.failures.name(ended, rollout.place, words)
        to_come = len(self.live) + len(self.again) + (0 if player.training else len(self.waiting))
        player.failures.require_few(rollout.place, played, to_come)

    def _put_back(self, number: int) -> None:
        """Forget an episode's turns. Its replies come again from the cache, or from the same seeds."""
        rollout = self.rollouts[number]
        rollout.played, rollout.turns, rollout.unasked = None, [], None
        del self.live[number]
        self.session.release(number)
        self.again.append(number)

    def _end(self, number: int) -> None:
        if worker := self.live.pop(number):
            if self.player.training:
                self.player.workers.idle.append(worker)
            else:
                self.player.workers.discard(worker, whole_tree=False)
        self.session.release(number)
        self.advance()
