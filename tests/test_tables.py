import csv
import gzip
import io
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from headway import DataError, HeadwayError
from headway.data import cells, files
from headway.data.inputs import parts_of, read_inputs
from headway.data.labelled import read_labelled
from headway.data.table import read_table
from headway.data.text import Text
from headway.options import DataOptions, LabelOptions
from headway.tasks import task_named

ROWS = [
    ("Great café, would return", "good"),
    ('He said "no" to me', "bad"),
    ("It's fine; nothing more", "good"),
    ("Two lines\nof text here", "bad"),
    ("Schön war es leider nicht", "bad"),
    ("Loved every minute of it", "good"),
]
LONG = "boys play in the park while it rains"
YEARS = ["2021", "2022", "2023"]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
COLUMNS = {key: [record[key] for record in RECORDS] for key in ("text", "label")}


def saved(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def workbook(**sheets):
    with xlsxwriter.Workbook("book.xlsx", {"strings_to_formulas": False}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
    return "book.xlsx"


def examples(data, **options):
    found = read_labelled(data, LabelOptions(**options))
    return [(text, found.answer(index)) for index, text in enumerate(found.texts)]


def skipped(data):
    return {each["row"]: each["reason"] for each in read_labelled(data, LabelOptions()).skipped}


words = st.sampled_from(["so", "a,", "b;", "c|d", '"', '"so"', "it's", "'", "\\", "é", "\n", "\t"])
texts = st.lists(words, min_size=3, max_size=7).map(lambda each: " ".join([*each, "end"]))
labels = st.sampled_from(["01", "NA", "None", "True", "question", "very bad"])


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.tuples(texts, labels), min_size=2, max_size=9),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sets(st.sampled_from(["title", "index", "gaps", "swapped", "upper"])),
)
def test_the_same_rows_saved_in_many_ways_read_alike(rows, separator, quoting, end, code, changes):
    grid = [["TEXT", "Label"] if "upper" in changes else ["text", "label"], *map(list, rows)]
    if "swapped" in changes:
        grid = [row[::-1] for row in grid]
    if "index" in changes:
        grid = [[str(number or ""), *row] for number, row in enumerate(grid)]
    if "gaps" in changes:
        grid = [each for row in grid for each in (["", *row, ""], [])]
    if "title" in changes:
        grid = [["Answers of March"], [], *grid]
    text = as_csv(grid, delimiter=separator, quoting=quoting, lineterminator=end)
    records = [{"text": text, "label": label} for text, label in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), "a.parquet")
    assert examples(records) == rows
    forms = [
        records,
        saved("a.csv", text.encode(code)),
        saved("a.csv.gz", gzip.compress(text.encode(code))),
        saved("a.json", json.dumps(records, indent=1)),
        saved("a.jsonl", end.join(map(json.dumps, records))),
        workbook(only=grid),
        "a.parquet",
    ]
    assert len({read_labelled(form, LabelOptions()).digest for form in forms}) == 1


@pytest.mark.parametrize("header", [["text", "label"], ["review", "mood"]])
@pytest.mark.parametrize(
    "title",
    [
        [["Title", "Film reviews"], []],
        [["Source:", "Survey"]],
        [["Feedback", " March 2024"]],
        [["Topic:", "Film reviews"], ["Date:", "2024-03-01"], []],
    ],
)
def test_a_title_of_several_cells_is_not_the_header(title, header):
    grid = [*title, header, *ROWS]
    assert examples(saved("a.csv", as_csv(grid))) == examples(workbook(only=grid)) == ROWS


@pytest.mark.parametrize("header", [["text", "Urteil"], ["Meinung", "label"], ["text"]])
@pytest.mark.parametrize(
    "title",
    [
        [["Subject", "Reviews"]],
        [["Feedback"]],
        [["Customer reviews"]],
        [["Topic", "Films"], ["Author", "Ann"]],
    ],
)
def test_a_title_may_hold_as_many_usual_names_as_the_header(title, header):
    rows = [[f"it was film {n}", "ab"[n % 2]][: len(header)] for n in range(6)]
    grid = [*title, header, *rows]
    for name in [saved("a.csv", as_csv(grid)), workbook(only=grid)]:
        table = read_table(name, DataOptions())
        assert (table.header[: len(header)], table.column(0)) == (header, [x[0] for x in rows])


