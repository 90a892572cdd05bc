import csv
import datetime
import json
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from headway import DataError, OptionError
from headway.data.output import TableWriter, check_output
from headway.data.table import read_table
from headway.options import DataOptions, OutputOptions


def write(data, name, added=None, **options):
    table = read_table(data, DataOptions())
    writer = TableWriter(OutputOptions(output=name, **options), spill=True)
    for place, row in enumerate(table.rows):
        writer.add(row, {key: cells[place] for key, cells in (added or {}).items()})
    writer.finish(table)
    return name


def lines(name):
    with Path(name).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("form", ["csv", "tsv.gz", "json", "jsonl.gz", "parquet", "xlsx"])
def test_every_row_and_cell_is_kept(form):
    texts = ['é "a",\n\tb', "", " c ", "<r>d</r>"]
    text = 'id,text\n007,"é ""a"",\n\tb"\n\n2, c \n3,<r>d</r>\n4,too,many\n\n'
    Path("in.csv").write_text(text, encoding="utf-8")
    added = {"predicted_score": [0.5, None, 1.5, 2.5, None], "predicted_labels": [["é"]] * 5}
    table = read_table(write("in.csv", f"out.{form}", added), DataOptions())
    assert table.header == ["id", "text", *added]
    assert table.column(0) == ["007", "", "2", "3", "4"]
    assert table.column(1) == [*texts, "too,many"]
    assert table.column(2) == ["0.5", "", "1.5", "2.5", ""] and table.column(3) == ['["é"]'] * 5


@pytest.mark.parametrize("vector", [[0.1, -1e-7, 3e38, 2.0, 1 / 3], [1.5, 2], [0.5, None], []])
def test_vectors_are_written_exactly(vector):
    rows, added = [{"text": 'é, "\ud83d"'}], {"predicted_embedding": [vector]}
    record = json.loads(Path(write(rows, "out.jsonl", added)).read_text(encoding="utf-8"))
    assert record == rows[0] | {"predicted_embedding": vector}
    assert repr(json.loads(lines(write(rows, "out.csv", added))[1][1])) == repr(vector)


def test_types_are_kept():
    day = datetime.date(2024, 3, 1)
    columns = {"text": ["a"], "n": pyarrow.array([3], "int8"), "day": [day], "ok": [True]}
    source = pyarrow.table(columns | {"id": [2**60 + 1]})
    pyarrow.parquet.write_table(source, "in.parquet")
    assert pyarrow.parquet.read_table(write("in.parquet", "out.parquet")).equals(source)
    record = json.loads(Path(write("in.parquet", "out.jsonl")).read_text())
    assert list(record.values()) == ["a", 3, "2024-03-01", True, 2**60 + 1]
    table = read_table(write("in.parquet", "out.xlsx"), DataOptions())
    assert table.rows == [("a", 3, day, True, str(2**60 + 1))]


@pytest.mark.parametrize("form", ["csv", "jsonl", "parquet", "xlsx"])
def test_awkward_cells_can_be_written(form):
    rows = [{"text": "\ud83d", "a": 1, "b": {}, "c": float("inf")}, {"a": "x", "c": 10**400}]
    assert len(read_table(write(rows, f"out.{form}"), DataOptions()).rows) == 2


def test_formulas_are_defused():
    cells = ["=1+1", "@user", "-2+3", "+a", "\t=1", "-2.5", "a=b"]
    rows = {"=head": cells}
    assert [row[0] for row in lines(write(rows, "a.csv"))] == [
        *("'" + cell for cell in ["=head", *cells[:5]]),
        *cells[5:],
    ]
    assert [row[0] for row in lines(write(rows, "b.csv", raw_cells=True))] == ["=head", *cells]
    column = openpyxl.load_workbook(write(rows, "a.xlsx")).active["A"]
    assert [(cell.value, cell.data_type) for cell in column] == [
        (c, "s") for c in ["=head", *cells]
    ]


def test_no_input_column_is_overwritten():
    Path("in.csv").write_text(",text,text,predicted_label\n0,a,b,old\n")
    added = {"predicted_label": ["new"]}
    header, row = lines(write("in.csv", "out.csv", added))
    assert header == ["", "text", "text", "predicted_label", "predicted_label_2"]
    assert list(json.loads(Path(write("in.csv", "out.jsonl", added)).read_text()).values()) == row


def test_a_refused_write_leaves_the_old_file():
    old = Path(write(["a"], "out.xlsx")).read_bytes()
    with pytest.raises(DataError, match="32,767 characters"):
        write(["a" * 40_000], "out.xlsx", overwrite=True)
    assert [path.read_bytes() for path in Path().iterdir()] == [old]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("old.csv", "--overwrite"),
        ("in.xlsx", "is the input"),
        ("a.doc", "must end in"),
        ("a.xlsx.gz", "must end in"),
        ("missing/a.csv", "folder"),
    ],
)
def test_early_refusals(name, cause):
    Path("old.csv").touch()
    Path("in.xlsx").touch()
    with pytest.raises(OptionError, match=cause):
        check_output(OutputOptions(output=name), ["in.xlsx", "-"])
