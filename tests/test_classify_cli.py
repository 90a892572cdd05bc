"""The classify commands, from a file to a table of results."""

import csv
import json
from pathlib import Path

import pytest
from conftest import reviews
from typer.testing import CliRunner

from headway.cli.commands import app


def run(*arguments, input=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input, catch_exceptions=False)


def read(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def table():
    lines = [f"{n};{row['text']};{row['label']}" for n, row in enumerate(reviews(60))]
    lines[3:3] = ["90;;Positive", "91;=the great name;", f"92;{reviews(60)[0]['text']};Other"]
    Path("reviews.csv").write_text("\n".join(["ID;Review;Label", *lines]), encoding="utf-16")
    return "reviews.csv"


def test_check_shows_what_was_read(table):
    report = json.loads(run("check", "classify", table, "--json").stdout)
    assert (report["examples"], sum(report["labels"].values())) == (61, 61)
    assert [each["row"] for each in report["skipped"]] == [5, 6]
    assert (report["columns"]["text"], report["columns"]["target"]) == (["Review"], "Label")
    shown = run("check", "classify", table).stdout
    assert "Row 5 is skipped: the text is blank" in shown
    assert "Rows 2, 7 have the same text" in shown


def test_train_says_what_it_does_and_ends_with_scores_by_class(table, bert):
    result = run("train", "classify", table, "--base", bert, "--steps", 3)
    for said in "Rows skipped: 2", "nothing to download", "Recipe: ", "Saved reviews-classify":
        assert said in result.stderr
    for shown in "Positive", "recall", "majority baseline", "macro_f1":
        assert shown in result.stdout


def test_classifying_texts(classifier):
    texts = "the great name", "the awful name"
    lines = run("classify", classifier.folder, *texts, "--json").stdout.splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["Positive", "Negative"]
    assert json.loads(lines[0]).keys() == {"label", "score", "scores"}
    piped = run("classify", classifier.folder, "--input", "-", input="\n\n".join(texts)).stdout
    assert [line.split()[0] for line in piped.splitlines()] == ["Positive", "(not", "Negative"]


def test_a_table_on_standard_input_is_read_as_one(classifier):
    piped = run("classify", classifier.folder, "--input", "-", input="id,text\n1,the great name\n")
    assert [line.split()[0] for line in piped.stdout.splitlines()] == ["Positive"]


def test_check_names_what_train_would_refuse():
    Path("one.csv").write_text("text,label\nall is well,good\nfine by me,good\n")
    assert "needs two labels" in run("check", "classify", "one.csv").stdout


def test_output_has_a_row_for_every_input_row(classifier, table):
    run("classify", classifier.folder, "--input", table, "--output", "out.csv")
    rows = read("out.csv")
    assert [row["ID"] for row in rows[:7]] == ["0", "1", "2", "90", "91", "92", "3"]
    assert [bool(row["predicted_error"]) for row in rows] == [n == 3 for n in range(63)]
    assert (rows[4]["Review"], rows[4]["predicted_label"]) == ("'=the great name", "Positive")


def test_eval_writes_the_predictions_that_it_scored(classifier):
    rows = [{"text": "no answer", "label": None}, *reviews(20, seed=3)]
    Path("test.jsonl").write_text("\n".join(map(json.dumps, rows)))
    printed = run(
        "eval", "classify", classifier.folder, "test.jsonl", "--json", "--output", "o.csv"
    )
    scores, (unusable, *written) = json.loads(printed.stdout), read("o.csv")
    assert (scores["examples"], scores["skipped"], unusable["predicted_label"]) == (20, 1, "")
    right = sum(row["label"] == row["predicted_label"] for row in written)
    assert scores["accuracy"] == pytest.approx(5 * right)


def test_generate_reads_and_writes_tables_too(model, table):
    assert json.loads(run("check", "generate", table, "--json").stdout)["examples"] == 62
    run("generate", model.folder, "--input", table, "--output", "o.csv", "--max-new-tokens", 2)
    assert [row["predicted_tokens"] for row in read("o.csv")] == ["2"] * 3 + [""] + ["2"] * 59
