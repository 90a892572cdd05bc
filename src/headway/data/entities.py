"""Texts with labelled spans, given as offsets or as a tag for each word."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

from headway.data.cells import Table, cell_text, is_unicode, shown, without_returns
from headway.data.columns import Columns, Finder, name_key, only, remembered
from headway.data.dataset import Dataset, Example, group_column, read_with_target
from headway.data.files import Source, TextFile, is_folder
from headway.data.header import TITLE_ROWS
from headway.data.inputs import Inputs, inputs_of, single
from headway.data.labels import label_key
from headway.data.table import encoding_notes, format_of, is_table, read_table
from headway.errors import DataError
from headway.options import Data, DataOptions, LabelOptions

_TEXTS = "text", "tokens", "words", "word", "token", "sentence", "content"
_TARGETS = "entities", "spans", "ner tags", "ner", "tags", "tag", "labels", "label", "annotations"
_SENTENCES = "sentence id", "sentence", "sent id", "sentence idx", "sentence number", "sentence no"
_TAG = re.compile(r"([BIESLU])[-_](.+)", re.IGNORECASE)
_LONGEST_SENTENCE = 100  # words
_OUTSIDE = "O", "o"


def chunks(tags: Sequence[str]) -> Iterator[tuple[int, int, str]]:
    """Each entity's first word, the word after it, and its label. For IO, BIO, BIOES and BILOU."""
    first, label = 0, None
    for place, tag in enumerate([*tags, "O"]):
        mark, kind = split_tag(tag)
        if label is not None and (kind != label or mark in "BSU"):
            yield first, place, label
            label = None
        if label is None and kind is not None:
            first, label = place, kind
        if label is not None and mark in "ELSU":
            yield first, place + 1, label
            label = None


def split_tag(tag: str) -> tuple[str, str | None]:
    if tag in _OUTSIDE:
        return "O", None
    return (found[1].upper(), found[2]) if (found := _TAG.fullmatch(tag)) else ("I", tag)


def read_entities(data: Data, options: LabelOptions, like: dict[str, Any]) -> Dataset:
    """Each answer is a start, an end and a label."""
    table, target = _read(data, options, like)
    if table.is_plain and table.header == ["tokens", "tags"]:  # CoNLL's columns are already chosen
        options = replace(options, text=["tokens"])
    finder = Finder(table, like, target, group := group_column(table, options))
    text = finder.given(options.text or [], "--text") or finder.remembered("text")
    targets = [target] if target is not None else finder.remembered("target")
    targets = targets or finder.named(*_TARGETS)
    by_word = bool(targets) and _holds_single_tags(table.column(targets[0])[:1000])
    listed = bool(targets) and any(map(_are_tags, table.structures(targets[0])[:100]))
    text = text or finder.named(*_TEXTS[by_word or listed :], "text")
    text = text or finder.take([only(table, list(finder.filled())[:1], "the text", "--text")])
    targets = targets or [only(table, list(finder.filled()), "the entities", "--target")]
    columns = Columns(text, None, targets[0])
    names = columns.names(table)
    if by_word or _holds_single_tags(table.column(targets[0])[:1000]):
        table = _by_sentence(table, text[0], targets[0], group)
        columns, group = Columns([0], None, 1), None if group is None else 2
    texts, _, faults = columns.read(table)
    words, cells = table.structures(columns.text[0]), table.structures(columns.target or 0)

    def example_at(place: int) -> Example:
        cell, tokens = cells[place] or [], words[place]
        cell = cell.get("entities", cell) if isinstance(cell, dict) else cell
        if isinstance(cell, str) and all(map(_is_tag, cell.split())):
            cell = cell.split()
        if not isinstance(cell, list):
            raise DataError("its entities are not a list of spans or of tags")
        if not texts[place].strip() or tokens == []:
            raise DataError("the text is blank")
        if _are_tags(cell) or (isinstance(tokens, list) and listed):
            return _of_words(tokens if isinstance(tokens, list) else texts[place].split(), cell)
        return Example(texts[place], _checked(_spans(cell, texts[place])))

    found = Dataset.of(table, example_at, faults, names, group)
    found.facts["labels"] = _merge_spellings(found.examples)
    return found


def read_to_tag(data: Data, options: DataOptions, like: dict[str, Any]) -> Inputs:
    """Raw text where there is some. A list of words is joined by spaces, as in training."""
    table = read_table(data, options, remembered(like), exact=True)
    raw = like if (like.get("columns") or {}).get("text") != ["tokens"] else {}
    inputs = inputs_of(table, options, single(raw), ["text", "tokens", "words"])
    if not (options.text or options.format == "text") and _has_a_word_a_row(inputs):
        raise DataError(
            f"{table.name} has a row for each word, and a word cannot be tagged without its "
            "sentence. Join them, or if they have tags use `headway eval tag` with --output. "
            f"To tag each row alone, pass {'--format text' if table.is_plain else '--text'}."
        )
    for index in Finder(table, None).named(*inputs.columns["text"][:1]):
        if name_key(table.header[index]) in ("tokens", "words"):
            for row, cell in enumerate(table.structures(index)):
                if isinstance(cell, list):
                    inputs.texts[row] = " ".join(map(cell_text, cell))
    return inputs


