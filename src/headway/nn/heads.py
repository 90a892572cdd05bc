"""What turns a stack's vectors into scores: of each next token, or of each label."""

from torch import Tensor, nn
from torch.nn import functional as F

from headway import kernels
from headway.config import Config
from headway.kernels.loss import vocabulary_loss
from headway.kernels.products import casting
from headway.nn.linear import Linear
from headway.nn.norms import make_norm


class VocabularyHead(Linear):
    """Scores every token of the vocabulary as the next one."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.d_model, config.vocab_size, bias=config.vocabulary_bias)
        self.scale = config.d_model**-0.5 if config.scale_outputs else None

    def forward(self, hidden: Tensor, outputs: slice | None = None) -> Tensor:
        with casting(hidden.device.type, bf16=False):  # bf16 would blur close logits
            return super().forward(self._scaled(hidden).to(self.weight.dtype), outputs)

    def loss(self, hidden: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        """The summed cross-entropy of `self(hidden)`, without holding all logits at once."""
        hidden = self._scaled(hidden).flatten(0, -2)
        return vocabulary_loss(hidden, self.weight, labels.flatten(), self.bias, smoothing)

    def _scaled(self, hidden: Tensor) -> Tensor:
        return hidden * self.scale if self.scale else hidden


class LabelHead(nn.Module):
    """Scores each label from a sequence's or a token's vector, after any dense layer.

    It is small, and its rounding would go straight into the scores, so it is always in fp32.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, width = config, config.d_model
        if config.head_activation:
            self.dense = nn.Linear(width, width, bias=config.has_bias("head_dense"))
        self.norm = make_norm(config) if config.head_norm else nn.Identity()
        self.projection = nn.Linear(width, config.num_labels, bias=config.has_bias("labels"))

    def features(self, pooled: Tensor) -> Tensor:
        if self.config.head_activation:
            pooled = kernels.activate(self.dense(pooled), self.config.head_activation)
        return self.norm(pooled)

    def forward(self, pooled: Tensor) -> Tensor:
        with casting(pooled.device.type, bf16=False):
            return self.projection(self.features(pooled.to(self.projection.weight.dtype)))

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """The mean loss. Labels are class numbers, rows of 0 and 1, or the right values."""
        if self.config.label_kind == "single":
            return F.cross_entropy(logits, labels)
        labels = labels.to(logits.dtype).view_as(logits)
        if self.config.label_kind == "multi":
            return F.binary_cross_entropy_with_logits(logits, labels)
        return F.mse_loss(logits, labels)
