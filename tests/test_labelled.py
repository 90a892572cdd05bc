import json
from pathlib import Path

import numpy as np
import pytest

from headway import DataError
from headway.data.labelled import label_key, read_labelled
from headway.data.split import hold_out
from headway.options import LabelOptions

CELLS = {
    "prose": [f"some words about thing {n}" for n in range(8)],
    "class": ["a", "b"] * 4,
    "count": list(range(8)),
    "date": [f"2024-03-1{n % 2}" for n in range(8)],
    "link": [f"https://example.com/{n % 2}" for n in range(8)],
    "code": [f"x{n}f" for n in range(8)],
}


def read(data, like=None, **options):
    return read_labelled(data, LabelOptions(**options), like)


def table(**columns):
    return {name: CELLS[kind] for name, kind in columns.items()}


def answers(*cells, **options):
    return read([{"text": f"text {n}", "label": cell} for n, cell in enumerate(cells)], **options)


@pytest.mark.parametrize(
    ("columns", "found"),
    [
        (table(Category="class", TEXT="prose"), "TEXT Category"),
        (table(a="count", b="date", c="class", d="link", e="prose", f="code"), "e c"),
        (table(title="prose", text="prose", topic="class", label="class"), "text label"),
        (table(user_id="class", reviewText="prose", shop="prose", mood="class"), "reviewText mood"),
        (table(text="prose", airline="class", its_sentiment="class"), "text its_sentiment"),
        (table(sentence2="prose", sentence1="prose", score="class"), "sentence1 sentence2 score"),
        (table(premise="prose", hypothesis="prose", label="class"), "premise hypothesis label"),
    ],
)
def test_columns_are_found(columns, found):
    chosen = read(columns).columns
    assert " ".join(filter(None, [*chosen["text"], chosen["pair"], chosen["target"]])) == found


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (table(title="prose", body="prose", label="class"), {}, "'title', 2 'body'.*--text"),
        (table(text="prose", sentiment="class", topic="class"), {}, "'topic'.*--target"),
        (table(id="count", text="prose"), {}, "--target"),
        (table(id="count", label="class"), {}, "--text"),
        (table(text="prose", label="class"), {"text": "txt"}, "no column 'txt'.*1 'text'"),
        (table(text="prose", label="class"), {"target": "y.txt"}, "neither a file nor a column"),
        (table(text="prose", label="class"), {"text": 1, "target": 1}, "both"),
    ],
)
def test_doubt_is_refused_with_the_candidates(columns, options, message):
    with pytest.raises(DataError, match=message):
        read(columns, **options)


def test_options_join_columns_and_a_name_wins_over_a_position():
    found = read({"a": ["x"], "1": ["y"], "b": ["z"]}, text=["1", "A"], target=3)
    assert (found.texts, found.labels) == (["y\nx"], ["z"])


def test_a_given_text_column_is_kept_beside_the_usual_names_of_a_pair():
    like = read(table(a="prose", b="prose", label="class"), text="a", pair="b").summary
    later = table(mine="prose", premise="prose", hypothesis="prose", label="class")
    with pytest.raises(DataError, match=r"'premise', 3 'hypothesis'.*--pair"):
        read(later, like, text="mine")


def test_later_data_follows_the_summary():
    columns = table(a="prose", b="prose", c="class", d="class")
    like = read(columns, text="b", pair="a", target="d", label_separator=";").summary
    assert read(columns, like).summary == like
    renamed = read(table(x="prose", y="prose", z="class"), like)
    assert (renamed.kind, renamed.columns["pair"]) == ("multi", "y")
    with pytest.raises(DataError, match="--pair"):
        read(table(text="prose", label="class"), like)
    assert answers(1, 2, like={"kind": "number"}).targets.tolist() == [1.0, 2.0]


def test_a_summary_of_a_file_without_a_header_quotes_nothing():
    Path("a.csv").write_text("a secret of mine,x\nand some more words,x\nand yet more words,y\n")
    found = read("a.csv")
    assert found.columns == {"text": ["1"], "pair": None, "target": "2"}
    assert "secret" not in json.dumps(found.summary) and "a.csv" not in json.dumps(found.summary)
    Path("b.csv").write_text("0,1\nsome other words here,x\n")
    assert read("b.csv", found.summary).texts == ["some other words here"]


def test_labels_are_text_in_natural_order():
    found = answers(
        "10", 2.0, "01", "NA", "None", True, -1, "c10", "c9", 1, None, float("nan"), " "
    )
    assert found.labels == ["-1", "01", "1", "2", "10", "c9", "c10", "NA", "None", "True"]
    assert found.targets.dtype == np.int64 and len(found.skipped) == 3


