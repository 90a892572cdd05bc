"""Reading parallel text, summaries, prompts, chats, questions and entities."""

import csv
import json
from pathlib import Path

import datasets
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

import headway
from headway import DataError, OptionError
from headway.data.entities import chunks, read_to_tag
from headway.data.questions import read_asked
from headway.data.split import hold_out
from headway.options import DataOptions, LabelOptions
from headway.tasks import task_named

PAIRS = [
    ("A dog runs, and a cat sleeps.", "Ein Hund läuft, und eine Katze schläft."),
    ("The sun is shining today.", "Heute scheint die Sonne."),
    ("We are going home now.", "Wir gehen jetzt nach Hause."),
]
CONTEXT = "Ada wrote notes in 1843.\nBabbage built engines, and Ada signed the 👩 contract."


def read(task, data, **options):
    return task_named(task).read(data, LabelOptions.of(options))


def pairs_of(source):
    return [(each.text, *each.answers) for each in source.examples]


def table(name, rows, **dialect):
    with Path(name).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return name


def lines(name, rows):
    Path(name).write_text("".join(f"{row}\n" for row in rows), encoding="utf-8")
    return name


@pytest.mark.parametrize(
    ("header", "languages"),
    [
        (["source", "target"], [None, None]),
        (["EN", "DE"], ["en", "de"]),
        (["English", "German"], ["en", "de"]),
        (["text", "translation"], [None, None]),
        (None, [None, None]),
    ],
)
def test_parallel_tables(header, languages):
    source = read("translate", table("t.tsv", [header] * bool(header) + PAIRS, delimiter="\t"))
    assert pairs_of(source) == PAIRS and source.summary["languages"] == languages


SAVED = {
    "translate": (["source", "target"], PAIRS),
    "summarize": (["document", "summary"], [(f"{de}\n{en} {de}", en) for en, de in PAIRS]),
    "generate": (["prompt", "completion"], PAIRS),
    "answer": (["question", "context", "answer"], [(en, de, de[-6:-1]) for en, de in PAIRS]),
    "tag": (["text", "spans"], [(de, '[[0, 3, "X"]]') for _, de in PAIRS]),
}


@pytest.mark.parametrize("task", SAVED)
@pytest.mark.parametrize("way", ["xlsx", "utf-8-sig,", "cp1252;", "utf-16\t"])
def test_every_task_reads_a_spreadsheets_file_as_a_clean_one(task, way):
    header, rows = SAVED[task]
    gap = [None] * len(header)
    grid = [["Our data of March", *gap[1:]], gap, list(map(str.upper, header)), gap, *rows]
    frame, name = pandas.DataFrame(grid), "a.xlsx" if way == "xlsx" else "a.csv"
    if way == "xlsx":
        frame.to_excel(name, header=False, index=False)
    else:
        frame.to_csv(
            name, header=False, index=False, encoding=way[:-1], sep=way[-1], lineterminator="\r\n"
        )
    clean = read(task, table("clean.csv", [header, *rows])).examples
    assert read(task, name).examples == clean and len(clean) == len(rows)


def test_languages_choose_the_columns():
    rows = [{"id": n, "translation": {"de": de, "en": en}} for n, (en, de) in enumerate(PAIRS)]
    assert pairs_of(read("translate", rows, source_lang="English")) == PAIRS
    assert pairs_of(read("translate", rows, target_lang="en")) == [pair[::-1] for pair in PAIRS]
    rows = [{"en": en, "de": de, "fr": f"Il y a {en}"} for en, de in PAIRS]
    assert pairs_of(read("translate", rows, source_lang="en", target_lang="de")) == PAIRS
    with pytest.raises(DataError, match="Choose with --text"):
        read("translate", rows)


def test_parallel_files_must_be_of_one_length():
    english, german = zip(*PAIRS, strict=True)
    source = read(
        "translate", lines("a.en", [*english, "Alone."]), target=lines("a.de", [*german, " "])
    )
    assert pairs_of(source) == PAIRS and source.summary["languages"] == ["en", "de"]
    assert source.skipped == [{"row": 4, "reason": "the target is blank"}]
    with pytest.raises(DataError, match=r"a\.en has 4 lines and b\.de has 3 lines"):
        read("translate", "a.en", target=lines("b.de", german))
    with pytest.raises(DataError, match="--target"):
        read("translate", "a.en")


