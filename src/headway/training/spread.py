"""How a network's training is spread over processes. It is all applied from outside the blocks."""

import copy
import heapq
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.utils.checkpoint import checkpoint

from headway import kernels
from headway.data.batches import Batch, Examples, even_cuts
from headway.kernels.products import placeholder
from headway.nn import Transformer
from headway.tasks.base import Trainable
from headway.team import Team


class Objective(nn.Module):
    """DDP and FSDP act around a module's `forward`, and a task's loss calls on several parts."""

    def __init__(self, network: Transformer, task: Trainable, examples: Examples) -> None:
        super().__init__()
        self.network, self.task, self.examples = network, task, examples

    def forward(self, batch: Batch) -> Tensor:
        return self.task.loss(self.network, batch, self.examples)


class Replicas:
    """Each process has the whole network, and DDP averages their gradients."""

    is_split = False

    def __init__(self, team: Team) -> None:
        self.team = team

    def prepare(self, objective: Objective, device: torch.device) -> Transformer:
        """Before the optimizer is made. Returns a network that can be scored and saved."""
        self.team.wait_for_all()  # a machine may still be downloading the base
        for weight in objective.parameters() if self.team.size > 1 else ():
            self.team.broadcast(firsts := weight.data.to(device))
            weight.data.copy_(firsts)
        return objective.network

    def wrapped(self, objective: Objective) -> nn.Module:
        """After the optimizer has been made, and the weights have their working types."""
        if self.team.size == 1:
            return objective
        _make_dense(objective.network)
        return nn.parallel.DistributedDataParallel(
            objective, init_sync=False, gradient_as_bucket_view=True
        )

    def batches(
        self, examples: Examples, chosen: np.ndarray, most: int, jitter: float
    ) -> list[Batch]:
        return list(examples.batches(chosen, most, jitter))

    def passes(self, counts: np.ndarray) -> int:
        """That this process must make, given how many batches each has."""
        return max(1, int(counts[self.team.rank]))

    def accumulating(self, wrapped: Any) -> AbstractContextManager[None]:
        """For each pass of a step but the last."""
        return wrapped.no_sync() if self.team.size > 1 else nullcontext()

    def local(self, tensor: Tensor) -> Tensor:
        """This process's part of a parameter or a gradient, as a plain tensor."""
        return tensor

    def whole(self, local: Tensor) -> Tensor:
        return local

    def own(self, whole: Tensor) -> Tensor:
        return whole

    def norm(self, parts: list[Tensor]) -> Tensor:
        return kernels.total_norm(parts)

    def collected(self, parts: dict[str, Tensor]) -> dict[str, Tensor]:
        """Whole and on the CPU, for the first process to save."""
        wholes = ((name, self.whole(part)) for name, part in parts.items())
        return {name: whole.cpu() for name, whole in wholes if self.team.is_first}

    def hand_out(self, wholes: dict[str, Tensor], parts: dict[str, Tensor]) -> None:
        """Fill the parts from what the first process has loaded."""
        for name, part in parts.items():
            whole = self.whole(part)
            if self.team.is_first:
                whole.copy_(wholes[name])
            self.team.broadcast(whole)
            part.copy_(self.own(whole))

    def fill(self, scored: Transformer, trained: dict[str, Tensor]) -> None:
        """Make the network from `prepare` whole, with these weights in place of its own."""

    def empty(self, scored: Transformer) -> None:
        """Undo `fill`."""


class Shards(Replicas):
    """Each process has some rows of every weight, and FSDP2 gathers a layer while it runs.

    Scoring decodes and branches as it likes, so for that each process gathers the whole network.
    """

    is_split = True

    def prepare(self, objective: Objective, device: torch.device) -> Transformer:
        from torch.distributed.fsdp import fully_shard

        self._network = network = super().prepare(objective, device)
        hollow = {
            id(x): nn.Parameter(placeholder(x.data), x.requires_grad) for x in network.parameters()
        }
        scored = copy.deepcopy(network, hollow)
        mesh = distributed.init_device_mesh(device.type, (self.team.size,))
        for module in *(layer for stack in network.stacks for layer in stack.layers), objective:
            sharded: Any = fully_shard(module, mesh=mesh)
            sharded.set_force_sum_reduction_for_comms(True)  # then it divides; gloo cannot average
        return scored

    def wrapped(self, objective: Objective) -> nn.Module:
        _make_dense(objective.network)
        return objective

    def batches(
        self, examples: Examples, chosen: np.ndarray, most: int, jitter: float
    ) -> list[Batch]:
        """All must run each layer equally often, so no long document may come in parts."""
        cuts = pairwise(even_cuts(examples.lengths(chosen), most))
        return [x for a, b in cuts for x in examples.batches(chosen[a:b], 1 << 40, jitter)]

    def passes(self, counts: np.ndarray) -> int:
        return int(counts.max())

    def accumulating(self, wrapped: Any) -> AbstractContextManager[None]:
        return nullcontext()  # gradients that waited would have to be whole

    def local(self, tensor: Any) -> Tensor:
        return tensor.detach().to_local()

    def whole(self, local: Tensor) -> Tensor:
        if not local.dim():
            return local
        rows = self.team.numbers(len(local))[:, 0].astype(int).tolist()
        own = local.new_empty(rows[0], *local.shape[1:])
        own[: len(local)] = local
        whole = local.new_empty(self.team.size, *own.shape)
        distributed.all_gather(list(whole), own)
        return whole.flatten(0, 1)[: sum(rows)]

    def own(self, whole: Tensor) -> Tensor:
        if not whole.dim():
            return whole
        rows = -(-len(whole) // self.team.size)
        return whole[self.team.rank * rows :][:rows]

    def norm(self, parts: list[Tensor]) -> Tensor:
        return self.team.total(super().norm([x for x in parts if x.numel()]).square()).sqrt()

    def fill(self, scored: Transformer, trained: dict[str, Tensor]) -> None:
        for name, weight in scored.named_parameters():
            part = (
                trained[name] if name in trained else self.local(self._network.get_parameter(name))
            )
            weight.data = self.whole(part).to(weight.device)

    def empty(self, scored: Transformer) -> None:
        for weight in scored.parameters():
            weight.data = placeholder(weight.data)


def _make_dense(network: Transformer) -> None:
    for stack in network.stacks:
        stack.embedding.sparse = False


def own_share(
    parts: list[tuple[np.ndarray, float]], examples: Examples, team: Team
) -> list[tuple[np.ndarray, float]]:
    """Of a step's examples. The longest goes to the process with the fewest tokens, and so on."""
    if team.size == 1:
        return parts
    loads, shares = [(0, rank) for rank in range(team.size)], []
    for chosen, jitter in parts:
        lengths, own = examples.lengths(chosen), np.zeros(len(chosen), bool)
        for place in (-lengths).argsort(kind="stable").tolist():
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + int(lengths[place]), rank))
            own[place] = rank == team.rank
        shares += [(chosen[own], jitter)] * bool(own.any())
    return shares


@contextmanager
def recomputing(network: Transformer, enabled: bool) -> Iterator[None]:
    """Keep only each layer's input for the backward pass, which computes the rest again."""
    layers: list[Any] = [layer for stack in network.stacks for layer in stack.layers if enabled]
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward
