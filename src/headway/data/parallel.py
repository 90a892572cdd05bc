"""Texts with the texts that a model should write for them."""

import os
import re
from dataclasses import replace
from typing import Any

from headway.data.cells import MAX_CELL, Table, cell_text, is_unicode, shown
from headway.data.columns import Columns, Finder, language_named, matches, name_key, only
from headway.data.dataset import Dataset, Example, group_column, read_with_target
from headway.data.inputs import blank_faults
from headway.errors import DataError
from headway.options import Data, LabelOptions, as_path
from headway.text.chat import as_messages
from headway.text.language import ENGLISH_NAMES, language_code

SOURCES = "source", "src", "source text", "original", "input", "input text", "text", "sentence"
_TRANSLATIONS = "target", "tgt", "trg", "target text", "translation", "translated", "output"
_ON_CARDS = "front", "back", "word", "term", "phrase", "definition", "meaning"
_LANGUAGES = "en", *ENGLISH_NAMES  # codes are words too: is, it, no
KNOWN_TO_TRANSLATE = *SOURCES, *_TRANSLATIONS, *_ON_CARDS, *_LANGUAGES
DOCUMENTS = "document", "article", "dialogue", "dialog", "text", "body", "content", *SOURCES
_SUMMARIES = (
    "summary",
    "summaries",
    "highlights",
    "abstract",
    "tldr",
    "target",
    "output",
    "reference",
    "references",
)
_PROMPTS = {
    "prompt": ("completion", "response", "output", "answer"),
    "instruction": ("output", "response"),
    "input": ("output",),
    "question": ("answer",),
}
CHATS = "messages", "conversations", "conversation"
KNOWN_TO_GENERATE = *CHATS, *_PROMPTS, "output"


def read_translations(data: Data, options: LabelOptions, like: dict[str, Any]) -> Dataset:
    table, target, aligned = read_with_target(data, options, like, KNOWN_TO_TRANSLATE)
    table, group = with_languages_apart(table), group_column(table, options)
    finder = Finder(table, like, target, group)
    text = finder.given(options.text or [], "--text") or in_language(finder, options.source_lang)
    targets = [target] if target is not None else in_language(finder, options.target_lang)
    known = like.get("languages") or (None, None)
    text = text or finder.remembered("text") or in_language(finder, known[0])
    targets = targets or finder.remembered("target") or in_language(finder, known[1])
    filled = finder.filled()
    named = [index for index in filled if language_named(table.header[index])]
    if named and len(named) == (not text) + (not targets):
        text, targets = text or finder.take(named[:1]), targets or finder.take(named[-1:])
    # A column called "source" may only say where each row is from.
    sources = [x for x in SOURCES if filled.keys() & matches(table, x)] or SOURCES
    text, targets = text or finder.named(*sources), targets or finder.named(*_TRANSLATIONS)
    regular = len(table.faults) < len(table.rows) / 20  # else it is plain text with commas in it
    if not text and not targets and regular and len(both := list(finder.filled())) == 2:
        text, targets = finder.take(both[:1]), finder.take(both[1:])
        first, second = (shown(table.name_of(index)) for index in both)
        table.notes.append(f"Column {first} goes to {second}. For the other way, pass --text.")
    text = text or finder.take([only(table, list(finder.filled()), "the source", "--text")])
    targets = targets or [only(table, list(finder.filled()), "the translation", "--target")]
    found = _paired(table, text, targets, aligned, group)

    def language(given: str | None, column: int, file: Any) -> str | None:
        heading = language_named(table.header[column])
        if given and heading not in (None, language_code(given)):
            raise DataError(
                f"Column {shown(table.header[column])} is not in {given}. Check the languages."
            )
        endings = filter(None, map(language_named, _endings(file)))
        return language_code(given) if given else heading or next(endings, None)

    found.facts["languages"] = [
        language(options.source_lang, text[0], aligned and data),
        language(options.target_lang, targets[0], aligned and options.target),
    ]
    return found


def in_language(finder: Finder, language: str | None) -> list[int]:
    """The column that is named for it."""
    header = finder.table.header
    return finder.named(
        *(x for x in header if language and language_named(x) == language_code(language))
    )


def _endings(file: Any) -> list[str]:
    """Of a name such as train.de or train.de.txt, the last first."""
    is_path = isinstance(file, str | os.PathLike)
    return [ending[1:] for ending in as_path(file).suffixes[::-1]] if is_path else []


def with_languages_apart(table: Table) -> Table:
    """The hub's data sets keep a dict by language in one column. This adds a column for each."""
    for index in Finder(table, None).named("translation"):
        cells = [cell if isinstance(cell, dict) else {} for cell in table.structures(index)]
        first = table.first and with_languages_apart(table.first)
        keys = list(dict.fromkeys(key for cell in cells[:100] for key in cell))
        if keys := first.header[len(table.header) :] if first else keys:
            rows = [
                (*row, *map(cell.get, keys)) for row, cell in zip(table.rows, cells, strict=True)
            ]
            header = [*table.header[:index], "id", *table.header[index + 1 :], *keys]
            return replace(table, header=header, rows=list(rows), first=first)
    return table


