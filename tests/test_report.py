"""What a report says. test_browser.py looks at how it shows."""

import gc
import html
import json
import re
import shlex
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pandas
import pytest
from conftest import SMALL, command, reviews, same_weights
from hypothesis import given
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve
from sklearn.metrics import confusion_matrix
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import headway
from headway import OptionError, TrainingFailed
from headway.views import charts

TINY = {"steps": 12, "eval_every": 4, "log_every": 2, "precision": "fp32", "quiet": True}
PAIRS = [{"source": f"name {n} of a class", "target": f"good {n}"} for n in range(30)]
TURNS = [
    [{"role": "user", "content": x["source"]}, {"role": "assistant", "content": x["target"]}]
    for x in PAIRS
]
WORK = {  # task, base, rows, and the sections that only some reports have
    "labels": ("classify", "sorter", reviews(30), "confusion calibration classes"),
    "multi": (
        "classify",
        "sorter",
        [x | {"label": x["label"] + "|Any"} for x in reviews(30)],
        "calibration classes",
    ),
    "number": (
        "classify",
        "sorter",
        [x | {"label": n + 0.5} for n, x in enumerate(reviews(30))],
        "numbers mistakes",
    ),
    "translate": ("translate", "rewriter", PAIRS, ""),
    "summarize": (
        "summarize",
        "rewriter",
        [{"document": x["source"], "summary": x["target"]} for x in PAIRS],
        "",
    ),
    "prompts": (
        "generate",
        "talker",
        [{"prompt": x["source"], "completion": x["target"]} for x in PAIRS],
        "",
    ),
    "chats": ("generate", "talker", [{"messages": each} for each in TURNS], ""),
    "text": ("generate", "talker", [x["source"] for x in PAIRS], ""),
    "answer": (
        "answer",
        "finder",
        [{"question": "Which?", "context": x["source"], "answer": "class"} for x in PAIRS],
        "calibration",
    ),
    "tag": (
        "tag",
        "tagger",
        [{"text": x["source"], "spans": [[0, 4, "Word"]]} for x in PAIRS],
        "confusion classes",
    ),
}


def section(path, name):
    return re.search(rf'id="{name}".*?</(section|pre)>', Path(path).read_text("utf-8"), re.DOTALL)[
        0
    ]


def cells(path, name):
    return list(
        map(html.unescape, re.findall(r"<td[^>]*>(.*?)</td>", section(path, name), re.DOTALL))
    )


@pytest.mark.parametrize("task, base, rows, own", WORK.values(), ids=WORK)
def test_every_task_reports_after_training_and_from_eval(zoo, task, base, rows, own):
    model = headway.train(task, rows, base=zoo[base], valid=rows[:10], out="m", **TINY)
    scores = model.evaluate(task, rows[10:20], report="eval.html")
    assert scores == model.evaluate(task, rows[10:20])
    for path, more in ("m.report.html", "curves"), ("eval.html", ""):
        page = Path(path).read_text("utf-8")
        assert {*f"scores samples data command {own} {more}".split()} <= {
            *re.findall(r'id="(\w+)"', page)
        }
        assert re.search(r"baseline -?\d", page) and not re.search(r"https?:|\bnan\b", page)
        assert re.search("name|great|awful", cells(path, "samples")[0])


def test_embeddings_are_reported_beside_shared_words(zoo):
    texts = ["a b", "a b c", "a b c d", "e"]
    rows = [{"text": "a b", "pair": x, "score": 4.5 - n} for n, x in enumerate(texts)]
    headway.load(zoo["sorter"], quiet=True).evaluate("embed", rows, report="r.html")
    assert "baseline 100.0" in Path("r.html").read_text("utf-8")


def test_wrong_labels_head_the_mistakes_with_their_rows(classifier):
    table = pandas.DataFrame(reviews(200, seed=5))
    table.loc[[20, 77], "label"] = table.label[[20, 77]].map(
        {"Positive": "Negative", "Negative": "Positive"}
    )
    table.to_csv("my data.csv", index=False)
    command("eval", "classify", classifier.folder, "my data.csv", "--report", "r.html")
    found = cells("r.html", "mistakes")
    assert {found[4]: found[0], found[9]: found[5]} == {"22": table.text[20], "79": table.text[77]}

    names, said = ["Negative", "Positive"], [x.label for x in classifier.classify(list(table.text))]
    expected = confusion_matrix(table.label, said, labels=names)
    shown = re.findall(r"<title>(\d+) of (\w+) .* as (\w+)</title>", section("r.html", "confusion"))
    assert {(names.index(a), names.index(b)): int(n) for n, a, b in shown} == {
        place: count for place, count in np.ndenumerate(expected) if count
    }
    with pytest.raises(OptionError, match="exists"):
        classifier.evaluate("classify", "my data.csv", report="r.html")
    with pytest.raises(OptionError, match="must end in"):
        classifier.evaluate("classify", "my data.csv", report="my data.csv", overwrite=True)


