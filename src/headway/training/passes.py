"""A step's gradients, in as many passes and processes as there are to be."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from headway.data.batches import Batch
from headway.errors import TrainingFailed
from headway.runtime import Runtime, is_out_of_memory
from headway.training.spread import Objective, Replicas, own_share, recomputing

type Parts = list[tuple[np.ndarray, float]]  # examples, with their epoch's jitter


class Passes:
    def __init__(
        self, objective: Objective, spread: Replicas, runtime: Runtime, recompute: bool
    ) -> None:
        self.network, self.examples = objective.network, objective.examples
        self.spread, self.runtime, self.recompute = spread, runtime, recompute
        self.objective: nn.Module = spread.wrapped(objective)

    def run(self, parts: Parts, seed: int) -> tuple[Tensor, int]:
        """Returns the mean loss and the tokens of the whole step, however it was split."""
        team = self.runtime.team
        while True:
            self.runtime.seed(seed + team.rank)
            batches = self._batches(own_share(parts, self.examples, team))
            try:
                return self._backward(batches, parts)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            self._make_room(parts, batches)  # out here, the failed pass's tensors have been freed

    def _batches(self, parts: Parts) -> list[Batch]:
        most, batches = self.runtime.tokens_at_once, self.spread.batches
        return [x for chosen, jitter in parts for x in batches(self.examples, chosen, most, jitter)]

    def _backward(self, batches: list[Batch], parts: Parts) -> tuple[Tensor, int]:
        runtime, team = self.runtime, self.runtime.team
        own = sum(x.count for x in batches), sum(x.size for x in batches), len(batches)
        counts, sizes, numbers = team.numbers(*own).T
        work = [(batch, int(counts.sum())) for batch in batches]
        if idle := self.spread.passes(numbers) - len(work):  # the others need it to keep in step
            chosen = parts[0][0]
            (shortest,) = self._batches([(chosen[[self.examples.lengths(chosen).argmin()]], 0)])
            work += [(shortest, 0)] * idle
        total = torch.zeros((), device=runtime.device)
        with recomputing(self.network, self.recompute):
            for number, (batch, count) in enumerate(work, 1):
                with (
                    self.spread.accumulating(self.objective)
                    if number < len(work)
                    else nullcontext()
                ):
                    with runtime.autocast():
                        loss = self.objective(batch.to(runtime.device))
                    loss = loss / count if count else loss * 0
                    (loss * team.size).backward()  # as gradients get averaged
                total += loss.detach()
        return team.total(total), int(sizes.sum())

    def _make_room(self, parts: Parts, batches: list[Batch]) -> None:
        runtime = self.runtime
        if runtime.team.size > 1:
            raise TrainingFailed(
                f"Process {runtime.team.rank} ran out of memory. Go on with --resume and --shard "
                "or --checkpoint-activations, or start afresh with a lower --batch-size."
            )
        self.network.zero_grad()
        longest = max(int(self.examples.lengths(chosen).max()) for chosen, _ in parts)
        failed = min(runtime.tokens_at_once, max(batch.size for batch in batches))
        if failed > longest / 2:  # by then, the longest has a pass to itself
            runtime.tokens_at_once = max(1, failed // 2)
            runtime.note(f"Out of memory: going on in passes of {runtime.tokens_at_once:,} tokens.")
        elif not self.recompute:
            self.recompute = True
            runtime.note("Out of memory: going on as with --checkpoint-activations.")
        else:
            raise TrainingFailed(
                "One example does not fit in memory. Lower --context-length, or pass --lora, "
                "--freeze or a smaller --base."
            )