def test_summaries_may_be_several():
    document = "A long report on the state of the roads, with many words in it."
    rows = [{"Dialogue": document, "summary1": "One.", "topic": "roads", "Summary 2": "Two."}]
    assert pairs_of(read("summarize", rows)) == [(document, "One.", "Two.")]
    assert pairs_of(read("summarize", rows, target="summary 2")) == [(document, "Two.")]
    rows = [{"article": document, "highlights": "[sic] One", "other_summaries": ["Two", " "]}]
    pandas.DataFrame(rows).to_csv("t.csv")
    for data in rows, "t.csv":
        assert pairs_of(read("summarize", data)) == [(document, "[sic] One", "Two")]
    assert pairs_of(read("summarize", [{"a": "In short.", "b": document}])) == [
        (document, "In short.")
    ]


def test_generate_tells_prompts_and_chats_from_plain_text():
    assert pairs_of(read("generate", [{"Prompt": "2+2=", "Completion": " [4]"}])) == [
        ("2+2=", " [4]")
    ]
    rows = [{"instruction": "Add.", "input": "2 2", "output": "4"}]
    assert pairs_of(read("generate", rows)) == [("Add.\n2 2", "4")]
    assert read("generate", rows, text="output").summary["unit"] == "line"
    assert read("generate", [rows[0] | {"text": "All of it."}]).summary["unit"] == "line"

    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    for row in (
        {"messages": chat},
        {"conversations": shared},
        {"prompt": chat[:1], "completion": chat[1:]},
    ):
        assert pairs_of(read("generate", [row])) == [(chat,)]
    rows = [{"messages": x} for x in (chat, chat[:1], [{"role": "user"}], "Hi")]
    report = headway.check("generate", lines("t.jsonl", map(json.dumps, rows)))
    assert report["examples"] == 1 and [each["row"] for each in report["skipped"]] == [2, 3, 4]


def test_questions_in_every_form():
    at = CONTEXT.rindex("Ada")
    asked = {"question": "Who signed the contract?", "context": CONTEXT}
    questions = [
        {"question": asked["question"], "answers": [{"text": "Ada", "answer_start": at}]},
        {"question": "Who paid?", "answers": [], "is_impossible": True},
    ]
    squad = {"version": "2", "data": [{"paragraphs": [{"context": CONTEXT, "qas": questions}]}]}
    source = read("answer", lines("t.json", [json.dumps(squad)]))
    assert [each.answers for each in source.examples] == [[["Ada", at]], []]
    hub = datasets.Dataset.from_list([asked | {"answers": {"text": ["Ada"], "answer_start": [at]}}])
    with_returns = [asked["question"], CONTEXT.replace("\n", "\r\n"), "Ada", at + 1]
    for data in (
        hub,
        [asked | {"answer": "ada "}],
        [asked | {"answer": " Ada", "start": at - 1}],
        table("t.csv", [["Question", "Context", "Answer", "answer_start"], with_returns]),
        [{"b": CONTEXT, "a1": asked["question"], "c": "Ada"}],
    ):
        assert read("answer", data).examples == [(asked["question"], [["Ada", at]], CONTEXT)]


def test_answers_that_are_not_where_they_should_be_are_reported():
    cells = [("Ada", 0), ("Ada", 1), ("Grace", None), ("Ada", "x")]
    rows = [{"question": "Who?", "context": CONTEXT, "answer": x, "start": n} for x, n in cells]
    reasons = [each["reason"] for each in headway.check("answer", rows)["skipped"]]
    assert reasons == [
        "at offset 1 the context has 'da ', not 'Ada'",
        "the answer 'Grace' is not in the context",
        "the answer's start, 'x', is not a whole number",
    ]


def test_no_context_straddles_the_split():
    rows = [
        {"question": f"Is it {n}?", "context": f"It is {n % 20}.", "answer": "is"}
        for n in range(200)
    ]
    held = hold_out(read("answer", rows), 0.25, 0).reshape(10, 20)
    assert held.sum() == 50 and (held == held[0]).all()


WORDS = ["Ada", "King", "saw", "#", "Paris", "."]
TAGS = ["B-PER", "I-PER", "O", "O", "B-LOC", "O"]
TEXT, SPANS = " ".join(WORDS), [[0, 8, "PER"], [15, 20, "LOC"]]


@pytest.mark.parametrize(
    ("name", "form", "before"),
    [
        ("t.conll", "{word}\t{tag}", []),
        ("t.txt", "{word} NN I-NP {tag}", ["-DOCSTART- -X- -X- O", ""]),
        ("t.tsv", "{n}\t{word}\t{tag}\tO", ["#\tsource\t[2009]"]),
        ("t.tsv", "{word}\t{tag}", ["Token\tTag"]),
        ("t.csv", "{word},{tag}", ["Word,Tag"]),
        ("t.bio", "{word}  {tag}", ["# text = Ada King"]),
    ],
)
def test_a_word_on_each_line(name, form, before):
    pairs = enumerate(zip(WORDS, TAGS, strict=True), 1)
    sentence = [form.format(n=n, word=word, tag=tag) for n, (word, tag) in pairs]
    source = read("tag", lines(name, [*before, *sentence, "\t" * ("csv" not in name), *sentence]))
    assert source.examples == [(TEXT, SPANS, "")] * 2 and not source.skipped
    assert source.summary["labels"] == {"LOC": 2, "PER": 2}


