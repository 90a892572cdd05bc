"""What must hold for every design and every batch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from headway.config import STYLES
from headway.nn import (
    Cache,
    Config,
    Packed,
    Transformer,
    TransformerEncoder,
    TransformerEncoderLayer,
    TransformerLanguageModel,
)

designs = st.just(STYLES["modern"]) | st.fixed_dictionaries(
    {
        "positions": st.sampled_from(["sinusoidal", "learned", "rotary"]),
        "norm": st.sampled_from(["layer", "rms"]),
        "norm_first": st.booleans(),
        "qk_norm": st.booleans(),
        "tie_embeddings": st.booleans(),
    }
)
sequences = st.lists(st.integers(0, 19), min_size=2, max_size=80).map(torch.tensor)
batches = st.lists(sequences, min_size=2, max_size=4)
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def language_model(design):
    torch.manual_seed(0)
    return TransformerLanguageModel(20, 16, 2, 2, 24, max_len=200, **design)


def encoder(design):
    torch.manual_seed(0)
    return TransformerEncoder(2, 16, 2, 24, 20, 200, **design)


def padded(rows, side="right"):
    mask = pad_sequence([torch.ones_like(row) for row in rows], True, padding_side=side)
    return pad_sequence(rows, True, 7, padding_side=side), mask


@given(designs, sequences, st.integers(1, 80))
def test_no_output_depends_on_a_later_token(design, ids, place):
    place, model, changed = place % (len(ids) - 1) + 1, language_model(design), ids.clone()
    changed[place] = (ids[place] + 1) % 20
    before, after = model(torch.stack([ids, changed]))
    assert_close(before[:place], after[:place])
    assert (before[place:] != after[place:]).any(dim=-1).all()


@given(designs, sequences)
def test_an_encoder_token_reaches_every_other(design, ids):
    changed = torch.cat([ids[:-1], (ids[-1:] + 1) % 20])
    before, after = encoder(design)(torch.stack([ids, changed]))
    assert (before != after).any(dim=-1).all()


@given(
    designs, batches, st.sampled_from(["left", "right"]), st.sampled_from([encoder, language_model])
)
def test_padding_packing_and_neighbours_change_nothing(design, rows, side, build):
    model = build(design)
    alone = torch.cat([model(row[None])[0] for row in rows])
    ids, mask = padded(rows, side)
    assert_close(model(ids, mask)[mask.bool()], alone, **CLOSE)
    assert_close(model(Packed.of(rows)), alone, **CLOSE)


@given(designs, batches)
def test_batch_order_changes_nothing(design, rows):
    model, (ids, mask) = encoder(design), padded(rows)
    assert_close(model(ids.flip(0), mask.flip(0)).flip(0), model(ids, mask), **CLOSE)


@given(designs, batches)
def test_packed_and_padded_encoder_decoders_agree_in_loss_and_gradients(design, rows):
    sizes = {"d_model": 16, "num_heads": 2, "d_ff": 24, "vocab_size": 20}
    model = Transformer(Config(encoder_layers=1, decoder_layers=1, **sizes, **design))
    (ids, mask), (source, source_mask) = padded(rows), padded(rows[::-1])
    loss = model(ids, mask, labels=ids, source=source, source_mask=source_mask).loss
    packed = model(Packed.of(rows), labels=torch.cat(rows), source=Packed.of(rows[::-1])).loss
    assert_close(packed, loss)
    grads = [torch.autograd.grad(each, list(model.parameters())) for each in (packed, loss)]
    assert_close(*grads, **CLOSE)


@given(designs, batches, st.randoms())
@torch.no_grad()
def test_cached_equals_uncached_while_rows_join_and_leave(design, rows, random):
    model, cache, running, waiting = language_model(design), Cache(), [], list(rows)
    while running or waiting:
        if waiting and (not running or random.random() < 0.3):
            row, fresh = waiting.pop(), Cache()
            model(Packed.of([row[:1]]), cache=fresh)
            cache.join(fresh)
            running.append((row, model(row[None])[0], 1))
        ends = [min(len(row), read + random.randint(1, 9)) for row, _, read in running]
        steps = list(zip(running, ends, strict=True))
        logits = model(Packed.of([row[read:end] for (row, _, read), end in steps]), cache=cache)
        expected = torch.cat([whole[read:end] for (_, whole, read), end in steps])
        assert_close(logits, expected, **CLOSE)
        staying = [i for i, ((row, _, _), end) in enumerate(steps) if end < len(row)][::-1]
        cache.keep(staying)
        running = [(*running[i][:2], ends[i]) for i in staying]


@pytest.mark.parametrize("positions", ["sinusoidal", "learned", "rotary"])
def test_word_order_matters(positions):
    outputs = encoder({"positions": positions})(torch.tensor([[1, 2, 3], [2, 1, 3]]))
    assert not torch.allclose(outputs[0, 2], outputs[1, 2], atol=1e-5)


def test_one_padding_mask_may_serve_a_whole_batch():
    model, ids, mask = encoder({}), torch.randint(20, (3, 5)), torch.tensor([[0, 0, 1, 1, 1]])
    assert_close(model(ids, mask), model(ids, mask.expand(3, 5)))


def test_a_lone_rotary_layer_sees_only_distances():
    layer, x = TransformerEncoderLayer(16, 2, 24, positions="rotary"), torch.randn(1, 9, 16)
    first_hidden = (torch.arange(9) >= 4).expand(1, 9, 9)
    assert_close(layer(x, first_hidden)[:, 4:], layer(x[:, 4:]))
    assert not torch.allclose(layer(x.flip(1)).flip(1), layer(x), atol=1e-4)


@pytest.mark.parametrize("drop_whole_tokens", [False, True])
def test_dropout_acts_only_in_training(drop_whole_tokens):
    model = language_model({"dropout": 0.5, "drop_whole_tokens": drop_whole_tokens})
    ids = torch.tensor([[1, 2, 3]])
    assert not torch.equal(model(ids), model(ids))
    assert torch.equal(model.eval()(ids), language_model({})(ids))