def _has_a_word_a_row(inputs: Inputs) -> bool:
    """As in CoNLL, or a table that numbers its sentences or tags its words."""
    table, rows = inputs.table, [text.split() for text in inputs.texts[:1000]]
    if table.is_plain:
        lasts = [row[-1] if row[1:] else "?" for row in rows if row]
        is_sure = any(x == "O" or x.startswith("B-") for x in lasts)  # e-mail could be a tag
        return len(lasts) > 1 and is_sure and _holds_single_tags(lasts)
    keys = set(map(name_key, table.header))
    is_word = name_key(inputs.columns["text"][0]) in ("word", "token")
    return is_word and not keys.isdisjoint([*_SENTENCES, *_TARGETS])


def _read(data: Data, options: LabelOptions, like: dict[str, Any]) -> tuple[Table, int | None]:
    chosen: list[Any] = [*options.text, options.target] if options.text else [None, options.target]
    by_place = len(chosen) == 2 and all(x is None or str(x).isdecimal() for x in chosen)
    if isinstance(data, str | os.PathLike) and not is_folder(data) and by_place:
        tabs = (options.format or format_of(data)) == "tsv"
        if tabs or not is_table(data, DataOptions(format=options.format)):
            file = TextFile(source := Source(data), options.encoding)
            lines = file.lines()
            # Where a column numbers the sentences, blank lines mean nothing.
            headed = any(_is_heading(line.split("\t")) for line in lines[:TITLE_ROWS])
            word, tag = (None if x is None else int(x) - 1 for x in chosen)
            if not headed and (table := _read_conll(file, lines, word, tag)):
                return table, 1
            if not (tabs or headed) or source.is_pipe:
                raise DataError(
                    f"{file.name} is not CoNLL, which has a word and its tag (such as B-PER or O) "
                    "on each line. For a table, pass its --format, and --text by name."
                )
    return read_with_target(data, options, like, [*_TEXTS, *_TARGETS])[:2]


def _is_heading(cells: list[str]) -> bool:
    keys = set(map(name_key, cells))
    return bool(keys.intersection(_SENTENCES) and keys.intersection(_TARGETS))


def _read_conll(
    file: TextFile, lines: list[str], word: int | None, tag: int | None
) -> Table | None:
    """A row for each sentence, numbered by its first line."""
    tabs = 2 * sum("\t" in line for line in lines) > sum(bool(line.strip()) for line in lines)
    rows = [[x.strip() for x in line.strip().split("\t" if tabs else None)] for line in lines]
    sample = [row for row in rows[:5000] if len(row) > 1]
    width = Counter(map(len, sample)).most_common(1)[0][0] if sample else 0
    sample = [row for row in sample if len(row) == width]
    tagged = [i for i in range(1, width) if _holds_single_tags([row[i] for row in sample])]
    if not tagged or max(word or 0, tag or 0) >= width or -1 in (word, tag):
        return None
    numbered = width > 2 and sum(row[0].isdecimal() for row in sample) > 0.9 * len(sample)
    word, notes = int(numbered) if word is None else word, encoding_notes([file])
    if tag is None:  # CoNLL-2003 has phrases before its entities, and GermEval nested ones after
        tag = next((i for i in tagged if not {"B-NP", "I-NP"} & {x[i] for x in sample}), tagged[-1])
        if tagged[1:]:
            notes.append(f"The tags are read from column {tag + 1}. For another, pass --target N.")
    table = Table(file.name, ["tokens", "tags"], [], numbers := list[int](), notes=notes)
    table.is_plain = True
    in_sentence = False
    for number, row in enumerate(rows, 1):
        if not any(row) or row[0] == "-DOCSTART-":
            in_sentence = False
            continue
        whole = len(row) > max(word, tag) and (len(row) == width or _is_tag(row[tag]))
        aside = row[0].startswith("#") or (whole and name_key(row[tag]) in _TARGETS)
        if aside and not in_sentence and not (whole and _is_tag(row[tag])):
            continue  # a comment, or a header
        if not in_sentence:
            table.rows.append(([], []))
            numbers.append(number)
            in_sentence = True
        if not whole:
            table.faults.setdefault(len(numbers) - 1, f"line {number} is not a word and its tag")
        table.rows[-1][0].append(row[word] if whole else row[0])
        table.rows[-1][1].append(row[tag] if whole else "O")
    return table


def _is_tag(cell: str) -> bool:
    return cell in _OUTSIDE or bool(_TAG.fullmatch(cell))


def _are_tags(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(x, str | int) for x in cell)


def _holds_single_tags(cells: list[str]) -> bool:
    filled = [cell for cell in map(str.strip, cells) if cell]
    return 2 * sum(_is_tag(cell) and " " not in cell for cell in filled) > len(filled)