@pytest.mark.parametrize(
    ("text", "header", "rows"),
    [
        ("March export\n\ntext\nI hated it\nIt was fine\n", ["text"], 2),
        ("Report:,Survey\n\nfoo,bar\n" + "so it went on,x\n" * 3, ["foo", "bar"], 3),
        ("Our survey,Q3\n\nfoo,bar\n" + "so it went on,x\n" * 60, ["foo", "bar"], 60),
        ("Feedback\nMeinung,Urteil\n" + "so it went on,x\n" * 3, ["Meinung", "Urteil"], 3),
        ("review\nQuestion\n" + "so it went on\n" * 5, ["review"], 6),
        ("review\nfine,thanks\nso it went on\nand on\nand on again\n", ["review"], 4),
        ("review\ngood,thanks\nslow,never again\nnice,bad battery\nok,i guess\n", ["review"], 4),
        ("text\nI paid 1,000 dollars\nIt was 2,500 a year\nOver 3,000 of them\n", ["text"], 3),
        ("text\n这家店很好,服务不错\n太慢了,不会再来\n还可以,价格合理\n", ["text"], 3),
        ("text\nI paid 1,000\nIt was 2,500\nOver 3,750\n", ["text"], 3),
        (",text\nT-1,Thanks\n" + "T-2,it fell over\n" * 5, ["", "text"], 6),
        (",text\nT-1,Question\n" + "T-2,it fell over\n" * 5, ["", "text"], 6),
        ("text,\nHello,Hallo\n" + "a dog,ein Hund\n" * 5, ["text", ""], 6),
        (",review,Art\nT-1,Why,question\n" + "T-2,it fell,bug\n" * 5, ["", "review", "Art"], 6),
        ("Where is it\nCall me back\nQuestion\n" + "it fell over\n" * 5, ["1"], 8),
        ("message,team\nThanks,ID\n" + "it fell over,bug\n" * 5, ["message", "team"], 6),
        ("message,team\nWrong size,label\n" + "it fell over,bug\n" * 5, ["message", "team"], 6),
        ("message,team\nWrong size,label\n" + f"{LONG},bug\n" * 50, ["message", "team"], 51),
        (
            "message,team\nWrong size,label\n" + "".join(f"it fell {n},bug\n" for n in range(5)),
            ["message", "team"],
            6,
        ),
        ("text,Bereich\nGreat app,Rating\n" + "it fell over,Bug\n" * 60, ["text", "Bereich"], 61),
        ("the box is awful;feedback\n" + "it fell over again;bug\n" * 5, ["1", "2"], 6),
        ("review,Urteil\nFeedback,question\n" + "it fell over,bug\n" * 5, ["review", "Urteil"], 6),
        ("Meinung\tUrteil\nQuestion\tID\n" + "it fell over\tbug\n" * 5, ["Meinung", "Urteil"], 6),
        (
            "Poll,Films\nSent,3 May\nBy,Ann\nreview,topic\n" + f"{LONG},bug\n" * 60,
            ["review", "topic"],
            60,
        ),
        (
            f"en,target\n2 {LONG},2 {LONG}\nFeedback,Hallo\n" + f"{LONG},{LONG}\n" * 9,
            ["en", "target"],
            11,
        ),
        (
            "works really well;praise\nnever again thank you;bill\nthe box is awful;bug\n",
            ["1", "2"],
            3,
        ),
        ("Our survey\n\ntext,label\nQuestion,topic\n", ["text", "label"], 1),
        ("a,b\n" * 19 + "text,label\n" + "it fell over,bug\n" * 5, ["text", "label"], 5),
        ("review,2021,2022,2023\n" + "it fell over again,1,2,3\n" * 9, ["review", *YEARS], 9),
        ("text,de\n\nanswer,Antwort\ndog,Hund\n", ["text", "de"], 3),
        ("text,my note\n\nquestion,a\n\ndog,b\n\ncat,c\n", ["text", "my note"], 6),
    ],
)
def test_only_a_title_is_passed_over(text, header, rows):
    table = read_table(saved("a.csv", text), DataOptions())
    assert (table.header, len(table.rows)) == (header, rows)


