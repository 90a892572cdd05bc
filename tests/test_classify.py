"""Training and using classifiers, on small random checkpoints and from scratch."""

import json
import random
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import transformers
from checkpoints import CONTEXT, FAMILIES, write_checkpoint
from conftest import reviews, same_weights

import headway
from headway.data.documents import Documents
from headway.runtime import Runtime
from headway.tasks import finetuning
from headway.training import loop

QUICK = {"quiet": True, "precision": "fp32"}
TEXTS = ["the name is great", "an awful method of the class", "<s> [SEP] good"]


def train(rows, base, out="model", **options):
    return headway.train("classify", rows, base=base, out=out, **QUICK | options)


def their_scores(folder, inputs, **options):
    pipeline = transformers.pipeline("text-classification", folder, top_k=None, **options)
    return [{x["label"]: x["score"] for x in row} for row in pipeline(inputs, batch_size=4)]


def assert_same_scores(model, folder, texts=TEXTS):
    for ours, theirs in zip(model.classify(texts), their_scores(folder, texts), strict=True):
        assert ours.scores == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_and_its_calibrated_scores_hold_in_transformers(family):
    model = train(reviews(60), write_checkpoint("base", family), steps=5)
    assert_same_scores(model, "model")
    assert same_weights(model, headway.load("model"))


@pytest.mark.parametrize("style", ["modern", "classic"])
def test_learning_from_scratch(style):
    model = train(reviews(200), "scratch", style=style, width=32, layers=1, steps=120)
    assert model.evaluate("classify", reviews(100, seed=1))["accuracy"] > 95
    assert headway.load("model", **QUICK).classify(TEXTS) == model.classify(TEXTS)
    if style == "modern":
        assert_same_scores(model, "model")


def test_results_and_scores(classifier):
    result = classifier.classify("the name is great")
    assert (result.label, result.score) == ("Positive", result.scores["Positive"])
    assert sum(result.scores.values()) == pytest.approx(1)
    assert 0.8 < result.score < 0.9999  # calibrated, yet not certain on a small, perfect validation
    assert classifier.classify([]) == []
    scores = classifier.metrics["validation"]
    assert scores["accuracy"] > 95 > 70 > scores["baseline"]["accuracy"]
    assert scores["classes"].keys() == {"Negative", "Positive"}


def test_a_result_does_not_depend_on_its_neighbours(classifier):
    texts = [row["text"] * (1 + 9 * (i % 5)) for i, row in enumerate(reviews(40))]
    alone = [classifier.classify(text).score for text in texts]
    assert [each.score for each in classifier.classify(texts)] == pytest.approx(alone, abs=1e-5)


def test_the_end_of_a_long_document_is_learned_from_and_read(monkeypatch):
    original = Runtime.__init__

    def with_little_memory(self, *arguments):
        original(self, *arguments)
        self.tokens_at_once = 16  # so that a document's windows come in several parts

    rows = [row | {"text": "the name of " * 12 + row["text"]} for row in reviews(40)]
    options = {"width": 32, "layers": 1, "context_length": 16, "tokenizer": "word", "dropout": 0}
    model = train(rows, "scratch", steps=60, **options)
    found = model.classify(["the name of " * 12 + end for end in ("great", "awful")])
    assert [each.label for each in found] == ["Positive", "Negative"]

    whole = train(rows, "scratch", "whole", steps=3, optimizer="adamw", **options)
    monkeypatch.setattr(Runtime, "__init__", with_little_memory)
    parts = train(rows, "scratch", "parts", steps=3, optimizer="adamw", **options)
    assert parts.classify("good").score == pytest.approx(whole.classify("good").score, abs=1e-3)


def test_several_labels(bert):
    draw, rows = random.Random(0), []
    for row in reviews(300):
        extra = draw.random() < 0.3
        rows.append({"text": row["text"] + " 7" * extra, "tags": row["label"] + "|number" * extra})
    model = train(rows, bert, steps=150, freeze=0)
    assert set(model.classify("the great name 7").labels) == {"Positive", "number"}
    assert model.classify("the awful name").labels == ["Negative"]
    assert model.evaluate("classify", rows)["micro_f1"] > 95
    assert len(json.loads(Path("model/headway.json").read_text())["thresholds"]) == 3
    assert_same_scores(model, "model")


