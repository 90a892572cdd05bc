"""The blocks against torch.nn, with the same weights: outputs and gradients."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from headway import OptionError
from headway import nn as blocks

WIDTH, HEADS, FFN = 16, 4, 24
PADDING = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 0, 0, 0, 0]])
FUTURE = torch.ones(5, 5, dtype=torch.bool).triu(1)


def pair_weights(ours, theirs, decoder=False):
    """Gives ours random weights and torch's the same ones. Returns the pairs."""
    renames = {
        "self_attention_norm": "norm1",
        "cross_attention_norm": "norm2",
        "feed_forward_norm": "norm3" if decoder else "norm2",
        "final_norm": "norm",
        "self_attention": "self_attn",
        "cross_attention": "multihead_attn",
        "feed_forward.expand": "linear1",
        "feed_forward.output": "linear2",
        "qkv.": "in_proj_",
        "output": "out_proj",
    }
    pairs = []
    for name, weight in ours.named_parameters():
        if not name.startswith(("embedding", "positions", "head")):
            for old, new in renames.items():
                name = name.replace(old, new)
            nn.init.normal_(weight, std=0.3)
            theirs.get_parameter(name).data.copy_(weight)
            pairs.append((weight, theirs.get_parameter(name)))
    assert len(pairs) == len(list(theirs.parameters()))
    return pairs


def assert_same(ours, theirs, pairs):
    assert_close(ours, theirs, atol=1e-5, rtol=1e-4)
    direction = torch.randn_like(ours)
    our_inputs, their_inputs = zip(*pairs, strict=True)
    our_grads = torch.autograd.grad(ours, our_inputs, direction, retain_graph=True)
    assert_close(
        our_grads, torch.autograd.grad(theirs, their_inputs, direction), atol=1e-4, rtol=1e-4
    )


def inputs(length=5):
    return torch.randn(3, length, WIDTH, requires_grad=True)


def torch_layer(kind, norm_first, activation="relu"):
    return kind(WIDTH, HEADS, FFN, 0.0, activation, batch_first=True, norm_first=norm_first)


@pytest.mark.parametrize("heads", [(), (2,)])
@pytest.mark.parametrize("mask_shape", [None, (3, 5), (1, 4, 5), (3, 4, 5), (3, 1, 4, 5)])
def test_scaled_dot_product_attention(heads, mask_shape):
    q, k, v = (torch.randn(3, *heads, n, 8, requires_grad=True) for n in (4, 5, 5))
    mask = full = None
    if mask_shape:
        mask = torch.rand(mask_shape) > 0.4
        mask[..., 0] = True
        full = mask.view(len(mask), *[1] * len(heads), -1, 5)
    output, weights = blocks.ScaledDotProductAttention(8)(q, k, v, mask)
    assert weights.shape == (3, *heads, 4, 5)
    assert_close(weights @ v, output)
    assert_same(output, F.scaled_dot_product_attention(q, k, v, full), [(x, x) for x in (q, k, v)])


@pytest.mark.parametrize("kind", ["self", "causal", "cross", "three inputs"])
def test_multi_head_attention(kind):
    ours = blocks.MultiHeadAttention(WIDTH, HEADS)
    theirs = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
    pairs = pair_weights(ours, theirs)
    given = {"cross": [inputs(3), inputs()], "three inputs": [inputs(3), inputs(), inputs()]}
    given = given.get(kind, [inputs()])
    output, weights = ours(*given, mask=PADDING, causal=kind == "causal")
    expected, expected_weights = theirs(
        *[*given, given[-1], given[-1]][:3],
        key_padding_mask=PADDING == 0,
        attn_mask=FUTURE if kind == "causal" else None,
        average_attn_weights=False,
    )
    assert_close(weights, expected_weights)
    assert_same(output, expected, pairs + [(x, x) for x in given])


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_encoder_layer(norm_first, activation):
    ours = blocks.TransformerEncoderLayer(
        WIDTH, HEADS, FFN, norm_first=norm_first, activation=activation
    )
    theirs = torch_layer(nn.TransformerEncoderLayer, norm_first, activation)
    pairs, x = pair_weights(ours, theirs), inputs()
    assert_same(ours(x, PADDING), theirs(x, src_key_padding_mask=PADDING == 0), [*pairs, (x, x)])


