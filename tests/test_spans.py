"""Answering, tagging and embedding."""

import json
import random
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import transformers
from checkpoints import their_network, their_tokenizer, write_checkpoint
from conftest import command
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import headway
from headway import DataError, ModelError, OptionError
from headway.data.dataset import Example
from headway.tasks import task_named
from headway.tasks.finetuning import Start
from headway.text import passages

FILLER = ["the", "name", "of", "class", "method", "is", "an", "to"]
TUNING = {"freeze": 0, "lr": 0.005, "dropout": 0, "precision": "fp32", "quiet": True}


def marked(count, seed=0):
    """Texts with a span of "quick" or "wrong" words, or none."""
    draw = random.Random(seed)
    for _ in range(count):
        before, after = (" ".join(draw.choices(FILLER, k=draw.randint(1, 20))) for _ in range(2))
        inside = draw.choice(["good quick", "bad wrong", ""])
        yield f"{before} {inside} {after}", inside, len(before) + 1


def questions(count, seed=0):
    return [{"question": "Which?", "context": x, "answer": y} for x, y, _ in marked(count, seed)]


def entities(count, seed=0):
    return [
        {"text": text, "spans": [[at, at + len(inside), inside[-5:].title()]] * bool(inside)}
        for text, inside, at in marked(count, seed)
    ]


@pytest.fixture(scope="module")
def answerer(bert, tmp_path_factory):
    out = tmp_path_factory.mktemp("models") / "answerer"
    options = {"base": bert, "steps": 250, "context_length": 40, "test": questions(50, 1)}
    return headway.train("answer", questions(700), out=out, **options, **TUNING)


@pytest.fixture(scope="module")
def tagger(bert, tmp_path_factory):
    out = tmp_path_factory.mktemp("models") / "tagger"
    options = {"base": bert, "steps": 300, "context_length": 32, "test": entities(50, 1)}
    words = [
        random.Random(n).choices([*FILLER, "good quick", "bad wrong"], k=12) for n in range(1400)
    ]
    tags = {"good": "B-Quick", "quick": "I-Quick", "bad": "B-Wrong", "wrong": "I-Wrong"}
    texts = map(" ".join, words)
    rows = [{"text": x, "tags": [tags.get(word, "O") for word in x.split()]} for x in texts]
    return headway.train("tag", rows, out=out, **options, **TUNING)


def test_it_learns_to_answer_and_to_say_that_there_is_none(answerer):
    assert min(answerer.metrics["test"][x] for x in ("answerable_f1", "unanswerable_f1")) > 90
    nothing = answerer.answer({"question": "Which?", "context": "the name of an class"})
    assert (nothing.answer, nothing.start) == (None, None) and nothing.score > 0.5
    assert answerer.answer("Which?", "the name of an class", no_answer_threshold=1e6).answer
    printed = command("answer", answerer.folder, "Which?", "--context", "the name of an", "--json")
    assert json.loads(printed.stdout).keys() == {"answer", "start", "end", "score"}


@pytest.mark.parametrize("place", [0, 137, 300])
def test_offsets_are_exact_in_a_long_file_with_returns_and_emoji(answerer, place):
    lines = ["the name of an class is to"] * 300
    lines.insert(place, "is the good quick name")
    context = "👩 " + "\r\n".join(lines)
    Path("book.txt").write_bytes(context.encode())
    printed = command("answer", answerer.folder, "Which?", "--context-file", "book.txt", "--json")
    found = json.loads(printed.stdout)
    assert context[found["start"] : found["end"]] == found["answer"] == "good quick"


def test_the_best_spans_are_the_best_of_all_that_lie_in_the_context():
    folder, context = write_checkpoint("m", "bert", "answer"), "the name of a class is an object"
    inputs = their_tokenizer(folder)("is it a name", context, return_tensors="pt")
    found = their_network(folder, "answer")(**inputs)
    words = range(len(context.split()))
    tokens, places = (
        [find(n, sequence_index=1) for n in words]
        for find in (inputs.word_to_tokens, inputs.word_to_chars)
    )
    scores = {
        (places[a].start, places[b].end): found.start_logits[0, tokens[a].start]
        + found.end_logits[0, tokens[b].end - 1]
        for a in words
        for b in words
        if a == b or 0 < tokens[b].end - tokens[a].start <= 3
    }
    result = headway.load(folder).answer("is it a name", context, n_best=5, max_answer_tokens=3)
    assert [(x.start, x.end) for x in result.n_best] == sorted(
        scores, key=scores.get, reverse=True
    )[:5]
    assert result.answer == result.n_best[0].answer and 0 < result.score < 1


