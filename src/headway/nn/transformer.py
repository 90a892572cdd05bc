"""The whole model: figure 1 of the paper."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from headway.config import Config, Pooling
from headway.errors import OptionError
from headway.kernels import sent
from headway.nn.cache import Cache
from headway.nn.heads import LabelHead, VocabularyHead
from headway.nn.packed import Packed
from headway.nn.stack import Stack

IGNORE = -100  # a label that does not count, as in torch.nn.CrossEntropyLoss


class Output(NamedTuple):
    logits: Tensor
    loss: Tensor | None = None


class Transformer(nn.Module):
    """An encoder, a decoder or both, under a head."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.encoder = Stack(config, config.encoder_layers) if config.encoder_layers else None
        self.decoder = None
        if config.decoder_layers:
            self.decoder = Stack(config, config.decoder_layers, self.encoder is not None)
        self.head: Any = nn.Identity()
        if config.share_embeddings:
            self.stacks[-1].embedding.weight = self.stacks[0].embedding.weight
        if config.head in ("labels", "tags", "span"):
            self.head = LabelHead(config)
        elif config.head == "vocabulary":
            self.head = VocabularyHead(config)
            for stack in self.stacks if config.tie_embeddings else ():
                stack.embedding.weight = self.head.weight

    @property
    def stacks(self) -> list[Stack]:
        return [stack for stack in (self.encoder, self.decoder) if stack is not None]

    def hidden_states(
        self,
        tokens: Tensor | Packed,
        mask: Tensor | None = None,
        *,
        source: Tensor | Packed | None = None,  # what the encoder reads, when there are both
        source_mask: Tensor | None = None,
        cache: Cache | None = None,
        only: Tensor | None = None,  # of packed tokens, the one of each sequence that is wanted
    ) -> Tensor:
        """A vector of `d_model` for each token."""
        if self.encoder is not None and self.decoder is None:
            return self.encoder(tokens, mask, only=only)
        assert self.decoder is not None, "a Config with no layers makes no model"
        memory = None
        if self.encoder is not None and source is not None:
            memory = self.encoder(source, source_mask)
        elif self.encoder is not None and not (cache and len(cache.lengths)):
            raise OptionError("An encoder-decoder needs what its encoder reads: pass source=.")
        memory_mask = source if isinstance(source, Packed) else source_mask
        return self.decoder(
            tokens,
            mask,
            causal=True,
            memory=memory,
            memory_mask=memory_mask,
            cache=cache,
            only=only,
        )

    def pooled(
        self, tokens: Tensor | Packed, mask: Tensor | None = None, pooling: Pooling | None = None
    ) -> Tensor:
        """`[sequences, d_model]`: one vector that stands for each sequence."""
        if not isinstance(tokens, Packed):
            real = torch.ones_like(tokens) if mask is None else mask
            rows = [row[kept].cpu() for row, kept in zip(tokens, real.bool(), strict=True)]
            tokens = Packed.of(rows).to(tokens.device)
        layout, device = tokens.layout, tokens.ids.device
        pooling, source = pooling or self.config.pooling, None
        if self.config.is_encoder_decoder:  # the decoder reads the same text, after its end token
            before = (layout.columns - 1) % torch.from_numpy(layout.lengths)[layout.rows]
            moved = before + torch.from_numpy(layout.offsets)[layout.rows]
            source, tokens = tokens, replace(tokens, ids=tokens.ids[sent(moved, device)])
        if pooling == "mean":
            return layout.means(self.hidden_states(tokens, source=source))
        ends = layout.offsets[:-1] if pooling == "first" else layout.offsets[1:] - 1
        return self.hidden_states(tokens, source=source, only=sent(ends, device))

    def forward(
        self,
        tokens: Tensor | Packed,
        mask: Tensor | None = None,
        labels: Tensor | None = None,  # each position's next token or tag, or a sequence's label
        **inputs: Any,
    ) -> Output:
        pools = self.config.head == "labels"
        logits = self.head(
            self.pooled(tokens, mask) if pools else self.hidden_states(tokens, mask, **inputs)
        )
        if labels is None:
            return Output(logits)
        labels = torch.as_tensor(labels, device=logits.device)
        if pools:
            return Output(logits, self.head.loss(logits, labels))
        if self.config.head == "none":
            raise OptionError('This network has no head. Load it with task="classify" and labels.')
        if self.config.head == "span":
            raise OptionError(
                "Take the loss of a span's ends from the logits, [..., start or end]."
            )
        if mask is not None and mask.dim() == 2:
            labels = labels.masked_fill(mask == 0, IGNORE)
        return Output(logits, nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten()))

    def zero_outputs(self) -> None:
        """Start every layer as the identity and every token as equally likely.

        A pre-norm model then learns from the first step, with no long warm-up.
        """
        for name, module in self.named_modules():
            untied = isinstance(module, VocabularyHead) and not self.config.tie_embeddings
            if untied or name.endswith((".output", ".projection")):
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