@pytest.mark.parametrize(
    "text",
    [
        "2024-01-02,Where is it,ship\n2024-01-03,Dark mode,feedback\n2024-01-04,A box,ship\n",
        "When,Your message:,Type\n2024-01-03,Dark mode,feedback\n2024-01-04,A box,ship\n",
        "Case,Description,Type,Done\n1,It fell,Bug,N\n2,How so,Question,Y\n3,No way,Bug,Y\n",
        "text,kind,via\nit fell over,bug,mail\nhow so,question,tweet\nno way,bug,mail\n",
        "Feedback 2024,Mood\n\nGreat,happy\nIt was bad,sad\nAll fine,happy\n",
        "Customer text,Type\n\nhow do I reset it,question\nit fell,bug\nit broke,bug\n",
        "Comment:,Type:\nGood,feedback\nit fell,bug\nit broke,bug\n",
    ],
)
def test_neither_data_nor_a_header_is_taken_for_a_title(text):
    table = read_table(saved("a.csv", text), DataOptions())
    assert len(table.rows) + table.has_header == text.count("\n")


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([["id", "sentence1", "score"], ["Nr", "Satz", "Wert"], ["", "review", "Art"]]),
    st.sampled_from([[], [["Source:", "Survey"]], [["Our survey of 2024"], []]]),
    st.integers(1, 25),
    st.sampled_from(["Feedback", "Thanks", "Why not?", "Wrong size"]),
    st.sampled_from(["7.25", "topic", "none"]),
)
def test_an_odd_row_further_down_is_no_header(header, title, place, text, value):
    rows = [[str(n), f"{LONG} {n}", str(n / 2)] for n in range(30)]
    rows[place][1:] = text, value
    table = read_table(saved("a.csv", as_csv([*title, header, *rows])), DataOptions())
    assert (table.header, len(table.rows)) == (header, 30)


@pytest.mark.parametrize("first", ["Thanks,topic\n", "Feedback,question\n"])
def test_a_header_that_could_be_data_is_reported(first):
    body = "it fell over again,bug\n" * 9
    assert "Row 1" in read_table(saved("a.csv", first + body), DataOptions()).notes[0]
    assert not read_table(saved("a.csv", "review,topic\n" + body), DataOptions()).notes


@pytest.mark.parametrize(
    "title", ["", "Our survey of March\n", "a,b\n" * 19, "say what you think of it\n"]
)
def test_a_cell_named_in_an_option_marks_the_header(title):
    name = saved("a.csv", title + "Say what you think of it,7\n" + "it fell over again,1\n" * 30)
    table = read_table(name, DataOptions(text=["Say what you think of it"]))
    assert (table.header[1], len(table.rows)) == ("7", 30)


def test_prose_under_a_line_of_usual_names_stays_prose():
    name = saved("a.txt", "Subject;Topic;Notes\nTo be, or not;\nthat is it.\nSo it goes.\n")
    assert task_named("generate").read(name, LabelOptions()).summary["unit"] == "file"


def test_a_text_file_with_a_header_is_a_table():
    name = saved("a.txt", "prompt\tcompletion\nHi\tthere\n".encode("utf-16"))
    assert task_named("generate").read(name, LabelOptions()).summary["unit"] == "prompt"
    assert read_inputs(saved("b.txt", "id\tReview\n1\tI hated it\n"), DataOptions()).texts == [
        "I hated it"
    ]