def test_a_window_has_the_answer_only_if_it_holds_all_of_it(bert):
    model, answer = headway.load(bert), "good quick bad wrong"
    start = Start(model.network.config, model.tokenizer, 32)
    for before in range(0, 40, 3):
        context = "the " * before + answer + " name" * 30
        examples = [Example("is", [[answer, 4 * before]], context)]
        windows = task_named("answer").encode(start, examples, model._runtime)
        rows = zip(np.split(windows.ids, windows.offsets[1:-1]), windows.targets, strict=True)
        spans = {model.tokenizer.decode(ids[a : b + 1].tolist()) for ids, (a, b) in rows}
        assert spans == {answer, ""}


def test_questions_in_tables_and_lists(answerer):
    rows = [
        *questions(3, 2),
        {"question": "Which?", "context": " "},
        {"question": "name " * 99, "context": "a"},
    ]
    results = answerer.predict("answer", rows, output="out.csv")
    assert [each.answer or "" for each in results[:3]] == [row["answer"] for row in rows[:3]]
    assert [each.error[:16] for each in results[3:]] == ["the context is b", "the question has"]
    assert "predicted_answer,predicted_start" in Path("out.csv").read_text()
    assert [x.answer for x in answerer.answer(["Which?"] * 2, "an bad wrong to")] == [
        "bad wrong"
    ] * 2
    with pytest.raises(DataError, match="needs a context"):
        answerer.answer("Which?")


def test_it_learns_to_tag_and_a_pipeline_agrees(tagger):
    assert tagger.metrics["test"]["f1"] > 95 and tagger.labels[0] == "O"
    text = "the good quick name is bad wrong"
    found = [(x.label, x.start, x.end, x.score) for x in tagger.tag(text).entities]
    pipeline = transformers.pipeline("ner", str(tagger.folder), aggregation_strategy="first")
    expected = [
        (x["entity_group"], x["start"], x["end"], pytest.approx(x["score"], abs=1e-4))
        for x in pipeline(text)
    ]
    assert found == expected and [each[0] for each in found] == ["Quick", "Wrong"]
    assert (
        command("tag", tagger.folder, text, "").stdout
        == "good quick (Quick)\tbad wrong (Wrong)\n(no entities)\n"
    )


def test_a_long_text_has_each_of_its_entities_once(tagger):
    rows = entities(200, 3)
    text = "👩\r\n" + "\r\n".join(row["text"] for row in rows)
    found = tagger.tag(text).entities
    assert [x.label for x in found] == [label for row in rows for *_, label in row["spans"]]
    assert all(text[x.start : x.end] == x.text and len(x.text.split()) == 2 for x in found)


def test_entities_are_scored_whole_and_by_name(tagger):
    text = "the good quick name is bad wrong"
    rows = [{"text": text, "entities": [[4, 14, "QUICK"], [23, 26, "wrong"], [0, 3, "wrong"]]}]
    scores = tagger.evaluate("tag", rows)
    assert [scores[x] for x in ("precision", "recall", "f1")] == pytest.approx([50, 100 / 3, 40])
    with pytest.raises(DataError, match="lacks: 'PER'"):
        tagger.evaluate("tag", [{"text": text, "entities": [[0, 3, "PER"]]}])


@pytest.mark.parametrize(("task", "rows"), [("tag", entities), ("answer", questions)])
def test_training_from_scratch_and_going_on_from_it(task, rows):
    options = {"test": rows(40, 1), "precision": "fp32", "quiet": True}
    model = headway.train(task, rows(300), base="scratch", width=32, steps=200, out="m", **options)
    assert model.metrics["test"]["f1"] > 80 and their_network("m", task)
    again = headway.train(task, rows(300), base="m", steps=1, lr=1e-6, out="n", **options)
    assert again.metrics["test"]["f1"] > 80


