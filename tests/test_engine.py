"""The engine's products, attention, cache and ranking, against plain PyTorch."""

import copy
import os
import platform
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from conftest import CPU_OF_2013
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import headway
from headway.config import Config
from headway.engine.engine import Engine
from headway.engine.graphs import Graphs
from headway.engine.pages import Pages
from headway.engine.panels import Int8Embedding
from headway.engine.slots import Slots
from headway.kernels import plain, ranking, simd
from headway.kernels.products import casting, fixed_weights, linear
from headway.kernels.tiles import BF16, INT8, WIDENED
from headway.nn import Cache, Packed, Transformer
from headway.nn.heads import LabelHead

ERRORS = {"fp32": 1e-5, "bf16": 0.015, "int8": 0.04}  # as a share of the result's size
arithmetics = st.sampled_from(list(ERRORS))
TINY = Config(d_model=32, num_heads=1, d_ff=32)


def assert_near(actual, expected, arithmetic):
    assert actual.shape == expected.shape
    assert (actual - expected).norm() <= ERRORS[arithmetic] * expected.norm()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@settings(max_examples=100)
@given(arithmetics, st.integers(1, 600), st.integers(8, 200), st.integers(8, 150), st.booleans())
def test_products_of_any_shape(arithmetic, rows, inputs, outputs, has_bias):
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs)
    bias = torch.randn(outputs) if has_bias else None
    expected, part = F.linear(x, weight, bias), slice(outputs // 3, outputs - 1)
    with fixed_weights(Engine(TINY, arithmetic)):
        assert_near(linear(x, weight, bias), expected, arithmetic)
        assert_near(linear(x[None], weight, bias, part), expected[None, :, part], arithmetic)


@pytest.mark.parametrize("arithmetic", ["bf16", "int8"])
def test_products_survive_outliers_and_rows_do_not_affect_each_other(arithmetic):
    x, weight = torch.randn(9, 256), torch.randn(300, 256)
    x[:, 7], weight[:, 7] = 300, weight[:, 7] / 100 - 1  # as in GPT-2's last layer
    x[0], x[1] = 0, 1000 * x[1]
    expected = x @ weight.T
    with fixed_weights(Engine(TINY, arithmetic)):
        found = linear(x, weight, None)
        assert torch.equal(linear(x[4:5], weight, None), found[4:5])
    assert not found[0].any()
    mean = expected.mean(1, keepdim=True)
    assert_near((found - mean)[2:], (expected - mean)[2:], arithmetic)


@given(st.integers(1, 40), st.integers(8, 200), st.sampled_from([8, 33, 1100]))
def test_fp32_keeps_weights_that_were_bf16_in_half_the_bytes_and_loses_nothing(
    rows, inputs, outputs
):
    x, halved = torch.randn(rows, inputs), torch.randn(outputs, inputs).bfloat16().float()
    whole = halved.clone()
    whole[-1, -1] = 1.0001
    with fixed_weights(engine := Engine(TINY, "fp32")):
        found, other = linear(x, halved, None), linear(x, whole, None)
    assert 2 * engine.panels_of(halved).size == engine.panels_of(whole).size
    assert torch.equal(found[:, :-1], other[:, :-1])
    assert_near(found, x @ halved.T, "fp32")


@st.composite
def networks(draw, encoder, decoder):
    def pick(*values):
        return draw(st.sampled_from(values))

    heads, kv_heads = pick((1, 1), (2, 2), (6, 2), (3, 1))
    config = Config(
        vocab_size=101,
        encoder_layers=encoder,
        decoder_layers=decoder,
        head="vocabulary" if decoder else "none",
        d_model=pick(32, 80, 40),  # the last cannot be replayed
        d_ff=pick(48, 128),
        num_heads=heads,
        kv_heads=kv_heads,
        d_head=pick(32, 64, 96),
        qk_norm=pick(False, True),
        local_layers=() if decoder else pick((), (0,), (1,)),
        local_reach=pick(3, 40),
        positions=pick("learned", "rotary", "relative"),
        embedding_norm=pick(False, True),
        norm=pick("layer", "rms"),
        norm_first=pick(False, True),
        norm_gain=pick(False, True),
        activation=pick(*plain.ACTIVATIONS),
        gated=pick(False, True),
        bias=pick(False, True),
    )
    network = Transformer(config).eval()
    for name, weight in network.named_parameters():
        if weight.dim() == 1 or "relative_bias" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    return network


def random_tokens(lengths):
    return Packed.of([torch.randint(101, (length,)) for length in lengths])


lengths = st.lists(st.integers(1, 150), min_size=1, max_size=5)


@settings(max_examples=60)
@given(st.one_of(networks(2, 0), networks(0, 2), networks(1, 2)), arithmetics, lengths)
def test_a_replay_gives_what_the_layers_do(network, arithmetic, counts):
    def results(tokens, source):
        source = source if network.config.is_encoder_decoder else None
        return network(tokens, source=source).logits, network.pooled(tokens, pooling="last")

    engine = Engine(network.config, arithmetic)
    for each in counts, [5, 70]:  # the second is not what was recorded
        inputs = random_tokens(each), random_tokens([n // 2 + 9 for n in reversed(each)])
        with fixed_weights(engine):
            found = results(*inputs)
        for actual, expected in zip(found, results(*inputs), strict=True):
            assert_near(actual, expected, arithmetic)


@given(st.one_of(networks(0, 2), networks(1, 1)), arithmetics, st.integers(0, 99))
def test_pages_agree_with_the_plain_cache_as_rows_join_leave_and_branch(network, arithmetic, seed):
    def logits(tokens, source, cache):
        with fixed_weights(engine):
            return network(tokens, source=source, cache=cache).logits

    if (engine := Engine(network.config, arithmetic)).replays:
        pool = engine.pool()
        step = as_the_plain_cache(network, lambda: Pages(pool), logits, arithmetic, seed, 12)
        step(lambda draw: draw.randint(1, 100))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(st.one_of(networks(0, 2), networks(1, 1)), st.booleans(), st.integers(0, 99))
def test_slots_agree_with_the_plain_cache_as_their_pool_fills_and_grows(
    device, network, bf16, seed
):
    def logits(tokens, source, cache):
        with fixed_weights(graphs), casting(device, bf16):
            inputs = {"source": source and source.to(device), "cache": cache}
            return there(tokens.to(device), **inputs).logits.cpu()

    there, dtype = copy.deepcopy(network).to(device), torch.bfloat16 if bf16 else torch.float32
    graphs, arithmetic = (
        Graphs(network.config, dtype, torch.device(device)),
        "bf16" if bf16 else "fp32",
    )
    with patch("headway.engine.slots._FEWEST_SLOTS", 1):
        as_the_plain_cache(network, lambda: Slots(graphs.pool), logits, arithmetic, seed, 40)


def test_graphs_in_several_threads_leave_torchs_choice_of_attention_alone():
    def decode(_):
        graphs = Graphs(config, torch.float32, torch.device("cpu"))
        with torch.no_grad(), fixed_weights(graphs):
            cache = Slots(graphs.pool)
            for _ in range(20):
                network(Packed.of([[1]]), cache=cache)
                assert torch.backends.cuda.flash_sdp_enabled()

    config = Config(d_model=32, num_heads=1, d_ff=32, vocab_size=9, decoder_layers=2)
    network = Transformer(config)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(decode, range(8)))
    assert torch.backends.cuda.cudnn_sdp_enabled()


def as_the_plain_cache(network, new_cache, logits, arithmetic, seed, steps):
    """Returns a function for one more step, given how many tokens each row gets."""
    draw = random.Random(seed)

    def step(plain_cache, cache, counts, has_source):
        tokens = random_tokens(counts)
        source = random_tokens([draw.randint(1, 70) for _ in counts]) if has_source else None
        expected = network(tokens, source=source, cache=plain_cache).logits
        assert_near(logits(tokens, source, cache), expected, arithmetic)

    caches = Cache(), new_cache()
    for number in range(steps):
        if number % 5 == 0:
            fresh, counts = (Cache(), new_cache()), [draw.randint(1, 90) for _ in range(2)]
            step(*fresh, counts, network.config.is_encoder_decoder)
            for cache, other in zip(caches, fresh, strict=True):
                cache.join(other)
        rows = draw.choices(range(len(caches[0].lengths)), k=draw.randint(1, 6))
        for cache in caches:
            cache.keep(rows)
        step(*caches, [1] * len(rows), False)
    return lambda count: step(*caches, [count(draw) for _ in rows], False)


@pytest.mark.parametrize("threads", [1, 2, 5, 16])
@pytest.mark.parametrize("counts", [[300], [3, 200, 1, 40, 90, 170], [1, 400], [20] * 40])
@pytest.mark.parametrize("layers", [(2, 0), (0, 2), (1, 1)])
def test_the_number_of_threads_changes_nothing(threads, counts, layers):
    def results():
        return network(tokens, source=source).logits, network.pooled(tokens)

    depths = dict(zip(["encoder_layers", "decoder_layers"], layers, strict=True))
    config = Config(d_model=64, num_heads=2, d_ff=96, vocab_size=101, pooling="last", **depths)
    network, tokens, before = Transformer(config), random_tokens(counts), torch.get_num_threads()
    source = random_tokens([n // 2 + 9 for n in reversed(counts)]) if all(layers) else None
    with fixed_weights(Engine(config, "int8")):
        expected = results()
        torch.set_num_threads(threads)
        try:
            assert all(map(torch.equal, results(), expected, strict=True))
        finally:
            torch.set_num_threads(before)


def test_the_gelu_of_rounded_products_is_near_the_true_one():
    x = torch.cat([torch.linspace(-8, 8, 1021), torch.tensor([-1e4, 1e4, 0])])
    config = Config(d_model=32, num_heads=1, d_ff=len(x))
    weight, engine = torch.zeros(len(x), 32), Engine(config, "int8")
    program = engine._program(
        "gelu", lambda t: t.activate(t.linear(t.given("x"), weight, x, None), "gelu", False)
    )
    found = program.run({"x": (weight.data_ptr(), 128)}, [[0, 0, 0], [1, 0, 0]])
    assert_close(found[0], F.gelu(x), atol=2e-4, rtol=1e-5)


def test_an_embedding_with_one_huge_value_loses_nothing_to_int8():
    table = torch.randn(300, 64)
    table[7, 5] = 30  # as in ModernBERT's [CLS]
    errors = (Int8Embedding(table)(torch.arange(300)) - table).norm(dim=1) / table.norm(dim=1)
    assert errors[7] < 1e-6 and errors.max() < 0.012


def test_a_deep_pre_norm_encoder_has_only_its_top_layers_in_int8():
    config = Config(
        d_model=32, num_heads=1, d_ff=32, encoder_layers=12, norm_first=True, vocab_size=101
    )
    network, tokens, engine = Transformer(config), random_tokens([20]), Engine(config, "int8")
    expected = network(tokens).logits
    with fixed_weights(engine):
        assert torch.allclose(network(tokens).logits, expected, atol=0.1)
    kinds = [engine.panels_of(x.feed_forward.output.weight).kind for x in network.encoder.layers]
    assert [kind & ~WIDENED for kind in kinds] == [BF16] * 6 + [INT8] * 6
    assert not engine.panels_of(network.encoder.layers[-1].self_attention.qkv.weight).kind & INT8


def test_a_classifiers_head_is_not_rounded():
    head = LabelHead(Config(d_model=32, num_heads=1, d_ff=32, num_labels=2, head_activation="tanh"))
    expected = head(pooled := torch.randn(3, 32))
    with fixed_weights(Engine(TINY, "int8")):
        assert torch.equal(head(pooled), expected)


@given(st.integers(1, 9), st.sampled_from([7, 16, 65, 1000, 50257]), st.integers(1, 7))
def test_log_odds_and_the_likeliest(rows, size, count):
    logits = torch.randn(rows, size + 3)[:, :size].mul_(5).sub_(100)
    logits[:, 3] = -torch.inf
    expected = plain.log_odds(logits.double()).float()
    assert_close(found := ranking.log_odds(logits), expected, atol=3e-5, rtol=0)
    assert_close(ranking.likeliest(found, count - 1 or 1), plain.likeliest(found, count - 1 or 1))


@settings(max_examples=60)
@given(
    st.sampled_from([16, 65, 3001]),
    st.sampled_from([0.1, 1.0, 3.0]),
    st.sampled_from([0, 1, 5, 50, 5000]),
    st.sampled_from([1.0, 0.9, 0.3, 1e-9]),
)
def test_sampling_takes_the_same_token_for_the_same_draw(size, temperature, top_k, top_p):
    logits, draws = 3 * torch.randn(100, size), torch.rand(100).tolist()
    logits[:, :2] = logits[:, -1] = -torch.inf
    draws[:2] = 0.0, 1 - 2**-53
    found, expected = (x.sample(logits, draws, temperature, top_k, top_p) for x in (ranking, plain))
    assert logits[range(100), found].isfinite().all()
    assert sum(a != b for a, b in zip(found[2:], expected[2:], strict=True)) <= 1  # by rounding


def test_nan_in_a_weight_is_not_hidden():
    x, weight = torch.randn(3, 64), torch.randn(20, 64)
    x[0, 5] = weight[7, 1] = torch.nan
    for arithmetic in ERRORS:
        with fixed_weights(Engine(TINY, arithmetic)):
            found = linear(x, weight, None)
        assert found[0].isnan().all() and found[:, 7].isnan().all()


_OTHER_CPUS = {
    "avx2": CPU_OF_2013,
    "avx-vnni": CPU_OF_2013 | {"NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+avxvnni"},
    "avx512": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx512f,+avx512bw,+avx512vl"},
    "portable": {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},  # what Arm is given
}


@pytest.mark.skipif(platform.machine() != "x86_64" or simd.LANES == 8, reason="needs AVX-512")
@pytest.mark.parametrize(
    "cpu", [x if x == "avx2" else pytest.param(x, marks=pytest.mark.slow) for x in _OTHER_CPUS]
)
def test_all_of_this_holds_on_other_cpus_from_a_folder_that_cannot_be_written(cpu, tmp_path):
    if cpu == "avx-vnni" and "avxvnni" not in simd.FEATURES:
        pytest.skip("this CPU could not run it")
    nothing_compiled = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(headway.__file__).parent, "site/headway", ignore=nothing_compiled)
    Path("site/headway/kernels/__pycache__").touch()  # unlike permissions, this stops root too
    places = {"PYTHONPATH": str(tmp_path / "site"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment = os.environ | _OTHER_CPUS[cpu] | places
    environment.pop("NUMBA_CACHE_DIR", None)

    def python(*arguments):
        command = [sys.executable, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    python("-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "not other_cpus")
    again = (
        "from headway.engine.inference import _is_sound; from headway.kernels import program\n"
        "print(_is_sound('int8'), len(program.run.stats.cache_hits))"
    )
    assert python("-c", again).split() == ["True", "1"]