def test_a_backslash_that_escapes_nothing_is_kept():
    text = 'text,label\n"he said \\"hi\\", twice",a\nC:\\new\\table is broken,b\n'
    found = examples(saved("a.csv", text))
    assert found == [('he said "hi", twice', "a"), ("C:\\new\\table is broken", "b")]


def test_two_stray_quotes_do_not_swallow_numbered_rows():
    text = 'id,text\n1,"unclosed here\n2,fine thing\n3,a screen of 12"\n4,ok then\n'
    assert len(read_table(saved("a.csv", text), DataOptions()).rows) == 4


HEADED = [("text", "label"), *ROWS]
FORMS = {
    "cp1252.csv": as_csv(HEADED, delimiter=";").encode("cp1252"),
    "declared.csv": "sep=;\n" + as_csv(HEADED, delimiter=";"),
    "headerless.csv": as_csv(ROWS),
    "headerless.tsv": as_csv([(n, *row[::-1]) for n, row in enumerate(ROWS)], delimiter="\t"),
    "german.csv": "Umfrage\n\n" + as_csv([("Meinung", "Urteil"), *ROWS], delimiter=";"),
    "survey.csv": as_csv([("What did you think of us?", "How would you rate it?"), *ROWS]),
    "preamble.csv": "Exported,2024-03-01\nBy,Ann\n" + as_csv(HEADED),
    "numbered.csv": as_csv([("", 0, 1), *((n, *row) for n, row in enumerate(ROWS))]),
    "r.csv": as_csv([HEADED[0], *((n, *row) for n, row in enumerate(ROWS, 1))]),
    "escaped.csv": as_csv(HEADED, doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
    "apostrophes.csv": as_csv(HEADED, quotechar="'", quoting=csv.QUOTE_ALL),
    "commas.tsv": as_csv(HEADED),
    "unicode.txt": as_csv(HEADED, delimiter="\t").encode("utf-16"),
    "columns.json": json.dumps(COLUMNS),
    "wrapped.json": json.dumps({"version": 1, "rows": RECORDS}),
    "split.json": json.dumps({"columns": HEADED[0], "index": [*range(6)], "data": ROWS}),
    "by-column.json": json.dumps({key: dict(enumerate(each)) for key, each in COLUMNS.items()}),
    "by-row.json": json.dumps(dict(enumerate(RECORDS))),
    "values.json": json.dumps(ROWS),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "no-extension": json.dumps(RECORDS),
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_people_save_them(name):
    assert examples(saved(name, FORMS[name])) == ROWS


def test_tables_in_memory():
    import datasets
    import pandas
    import polars

    dataset = datasets.Dataset.from_dict(COLUMNS).class_encode_column("label")
    dataset.to_parquet("hub.parquet")
    frame = pandas.DataFrame(RECORDS)
    forms = [
        COLUMNS,
        iter(RECORDS),
        ROWS,
        frame,
        frame.set_index("text"),
        polars.DataFrame(COLUMNS),
    ]
    for form in [*forms, dataset, "hub.parquet"]:
        assert examples(form) == ROWS
    assert examples(dataset.select([1, 0])) == ROWS[1::-1]
    gappy = pandas.DataFrame({"text": ["a", "b", None], "label": [1, None, 2]})
    assert examples(gappy) == [("a", "1")] and list(skipped(gappy)) == [2, 3]
    with pytest.raises(DataError, match="several tables: train"):
        examples(datasets.DatasetDict(train=dataset))


def test_standard_input_and_pipes(monkeypatch):
    content = as_csv(HEADED).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(content))))
    assert examples("-") == ROWS
    if hasattr(os, "mkfifo"):
        os.mkfifo("pipe")
        threading.Thread(target=Path("pipe").write_bytes, args=[content], daemon=True).start()
        assert examples("pipe") == ROWS


