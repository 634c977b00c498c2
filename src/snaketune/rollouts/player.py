"""Plays episodes: the model replies to some while their environments answer others."""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from snaketune.config.playing import Playing
from snaketune.data import splits
from snaketune.data.messages import Completion
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, has_turns
from snaketune.data.template_kwargs import beside_messages
from snaketune.errors import BadRow, UserError
from snaketune.inference.client import UNASKED, ChatSession, ModelClient, unasked
from snaketune.inference.request import GREEDY, Request, SamplingParams
from snaketune.rollouts import episode_service
from snaketune.rollouts.environments import Busy
from snaketune.rollouts.failures import EpisodeFailures
from snaketune.rollouts.session import MALFORMED_CALLS, OVERGROWN, Outcome
from snaketune.rollouts.trajectory import (
    FINISHED,
    KILLED,
    MAX_TURNS,
    STEP_RAISED,
    STEP_TIMED_OUT,
    Trajectory,
    Turn,
    without_reasoning,
)
from snaketune.system.workers import START_SECONDS, CallResult, CannotStart, Status, Worker, WorkerPool, wait_for_any
from snaketune.terminal import Progress, count
from snaketune.tokens.encoding import TOO_LONG

PATIENCE = 0.25
"""Seconds that a step is waited for, where it need not be waited out. Quicker ones rejoin in a fixed order."""
WAVE = 0.25
"""The share of episodes that must be ready before their prompts are read, since a pass for one wastes the device."""
BUSY_SECONDS = 600
TRIES = 3
"""Of whatever the machine kills or fails to start."""

Advance = Callable[[], None]


class Player(ExitStack):
    """Plays sets of episodes. Unless it is for `training`, no episode's result depends on the others or on the load.

    Training gives up some of that for speed: it uses an environment's instance again, as TRL does, and goes on without
    a slow step. The workers end with the `with` block.
    """

    def __init__(self, at: str, spec: Playing, quiet: bool = False, training: bool = False) -> None:
        super().__init__()
        self.at, self.spec, self.training = at, spec, training
        self.failures = EpisodeFailures(at, spec, quiet, training)
        self.pool: WorkerPool | None = None
        self.idle: list[Worker] = []

    def play(
        self, client: ModelClient, trajectories: Sequence[Trajectory], limit: int, params: SamplingParams = GREEDY
    ) -> None:
        """Fill in each trajectory. `limit` is that of each reply, and a row without turns gets one."""
        advance = (lambda: None) if client.quiet else Progress("episodes", len(trajectories)).advance
        at_once = min(len(trajectories), self.spec.episodes_at_once)
        with client.session(params, self.spec.max_turns, at_once) as session:
            self.with_session(session, trajectories, limit, params.seed, advance)

    def with_session(
        self,
        session: ChatSession,
        trajectories: Sequence[Trajectory],
        limit: int,
        seed: int = 0,
        advance: Advance = lambda: None,
    ) -> None:
        """Play as `play` does, with the replies that this session gives."""
        names = sorted({each.row["environment"]["name"] for each in trajectories if has_turns(each.row)})
        if names and not self.pool:
            preload = partial(episode_service.preload, names)
            self.pool = self.enter_context(WorkerPool(", ".join(names), episode_service.EpisodeService, preload))
        _Round(self, session, trajectories, limit, seed, advance).run()
        if trajectories and all(each.failed for each in trajectories):
            self.failures.require_few(trajectories[-1], 0, fewest=1)

    def take_worker(self) -> Worker:
        assert self.pool
        return self.idle.pop() if self.idle else self.pool.start_worker(self.training)