def test_entities_in_tables():
    objects = [{"start": a, "end": b, "label": label} for a, b, label in SPANS]
    names = datasets.Sequence(datasets.ClassLabel(names=sorted(set(TAGS))))
    features = datasets.Features(
        {"tokens": datasets.Sequence(datasets.Value("string")), "ner_tags": names}
    )
    by_word = [["Sentence: 1" * (not n), word, "NN", TAGS[n]] for n, word in enumerate(WORDS)]
    for data in (
        [{"text": TEXT, "entities": objects}],
        [{"text": TEXT, "label": [[0, 9, "PER"], SPANS[1]]}],
        [{"text": TEXT, "labels": " ".join(TAGS)}],
        [{"text": "Ada King saw #Paris.", "tokens": WORDS, "tags": TAGS}],
        table("t.csv", [["Text", "Spans"], [TEXT, json.dumps(objects)]]),
        table("k.csv", [["Sentence #", "Word", "POS", "Tag"], *by_word]),
        datasets.Dataset.from_dict({"tokens": [WORDS], "ner_tags": [TAGS]}, features),
    ):
        assert read("tag", data).examples == [(TEXT, SPANS, "")]


def test_faulty_entities_are_reported_and_spellings_merge():
    cells = [
        SPANS,
        [[0, 3, "per "]],
        [[0, 8, "PER"], [4, 8, "LOC"]],
        [[0, 99, "PER"]],
        ["O"],
        "?",
        [],
    ]
    report = headway.check("tag", [{"text": TEXT, "entities": cell} for cell in cells])
    assert report["labels"] == {"LOC": 1, "PER": 2} and report["examples"] == 3
    assert [each["row"] for each in report["skipped"]] == [3, 4, 5, 6]
    report = headway.check(
        "tag", lines("t.conll", ["a\tO", "", "b\tO", "c", "d\tB-X", "", "e\tB-X"])
    )
    assert report["skipped"] == [{"row": 3, "reason": "line 4 is not a word and its tag"}]
    with pytest.raises(DataError, match="is not CoNLL"):
        headway.check("tag", lines("t.txt", ["Just some text."]))


@given(st.lists(st.sampled_from(["O", "B-X", "I-X", "E-X", "S-X", "B-Y", "I-Y"]), max_size=12))
def test_chunks_are_those_of_seqeval(tags):
    assert [(label, a, b - 1) for a, b, label in chunks(tags)] == get_entities(tags)


def test_an_option_of_another_task_is_refused():
    with pytest.raises(OptionError, match="--context-column has no use in translate"):
        headway.check("translate", [{"a": "b"}], context_column="a")


def test_columns_that_only_look_like_the_right_ones_are_passed_over():
    rows = [
        {"source": "wiki", "text": f"{a} {n}", "translation": f"{b} {n}"}
        for a, b in PAIRS
        for n in range(9)
    ]
    assert read("translate", rows).columns["text"] == ["text"]
    rows = [
        {"source": "wiki", "en-US": a, "de-DE": b, "Remarks": "Checked by " + a} for a, b in PAIRS
    ]
    assert pairs_of(read("translate", rows)) == PAIRS
    assert pairs_of(read("translate", rows, source_lang="de")) == [pair[::-1] for pair in PAIRS]
    with pytest.raises(DataError, match="is not in fr"):
        read("translate", rows, target_lang="fr")
    for other in "Reference", "model_summary":
        rows = [{other: "Not this.", "Text": "A long text.", "Summary": "Short."}]
        assert pairs_of(read("summarize", rows)) == [("A long text.", "Short.")]


def test_generate_keeps_every_part_of_a_prompt_and_the_column_that_a_model_learned():
    rows = [{"system": "Be brief.", "question": "Who?", "context": "Ada.", "answer": "Ada"}]
    assert pairs_of(read("generate", rows)) == [("Be brief.\nWho?\nAda.", "Ada")]
    like = read("generate", rows, text="question").summary
    assert task_named("generate").read(rows, LabelOptions(), like).summary == like