def _by_sentence(table: Table, word: int, tag: int, group: int | None) -> Table:
    """From a row for each word. A sentence ends at an empty row, or where its number changes."""
    found = Table(
        table.name, ["tokens", "tags", "group"], [], numbers := list[int](), notes=table.notes
    )
    blank, finder = [""] * len(table.rows), Finder(table, None, word, tag)
    sentence = finder.named(*_SENTENCES) or [
        i for i in finder.named("id") if _in_runs(table.column(i))
    ]
    keys = table.column(sentence[0]) if sentence else blank
    groups = blank if group is None else table.column(group)
    current = None
    for place, (key, *cells) in enumerate(
        zip(keys, table.column(word), table.column(tag), strict=True)
    ):
        if not any(map(str.strip, cells)):
            current = current if sentence else None
            continue
        if current is None or key not in ("", current):
            found.rows.append(([], [], groups[place]))
            numbers.append(table.numbers[place])
            current = key
        if place in table.faults or not all(map(str.strip, cells)):
            found.faults[len(numbers) - 1] = f"row {table.numbers[place]} is not a word and its tag"
        for column, cell in zip(found.rows[-1][:2], cells, strict=True):
            column.append(cell.strip())
    if len(found.rows) == 1 and len(table.rows) > _LONGEST_SENTENCE:
        found.notes.append("No empty row or sentence column parts the words, so they are one text.")
    return found


def _in_runs(cells: list[str]) -> bool:
    return 2 * sum(a == b for a, b in pairwise(cells)) > len(cells)


def _of_words(tokens: list[Any], tags: list[Any]) -> Example:
    words, tags = list(map(cell_text, tokens)), [cell_text(tag).strip() for tag in tags]
    if len(words) != len(tags):
        raise DataError(f"it has {len(words)} words and {len(tags)} tags")
    if any(tag.isdecimal() or not tag for tag in tags):
        raise DataError("its tags are numbers or blank; replace them by names, such as B-PER")
    starts = [0, *accumulate(len(word) + 1 for word in words)]
    spans = [[starts[first], starts[after] - 1, label] for first, after, label in chunks(tags)]
    return Example(" ".join(words), _checked(spans))


def _spans(items: list[Any], text: str) -> list[list[Any]]:
    """As given or, if only then they fall on whole words, as counted with Windows' line ends."""

    def whole(spans: list[list[Any]]) -> int:
        edges = (text[max(0, at - 1) : at + 1] for span in spans for at in span[:2])
        return -sum(len(edge) == 2 and edge.isalnum() for edge in edges)

    readings, faults = [], []
    for returns in [False, True][: 1 + ("\n" in text and "\r" not in text)]:
        try:
            readings.append([_span(item, text, returns) for item in items])
        except DataError as error:
            faults.append(error)
    if not readings:
        raise faults[0]
    return max(readings, key=whole)


def _span(item: Any, text: str, returns: bool) -> list[Any]:
    quoted = None
    if isinstance(item, dict):
        fields = {key.lower().removesuffix("_offset"): value for key, value in item.items()}
        names = "label", "labels", "type", "entity", "entity_group", "tag"
        label, quoted = next(filter(None, map(fields.get, names)), None), fields.get("text")
        item = [
            fields.get("start"),
            fields.get("end"),
            label[0] if isinstance(label, list) else label,
        ]
    if not isinstance(item, list) or len(item) != 3 or not cell_text(item[2]).strip():
        raise DataError("a span needs a start, an end and a label")
    if not all(re.fullmatch("[0-9]{1,9}", cell_text(place)) for place in item[:2]):
        raise DataError("a span's start and end must be whole numbers")
    start, end = (int(cell_text(place)) for place in item[:2])
    if returns:
        start, end = without_returns(text, start), without_returns(text, end)
    if not (there := text[start:end]).strip() or end > len(text):
        raise DataError(f"the span from {start} to {end} is empty or lies outside the text")
    if isinstance(quoted, str) and quoted.strip() != there.strip():
        raise DataError(f"from {start} to {end} the text has {shown(there)}, not {shown(quoted)}")
    start += len(there) - len(there.lstrip())
    return [start, start + len(there.strip()), cell_text(item[2]).strip()]


def _checked(spans: list[list[Any]]) -> list[list[Any]]:
    spans = [list(span) for span in sorted(set(map(tuple, spans)))]
    for (start, end, _), (following, *_) in pairwise(spans):
        if following < end:
            raise DataError(f"the spans that start at {start} and {following} overlap")
    if not all(is_unicode(label) for *_, label in spans):
        raise DataError("a label is not valid Unicode")
    return spans


def _merge_spellings(examples: list[Example]) -> dict[str, int]:
    """Give each label its commonest spelling, in place. Returns their counts."""
    spans = [span for example in examples for span in example.answers]
    spellings = Counter(label for *_, label in spans)
    usual = {
        label_key(x): x for x in sorted(sorted(spellings, reverse=True), key=spellings.__getitem__)
    }
    names = {label: usual[label_key(label)] for label in spellings}
    for span in spans:
        span[2] = names[span[2]]
    return dict(sorted(Counter(label for *_, label in spans).items()))