@pytest.mark.parametrize("norm_first", [False, True])
def test_decoder_layer(norm_first):
    ours = blocks.TransformerDecoderLayer(WIDTH, HEADS, FFN, norm_first=norm_first)
    theirs = torch_layer(nn.TransformerDecoderLayer, norm_first)
    pairs, x, memory = pair_weights(ours, theirs, decoder=True), inputs(), inputs()
    expected = theirs(x, memory, FUTURE, None, PADDING == 0, PADDING.flip(0) == 0)
    assert_same(
        ours(x, memory, PADDING, PADDING.flip(0)), expected, [*pairs, (x, x), (memory, memory)]
    )


def sinusoids(length, width):
    def value(position, i):
        return (math.cos if i % 2 else math.sin)(position / 10_000 ** (i // 2 * 2 / width))

    return torch.tensor([[value(position, i) for i in range(width)] for position in range(length)])


@pytest.mark.parametrize("width", [8, 7])
def test_positional_encoding_follows_the_paper_in_every_row(width):
    x = torch.randn(3, 20, width)
    assert_close(blocks.PositionalEncoding(width)(x), x + sinusoids(20, width))


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("kind", ["encoder", "decoder", "language model"])
def test_stacks(kind, norm_first):
    ids, memory = torch.randint(11, (3, 5)), inputs(4)
    final = nn.LayerNorm(WIDTH) if norm_first else None
    if kind == "decoder":
        ours = stack = blocks.TransformerDecoder(2, WIDTH, HEADS, FFN, 11, 9, norm_first=norm_first)
        theirs = nn.TransformerDecoder(
            torch_layer(nn.TransformerDecoderLayer, norm_first), 2, final
        )
    else:
        ours = stack = blocks.TransformerEncoder(2, WIDTH, HEADS, FFN, 11, 9, norm_first=norm_first)
        layer = torch_layer(nn.TransformerEncoderLayer, norm_first)
        theirs = nn.TransformerEncoder(layer, 2, final, enable_nested_tensor=False)
    if kind == "language model":
        ours = blocks.TransformerLanguageModel(11, WIDTH, HEADS, 2, FFN, norm_first=norm_first)
        stack = ours.decoder
    table = stack.embedding.weight
    pairs = [*pair_weights(stack, theirs, kind == "decoder"), (table, table)]
    x = table[ids] * math.sqrt(WIDTH) + sinusoids(5, WIDTH)
    if kind == "encoder":
        assert_same(ours(ids), theirs(x), pairs)
    elif kind == "decoder":
        assert_same(ours(ids, memory), theirs(x, memory, FUTURE), pairs)
    else:
        assert_same(ours(ids), theirs(x, FUTURE) @ ours.head.weight.T, pairs)


def test_a_query_that_may_see_nothing_gives_zeros_and_finite_gradients():
    x = inputs()
    output, weights = blocks.ScaledDotProductAttention(WIDTH)(x, x, x, torch.zeros(3, 5))
    output.sum().backward()
    assert not output.any() and not weights.any() and not x.grad.any()


def test_mistakes_are_named():
    with pytest.raises(OptionError, match="width of 10 cannot be divided among 4 heads"):
        blocks.MultiHeadAttention(10, 4)
    with pytest.raises(OptionError, match="max_len=4"):
        blocks.PositionalEncoding(WIDTH, 4)(inputs())
    attention = blocks.MultiHeadAttention(WIDTH, HEADS)
    with pytest.raises(OptionError, match="causal=True"):
        attention(inputs(), mask=~FUTURE)
    with pytest.raises(OptionError, match="not scores"):
        attention(inputs(), mask=nn.Transformer.generate_square_subsequent_mask(5)[None])