def test_spellings_merge_into_the_commonest():
    found = answers("spam", "Spam ", "Spam", " SPAM", "ham")
    assert found.summary["labels"] == {"ham": 1, "Spam": 4} and "merged" in found.notes[0]
    assert label_key(" Café") == label_key("CAFE\u0301") and label_key("1.0") == label_key("1")
    assert label_key("Very  good.\u200b") == label_key("very good") != label_key("very good...")


@pytest.mark.parametrize("both", ["b | A|a", ["a", "b"], '["a", "b"]', "['a' 'b']", "['a', 'b']"])
def test_several_labels(both):
    found = answers(both, "a", [], "", "|")
    assert (found.kind, found.labels) == ("multi", ["a", "b"]) and len(found.skipped) == 1
    assert found.targets.tolist() == [[True, True], [True, False], *[[False, False]] * 2]


def test_only_a_bar_or_a_list_means_several_labels():
    assert answers("a,b", "a;b", "[other]").kind == "single"
    assert answers("a,b", label_separator=",").labels == ["a", "b"]
    assert answers("a|b", kind="single").labels == ["a|b"]


@pytest.mark.parametrize(
    "cells", [(1234.5, -2, 0.25), ("1,234.5", "−2", ".25"), ("1.234,5", "-2", "0,250")]
)
def test_numbers(cells):
    found = answers(*cells, "n/a", "inf")
    assert (found.kind, found.labels) == ("number", [])
    assert found.targets.tolist() == [1234.5, -2, 0.25]
    assert found.skipped[0] == {"row": 4, "reason": "'n/a' is not a number"}


def test_doubtful_commas_and_totals():
    with pytest.raises(DataError, match="decimals or thousands"):
        answers("1,234", "2,500")
    assert answers("1,234", "2,5").targets.tolist() == [1.234, 2.5]
    assert read({"text": ["a", "Total"], "score": [0.5, 0.5]}).texts == ["a"]


def test_the_report_and_the_places():
    texts = ["one two", "", "One  two", "three", " ", "three"]
    found = read({"text": texts, "label": ["a", "", "b", "a", "a", "a"]})
    assert found.places == [0, 2, 3, 5]
    report = json.loads(json.dumps(found.report()))
    assert report["skipped"] == [{"row": 5, "reason": "the text is blank"}]
    assert report["conflicts"] == [{"rows": [1, 3], "labels": ["a", "b"]}]
    assert (report["examples"], report["duplicates"], report["lengths"]["max"]) == (4, 2, 2)


def test_the_digest_follows_the_content():
    columns = table(text="prose", label="class", g="date")
    others = [read(columns, group="g"), read(columns, kind="multi"), read(columns, target="g")]
    assert len({each.digest for each in [read(columns), *others]}) == 4


@pytest.mark.parametrize("seed", range(3))
def test_hold_out_is_stratified_and_spares_small_classes(seed):
    found = answers(*[f"c{n % 50}" for n in range(400)], *["big"] * 600, "lone")
    held = hold_out(found, 0.1, seed)
    counts = np.bincount(found.targets[held], minlength=52)
    assert held.sum() == 100 and counts[0] == 60 and counts[1:].max() == 1 and not held[-1]
    assert (held == hold_out(found, 0.1, seed)).all() and (held != hold_out(found, 0.1, 9)).any()
    assert len(set(found.targets[~hold_out(found, 0.99, seed)])) == 52
    assert not hold_out(found, 0, seed).any() and not hold_out(answers("a", "b"), 0.5, seed).any()
    assert hold_out(answers("a", "a", "b"), 0.01, seed).sum() == 1


def test_hold_out_of_numbers_and_label_sets():
    found = answers(*np.arange(200) / 8)
    assert hold_out(found, 0.1, 0).reshape(10, 20).sum(1).tolist() == [2] * 10
    found = answers(*["a|rare"] * 10, *["a"] * 80, *[[]] * 10)
    held = hold_out(found, 0.2, 0)
    assert (held[:10].sum(), held[10:90].sum(), held[90:].sum()) == (2, 16, 2)


@pytest.mark.parametrize("seed", range(3))
def test_no_copy_or_group_straddles_the_split(seed):
    random = np.random.default_rng(seed)
    texts, groups = random.integers(0, 900, 500), random.integers(0, 400, 500)
    spelled = [f"text {n}" if i % 2 else f" TEXT  {n}" for i, n in enumerate(texts)]
    found = read({"text": spelled, "label": texts % 3, "user": groups}, group="user")
    held = hold_out(found, 0.2, seed)
    assert held.mean() == pytest.approx(0.2, abs=0.02)
    for keys in (texts, groups):
        assert not set(keys[held]) & set(keys[~held])