def test_line_aligned_files():
    saved("texts.txt", "one, two\n\nthree\n\n")
    assert examples("texts.txt", target=saved("y", "a\n\nb")) == [("one, two", "a"), ("three", "b")]
    with pytest.raises(DataError, match=r"3 lines and y has 2 lines"):
        examples("texts.txt", target=saved("y", "a\nb\n"))
    with pytest.raises(DataError, match="--target"):
        examples("texts.txt")


def test_a_folder_for_each_class():
    for number, (text, label) in enumerate(ROWS):
        saved(f"all/train/{label}/{number}.txt", text)
    saved("all/train/README", "About.")
    saved("all/train/bad/logo.png", b"\x89PNG\r\n\x1a\n" + bytes(50))
    assert sorted(examples("all/train")) == sorted(ROWS) and len(skipped("all/train")) == 2
    with pytest.raises(DataError, match="splits, not classes"):
        examples("all")


def test_sheets():
    book = workbook(Notes=[["Read me"]], Empty=[], Data=[[], ["text", "label"], ["a", 1.0], ["b"]])
    with pytest.raises(DataError, match="--sheet with one of: Notes, Data"):
        examples(book)
    assert examples(book, sheet="data") == examples(book, sheet=3) == [("a", "1")]
    assert read_labelled(book, LabelOptions(sheet=3)).skipped[0]["row"] == 4


@pytest.mark.parametrize("second", ["plain", 'six feet 2"', '"Quoted" words', '"opens again'])
def test_tsv_without_quoting_keeps_every_row(second):
    rows = [("first", "0"), ('"It begins', "1"), ("between", "0"), (second, "1"), ("last", "1")]
    text = "".join(f"{text}\t{label}\n" for text, label in [("sentence", "label"), *rows])
    assert examples(saved("a.tsv", text)) == rows


@pytest.mark.parametrize("later", ["plain", '"quoted, well"', 'six feet 2"'])
def test_an_unclosed_quote_loses_no_row(later):
    name = saved("a.csv", f'text,label\nfirst,a\n"opened,b\nsecond,b\n{later},a\nlast,b\n')
    found = read_labelled(name, LabelOptions())
    assert len(found.texts) + len(found.skipped) == 5 and "second" in found.texts
    assert any("row 3" in note for note in found.notes)


def test_malformed_rows_are_numbered_as_the_user_sees_them():
    text = 'Title\ntext,label\n"a\nb",x\n\nc, d,x\ne\n,x\ntext,label\nf\0,y\n'
    faults = skipped(saved("a.csv", text))
    assert list(faults) == [5, 6, 7, 8] and "3 fields, not 2" in faults[5]
    text = '{"text": "a", "label": 1}\n\n{"text": "b\n7\n{"text": "\\ud83d", "label": 1}\n'
    faults = skipped(saved("a.jsonl", text))
    assert list(faults) == [3, 4, 5] and "not valid JSON" in faults[3] and "Unicode" in faults[5]


@pytest.mark.parametrize("header", ["text\n", "Reviews\n", ""])
def test_one_column_keeps_its_commas(header):
    lines = ["Well, it was fine", "No commas in this one", "Red, green, blue", "Yes, I like it"]
    name = saved("a.csv", header + "\n".join(lines))
    assert read_inputs(name, DataOptions()).texts == lines


def test_one_column_with_stray_quotes_keeps_its_lines():
    lines = ['"It begins', 'and ends"', 'He said "no"']
    assert read_inputs(saved("a.csv", "\n".join(["text", *lines])), DataOptions()).texts == lines
    inputs = read_inputs(saved("a.csv", "\n".join(["text", *lines[:2]])), DataOptions())
    assert inputs.texts == ["It begins\nand ends"] and "--format text" in inputs.notes[0]


