"""A long --input is read and written in parts, with the same result as in one piece."""

import csv
import json
import random
import tracemalloc
from pathlib import Path

import pandas
import pytest
from checkpoints import write_checkpoint
from conftest import command, reviews

import headway
from headway import DataError
from headway.data import files, output, table
from headway.data.table import InParts, read_table
from headway.options import DataOptions


def awkward_rows(count):
    draw, rows = random.Random(0), []
    for number, row in enumerate(reviews(count)):
        text = row["text"] + draw.choice(["", "", ', "so"', "\r\nand\n\nso", " é"])
        rows.append({"id": number, "text": "" if number % 41 == 40 else text})
    return rows


def save(rows, name):
    if name.endswith("parquet"):
        pandas.DataFrame(rows).to_parquet(name)
        return
    with Path(name).open("w", encoding="utf-8", newline="") as file:
        if name.endswith("jsonl"):
            lines = [*map(json.dumps, rows), "", "{broken", '{"text": "great", "late": 1}', ""]
            file.write("\n".join(lines))
        elif name.endswith("txt"):
            file.write("\n".join(row["text"] for row in rows))
        else:
            writer = csv.writer(file, delimiter="\t" if name.endswith("tsv") else ";")
            writer.writerows([["A title"], rows[0], *(row.values() for row in rows)])
            writer.writerows([[], ["", ""], rows[0], [1, "too", "wide"], [2, "last"], ["", ""]])


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.txt", "a.parquet"])
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("size", [700, 3001])
def test_parts_add_up_to_the_whole_table(name, exact, size, monkeypatch):
    save(awkward_rows(900), name)
    whole, source = read_table(name, DataOptions(), exact=exact), InParts(name)
    monkeypatch.setattr(table, "PART", size)
    parts = [read_table(source, DataOptions(), exact=exact)]
    while source.has_more():
        parts.append(read_table(source, DataOptions(), exact=exact))

    def described(each):
        rows = zip(each.rows, each.numbers, strict=True)
        return [(each.header, list(row), n, each.faults.get(i)) for i, (row, n) in enumerate(rows)]

    assert len(parts) > 3
    assert [row for part in parts for row in described(part)] == described(whole)


@pytest.mark.parametrize("out", ["csv", "jsonl", "parquet", "xlsx"])
def test_the_output_is_the_same(out, classifier, monkeypatch):
    save(awkward_rows(400), "a.csv")
    command("classify", classifier.folder, "--input", "a.csv", "--output", f"whole.{out}")
    for module, name in (table, "PART"), (files, "_MOST_HELD"):
        monkeypatch.setattr(module, name, 1000)
    monkeypatch.setattr(output, "_BATCH", 3)
    arguments = "--input", "-", "--format", "csv", "--output", f"parts.{out}"
    command("classify", classifier.folder, *arguments, stdin=Path("a.csv").read_bytes())
    read = {"csv": pandas.read_csv, "parquet": pandas.read_parquet, "xlsx": pandas.read_excel}
    reader = read.get(out, lambda name: pandas.read_json(name, lines=True))
    whole, parts = (
        reader(f"{x}.{out}").drop(columns="predicted_scores") for x in ("whole", "parts")
    )
    assert whole.columns[-1] == "predicted_error" and len(whole) > 400
    pandas.testing.assert_frame_equal(parts, whole, atol=0.02)
    assert sorted(path.stem for path in Path().iterdir()) == ["a", "parts", "whole"]


def test_later_parts_use_the_columns_that_the_first_chose(classifier, monkeypatch):
    prose = "this is a great deal of prose, with many words in it, number"
    rows = [{"a": f"{prose} {n}", "b": "x"} for n in range(300)]
    pandas.DataFrame(rows + [{"a": "awful", "b": f"{prose} {n}"} for n in range(900)]).to_csv(
        "a.csv"
    )
    monkeypatch.setattr(table, "PART", 1000)
    assert classifier.predict("classify", "a.csv")[-1].label == "Negative"


def test_what_quotes_mean_is_decided_for_the_whole_file(monkeypatch):
    rows = ["text\tn", '"hi" he said\t0', *["plain\t1"] * 900, '"open\t2', "x\t3", 'close"\t4']
    Path("a.tsv").write_text("\n".join(rows))
    monkeypatch.setattr(table, "PART", 1000)
    found = read_table(source := InParts("a.tsv"), DataOptions()).rows.copy()
    while source.has_more():
        found += read_table(source, DataOptions()).rows
    assert ["\t".join(row) for row in found] == rows[1:]


def test_a_piped_context_serves_every_part(tmp_path, monkeypatch):
    model = write_checkpoint(tmp_path / "m", "bert", "answer")
    Path("q.txt").write_text("Who is great?\n" * 500)
    monkeypatch.setattr(table, "PART", 300)
    arguments = "--input", "q.txt", "--context-file", "-", "--json"
    found = command("answer", model, *arguments, stdin="the class is great").stdout.splitlines()
    assert len(found) == 500 and all(json.loads(line).get("answer") for line in found)


def test_a_late_wrong_byte_stops_the_job_before_it_starts(classifier, monkeypatch):
    Path("a.txt").write_bytes(b"great\n" * 5000 + b"\xff\n")
    monkeypatch.setattr(table, "PART", 1000)
    with pytest.raises(DataError, match="not all utf-8"):
        next(classifier.predict_each("classify", "a.txt", encoding="utf-8"))


def test_memory_does_not_grow_with_the_rows(classifier, monkeypatch):
    monkeypatch.setattr(table, "PART", 20_000)
    monkeypatch.setattr(files, "_DETECT_BYTES", 1000)
    model, peaks = headway.load(classifier.folder, precision="int8"), []  # its engine starts now
    for count in 3000, 3000, 15_000:
        pandas.DataFrame(reviews(count)).to_csv("a.csv")
        tracemalloc.start()
        results = model.predict_each("classify", "a.csv", output="b.csv", overwrite=True)
        assert sum(1 for _ in results) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


def test_a_cell_too_long_for_a_workbook_is_refused_before_any_work(zoo):
    Path("in.csv").write_text("text\ngood\n" + "bad " * 9000)
    results = headway.load(zoo["sorter"]).predict_each("classify", "in.csv", output="out.xlsx")
    with pytest.raises(DataError, match="row 3 has more"):
        next(results)
