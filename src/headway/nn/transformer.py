"""The whole model: figure 1 of the paper."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headway.config import Config
from headway.kernels.loss import vocabulary_loss
from headway.nn.cache import Cache
from headway.nn.packed import Packed
from headway.nn.stack import Stack

IGNORE = -100  # a label that does not count, as in torch.nn.CrossEntropyLoss


class Output(NamedTuple):
    logits: Tensor
    loss: Tensor | None = None


class VocabularyHead(nn.Linear):
    """Scores every token of the vocabulary as the next one."""

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 would blur close logits
            return super().forward(hidden.to(self.weight.dtype))

    def loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """The summed cross-entropy of `self(hidden)`, without holding all logits at once."""
        return vocabulary_loss(hidden.flatten(0, -2), self.weight, labels.flatten())


class Transformer(nn.Module):
    """An encoder, a decoder or both, under a head."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.encoder = Stack(config, config.encoder_layers) if config.encoder_layers else None
        self.decoder = None
        if config.decoder_layers:
            self.decoder = Stack(config, config.decoder_layers, self.encoder is not None)
        self.head = VocabularyHead(config.d_model, config.vocab_size, bias=False)
        if config.tie_embeddings:
            for stack in filter(None, [self.encoder, self.decoder]):
                stack.embedding.weight = self.head.weight

    def hidden_states(
        self,
        tokens: Tensor | Packed,
        mask: Tensor | None = None,
        *,
        source: Tensor | Packed | None = None,  # what the encoder reads, when there are both
        source_mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """What the head sees: a vector of `d_model` for each token."""
        if self.encoder is not None and self.decoder is None:
            return self.encoder(tokens, mask)
        assert self.decoder is not None, "a Config with no layers makes no model"
        memory = None if self.encoder is None else self.encoder(source, source_mask)
        memory_mask = source if isinstance(source, Packed) else source_mask
        return self.decoder(
            tokens, mask, causal=True, memory=memory, memory_mask=memory_mask, cache=cache
        )

    def forward(
        self,
        tokens: Tensor | Packed,
        mask: Tensor | None = None,
        labels: Tensor | None = None,  # for each position, the token that should come next
        **inputs: Any,
    ) -> Output:
        logits = self.head(self.hidden_states(tokens, mask, **inputs))
        if labels is None:
            return Output(logits)
        if mask is not None and mask.dim() == 2:
            labels = labels.masked_fill(mask == 0, IGNORE)
        return Output(logits, nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten()))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No dropout in this block, and afterwards the mode that was in force."""
        if training := self.training:
            self.eval()
        try:
            yield
        finally:
            if training:
                self.train()

    def zero_outputs(self) -> None:
        """Start every layer as the identity and every token as equally likely.

        A pre-norm model then learns from the first step, with no long warm-up.
        """
        for name, module in self.named_modules():
            if name.endswith(".output") or (module is self.head and not self.config.tie_embeddings):
                nn.init.zeros_(module.get_parameter("weight"))


class TransformerLanguageModel(Transformer):
    """A decoder alone. Further keywords are fields of `Config`."""

    def __init__(
        self,
        vocab_size: int,
        d_model: int,
        num_heads: int,
        num_layers: int,
        d_ff: int,
        max_len: int = 5000,
        dropout: float = 0.0,
        **settings: Any,
    ) -> None:
        settings |= {"vocab_size": vocab_size, "max_len": max_len, "dropout": dropout}
        super().__init__(
            Config(
                decoder_layers=num_layers,
                d_model=d_model,
                num_heads=num_heads,
                d_ff=d_ff,
                **settings,
            )
        )

    def forward(  # type: ignore[override]
        self, token_ids: Tensor | Packed, mask: Tensor | None = None, cache: Cache | None = None
    ) -> Tensor:
        """`[batch, length, vocab_size]`: at each position, the logits of the token after it."""
        return super().forward(token_ids, mask, cache=cache).logits