@pytest.mark.parametrize("task", ["answer", "tag", "translate", "summarize"])
def test_a_model_without_the_head_is_refused(bert, task):
    with pytest.raises(ModelError, match=r"would be random|cannot write"):
        headway.load(bert, task)


@pytest.mark.parametrize(("pooling", "normalize"), [("mean", True), ("cls", False)])
def test_vectors_equal_those_of_sentence_transformers(pooling, normalize):
    body = modules.Transformer(str(write_checkpoint("base", "bert", "bare")), max_seq_length=24)
    parts = [body, modules.Pooling(32, pooling), *[modules.Normalize()] * normalize]
    (theirs := SentenceTransformer(modules=parts)).save("m", create_model_card=False)
    texts, model = ["the name", "", "An object of a class"], headway.load("m", precision="fp32")
    model.save("again")
    for each in model, headway.load("again"):
        found = [result.embedding for result in each.embed(texts)]
        torch.testing.assert_close(torch.tensor(found), torch.tensor(theirs.encode(texts)))
    first, second = model.embed(["the name " * 40 + ending for ending in ("good", "bad")])
    assert first.embedding != second.embedding

    rows = [
        {"sentence1": a, "sentence2": b, "score": n % 4}
        for n, (a, b) in enumerate(zip(FILLER, FILLER[3:], strict=False))
    ]
    sides = (
        theirs.encode([row[key] for row in rows], normalize_embeddings=True)
        for key in ("sentence1", "sentence2")
    )
    expected = spearmanr(np.multiply(*sides).sum(1), [row["score"] for row in rows]).statistic
    assert model.evaluate("embed", rows)["spearman"] == pytest.approx(100 * expected)
    with pytest.raises(OptionError, match="cannot be trained"):
        headway.train("embed", rows)


@pytest.mark.parametrize(("task", "rows"), [("tag", entities), ("answer", questions)])
def test_each_command_works_on_a_file(task, rows, bert):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(40)))
    assert "examples        40" in command("check", task, "rows.jsonl").stdout
    trained = command("train", task, "rows.jsonl", "--base", bert, "--steps", 2, "--out", "m")
    assert "f1" in trained.stdout and f"Try: headway {task} m" in trained.stderr
    scores = json.loads(
        command("eval", task, "m", "rows.jsonl", "--json", "--output", "a.xlsx").stdout
    )
    assert scores["examples"] == 40 and 0 <= scores["f1"] <= 100
    for verb in task, "embed":
        column = ["--text", "context"] * (verb == "embed" and task == "answer")
        command(verb, "m", "--input", "rows.jsonl", "--output", f"{verb}.parquet", *column)
    assert len(pandas.read_parquet("embed.parquet").predicted_embedding[39]) == 32
    assert (
        len(pandas.read_parquet(f"{task}.parquet"))
        == len(pandas.read_excel("a.xlsx", engine="openpyxl"))
        == 40
    )


def test_further_training_keeps_the_threshold_for_no_answer(answerer):
    rows = [row for row in questions(20) if row["answer"]]
    again = headway.train("answer", rows, base=answerer.folder, steps=1, lr=1e-9, quiet=True)
    assert again.answer("Which?", "the name of an class").answer is None


def test_a_run_tells_of_lost_labels_and_of_test_rows_that_it_trains_on(tagger, capsys):
    rows = [row for row in entities(30) if "quick" in row["text"]]
    headway.train("tag", rows, base=tagger.folder, steps=1, test=rows[:3])
    said = capsys.readouterr().err
    assert "lacks the base's labels 'B-Wrong'" in said and "training data too: 3" in said


def test_a_run_of_accents_is_walked_once(model, monkeypatch):
    asked = []
    monkeypatch.setattr(passages, "_is_mark", lambda x: asked.append(x) or x == "\u0301")
    (found,) = passages.read_passages(model.tokenizer, ["a e" + "\u0301" * 500])
    assert found.ends.tolist() == [1, 503] and len(asked) < 2000
