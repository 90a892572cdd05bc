"""The processes that `torchrun` started for one job. A process on its own is a team of one."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from headway.errors import HeadwayError, TrainingFailed

_FOR_EQUAL_WORK = timedelta(minutes=15)  # after which a silent process counts as failed
_FOR_THE_FIRST = timedelta(days=1)  # it alone reads and tokenizes the data


class Team:
    """Every process must make the same calls, in the same order."""

    def __init__(self, rank: int = 0, size: int = 1, patient: Any = None) -> None:
        self.rank, self.size, self.is_first, self._patient = rank, size, rank == 0, patient

    def by_first[Result](self, work: Callable[[], Result]) -> Result:
        """Only the first process does it. All get its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        try:
            outcome[0] = work() if self.is_first else None
        except (HeadwayError, KeyboardInterrupt) as error:
            outcome[1] = error
        distributed.broadcast_object_list(outcome, 0, self._patient)
        if outcome[1] is not None:
            outcome[1].is_echo = not self.is_first
            raise outcome[1]
        return outcome[0]

    def shared[Result](
        self, items: Any, work: Callable[[Any], Sequence[Result]]
    ) -> Sequence[Result]:
        """A result for each item. Each process works on every n-th."""
        if self.size == 1:
            return work(items)
        own = items[self.rank :: self.size]
        shares: list[Sequence[Result]] = [[]] * self.size
        distributed.all_gather_object(shares, work(own) if len(own) else [], self._patient)
        return [shares[place % self.size][place // self.size] for place in range(len(items))]

    def numbers(self, *own: float) -> np.ndarray:
        """`[processes, numbers]`. They go by way of the CPU, so no GPU has to wait."""
        if self.size == 1:
            return np.array([own], np.float64)
        table = torch.zeros(self.size, len(own), dtype=torch.float64)
        table[self.rank] = torch.tensor(own, dtype=torch.float64)
        return self.total(table).numpy()

    def total(self, own: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            distributed.all_reduce(own)
        return own

    def wait_for_all(self) -> None:
        if self.size > 1:
            distributed.barrier(self._patient)

    def broadcast(self, tensor: Tensor) -> None:
        if self.size > 1:
            distributed.broadcast(tensor, 0)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self.size == 1:
                raise
            atexit.unregister(_part)  # an orderly parting would wait for the others
            if isinstance(error, distributed.DistError) or (
                isinstance(error, RuntimeError) and "gloo" in str(error).lower()
            ):
                raise TrainingFailed(
                    f"Process {self.rank} has lost touch with another, so the run ends. "
                    "--resume goes on from the last checkpoint."
                ) from None
            raise


def place_in_job() -> tuple[int, int, int]:
    """This process's rank, its rank on this machine, and the number of processes."""
    if "LOCAL_RANK" not in os.environ:
        return 0, 0, 1
    rank, local, size = (int(os.environ.get(x, 0)) for x in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    return rank, local, max(size, 1)


@cache
def join(device: torch.device) -> Team:
    rank, _, size = place_in_job()
    if size == 1:
        return Team()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        # torchrun's store outlives a restart, and would give out the dead processes' addresses.
        store = next(distributed.rendezvous("env://", timeout=_FOR_EQUAL_WORK))[0]
        store = distributed.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)
        distributed.init_process_group(backend, None, _FOR_EQUAL_WORK, size, rank, store)
        atexit.register(_part)
    return Team(rank, size, distributed.new_group(timeout=_FOR_THE_FIRST, backend="gloo"))


def _part() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
