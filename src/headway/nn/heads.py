"""What turns a stack's vectors into scores: of each next token, or of each label."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from headway.config import Config
from headway.kernels.loss import vocabulary_loss
from headway.nn.feed_forward import ACTIVATIONS
from headway.nn.norms import make_norm


class VocabularyHead(nn.Linear):
    """Scores every token of the vocabulary as the next one."""

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 would blur close logits
            return super().forward(hidden.to(self.weight.dtype))

    def loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """The summed cross-entropy of `self(hidden)`, without holding all logits at once."""
        return vocabulary_loss(hidden.flatten(0, -2), self.weight, labels.flatten())


class LabelHead(nn.Module):
    """Scores each label from a sequence's one vector, after a dense layer if there is one."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, width = config, config.d_model
        if config.head_activation:
            self.dense = nn.Linear(width, width, bias=config.has_bias("head_dense"))
        self.norm = make_norm(config) if config.head_norm else nn.Identity()
        self.projection = nn.Linear(width, config.num_labels, bias=config.has_bias("labels"))

    def features(self, pooled: Tensor) -> Tensor:
        if self.config.head_activation:
            pooled = ACTIVATIONS[self.config.head_activation](self.dense(pooled))
        return self.norm(pooled)

    def forward(self, pooled: Tensor) -> Tensor:
        with torch.autocast(pooled.device.type, enabled=False):
            return self.projection(self.features(pooled.to(self.projection.weight.dtype)))

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean loss. Labels are class numbers, rows of 0 and 1, or the right values."""
        if self.config.label_kind == "single":
            return F.cross_entropy(logits, labels)
        labels = labels.to(logits.dtype).view_as(logits)
        if self.config.label_kind == "multi":
            return F.binary_cross_entropy_with_logits(logits, labels)
        return F.mse_loss(logits, labels)
