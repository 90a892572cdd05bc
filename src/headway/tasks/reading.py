"""Running a network over windows of text: for a vector a document, or one a token."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from headway.config import Pooling
from headway.data.documents import DocumentBatch, Documents
from headway.engine import Inference
from headway.nn import Packed, Transformer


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


def outputs(
    inference: Inference,
    documents: Documents,
    chosen: np.ndarray | None = None,
    head: Callable[..., Tensor] | None = None,
    pooling: Pooling | None = None,
) -> Tensor:
    """`[documents, labels]`, or what another head gives, on the CPU."""
    chosen = np.arange(len(documents)) if chosen is None else chosen
    order = documents.lengths(chosen).argsort(kind="stable")  # plain attention pads within a pass
    network = inference.network

    def read(numbers: np.ndarray) -> Any:
        with inference.active():
            batches = _batches(inference, documents, numbers)
            rows = [by_document(network, x, head or network.head, pooling).cpu() for x in batches]
        return torch.cat(rows).float().numpy()

    found = np.asarray(inference.runtime.team.shared(chosen[order], read))
    return torch.from_numpy(found[order.argsort()])


def _batches(
    inference: Inference, documents: Documents, chosen: np.ndarray
) -> Iterator[DocumentBatch]:
    batches = documents.batches(chosen, inference.tokens_at_once, filled=not inference.engine)
    return (batch.to(inference.runtime.device) for batch in batches)


def by_token(network: Transformer, batch: DocumentBatch) -> Tensor:
    """`[tokens, labels]`, for documents of one window each."""
    parts = [(network(tokens).logits, tokens.layout.offsets[real]) for tokens, real in batch.parts]
    return torch.cat([logits[:end] for logits, end in parts])


def token_outputs(inference: Inference, windows: Documents) -> list[np.ndarray]:
    """`[tokens, labels]` for each."""
    order = windows.lengths(np.arange(len(windows))).argsort(kind="stable")

    def read(numbers: np.ndarray) -> list[np.ndarray]:
        rows = []
        with inference.active():
            for batch in _batches(inference, windows, numbers):
                logits = by_token(inference.network, batch).float().cpu().numpy()
                rows += np.split(logits, windows.lengths(batch.chosen).cumsum()[:-1])
        return rows

    found = inference.runtime.team.shared(order, read)
    return [found[place] for place in order.argsort()]