def test_the_command_repeats_the_run(bert):
    pandas.DataFrame(reviews(60)).rename(columns={"text": "it's $(x)"}).to_csv(
        "a b.csv", index=False
    )
    options = {"base": bert, "text": "it's $(x)", "seed": 3, "lr": 1e-3, "overwrite": True}
    first = headway.train("classify", "a b.csv", out="m", **options, **TINY)
    words = shlex.split(
        html.unescape(re.sub("^.*?>|</pre>", "", section("m.report.html", "command")))
    )
    Path("m").rename("first")
    command(*words[1:])
    assert same_weights(first, headway.load("m"))


def test_someone_elses_file_is_kept_and_the_folder_quotes_no_row(bert):
    Path("m.report.html").write_text("mine")
    headway.train("classify", rows := reviews(60), out="m", base=bert, valid=rows, **TINY)
    assert Path("m.report.html").read_text() == "mine"
    assert not any(rows[0]["text"].encode() in file.read_bytes() for file in Path("m").iterdir())


def test_a_diverged_run_reports_too(prose):
    with pytest.raises(TrainingFailed, match="last good model"):
        headway.train(
            "generate",
            prose,
            out="m",
            **SMALL | TINY | {"lr": 10, "eval_every": 1, "log_every": 1, "steps": 30},
        )
    assert "diverged" in Path("m.report.html").read_text("utf-8")


def test_tensorboard_gets_the_log(prose):
    headway.train("generate", prose, out="m", tensorboard="logs", **SMALL | TINY)
    log = list(map(json.loads, Path("m/metrics.jsonl").read_text().splitlines()))
    events = EventAccumulator("logs").Reload()
    for tag, key in ("train/loss", "loss"), ("validation/perplexity", "valid_perplexity"):
        expected = {x["step"]: pytest.approx(x[key]) for x in log if key in x}
        assert expected and {x.step: x.value for x in events.Scalars(tag)} == expected
    assert "logs" not in Path("m/headway.json").read_text()


def test_calibration_is_scikit_learns():
    draws = np.random.default_rng(0)
    right = draws.random(500) < (confidence := draws.random(500) * 0.7 + 0.3) ** 2
    found, said = calibration_curve(right, confidence, n_bins=10)
    line = charts.calibration(confidence, right).series[0]
    assert np.allclose([line.xs, line.ys], [100 * said, 100 * found])


def test_confused_labels_stand_together_and_the_many_are_cut_down():
    counts = Counter({(f"{n}", f"{n}"): 9 for n in range(150)})
    counts.update({(f"{n}", f"{n + 75}"): 1 for n in range(40)})
    confusion = charts.Confusion(counts)
    assert confusion.left_out == 50 and sum(a != b for a, b, _, _ in confusion.cells) == 40
    assert all(abs(row - column) <= 1 for row, column, _, _ in confusion.cells)


@given(
    st.lists(
        st.floats(-(2.0**120), 2.0**120, allow_subnormal=False, width=32), min_size=1, max_size=5
    )
)
def test_an_axis_holds_every_value_in_a_few_distinct_ticks(values):
    chart = charts.scatter(np.array(values), np.array(values))
    labels = [label for _, label in chart.y.ticks]
    assert 2 <= len(set(labels)) == len(labels) <= 8
    ticks = [float(label.replace(",", "")) for label in labels]
    slack = 1e-6 * (ticks[-1] - ticks[0])
    assert ticks[0] - slack <= min(values) and max(values) <= ticks[-1] + slack


def test_a_report_does_not_keep_the_network_alive(zoo):
    gc.disable()
    try:
        model = headway.train("classify", reviews(30), base=zoo["sorter"], out="m", **TINY)
        network = weakref.ref(model._bundle.network)
        del model
        assert Path("m.report.html").exists() and network() is None
    finally:
        gc.enable()