def test_the_header_can_be_overruled():
    name = saved("a.csv", "text,label\nword,noun\n")
    assert len(examples(name, no_header=True, text=1, target=2)) == 2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "text,label\n", "empty"),
        ("a.csv", "," * 20_000 + "a\n", "16,384 columns"),
        ("a.csv", "text,label\n" + 'a","b\n' * 5000, "unclosed quotes"),
        ("a.json", "[" * 100_000, "nested over 100"),
        ("a.json", "[" * 200 + "]" * 200, "nested over 100"),
        ("a.json", '[{"text": "a"},\n]', "trailing comma.*line 1"),
        ("a.json", '{"text": ["a"], "label": []}', "do not make one table"),
        ("a.json", "3", "not a table"),
        ("a.jsonl", "nonsense\nmore", "No line"),
        ("a.parquet", "PAR1 cut", "as Parquet"),
        ("a.xlsx", "text,label", "as a workbook"),
        ("a.csv.gz", gzip.compress(b"text\n" * 99)[:-9], "Cannot read"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_refusals_name_their_cause(name, content, cause):
    with pytest.raises(DataError, match=cause):
        read_table(saved(name, content), DataOptions())


def test_limits(monkeypatch):
    limit = csv.field_size_limit()
    assert len(examples(saved("a.csv", f"text,label\n{'a ' * limit},x\n"))[0][0]) == 2 * limit
    with pytest.raises(DataError, match="a cell of over"):
        examples(saved("a.csv", f"text,label\n{'a' * (cells.MAX_CELL + 1)},x\n"), encoding="utf-8")
    assert csv.field_size_limit() == limit
    monkeypatch.setattr(files, "_SMALL", 1000)
    with pytest.raises(DataError, match="unpacks to over"):
        examples(saved("a.csv.gz", gzip.compress(b"a,b\n" * 100_000)))


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from([*"\",;\t\n\n\n\\'[]{}:|\0 1", "text", "label", '"a"', "1,5"])),
    st.sampled_from(["a.csv", "a.tsv", "a.json", "a.jsonl"]),
)
def test_any_text_is_read_or_refused(pieces, name):
    try:
        read_labelled(saved(name, "".join(pieces)), LabelOptions(encoding="utf-8")).report()
    except HeadwayError as error:
        assert str(error)


def test_inputs_have_a_text_for_every_row():
    assert read_inputs(saved("a.txt", "a, b\n\nc\n"), DataOptions()).texts == ["a, b", "", "c"]
    assert read_inputs("a.txt", DataOptions(unit="file")).texts == ["a, b\n\nc\n"]
    name = saved("a.csv", "TITLE,body,label\na,b,x\n\nc,d,e,y\n")
    inputs = read_inputs(name, DataOptions(), {"columns": {"text": ["title", "body"]}})
    assert inputs.texts == ["a\nb", "", "c\nd"] and list(inputs.faults) == [2]
    with pytest.raises(DataError, match="--text"):
        read_inputs(saved("a.csv", "id,label\n1,x\n"), DataOptions())


def test_parts_of_a_python_call():
    one = {"columns": {"text": ["title", "body"], "pair": None}}
    items = ["a", {"text": ""}, {"Body": "c", "title": "b"}]
    assert parts_of(items, one) == (["a", "", "b\nc"], None) and parts_of([], one) == ([], None)
    two = {"columns": {"text": ["query"], "pair": "text"}}
    items = [{"query": "a", "text": "b"}, {"text": "c", "pair": "d"}]
    assert parts_of(items, two) == (["a", "c"], ["b", "d"])
    for wrong, like in [(["a"], two), (items[1:], one), ([3], one), ([{"other": "a"}], one)]:
        with pytest.raises(DataError, match="Item 1"):
            parts_of(wrong, like)


def test_text_takes_a_column_of_a_table():
    name = saved("a.csv", as_csv([*HEADED, ("", "bad")]))
    source = task_named("generate").read(name, LabelOptions())
    assert source.digest == Text(COLUMNS["text"], DataOptions()).digest and source.unit == "line"
    assert "row 8" in source.notes[0]
    assert next(Text(name, DataOptions(format="text")).pieces()).text.startswith("text,label")


def test_reading_and_writing_need_no_torch():
    code = "import sys, headway.data.split, headway.data.output; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
