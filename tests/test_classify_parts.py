"""Windows, metrics and calibration, against independent oracles and as properties."""

from dataclasses import fields

import numpy as np
import pytest
import torch
from checkpoints import their_tokenizer
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics

from headway.checkpoint.stored import Stored
from headway.config import Config
from headway.data.documents import Documents
from headway.tasks.base import Plan, Recipe
from headway.tasks.classify import fitting
from headway.tasks.classify.metrics import measure
from headway.tasks.finetuning import leaving_time
from headway.text.language import is_english
from headway.text.windows import Windows

seeds = st.integers(0, 10_000)


@pytest.fixture(scope="module")
def tokenizer(bert):
    return Stored(bert).tokenizer


def digits(count, first):
    return " ".join(str(first + n % 5) for n in range(count))


@given(st.integers(1, 90), st.integers(0, 90), st.integers(5, 40))
def test_windows_fit_and_hold_every_token_in_order(tokenizer, first, second, length):
    texts = [digits(first, 0), digits(second, 5)][: 1 + bool(second)]
    (windows,) = Windows(tokenizer, length, bool(second)).cut(texts[:1], texts[1:])
    assert max(len(ids) for ids, _ in windows) <= length
    parts = [[ids[1 : cut - 1] for ids, cut in windows], [ids[cut:-1] for ids, cut in windows]]
    for whole, pieces in zip(tokenizer.encode(texts), parts, strict=False):
        assert sum(pieces, []) == whole or all(piece == whole for piece in pieces)  # noqa: RUF017


def test_a_pair_that_fits_is_framed_as_transformers_frames_it(bert, tokenizer):
    wanted = their_tokenizer(bert)("good name", "the bad class")
    documents = Documents.encode(Windows(tokenizer, 64, True), ["good name"], ["the bad class"])
    ((tokens, _),) = next(documents.batches(np.array([0]), 2048)).parts
    count = len(wanted.input_ids)
    assert tokens.ids[:count].tolist() == wanted.input_ids
    assert tokens.segments[:count].tolist() == wanted.token_type_ids


@given(st.lists(st.integers(1, 300), min_size=1, max_size=20), st.integers(16, 200))
def test_batches_have_each_document_once_in_parts_of_bounded_size(tokenizer, counts, most):
    documents = Documents.encode(
        Windows(tokenizer, 16, False), [digits(n, 0) for n in counts], None
    )
    batches = list(documents.batches(np.arange(len(counts)), most))
    assert np.concatenate([batch.chosen for batch in batches]).tolist() == list(range(len(counts)))
    assert sum(batch.size for batch in batches) == documents.tokens
    assert max(len(tokens.ids) for batch in batches for tokens, _ in batch.parts) <= 2 * most + 32


@given(seeds, st.sampled_from(["single", "multi"]))
def test_label_metrics_equal_those_of_scikit_learn(seed, kind):
    random = np.random.default_rng(seed)
    odds = random.dirichlet(np.ones(4), 30)
    truth, chosen = random.integers(0, 3, 30), odds.argmax(1)
    if kind == "multi":
        truth, chosen = random.random((30, 4)) < 0.4, odds >= 0.3
    found = measure(odds, truth, kind, np.array(0.3), list("abcd"))
    options = {"average": "macro", "zero_division": 0}
    wanted = {
        "accuracy": metrics.accuracy_score(truth, chosen),
        "macro_f1": metrics.f1_score(truth, chosen, **options),
        "macro_recall": metrics.recall_score(truth, chosen, **options),
    }
    if kind == "multi":
        wanted["micro_f1"] = metrics.f1_score(truth, chosen, average="micro")
    else:
        assert found["baseline"]["accuracy"] == pytest.approx(np.bincount(truth).max() / 0.3)
    assert {name: found[name] / 100 for name in wanted} == pytest.approx(wanted)
    precision = metrics.precision_score(truth, chosen, average=None, zero_division=0)[0]
    assert found["classes"]["a"]["precision"] == pytest.approx(100 * precision)


@given(seeds)
def test_number_metrics_equal_those_of_scipy(seed):
    values, targets = np.random.default_rng(seed).integers(0, 6, (2, 40)).astype(float)  # with ties
    found = measure(values[:, None], targets, "number", np.array(0.5), ["value"])
    assert found["pearson"] == pytest.approx(100 * stats.pearsonr(values, targets)[0])
    assert found["spearman"] == pytest.approx(100 * stats.spearmanr(values, targets)[0])
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(targets, values))


def test_calibration_recovers_the_true_odds():
    true = 2 * torch.randn(5000, 3)
    drawn = torch.multinomial(true.softmax(-1), 1)[:, 0]
    weights = torch.tensor([2.0, 0, -1])
    given = true / 2 + 0.7 * weights
    fitted = fitting.calibrate(given, drawn, "single", weights)(given)
    assert (fitted.softmax(-1) - true.softmax(-1)).abs().mean() < 0.02
    marks, given = torch.bernoulli(true.sigmoid()).bool(), true / 2 + torch.tensor([1, 0, -2])
    assert (fitting.calibrate(given, marks, "multi", weights)(given) - true).abs().mean() < 0.15


def test_numbers_are_brought_to_the_right_scale():
    outputs = np.random.default_rng(0).normal(size=2000)
    assert fitting.fit_line(outputs, 0.8 * outputs + 0.3) == pytest.approx((0.8, 0.3), abs=0.01)


def test_fitted_thresholds_are_near_the_best_for_unseen_data():
    random = np.random.default_rng(0)
    odds = 1 / (1 + np.exp(-random.normal([-4, -2, 0], 1.5, (40_000, 3))))
    truth = random.random(odds.shape) < odds

    def f1(cut):
        return metrics.f1_score(truth[1000:], odds[1000:] >= cut, average=None)

    best = np.max([f1(cut) for cut in np.arange(0.05, 0.55, 0.05)], axis=0)
    assert (f1(fitting.fit_thresholds(odds[:1000], truth[:1000])) > best - 0.015).all()


@pytest.mark.parametrize(
    ("texts", "english"),
    [
        (["so good lol", "where is my card?", "@user OMG this is THE WORST day ever #fail"], True),
        (["Der Hund läuft am Strand.", "Wo ist meine Karte?", "Das war ein guter Film"], False),
        (["这部电影很好看", "我的卡在哪里"], False),
        (
            ["Where is my card? It has not come yet.", "¿Dónde está mi tarjeta? No ha llegado."],
            False,
        ),
    ],
)
def test_telling_english_from_other_text(texts, english):
    assert is_english(texts * 10) == english


@pytest.mark.parametrize(("closing_tokens", "steps"), [(0, 100), (3200, 90), (1e9, 1)])
def test_a_plan_leaves_time_for_the_closing_scores(closing_tokens, steps):
    class Rows(list):
        tokens = 10_000

    recipe = dict.fromkeys(x.name for x in fields(Recipe))
    recipe |= {"batch_size": 32, "expected_steps": 100, "expected_operations": 1e6}
    plan = Plan(Config(d_model=32, num_heads=1, d_ff=32), None, Recipe(**recipe), {}, {})
    fitted = leaving_time(plan, Rows(range(1000)), closing_tokens, 1e6).recipe
    assert (fitted.expected_steps, fitted.expected_operations) == (steps, steps * 1e4)