def read_summaries(data: Data, options: LabelOptions, like: dict[str, Any]) -> Dataset:
    table, target, aligned = read_with_target(data, options, like, [*DOCUMENTS, *_SUMMARIES])
    finder = Finder(table, like, target, group := group_column(table, options))
    text = finder.given(options.text or [], "--text") or finder.remembered("text")
    targets = [] if target is None else [target]
    if target is None:  # one name, with its numbered siblings
        keys = {name: re.sub(r" \d+$", "", name_key(name)) for name in table.header}
        before = re.sub(r" \d+$", "", name_key(finder.before.get("target") or ""))
        for stem in filter(None, [before * (not before.isdecimal()), *_SUMMARIES]):
            siblings = (name for name, key in keys.items() if key == stem)
            targets = targets or [index for name in siblings for index in finder.named(name)]
        targets += finder.named("other summaries")
    text = text or finder.named(*DOCUMENTS)
    if not text:
        lengths = finder.filled()
        longest = [index for index in lengths if 1.5 * lengths[index] > max(lengths.values())]
        text = finder.take([only(table, longest, "the document", "--text")])
    targets = targets or [only(table, list(finder.filled()), "the summary", "--target")]
    return _paired(table, text, targets, aligned, group)


def read_prompts(
    table: Table, target: int | None, aligned: bool, options: LabelOptions, like: dict[str, Any]
) -> Dataset | None:
    """Chats, or prompts with their completions. None if the table is of plain text."""
    finder = Finder(table, like, target, group := group_column(table, options))
    text = finder.given(options.text or [], "--text")
    targets = [] if target is None else [target]
    if not targets:
        if like.get("unit") in ("line", "file") and Finder(table, like).remembered("text"):
            return None
        plain = Finder(table, None).named("text")
        others = (i for i in range(len(table.header)) if not plain and holds_chats(table, i))
        chats = text or finder.named(*CHATS) or list(others)
        if len(chats) == 1 and holds_chats(table, chats[0]):
            return _chats(table, chats, group)
        if text or plain:
            return None
        if targets := finder.remembered("target"):
            text = finder.remembered("text")
    for prompt, completions in _PROMPTS.items():
        trial = Finder(table, None, *finder.taken)
        first, second = trial.named(prompt), targets or trial.named(*completions)
        if first and second and not text:
            text, targets = trial.named("system") + first + trial.named("input", "context"), second
    if not targets:
        return None
    text = (
        text or finder.named("text") or [only(table, list(finder.filled()), "the prompt", "--text")]
    )
    if holds_chats(table, text[0]):
        return _chats(table, text + targets, group)
    found = _paired(table, text, targets, aligned, group, exactly=True)
    found.facts["unit"] = "prompt"
    return found


def holds_chats(table: Table, index: int) -> bool:
    cells = replace(table, rows=(table.first or table).rows[:100]).structures(index)
    firsts = (cell[0] for cell in cells if isinstance(cell, list) and cell)
    return any(isinstance(x, dict) and {"role", "from"} & set(map(str.lower, x)) for x in firsts)


def _chats(table: Table, columns: list[int], group: int | None) -> Dataset:
    parts = [table.structures(index) for index in columns]

    def example_at(place: int) -> Example:
        messages = [message for part in parts for message in as_messages(part[place])]
        if not any(message["role"] == "assistant" for message in messages[1:]):
            raise DataError("it has no reply from the assistant")
        return Example(messages, [])

    names = Columns(columns, None, None).names(table)
    found = Dataset.of(table, example_at, table.faults, names, group)
    found.facts["unit"] = "chat"
    return found


def _paired(
    table: Table,
    text: list[int],
    targets: list[int],
    aligned: bool,
    group: int | None,
    exactly: bool = False,  # each target is one text, spaces and all, even if it looks like a list
) -> Dataset:
    columns = Columns(text, None, None if aligned else targets[0])
    texts, _, faults = columns.read(table)
    cells = [table.column(i) if exactly or aligned else table.structures(i) for i in targets]
    typed = [table.column(index) for index in targets]

    def example_at(place: int) -> Example:
        answers: list[str] = []
        for column, spelled in zip(cells, typed, strict=True):
            listed = isinstance(cell := column[place], list) and all(type(x) is str for x in cell)
            answers += map(cell_text, cell) if listed else [spelled[place]]
        answers = [answer if exactly else answer.strip() for answer in answers if answer.strip()]
        if not answers:
            raise DataError("the target is blank")
        if not all(is_unicode(answer) and len(answer) <= MAX_CELL for answer in answers):
            raise DataError(f"the target is not valid Unicode, or has over {MAX_CELL:,} characters")
        return Example(texts[place] if exactly else texts[place].strip(), answers)

    names = columns.names(table)
    if targets[1:]:
        names["other_targets"] = list(map(table.name_of, targets[1:]))
        listed = ", ".join(shown(table.name_of(index)) for index in targets)
        table.notes.append(f"References are read from {listed}. For just one, pass --target.")
    return Dataset.of(table, example_at, blank_faults(texts, None) | faults, names, group)
