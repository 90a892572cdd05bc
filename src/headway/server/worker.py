"""The one thread that runs the models. Its time is shared equally among lanes that have work."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from headway.decoding.loop import Decoder
from headway.decoding.sequence import Sequence
from headway.errors import LimitError
from headway.options import ServeOptions

# The most work that is taken on at once, so that no request holds up the others for long.
_CHARACTERS_A_BATCH = 4000
_PROMPT_TOKENS_A_STEP = 512
_SHARE_OF_A_BATCH = 0.5  # for one request


class Worker:
    def __init__(self) -> None:
        self.changed = threading.Condition()  # guards what the lanes share with other threads
        self.lanes: list[Lane] = []
        self._stopping = False

    @contextmanager
    def running(self) -> Iterator[None]:
        (thread := threading.Thread(target=self._run, name="headway worker")).start()
        try:
            yield
        finally:
            with self.changed:
                self._stopping = True
                self.changed.notify()
            thread.join()

    def _run(self) -> None:
        clock = 0.0
        while True:
            with self.changed:
                while not (busy := [x for x in self.lanes if x.has_work]) and not self._stopping:
                    self.changed.wait()
                if self._stopping:
                    return
            lane, started = min(busy, key=lambda each: each.seconds), time.perf_counter()
            clock = max(clock, lane.seconds)  # a lane earns no credit while it is idle
            lane.advance()
            lane.seconds = clock + time.perf_counter() - started


class Lane:
    def __init__(self, worker: Worker, count: Callable[[int], None]) -> None:
        """`count` is told the size of each batch."""
        self.changed, self.count, self.seconds = worker.changed, count, 0.0
        worker.lanes.append(self)

    @property
    def has_work(self) -> bool:
        raise NotImplementedError

    def advance(self) -> None:
        """Do a little of it. An error goes to those whom it concerns."""
        raise NotImplementedError


@dataclass(eq=False)
class Job:
    kind: Hashable  # jobs of one kind have the same `work`
    work: Callable[[list[Any]], list[Any]]  # a result for each item
    items: list[Any]
    sizes: list[int]  # in characters
    results: list[Any] = field(default_factory=list)
    future: Future[list[Any]] = field(default_factory=Future)  # cancelling it drops the job


class Batches(Lane):
    """Whatever has come while one batch ran makes up the next, so a lone request never waits."""

    def __init__(self, worker: Worker, count: Callable[[int], None]) -> None:
        super().__init__(worker, count)
        self._jobs: list[Job] = []

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def submit(self, job: Job) -> Future[list[Any]]:
        with self.changed:
            self._jobs.append(job)
            self.changed.notify()
        return job.future

    def advance(self) -> None:
        with self.changed:
            jobs = [job for job in self._jobs if not job.future.done()]
        shares, room = dict[Job, list[Any]](), _CHARACTERS_A_BATCH
        for job in (each for each in jobs if each.kind == jobs[0].kind):
            place = len(job.results)
            while room > 0 and place < len(job.items):
                shares.setdefault(job, []).append(job.items[place])
                place, room = place + 1, room - job.sizes[place]
        if shares:
            self._run(shares)
        with self.changed:  # those that had a turn go to the back
            left = (job for job in self._jobs if not job.future.done())
            self._jobs = sorted(left, key=shares.__contains__)

    def _run(self, shares: dict[Job, list[Any]]) -> None:
        first, items = next(iter(shares)), [item for own in shares.values() for item in own]
        try:
            results = deque(first.work(items))
        except Exception as error:
            if len(shares) == 1:
                with suppress(InvalidStateError):
                    first.future.set_exception(error)
                return
            for job, own in shares.items():  # to find whose fault it was
                self._run({job: own})
            return
        self.count(len(items))
        for job, own in shares.items():
            job.results += (results.popleft() for _ in own)
            if len(job.results) == len(job.items):
                with suppress(InvalidStateError):
                    job.future.set_result(job.results)


class Left(Exception):
    """Ends the thread of a request that nobody waits for any more."""


class Seat:
    """A request's `Loop`: its own thread puts sequences in, and waits for the worker's steps."""

    def __init__(self, lane: Decoding, limits: ServeOptions) -> None:
        self.limits, self.tokens_read = limits, 0
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.error: Exception | None = None
        self._lane, self._woken = lane, threading.Event()
        self._ready: Callable[[], bool] | None = None
        with lane.changed:
            lane.seats.append(self)

    def wait_until(self, ready: Callable[[], bool]) -> None:
        with self._lane.changed:
            self._ready = ready
            self._woken.clear()
            self.wake_if_ready()
            self._lane.changed.notify()
        self._woken.wait()
        if self.error:
            raise self.error

    def take_next(self) -> Sequence:
        """Limits hold here too, as only now is it known into what a task has cut its inputs."""
        self.running.append(sequence := self.waiting.popleft())
        sequence.limit = min(sequence.limit, self.limits.max_output_tokens)
        self.tokens_read += len(sequence.source or sequence.prompt)
        if self.tokens_read > (most := 2 * self.limits.max_input_tokens):
            self.leave(LimitError(f"With their prefixes, the prompts have over {most:,} tokens."))
        return sequence

    def wake_if_ready(self) -> None:
        if self._ready and (self.error or self._ready()):
            self._ready = None
            self._woken.set()

    def leave(self, error: Exception | None = None) -> None:
        with self._lane.changed:
            self.error = self.error or error or Left()
            self.wake_if_ready()
            self._lane.changed.notify()


class Decoding(Lane):
    """One model's running batch."""

    def __init__(
        self, worker: Worker, count: Callable[[int], None], new_decoder: Callable[[], Decoder]
    ) -> None:
        self._new_decoder, self._decoder = new_decoder, new_decoder()
        self.seats: deque[Seat] = deque()
        super().__init__(worker, count)

    @property
    def has_work(self) -> bool:
        decoder, seats = self._decoder, self.seats
        return bool(decoder.running or decoder.waiting or any(x.waiting or x.error for x in seats))

    def advance(self) -> None:
        with self.changed:
            self._drop_those_who_left()
            self._admit()
        try:
            self._decoder.step()
        except Exception as error:  # inputs were checked before they joined, so it is ours
            for seat in self.seats.copy():
                seat.leave(error)
            self._decoder.running.clear()
            self._decoder.waiting.clear()
            with suppress(Exception):  # a broken device will fail the next step too, and say so
                self._decoder = self._new_decoder()
        if self._decoder.running:
            self.count(len(self._decoder.running))
        with self.changed:
            for seat in self.seats:
                seat.wake_if_ready()

    def _drop_those_who_left(self) -> None:
        for seat in [each for each in self.seats if each.error]:
            self.seats.remove(seat)
            for sequence in *seat.running, *seat.waiting.copy():
                sequence.finish_reason, sequence.after_step = "left", None

    def _admit(self) -> None:
        """A sequence from each seat in turn."""
        decoder, turns = self._decoder, deque(x for x in self.seats if x.waiting)
        room = 0 if decoder.waiting else _PROMPT_TOKENS_A_STEP
        for seat in turns:
            seat.running = [each for each in seat.running if each.after_step]
        shares = {seat: sum(map(decoder.share_of, seat.running)) for seat in turns}
        while room > 0 and turns:
            seat = turns.popleft()
            shares[seat] += decoder.share_of(seat.waiting[0])
            if not seat.running or shares[seat] <= _SHARE_OF_A_BATCH:
                decoder.waiting.append(sequence := seat.take_next())
                room -= len(sequence.source or sequence.prompt)
                self.seats.remove(seat)
                self.seats.append(seat)
                turns += [seat] * bool(seat.waiting)
