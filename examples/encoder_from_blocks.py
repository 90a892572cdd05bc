"""An encoder put together from the blocks, as in figure 1 of "Attention Is All You Need"."""

import torch
from torch import nn

from headway.nn import MultiHeadAttention, PositionalEncoding, PositionwiseFeedForward


class Layer(nn.Module):
    def __init__(self, d_model, num_heads, d_ff):
        super().__init__()
        self.attention = MultiHeadAttention(d_model, num_heads)
        self.feed_forward = PositionwiseFeedForward(d_model, d_ff)
        self.first_norm, self.second_norm = nn.LayerNorm(d_model), nn.LayerNorm(d_model)

    def forward(self, x, mask):
        attended, _weights = self.attention(x, mask=mask)
        x = self.first_norm(x + attended)
        return self.second_norm(x + self.feed_forward(x))


class Encoder(nn.Module):
    def __init__(self, vocab_size, d_model=64, num_heads=4, d_ff=256, num_layers=2):
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, d_model)
        self.positions = PositionalEncoding(d_model)
        self.layers = nn.ModuleList(Layer(d_model, num_heads, d_ff) for _ in range(num_layers))

    def forward(self, token_ids, mask=None):
        x = self.positions(self.embedding(token_ids))
        for layer in self.layers:
            x = layer(x, mask)
        return x


encoder = Encoder(vocab_size=100)
token_ids = torch.tensor([[5, 8, 2, 9], [7, 3, 0, 0]])  # 0 is padding
vectors = encoder(token_ids, mask=token_ids != 0)
print("A vector for each token:", list(vectors.shape))
print(
    "Padding changes nothing:",
    torch.allclose(vectors[1, :2], encoder(token_ids[1:, :2])[0], atol=1e-5),
)
