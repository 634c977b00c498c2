"""Sends a batch of requests to a server, with the retries that tell a bad row from a bad server."""

import asyncio
import random
import time
from collections import deque

from snaketune.errors import UserError
from snaketune.inference.client import REJECTED, UNCACHED, Store
from snaketune.inference.endpoint import faults
from snaketune.inference.endpoint.connection import Connection, KnownServer
from snaketune.inference.endpoint.faults import BROKEN, FAILED, FATAL, LIMITED, REQUEST, ROW, Fault
from snaketune.inference.request import Request, SamplingParams
from snaketune.terminal import Progress, count, say

PATIENCE = 900
"""Seconds of rate limits without one reply, after which the stage stops."""
FIRST_WAIT, LONGEST_WAIT = 0.5, 30
BILLED_TRIES = 3
"""Of a row whose replies are broken, at most: each one costs money."""
WITNESSES = 6
"""Other rows that are asked when one fails, to see whether the server does."""
TRIAL = {"messages": [{"role": "user", "content": "Reply with OK"}]}
KEPT = "The replies so far are kept"


class RequestBatch:
    """The requests of one `generate`. A row that fails is put aside, and tried once more when all others are done.

    It is given up only if the server has answered a request that was sent after the row failed. Otherwise the fault
    is taken to hit all rows, and the stage stops.
    """

    def __init__(self, server: KnownServer, requests: list[Request], params: SamplingParams, store: Store) -> None:
        self.server, self.endpoint, self.connection = server, server.endpoint, Connection(server, params)
        self.at, self.waiting, self.store = f"models.{server.name}.endpoint", deque(requests), store
        self.is_one_prompt = all(each.prompt == requests[0].prompt for each in requests)
        self.progress, self.tokens, self.made = Progress(f"asking {server.name}", len(requests)), [0, 0], 0
        self.not_before = self.last_reply = self.worked_at = time.monotonic()
        """`worked_at` is when the latest request that got a reply was sent."""
        self.aside: list[tuple[Request, Fault, float]] = []
        self.vouched: set[str] = set()
        """Rejections that were seen while the server worked."""
        self.rejected: tuple[Request, Fault] | None = None
        self.failure: UserError | None = None
        self.checking, self.is_last_round = asyncio.Lock(), False

    async def send(self) -> None:
        """Store a reply or a rejection for each request, or stop the stage."""
        async with self.connection.client:
            await self._round()
            for failed in reversed(self.aside):
                await self._require_working(*failed)
            self.waiting, self.is_last_round = deque(request for request, *_ in self.aside), True
            await self._round()
        if self.rejected and not self.server.answered and not self.is_one_prompt:
            raise self._stop(*self.rejected)

    async def _round(self) -> None:
        async def work() -> None:
            """After a failure, the calls in flight may finish, since they are paid for."""
            while self.waiting and not self.failure:
                try:
                    await self._settle(self.waiting.popleft())
                except UserError as error:
                    self.failure = self.failure or error

        await asyncio.gather(*(work() for _ in range(self.endpoint.concurrency)))
        if self.failure:
            raise self.failure

    async def _settle(self, request: Request) -> None:
        if not (fault := await self._try(request, self._tries(0 if self.is_last_round else self.endpoint.retries))):
            return
        if fault.kind == ROW or self.is_last_round:
            self.rejected = request, fault
            self.store(request, {UNCACHED: True} | (fault.entry or {REJECTED: str(fault)}), None, False)
            self.progress.advance(note=f"{sum(self.tokens):,} tokens")
            return
        self.aside.append(failed := (request, fault, time.monotonic()))
        if len(self.waiting) >= WITNESSES:  # with fewer, those in flight may yet tell
            await self._require_working(*failed)

    async def _require_working(self, request: Request, fault: Fault, when: float) -> None:
        """Stop the stage, unless the server answers another row, or again one that it has answered before."""
        async with self.checking:
            for number in range(WITNESSES):
                if self.waiting and self.worked_at < when and str(fault) not in self.vouched:
                    other = self.waiting[at := (len(self.waiting) - 1) * (WITNESSES - number) // WITNESSES]
                    del self.waiting[at]
                    if await self._try(other, self._tries(0)):
                        self.waiting.appendleft(other)
            if self.worked_at < when and str(fault) not in self.vouched:
                known = self.server.answered
                if not known and self.is_one_prompt:
                    known = Request({}, 0, prompt=TRIAL, seed=request.seed)
                # A row whose replies were broken had few tries, so the server still has the others to recover in.
                tries = self._tries(self.endpoint.retries)[FAILED if fault.kind == BROKEN else BROKEN]
                trial = dict.fromkeys((FAILED, BROKEN), tries)
                if not known or await self._try(known._replace(max_tokens=request.max_tokens), trial, is_trial=True):
                    self.failure = self.failure or self._stop(request, fault)
                    raise self.failure
            self.vouched |= {str(fault)} if fault.kind == REQUEST else set()

    @staticmethod
    def _tries(retries: int) -> dict[str, int]:
        return {FAILED: retries + 1, BROKEN: min(retries + 1, BILLED_TRIES)}

    async def _try(self, request: Request, tries: dict[str, int], is_trial: bool = False) -> Fault | None:
        """Ask until there is a reply, and keep it; or return the fault, once the `tries` for its kind are used up."""
        failures = waits = 0
        while not self.failure:
            if (pause := self.not_before - (began := time.monotonic())) > 0:
                await asyncio.sleep(min(pause, 1))
                continue
            try:
                await self._call(request, is_trial)
                self.worked_at, self.last_reply = max(self.worked_at, began), time.monotonic()
                return None
            except Fault as fault:
                if fault.kind == FATAL:
                    raise self._stop(request, fault) from None
                if fault.kind == LIMITED:
                    self._pause(max(fault.pause, _backoff(waits := waits + 1)), fault)
                    continue
                if fault.kind == BROKEN and request.schema and self.server.takes_schemas:
                    request = request._replace(schema=None)  # under one, a server may give reasoning and no reply
                    continue
                if (failures := failures + 1) >= tries.get(fault.kind, 1):
                    fault.times = failures
                    return fault
                if fault.pause:
                    self._pause(fault.pause, fault)
            await asyncio.sleep(_backoff(failures))
        raise self.failure

    async def _call(self, request: Request, is_trial: bool) -> None:
        self.made += 1
        entry = await self.connection.call(request)
        self.tokens = [total + more for total, more in zip(self.tokens, entry["tokens"], strict=True)]
        stopped = self.server.check(request, entry).stopped
        self.server.answered = request
        if not is_trial:
            self.store(request, entry, entry["tokens"][1], stopped)
            self.progress.advance(note=f"{sum(self.tokens):,} tokens")

    def _pause(self, seconds: float, fault: Fault) -> None:
        until = time.monotonic() + seconds
        if until - self.last_reply > PATIENCE:
            raise UserError(
                f"{self.at}: the rate limit outlasts {PATIENCE // 60} minutes: {fault.words}. Run again later. {KEPT}."
            )
        if until - max(self.not_before, time.monotonic()) >= 10:
            say(f"the server asks for a pause of {seconds:.0f} s")
        self.not_before = max(self.not_before, until)

    def _stop(self, request: Request, fault: Fault) -> UserError:
        if fault.kind == FATAL:
            what = f"the server answers {fault.status}: {fault.words}"
        elif fault.kind in (ROW, REQUEST):
            what = f"the server rejects every request: {fault}"
        else:
            what = f"{self.endpoint.url} answers no row, and failed {count(fault.times, 'time')} on one row: {fault}"
        return UserError(f"{self.at}: {what}. {faults.advice(fault, self.connection.fields(request))}. {KEPT}.")


def _backoff(times: int) -> float:
    return min(FIRST_WAIT * 2 ** min(times - 1, 10), LONGEST_WAIT) * random.SystemRandom().uniform(0.75, 1)
