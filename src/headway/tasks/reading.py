"""Running a network over windows of text: for a vector a document, or one a token."""

from collections.abc import Callable, Iterator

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
    network, rows = inference.network, []
    with inference.active():
        for batch in _batches(inference, documents, chosen[order]):
            rows.append(by_document(network, batch, head or network.head, pooling).cpu())
    return torch.cat(rows)[order.argsort()]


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
    found = []
    with inference.active():
        for batch in _batches(inference, windows, order):
            logits = by_token(inference.network, batch).float().cpu().numpy()
            found += np.split(logits, windows.lengths(batch.chosen).cumsum()[:-1])
    return [found[place] for place in order.argsort()]
