"""Each tuned operation against its plain definition."""

import itertools
import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from conftest import CPU_OF_2013
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

from headway import kernels
from headway.config import STYLES
from headway.kernels import Layout, cpu, plain, simd
from headway.kernels.check import agrees_with_plain
from headway.kernels.loss import vocabulary_loss
from headway.kernels.products import OneDNNWeights, fixed_weights
from headway.nn import Packed, TransformerLanguageModel
from headway.nn.linear import Linear
from headway.options import RuntimeOptions
from headway.runtime import Runtime

dtypes = st.sampled_from([torch.float32, torch.bfloat16])
rows = st.integers(1, 70)
widths = st.sampled_from([32, 64, 96, 24, 10])  # the last two do not fit the kernels
lengths = st.lists(st.integers(1, 100), min_size=1, max_size=4)


def assert_forms_agree(operation, *inputs):
    """The tuned form in the inputs' type, against the plain one in float64."""
    wide = [x.double().requires_grad_() for x in inputs]
    expected = operation(plain, *wide)
    actual = operation(cpu, *(x.requires_grad_() for x in inputs))
    direction = torch.randn_like(actual)
    results = [actual, *torch.autograd.grad(actual, inputs, direction)]
    wanted = [expected, *torch.autograd.grad(expected, wide, direction.double())]
    tolerance = 2e-5 if inputs[-1].dtype == inputs[0].dtype == torch.float32 else 3e-2
    assert actual.dtype == inputs[-1].dtype
    assert_close(results, wanted, atol=tolerance, rtol=tolerance, check_dtype=False)


def strided(*shape, dtype):
    """As a third of the fused projection is."""
    return torch.randn(shape[0], 3, *shape[1:], dtype=dtype)[:, 1]