def test_lists_as_pandas_writes_them_after_parquet():
    rows = {"tokens": [WORDS, ["it's", 'a "b"']], "ner_tags": [TAGS, ["O", "B-X"]]}
    asked = {"question": ["Who?"], "context": ["Ann met Ann."]}
    asked["answers"] = [{"text": ["Ann", "met"], "answer_start": [8, 4]}]
    for task, columns in ("tag", rows), ("answer", asked):
        pandas.DataFrame(columns).to_parquet("t.parquet")
        pandas.read_parquet("t.parquet").to_csv("t.csv")
        assert read(task, "t.csv").examples == read(task, columns).examples
    assert read("answer", "t.csv").examples[0].answers == [["Ann", 8], ["met", 4]]


@pytest.mark.parametrize("heading", ["sentence_id", "id"])
def test_a_column_may_number_the_sentences(heading):
    rows = [
        [f"s{n}", f"d{n // 2}", *pair] for n in range(4) for pair in zip(WORDS, TAGS, strict=True)
    ]
    name = "t.tsv" if heading != "id" else "t.csv"
    table(
        name,
        [["Words"], [heading, "doc", "word", "tag"], *rows[:3], [], *rows[3:], []],
        delimiter="," if heading == "id" else "\t",
    )
    assert read("tag", name, group=heading).examples == [(TEXT, SPANS, "")] * 4
    assert read("tag", name, group="doc").groups == ["d0", "d0", "d1", "d1"]


def test_the_columns_of_conll_can_be_chosen():
    name = lines("t.conll", ["1 John NNP B-NP B-PER", "2 runs VBZ B-VP O"])
    assert read("tag", name).examples == [("John runs", [[0, 4, "PER"]], "")]
    assert read("tag", name, text=3, target=4).examples[0][:2] == (
        "NNP VBZ",
        [[0, 3, "NP"], [4, 7, "VP"]],
    )


def test_offsets_hold_in_cells_with_windows_line_ends():
    text = "Hi,\r\nall\r\nAnna Lee went home"
    for start in 10, 8:
        name = table(
            "t.csv", [["text", "entities"], [text, json.dumps([[start, start + 8, "PER"]])]]
        )
        assert read("tag", name).examples[0].answers == [[8, 16, "PER"]]
    table(name, [["question", "context"], ["a\nb", text], [], ["c", text]])
    assert read_asked(name, DataOptions(), {}, None).pairs == [text, "", text]


def test_inputs_to_answer_and_to_tag():
    asked = read_asked([{"text": "Who?", "pair": "Ann."}], DataOptions(), {}, None)
    assert (asked.texts, asked.pairs) == (["Who?"], ["Ann."])
    with pytest.raises(DataError, match="needs a context"):
        read_asked(
            lines("q.txt", ["In 1990,who signed?", "In 1991,who paid?"]), DataOptions(), {}, None
        )
    like = {"columns": {"text": ["tokens"]}}
    assert read_to_tag([{"tokens": WORDS}], DataOptions(), like).texts == [TEXT]
    assert read_to_tag([{"tokens": WORDS, "text": "Raw."}], DataOptions(), like).texts == ["Raw."]


def test_a_title_does_not_swap_the_source_and_the_target():
    rows = [["Source:", "Survey 2024"], [], ["target", "source"], *(x[::-1] for x in PAIRS)]
    assert pairs_of(read("translate", table("a.csv", rows))) == PAIRS


@pytest.mark.parametrize(
    ("name", "text", "way_out"),
    [
        ("a.csv", "sentence_id,word\n1,New\n1,York\n", {"text": "word"}),
        ("a.conll", "New\tB-LOC\nYork\tI-LOC\n", {"format": "text"}),
    ],
)
def test_words_are_not_tagged_apart_from_their_sentence(name, text, way_out):
    Path(name).write_text(text)
    with pytest.raises(DataError, match="a row for each word"):
        read_to_tag(name, DataOptions(), {})
    assert len(read_to_tag(name, DataOptions(**way_out), {}).texts) == 2


def test_lines_that_end_like_tags_are_still_tagged():
    name = lines("a.txt", ["Send Ann an e-mail", "Bob made a U-turn"])
    assert len(read_to_tag(name, DataOptions(), {}).texts) == 2


def test_a_chat_and_its_longer_self_stay_on_one_side_of_the_split():
    roles = ["user", "assistant"] * 2
    chats = [[{"role": x, "content": f"{x} {n}"} for x in roles] for n in range(50)]
    greeting = [{"role": role, "content": "Hi"} for role in roles[:2]]
    rows = [{"messages": greeting + chat[:end]} for chat in chats for end in (2, 4)]
    source = read("generate", rows)
    held = hold_out(source, 0.2, 0)
    assert held.any() and (held[::2] == held[1::2]).all()
