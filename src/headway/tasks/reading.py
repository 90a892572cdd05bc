"""Running a network over windows of text: for a vector a document, or one a token."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from headway import kernels
from headway.config import Pooling
from headway.data.documents import DocumentBatch, Documents
from headway.kernels.products import Prepared, fixed_weights
from headway.nn import Packed, Transformer
from headway.runtime import Runtime

_USUAL_RATE = 4e11  # operations a second; measuring it would take longer than one text does
_TOKENS_TO_REPAY_PREPARING = 10_000


class Reading:
    """The quickest way through so much text, with weights that do not change meanwhile."""

    def __init__(self, network: Transformer, runtime: Runtime, characters: int) -> None:
        self.network, self.runtime, config = network, runtime, network.config
        tokens = characters / 4
        operations = 2 * tokens * config.layers * config.layer_weights
        self._tuned = kernels.are_tuned() or runtime.has_time_to_tune(operations / _USUAL_RATE)
        self._prepared: Prepared | None = {} if tokens > _TOKENS_TO_REPAY_PREPARING else None

    @contextmanager
    def active(self) -> Iterator[None]:
        with (
            self.runtime.active(),
            self.network.evaluating(),
            kernels.tuned(self._tuned),
            fixed_weights(self._prepared),
        ):
            yield


def by_document(
    network: Transformer,
    batch: DocumentBatch,
    head: Callable[..., Tensor],
    pooling: Pooling | None = None,
) -> Tensor:
    """For each document, the mean over its windows of what `head` makes of them."""

    def read(tokens: Packed, real: int) -> Tensor:
        return head(network.pooled(tokens, pooling=pooling)[:real])

    # In training, earlier parts are computed again for their gradients, so that memory is bounded.
    *earlier, last = batch.parts
    if torch.is_grad_enabled():
        rows = [checkpoint(read, *part, use_reentrant=False) for part in earlier]
    else:
        rows = [read(*part) for part in earlier]
    return batch.windows.means(torch.cat([*rows, read(*last)]))


@torch.no_grad()
def outputs(
    network: Transformer,
    documents: Documents,
    runtime: Runtime,
    chosen: np.ndarray | None = None,
    head: Callable[..., Tensor] | None = None,
    quickest: bool = False,  # few tokens may skip bf16, as they cannot in training
    pooling: Pooling | None = None,
) -> Tensor:
    """`[documents, labels]`, or what another head gives, on the CPU."""
    chosen = np.arange(len(documents)) if chosen is None else chosen
    order = documents.lengths(chosen).argsort(kind="stable")  # plain attention pads within a pass
    rows = []
    with runtime.autocast(documents.tokens) if quickest else runtime.autocast():
        for batch in documents.batches(chosen[order], runtime.tokens_at_once):
            found = by_document(network, batch.to(runtime.device), head or network.head, pooling)
            rows.append(found.cpu())
    return torch.cat(rows)[order.argsort()]


def by_token(network: Transformer, batch: DocumentBatch) -> Tensor:
    """`[tokens, labels]`, for documents of one window each."""
    parts = [(network(tokens).logits, tokens.layout.offsets[real]) for tokens, real in batch.parts]
    return torch.cat([logits[:end] for logits, end in parts])


@torch.no_grad()
def token_outputs(network: Transformer, windows: Documents, runtime: Runtime) -> list[np.ndarray]:
    """`[tokens, labels]` for each."""
    order = windows.lengths(np.arange(len(windows))).argsort(kind="stable")
    found = []
    with runtime.autocast(windows.tokens):
        for batch in windows.batches(order, runtime.tokens_at_once):
            logits = by_token(network, batch.to(runtime.device)).float().cpu().numpy()
            found += np.split(logits, windows.lengths(batch.chosen).cumsum()[:-1])
    return [found[place] for place in order.argsort()]