@pytest.mark.parametrize(("family", "offset"), [("bert", 1990.5), ("llama", 0.5)])
def test_numbers_come_back_in_their_own_units(family, offset):
    rows = [
        {"text": row["text"], "year": offset + 20 * (row["label"] == "Positive")}
        for row in reviews(200)
    ]
    model = train(rows, write_checkpoint("base", family), steps=150, freeze=0, test=rows[:50])
    assert model.metrics["test"]["rmse"] < 4 < model.metrics["test"]["baseline"]["rmse"]
    value = model.classify(TEXTS[0]).value
    assert value == pytest.approx(offset + 20, abs=5)
    (theirs,) = their_scores("model", TEXTS[:1])
    assert theirs["value"] == pytest.approx(value, rel=1e-4)
    again = train(rows, "model", "again", steps=1, lr=1e-9, valid_fraction=0)
    assert again.classify(TEXTS[0]).value == pytest.approx(value, rel=1e-4)


def test_pairs(bert):
    firsts, seconds = reviews(200), reviews(200, seed=1)
    rows = [
        {"premise": a["text"], "hypothesis": b["text"], "label": b["label"]}
        for a, b in zip(firsts, seconds, strict=True)
    ]
    model = train(rows, bert, steps=200, freeze=0)
    result = model.classify({"premise": "awful name", "hypothesis": "the great class"})
    assert result.label == "Positive"
    assert result == model.classify({"text": "awful name", "pair": "the great class"})
    (theirs,) = their_scores("model", [{"text": "awful name", "text_pair": "the great class"}])
    assert result.scores == pytest.approx(theirs, abs=1e-4)
    assert [each.error for each in model.classify([None, None])] == ["the text is blank"] * 2
    with pytest.raises(headway.DataError, match="pair"):
        model.classify("one text")


def test_a_rare_class_is_learned(bert):
    rows = [r for i, r in enumerate(reviews(800)) if r["label"] == "Negative" or i % 16 == 0]
    model = train(rows, bert, steps=150, freeze=0)
    assert model.evaluate("classify", reviews(100, seed=1))["macro_recall"] > 85


def test_scores_are_true_odds_on_skewed_classes_unless_all_are_to_count_alike(bert):
    draw, odds = random.Random(0), {"Positive": 0.3, "Negative": 0.02}
    rows = [
        {
            "text": f"{row['text']} {n}",
            "label": "rare" if draw.random() < odds[row["label"]] else "usual",
        }
        for n, row in enumerate(reviews(3000))
    ]
    great = [row["text"] for row in rows if "great" in row["text"]]
    for best_by, wanted in (None, 0.3), ("macro_recall", 0.69):
        model = train(
            rows, bert, steps=200, freeze=0, valid_fraction=0.4, best_by=best_by, overwrite=True
        )
        found = np.mean([each.scores["rare"] for each in model.classify(great)])
        assert found == pytest.approx(wanted, abs=0.06)


def test_a_short_budget_tokenizes_and_scores_only_what_it_can_use(bert, monkeypatch):
    sizes, encode = [], Documents.encode
    monkeypatch.setattr(finetuning, "_ALWAYS_READ", 0)
    monkeypatch.setattr(Documents, "encode", lambda *a: sizes.append(len(a[1])) or encode(*a))
    rows = [row | {"text": f"{row['text']} {n}"} for n, row in enumerate(reviews(5000))]
    train(rows, bert, steps=5, batch_size=10)
    assert sizes == [200, pytest.approx(100, abs=2)]


def test_blank_and_missing_texts_get_no_label(classifier):
    found = classifier.classify(pandas.DataFrame({"text": ["great", None, " "], "id": [1, 2, 3]}))
    assert [(each.label, bool(each.error)) for each in found] == [
        ("Positive", False),
        *[(None, True)] * 2,
    ]
    with pytest.raises(headway.DataError, match="blank"):
        classifier.classify("")


def test_a_missing_part_of_the_text_is_refused(bert):
    rows = [
        {"title": "the name", "body": row["text"], "label": row["label"]} for row in reviews(20)
    ]
    model = train(rows, bert, text=["title", "body"], steps=1)
    with pytest.raises(headway.DataError, match=r"no column .body"):
        model.predict("classify", [{"title": "the name", "other": "is great"}])


def test_freezing_and_lora_leave_the_rest_alone(bert):
    before = dict(headway.load(bert).network.named_parameters())

    def changed(**options):
        network = train(reviews(40), bert, steps=4, overwrite=True, **options).network
        assert all(weight.requires_grad for weight in network.parameters())
        after = dict(network.named_parameters())
        return {name: after[name] - x for name, x in before.items() if not after[name].equal(x)}

    assert changed(freeze=0).keys() >= {name for name in before if "bias" not in name}
    assert {name.split(".")[2] for name in changed(freeze=1)} == {"1"}
    assert not changed(freeze=2)
    adapted = changed(lora=2)
    assert len(adapted) == 8
    assert {int(torch.linalg.matrix_rank(x, rtol=1e-2)) for x in adapted.values()} == {2}