class _Round:
    """One set of episodes on its way. Each goes by its number in the set."""

    def __init__(
        self,
        player: Player,
        session: ChatSession,
        trajectories: Sequence[Trajectory],
        limit: int,
        seed: int,
        advance: Advance,
    ) -> None:
        self.player, self.session, self.trajectories = player, session, trajectories
        self.limit, self.seed, self.advance = limit, seed, advance
        self.waiting = deque(range(len(trajectories)))
        """Episodes that have not begun."""
        self.live: dict[int, Worker | None] = {}
        """Those under way. A row without turns has no worker."""
        self.stepping: dict[int, Worker] = {}
        """Those whose environment is at work, of which the `late` ones are not waited for."""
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
                for number, completion in sorted(self.session.step().items()):
                    self._replied(number, completion)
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
        trajectory, player = self.trajectories[number], self.player
        try:
            self.live[number] = worker = player.take_worker() if has_turns(trajectory.row) else None
        except CannotStart as error:
            self.failed_starts += not self.live
            if self.failed_starts >= TRIES:
                raise UserError(
                    f"{player.at}: no process could be started for an episode, in {TRIES} tries: {error.cause}. "
                    "Free some memory or processes, and run again."
                ) from None
            self._wait_for_room([number])
            return False
        self.failed_starts = 0
        trajectory.clear()  # when it is played again, its replies come from the cache or from the same seeds
        if worker:
            seed = splits.digest([self.seed, splits.prompt_digest(trajectory.row), trajectory.sample])
            self._send(number, "begin", trajectory.row, seed)
        else:
            self._ask(number, trajectory.row)
        return True

    def _send(self, number: int, method: str, *arguments: object) -> None:
        """Call a method of the episode's `EpisodeService`. A new worker first has to make its environment."""
        worker = self.live[number]
        assert worker
        worker.send(method, *arguments, seconds=self.player.spec.step_timeout + START_SECONDS * worker.is_new)
        self.stepping[number] = worker

    def _collect(self, due: list[int]) -> None:
        player, refused = self.player, {}
        for number in due:
            worker = self.stepping[number]
            # Batches that formed by the clock would round differently, and so could change a reply.
            waits_out = worker.is_new if player.training else self.session.is_batched
            if not worker.answers_by(None if waits_out else worker.sent_at + PATIENCE):
                self.late.add(number)
                continue
            del self.stepping[number]
            self.late.discard(number)
            result = worker.receive()
            if result.status is Status.RETURNED:
                self._answered(number, result.value)
            elif isinstance(result.value, Busy):
                refused[number] = str(result.value)
                player.idle.append(worker)
                del self.live[number]
            else:
                worker.stop()
                self._failed(number, result)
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
        """Take the environment's answer, then ask the model again or end the episode."""
        trajectory, self.last_begun = self.trajectories[number], time.monotonic()
        (trajectory.transcript if trajectory.turns else trajectory.opening).extend(outcome.answer or ())
        trajectory.noted += outcome.noted
        for kind, words in outcome.noted:
            trajectory.ended = kind if kind == OVERGROWN else trajectory.ended
            if words and kind != MALFORMED_CALLS:
                self.player.failures.name(kind, trajectory.place, words)
        if outcome.episode is None:
            self._ask(number, {"prompt": trajectory.opening + trajectory.transcript} | beside_messages(trajectory.row))
            return
        trajectory.episode, trajectory.environment_score = outcome.episode, outcome.score
        trajectory.ended = trajectory.ended or (MAX_TURNS if outcome.answer else FINISHED)
        self.player.failures.ended.append(False)
        self.player.failures.recovered += number == self.alone
        self._end(number)

    def _ask(self, number: int, row: Row) -> None:
        trajectory = self.trajectories[number]
        try:
            tokens = self.session.prompt_ids(row, not trajectory.turns)
        except BadRow as fault:
            if fault.cause != TOO_LONG and trajectory.turns:
                raise UserError(f"{trajectory.place}: after {count(len(trajectory.turns), 'turn')}: {fault}.") from None
            self._replied(number, unasked(fault))
            return
        self.prompts[number] = tokens if tokens and self.player.training else []
        self.requests[number] = Request(row, self.limit, trajectory.sample, trajectory.place, tokens)

    def _replied(self, number: int, completion: Completion) -> None:
        """Take the model's reply, and pass it on to the environment if there is one."""
        trajectory = self.trajectories[number]
        if completion.fault in UNASKED:
            trajectory.unasked = completion
        else:
            trajectory.turns.append(Turn(self.prompts.pop(number), completion))
        if not self.live[number]:
            self._end(number)
        elif trajectory.unasked:
            trajectory.ended = completion.fault
            self._send(number, "close")
        else:
            trajectory.transcript.append(message := completion.message)
            mark = self.session.call_mark if trajectory.row.get("tools") else ""
            unreadable = bool(mark) and mark in completion.content and not completion.tool_calls
            text = without_reasoning(completion.text if completion.tool_calls else completion.content)
            self._send(number, "step", text, message, unreadable, len(trajectory.turns) >= self.player.spec.max_turns)

    def _failed(self, number: int, result: CallResult) -> None:
        """Play an episode again if the machine may have spoilt it, or else end it as failed."""
        trajectory, player = self.trajectories[number], self.player
        ended, fault, tries = (
            STEP_RAISED,
            str(result.value or "ended its process, by a crash or an exit").rstrip("."),
            1,
        )
        if result.is_late:
            ended, fault = STEP_TIMED_OUT, f"took longer than the `step_timeout` of {player.spec.step_timeout:g} s"
        if result.status is Status.STALLED:
            player.failures.stalled_alone += number == self.alone
            tries = 1 if player.failures.stalls_are_real else 2
        elif result.status is Status.KILLED:
            ended, fault, tries = KILLED, "its process was killed, often for lack of memory", TRIES
        when = f"at turn {len(trajectory.turns)}" if trajectory.turns else "as the episode began"
        words = f"{trajectory.row['environment']['name']}, {when}: {fault}"
        del self.live[number]
        self.session.release(number)
        self.tries[number] += 1
        if self.tries[number] < tries:
            player.failures.name("again", trajectory.place, f"{words}. It is played again, alone")
            self.again.append(number)
            return
        trajectory.opening, trajectory.ended = trajectory.opening or list(before_last_reply(trajectory.row)), ended
        trajectory.noted.append((ended, words))
        self.advance()
        player.failures.ended.append(True)
        player.failures.name(ended, trajectory.place, words)
        to_come = len(self.live) + len(self.again) + (0 if player.training else len(self.waiting))
        player.failures.require_few(trajectory, to_come)

    def _end(self, number: int) -> None:
        if worker := self.live.pop(number):
            if self.player.training:
                self.player.idle.append(worker)
            else:
                worker.stop(whole_tree=False)
        self.session.release(number)
        self.advance()
