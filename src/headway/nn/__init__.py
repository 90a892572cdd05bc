"""The transformer's blocks. Read them in this order:

attention, feed_forward, positions, norms, layer, stack, heads, transformer; then linear, packed and
cache, which make the same blocks fast.
"""

from headway.config import Config
from headway.nn.attention import MultiHeadAttention, ScaledDotProductAttention
from headway.nn.cache import Cache
from headway.nn.feed_forward import PositionwiseFeedForward
from headway.nn.layer import TransformerDecoderLayer, TransformerEncoderLayer
from headway.nn.packed import Packed
from headway.nn.positions import PositionalEncoding
from headway.nn.stack import TransformerDecoder, TransformerEncoder
from headway.nn.transformer import Output, Transformer, TransformerLanguageModel

__all__ = [
    "Cache",
    "Config",
    "MultiHeadAttention",
    "Output",
    "Packed",
    "PositionalEncoding",
    "PositionwiseFeedForward",
    "ScaledDotProductAttention",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "TransformerLanguageModel",
]