def test_merging_lora_keeps_what_was_learned(bert):
    model = train(reviews(200), bert, steps=80, lora=4, lr=0.01)
    during = [x for x in Path("model/metrics.jsonl").read_text().splitlines() if "valid_loss" in x]
    assert model.metrics["validation"]["accuracy"] > 90
    assert model.metrics["validation"]["loss"] == pytest.approx(
        json.loads(during[-1])["valid_loss"], rel=1e-2
    )
    assert_same_scores(model, "model")


def test_going_on_from_a_trained_folder(classifier):
    shouted = [row | {"label": row["label"].upper()} for row in reviews(40)]
    same = train(shouted, classifier.folder, steps=1, lr=1e-9, valid_fraction=0)
    wanted = classifier.classify(TEXTS[0]).scores["Positive"]
    assert same.classify(TEXTS[0]).scores["POSITIVE"] == pytest.approx(wanted, abs=1e-5)

    renamed = [row | {"label": "a" if row["label"] == "Positive" else "b"} for row in reviews(80)]
    other = train(renamed, classifier.folder, "other", steps=5)
    assert [each.label for each in other.classify(TEXTS[:2])] == ["a", "b"]


@pytest.mark.parametrize(
    "options", [{"freeze": 0}, {"freeze": 1, "precision": "bf16"}, {"lora": 2}]
)
def test_a_resumed_run_equals_an_unbroken_one(bert, monkeypatch, options):
    monkeypatch.setattr(Runtime, "repays_tuning", lambda *arguments: True)
    options = options | {"steps": 12, "save_every": 5, "eval_every": 4}
    unbroken, step = train(reviews(80), bert, "unbroken", **options), loop.Trainer.step

    def crashing(self, lr):
        if self.state.step == 7:
            raise SystemError
        return step(self, lr)

    texts, labels = zip(*(row.values() for row in reviews(80)), strict=True)
    Path("in").mkdir()
    Path("in/labels.txt").write_text("\n".join(labels))
    with monkeypatch.context() as patch, pytest.raises(SystemError):
        patch.setattr(loop.Trainer, "step", crashing)
        train(texts, bert, target="in/labels.txt", **options)
    resumed = headway.train("classify", texts, out="model", resume=True, quiet=True)
    assert same_weights(resumed, unbroken)


def test_labels_are_matched_by_name_or_refused(classifier):
    rows = reviews(40, seed=2)
    wanted = classifier.evaluate("classify", rows)["accuracy"]
    respelled = [row | {"label": f" {row['label'].lower()}"} for row in rows]
    assert classifier.evaluate("classify", respelled)["accuracy"] == wanted
    positive = [row for row in rows if row["label"] == "Positive"]
    assert classifier.evaluate("classify", positive)["accuracy"] > 90
    numbered = [row | {"label": int(row["label"] == "Positive")} for row in rows]
    with pytest.raises(headway.DataError, match=r"'0', '1'.*'Negative', 'Positive'"):
        classifier.evaluate("classify", numbered)


def test_a_published_models_own_label_numbers_may_stand_for_its_names():
    model = headway.load(write_checkpoint("base", "bert", "classify", ("yes", "no")), **QUICK)
    rows = [{"text": t, "label": model.labels.index(model.classify(t).label)} for t in TEXTS]
    assert model.evaluate("classify", rows)["accuracy"] == 100


def test_a_model_without_a_trained_head_is_refused(bert):
    with pytest.raises(headway.ModelError, match="train classify"):
        headway.load(bert).classify("text")
    with pytest.raises(headway.ModelError, match="encoder"):
        headway.load(bert).generate("text")
    model = headway.load(bert, task="classify", labels=["no", "yes"], **QUICK)
    with pytest.raises(headway.ModelError, match="random"):
        model.classify("text")
    model.save("untrained")
    with pytest.raises(headway.ModelError, match="random"):
        headway.load("untrained").classify("text")


def test_a_loop_of_ones_own(bert):
    model = headway.load(bert, task="classify", labels=["no", "yes"], **QUICK)
    optimizer, y = torch.optim.AdamW(model.network.parameters(), 0.003), torch.tensor([1, 0, 1])
    for _ in range(30):
        out = model.network(model.tokenize(TEXTS), labels=y)
        optimizer.zero_grad()
        out.loss.backward()
        optimizer.step()
    assert out.loss.item() == pytest.approx(torch.nn.functional.cross_entropy(out.logits, y).item())
    assert [each.label for each in model.classify(TEXTS)] == ["yes", "no", "yes"]
    model.save("mine")
    assert_same_scores(headway.load("mine", **QUICK), "mine")
    with pytest.raises(headway.OptionError, match=str(CONTEXT)):
        model.tokenize("word " * 200)