@given(dtypes, rows, widths)
def test_row_operations(dtype, count, width):
    turn = torch.randn(count, width // 2)
    x, residual = strided(count, 2, width, dtype=dtype), torch.randn(count, 2, width)
    assert_forms_agree(lambda forms, x: forms.rms_norm(x, 1e-6), x)
    assert_forms_agree(lambda forms, x: forms.rms_norm(x.transpose(0, 1), 1e-6), x)
    gain = torch.randn(width)
    assert_forms_agree(lambda forms, gain, x: forms.rms_norm(x, 1e-6, gain), gain, x)
    for kind, gated in itertools.product(["silu", "gelu_tanh"], [False, True]):
        assert_forms_agree(lambda forms, x, k=kind, g=gated: forms.activate(3 * x[:, 0], k, g), x)
    assert_forms_agree(lambda forms, x: forms.rotate(x, turn.cos(), turn.sin()), x)
    assert_forms_agree(lambda forms, x: forms.activate(x, "relu2"), x)
    assert_forms_agree(lambda forms, x, residual: forms.dropout(x, 0.0, residual), x, residual)


@given(dtypes, lengths, widths, st.sampled_from(["causal", "full", "cross"]))
def test_packed_attention(dtype, query_lengths, d_k, kind):
    queries = Layout(query_lengths)
    keys = Layout([n // 2 + 3 for n in query_lengths[::-1]]) if kind == "cross" else queries
    q, k, v = (strided(x.offsets[-1], 3, d_k, dtype=dtype) for x in (queries, keys, keys))
    assert_forms_agree(
        lambda forms, *qkv: forms.packed_attention(*qkv, queries, keys, kind == "causal"), q, k, v
    )


@given(dtypes, lengths, st.booleans(), st.sampled_from([0, 3, 40]))
@example(torch.float32, [70], False, 3)  # a block's reach ends within a tile
def test_local_attention(dtype, counts, causal, reach):
    layout = Layout(counts)
    q, k, v = (strided(layout.offsets[-1], 2, 32, dtype=dtype) for _ in range(3))
    assert_forms_agree(
        lambda forms, *qkv: forms.packed_attention(*qkv, layout, layout, causal, reach), q, k, v
    )


@given(dtypes, lengths, st.booleans())
def test_attention_with_a_bias_by_distance(dtype, counts, causal):
    layout = Layout(counts)
    q, k, v = (strided(layout.offsets[-1], 3, 32, dtype=dtype) for _ in range(3))

    def attend(forms, bias, *qkv):
        return forms.packed_attention(*qkv, layout, layout, causal, None, 0.25, bias)

    assert_forms_agree(attend, torch.randn(3, 2 * layout.longest - 1), q, k, v)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("shape", [(1, 7), (33, 100), (2, 5, 64)])
@torch.no_grad()
def test_prepared_weights_give_the_same_products(bf16, shape):
    if bf16 and not Runtime(RuntimeOptions()).bf16:
        pytest.skip("this CPU has no bf16")
    layer, x, prepared = Linear(shape[-1], 21), torch.randn(shape), OneDNNWeights()
    with torch.autocast("cpu", enabled=bf16):
        expected = [layer(x), layer(x, slice(7)), layer(x, slice(7, None))]
        with fixed_weights(prepared):
            assert_close([layer(x), layer(x, slice(7)), layer(x, slice(7, None))], expected)


def test_the_training_loss_in_bf16_survives_logits_far_from_zero():
    hidden = torch.cat([torch.randn(64, 31), torch.full((64, 1), 200.0)], 1).requires_grad_()
    weight = torch.cat([torch.randn(500, 31) / 3, torch.full((500, 1), -1.0)], 1)
    targets = torch.randint(500, (64,))
    expected = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    with torch.autocast("cpu"):
        actual = vocabulary_loss(hidden, weight, targets)
    grads = [torch.autograd.grad(loss, hidden) for loss in (actual, expected)]
    assert_close(*grads, atol=0.02, rtol=0)


@given(dtypes, rows, widths, st.booleans())
def test_adam_and_the_gradient_norm(dtype, count, width, decoupled):
    start, *grads = torch.randn(4, count, width)
    grads, found = [grad.to(dtype) for grad in grads], []
    for forms in plain, cpu:
        weight, copy, taken = start.clone(), start.bfloat16(), torch.zeros(())
        mean, variance = torch.zeros(2, count, width)
        for grad in grads:
            slot = plain.AdamSlot(weight, grad.clone(), mean, variance, taken, copy)
            forms.adam([slot], plain.AdamStep(0.1, 0.9, 0.95, 1e-3, 0.2, decoupled, 0.5))
        assert torch.equal(copy, weight.bfloat16())
        found.append([weight, mean, variance, forms.total_norm([*grads, start[0]])])
    assert_close(*found, rtol=1e-4, atol=1e-5)


def test_attention_with_huge_scores_and_a_broadcast_gradient():
    layout, grads = Layout([70]), []
    q, k, v = (torch.randn(70, 1, 32, requires_grad=True) for _ in range(3))
    for forms in plain, cpu:
        total = forms.packed_attention(30 * q, k, v, layout, layout, True).sum()
        grads.append([total, *torch.autograd.grad(total, (q, k, v))])
    assert_close(*grads, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_dropout_has_its_rate_follows_the_seed_and_reuses_its_mask(rate):
    x = torch.ones(1000, 128, requires_grad=True)
    torch.manual_seed(1)
    first, second = cpu.dropout(x, rate), cpu.dropout(x, rate)
    assert_close(first.unique(), torch.tensor([0, 1 / (1 - rate)]))
    dropped = first == 0
    assert dropped.float().mean() == pytest.approx(rate, abs=0.01)
    for other in second == 0, dropped.roll(1, 0), dropped.roll(1, 1):
        assert (dropped & other).float().mean() == pytest.approx(rate**2, abs=0.01)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(1)
    assert torch.equal(cpu.dropout(x, rate), first)


@given(
    st.booleans(),
    st.sampled_from([1, 300, 700]),
    st.sampled_from([7, 69, 512, 9001]),
    st.sampled_from([0.0, 0.1]),
)
def test_vocabulary_loss(tuned, count, vocabulary, smoothing):
    hidden = torch.randn(count, 8, requires_grad=True)
    weight = torch.randn(vocabulary, 8, requires_grad=True)
    targets = torch.randint(vocabulary, (count,)).masked_fill(torch.rand(count) < 0.3, -100)
    bias = torch.randn(vocabulary, requires_grad=True)
    logits = hidden @ weight.T + bias
    expected = F.cross_entropy(logits, targets, reduction="sum")
    smoothed = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
    with kernels.tuned(tuned):
        actual = vocabulary_loss(hidden, weight, targets, bias, smoothing)
        with torch.no_grad():
            assert_close(vocabulary_loss(hidden, weight, targets, bias), expected)
    assert_close(actual, expected)
    grads = [torch.autograd.grad(loss / 2, (hidden, weight, bias)) for loss in (actual, smoothed)]
    assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_is_not_hidden(dtype):
    x, layout = torch.randn(4, 1, 32, dtype=dtype), Layout([4])
    x[0, 0, 3] = torch.nan
    clean = torch.randn_like(x)
    assert cpu.activate(x, "relu2").isnan().any() and cpu.rms_norm(x, 1e-6)[0].isnan().all()
    assert cpu.packed_attention(x, clean, clean, layout, layout, True).isnan().any()
    assert cpu.cross_entropy(x[:, 0], torch.zeros(4, dtype=torch.int64), False)[0].isnan()


def test_the_check_on_first_use_notices_a_wrong_kernel():
    assert agrees_with_plain(cpu)
    assert not agrees_with_plain(SimpleNamespace(**vars(cpu) | {"rotate": lambda x, *_: x}))


@pytest.mark.skipif(platform.machine() != "x86_64" or simd.LANES == 8, reason="needs AVX-512")
def test_all_of_this_holds_with_avx2_alone(tmp_path):
    environment = os.environ | CPU_OF_2013 | {"NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("threads", [1, 3])
def test_a_whole_model_agrees_and_the_thread_count_is_kept(threads):
    model = TransformerLanguageModel(64, 64, 2, 2, 96, **STYLES["modern"])
    tokens, results = Packed.of([torch.randint(64, (n,)) for n in (50, 3, 33)]), []
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    for tuned in False, True:
        with kernels.tuned(tuned):
            loss = model.head.loss(model.hidden_states(tokens), tokens.ids)
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    assert_close(*results, atol=1e-4, rtol=1e-4)
    assert kernels.compiled()