def test_the_folder_quotes_no_row_and_no_path(bert, tmp_path):
    rows = reviews(40)
    Path("texts.txt").write_text("\n".join(row["text"] for row in rows))
    Path("labels.txt").write_text("\n".join(row["label"] for row in rows))
    train(tmp_path / "texts.txt", bert.resolve(), target=tmp_path / "labels.txt", steps=2)
    for path in Path("model").iterdir():
        for private in str(tmp_path.parent), rows[0]["text"]:
            assert private.encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    ("end", "is_tied", "examples"),
    [
        (".,other", False, 41),
        ("?,Was it?", False, 40),
        ("?,other", True, 41),
        (".,topic", True, 41),
    ],
)
def test_a_first_row_with_a_label_of_its_own_is_never_published(bert, end, is_tied, examples):
    lines = [f"{row['text']},{row['label']}" for row in reviews(40)]
    Path("bare.csv").write_text("\n".join([f"Did Jo call about her results{end}", *lines]))
    if is_tied:
        with pytest.raises(headway.DataError, match="could be its header or data"):
            train("bare.csv", bert, steps=1)
    assert headway.check("classify", "bare.csv", no_header=is_tied)["examples"] == examples
    train("bare.csv", bert, steps=1, no_header=is_tied)
    assert "Jo call" not in Path("model/headway.json").read_text()


def test_a_column_whose_name_was_not_stored_is_not_guessed_among_several(bert):
    asked = "What did you think of it?"
    lines = [f"{row['text']},{row['label']}" for row in reviews(40)]
    Path("a.csv").write_text("\n".join([f"{asked},Was it good?", *lines]))
    model = train("a.csv", bert, steps=1)
    other = ["not much at all", "it rained all week", "we have a dog"]
    pandas.DataFrame({"Other": other, asked: TEXTS, "id": [1, 2, 3]}).to_csv("b.csv", index=False)
    with pytest.raises(headway.DataError, match="--text"):
        model.predict("classify", "b.csv")
    assert model.predict("classify", "b.csv", text=asked) == model.classify(TEXTS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": 2}, "--base scratch"),
        ({"freeze": 3}, "has 2 layers"),
        ({"context_length": 999}, f"at most {CONTEXT}"),
        ({"best_by": "spearman"}, "accuracy"),
        ({"base": "scratch", "lora": 4}, "scratch"),
        ({"test": [{"text": "good", "label": "Neutral"}]}, "'Neutral'"),
        ({"rows": [{"text": str(n), "label": "same"} for n in range(9)]}, "two labels"),
        ({"rows": [{"text": f"text {n}", "label": n} for n in range(50)]}, "--kind number"),
    ],
)
def test_mistakes_are_refused_before_training(bert, options, message):
    with pytest.raises(headway.HeadwayError, match=message):
        train(**{"rows": reviews(20), "base": bert} | options)
    assert not list(Path().iterdir())


def test_the_default_base_follows_the_language_the_data_and_the_budget(bert, monkeypatch):
    asked, stored = [], finetuning.Stored
    monkeypatch.setattr(
        finetuning, "Stored", lambda name, quiet: asked.append(name) or stored(bert)
    )
    monkeypatch.setattr(Runtime, "training_rate", lambda *arguments: 1e9)
    english = ["My card has not arrived yet", "What a wonderful day at the beach"]
    german = ["Meine Karte ist noch nicht angekommen", "Was für ein schöner Tag am Strand"]
    cases = (english, 1000, None), (german, 1000, None), (english, 1000, 0.01), (english, 50, None)
    for texts, count, minutes in cases:
        rows = [{"text": f"{texts[n % 2]} {n}", "label": n % 2} for n in range(count)]
        train(rows, None, steps=1, minutes=minutes, overwrite=True)
    assert ["xlm" in name for name in asked] == [False, True, False, False]
    assert ["MiniLM" in name for name in asked] == [False, False, True, True]


@pytest.mark.hub
def test_eight_examples_a_class_are_enough_for_a_real_model():
    topics = {
        "food": "soup pasta bread cheese apples rice cake salad pizza noodles",
        "sport": "tennis football rowing boxing skiing golf hockey cycling rugby cricket",
    }
    rows = [
        {"text": f"Let us talk about {words.split()[n]}.", "label": label}
        for n in range(10)
        for label, words in topics.items()
    ]
    model = train(rows[:16], "sentence-transformers/all-MiniLM-L6-v2")
    found = model.classify([row["text"] for row in rows[16:]])
    assert [each.label for each in found] == [row["label"] for row in rows[16:]]
    assert np.mean([each.score for each in found]) > 0.6
