"""Questions, the contexts that may answer them, and where in those the answers lie."""

import re
from dataclasses import replace
from functools import cache
from typing import Any

from headway.data.cells import Heading, Table, cell_text, shown, without_returns
from headway.data.columns import Columns, Finder, only, remembered
from headway.data.dataset import Dataset, Example, group_column, read_with_target
from headway.data.inputs import Inputs, blank_faults, inputs_of, single
from headway.data.table import is_table, read_table
from headway.errors import DataError
from headway.options import Data, DataOptions, LabelOptions

_QUESTIONS = "question", "query", "question text", "q"
_CONTEXTS = "context", "passage", "paragraph", "document", "article", "story", "text"
_ANSWERS = "answers", "answer", "answer text", "target", "a"
_STARTS = "answer start", "start", "start char", "start index", "offset"
_KNOWN = "question", "context", "passage", "answers"
_NEARBY = 200  # characters
_WORD = re.compile(r"\w+")


def read_asked(
    data: Data, options: DataOptions, like: dict[str, Any], context: str | None
) -> Inputs:
    """Questions to answer, from the one `context` if there is one."""
    table = read_table(data, options, [*_KNOWN, *remembered(like)], context is None, exact=True)
    # Otherwise it is a text with commas in it.
    is_meant = table.heading >= Heading.NAMED or is_table(data, options)
    if context is None and (len(table.header) < 2 or not is_meant):
        raise DataError(
            "A question needs a context. Pass --context, or give each question its own."
        )
    if context is not None:
        inputs = inputs_of(table, options, single(like), _QUESTIONS)
        return replace(inputs, pairs=[context] * len(inputs.texts))
    columns = _columns(Finder(table, like), options)
    return Inputs(table, *columns.read(table), table.notes, _names(columns, table))


def read_questions(data: Data, options: LabelOptions, like: dict[str, Any] | None) -> Dataset:
    """Each answer is its text and its start. Data to score, with a `like`, needs no starts."""
    table, target, aligned = read_with_target(data, options, like or {}, _KNOWN)
    finder = Finder(table, like, target, group := group_column(table, options))
    if target is None:
        target = next(iter(finder.remembered("target") or finder.named(*_ANSWERS)), None)
    columns = _columns(finder, options)
    starts = [table.structures(index) for index in finder.named(*_STARTS)]
    impossible = [table.column(index) for index in finder.named("is impossible")]
    if target is None:
        target = only(table, list(finder.filled()), "the answer", "--target")
    questions, contexts, faults = columns.read(table)
    cells, typed = table.structures(target), table.column(target)
    assert contexts is not None
    if all(cell is None for cell in cells):
        raise DataError(f"{table.name} has no answers under {shown(table.name_of(target))}.")
    astray, lowered = list[int](), cache(str.lower)

    def example_at(place: int) -> Example:
        question, context = questions[place].strip(), contexts[place]
        if not context.strip():
            raise DataError("the context is blank")
        cell = typed[place] if typed[place] in context else cells[place]  # "[1]" may be text
        answers = _answers(cell, starts[0][place] if starts else "")
        if impossible and impossible[0][place].strip().lower() in ("true", "1"):
            answers = []
        if like is None:
            placed = _placed(answers, question, context)
            astray.append(len(answers) - len(placed))
            return Example(question, placed, context)
        astray.append(sum(text.strip().lower() not in lowered(context) for text, _ in answers))
        return Example(question, answers, context)

    names = _names(columns._replace(target=None if aligned else target), table)
    found = Dataset.of(table, example_at, blank_faults(questions, None) | faults, names, group)
    found.facts["unanswerable"] = count = sum(not each.answers for each in found.examples)
    if any(astray):
        fate = "left out" if like is None else "scored all the same"
        found.notes.append(
            f"Answers that are not in their place in the context, {fate}: {sum(astray):,}."
        )
    if count:
        found.notes.append(f"Questions that count as having no answer: {count:,}.")
    return found


def _columns(finder: Finder, options: DataOptions) -> Columns:
    table = finder.table
    text = finder.given(options.text or [], "--text")
    context = finder.given([options.context_column], "--context-column")
    text = text or finder.remembered("text") or finder.named(*_QUESTIONS)
    if not text and not context and (context := finder.named("pair")):
        text = finder.named("text")
    context = context or finder.remembered("context") or finder.named(*_CONTEXTS)
    if not text:
        asking = [i for i in finder.filled() if _mostly_questions(table.column(i)[:1000])]
        text = finder.take([only(table, asking or list(finder.filled()), "the question", "--text")])
    if not context:
        lengths = finder.filled()
        longest = [index for index in lengths if 2 * lengths[index] > max(lengths.values())]
        context = finder.take([only(table, longest, "the context", "--context-column")])
    return Columns(text, context[0], None)


def _mostly_questions(cells: list[str]) -> bool:
    return 2 * sum(cell.rstrip().endswith(("?", "？")) for cell in cells) > len(cells)


def _names(columns: Columns, table: Table) -> dict[str, Any]:
    names = columns.names(table)
    return {"text": names["text"], "context": names["pair"], "target": names["target"]}


def _answers(cell: Any, start: Any) -> list[list[Any]]:
    """From a text, a list of texts, SQuAD's list of objects, or the hub's object of lists."""
    if isinstance(cell, dict) and isinstance(cell.get("text"), list):
        cell, start = cell["text"], cell.get("answer_start")
    items = cell if isinstance(cell, list) else [cell]
    starts = start if isinstance(start, list) else [start]
    if not items or start in (None, "", []):
        starts = [None] * len(items)
    if len(starts) != len(items):
        raise DataError("its answers and their starts differ in number")
    found = []
    for item, start in zip(items, starts, strict=True):
        item = item if isinstance(item, dict) else {"text": item, "start": start}
        if "text" not in item:
            raise DataError("an answer has no 'text'")
        at = cell_text(item.get("answer_start", item.get("start"))).strip().removesuffix(".0")
        if (text := cell_text(item["text"])).strip():
            found.append([text, None if at in ("", "-1") else at])
    return found


def _placed(answers: list[list[Any]], question: str, context: str) -> list[list[Any]]:
    """Those that lie in the context, with no outer spaces. If none does, the first one's fault."""
    placed, faults = [], []
    for text, start in answers:
        try:
            at = (
                _find(text.strip(), question, context)
                if start is None
                else _check(text, start, context)
            )
            placed.append([context[at : at + len(text.strip())], at])
        except DataError as error:
            faults.append(error)
    if faults and not placed:
        raise faults[0]
    return placed


def _check(text: str, start: str, context: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", start):
        raise DataError(f"the answer's start, {shown(start)}, is not a whole number")
    at = (
        int(start) if context.startswith(text, int(start)) else without_returns(context, int(start))
    )
    if context.startswith(text, at):
        return at + len(text) - len(text.lstrip())
    there = context[int(start) : int(start) + len(text)]
    raise DataError(f"at offset {start} the context has {shown(there)}, not {shown(text)}")


def _find(text: str, question: str, context: str) -> int:
    """Of several places, the one with the most of the question's words nearby."""
    asked, exact = set(_WORD.findall(question.lower())), re.escape(text)

    def closeness(at: int) -> float:
        near = _WORD.finditer(context, max(0, at - _NEARBY), at + len(text) + _NEARBY)
        return sum(len(x[0]) / (20 + abs(x.start() - at)) for x in near if x[0].lower() in asked)

    for pattern in rf"(?<!\w){exact}(?!\w)", rf"(?i)(?<!\w){exact}(?!\w)", exact:
        if places := [found.start() for found in re.finditer(pattern, context)]:
            return max(places, key=closeness)
    raise DataError(f"the answer {shown(text)} is not in the context")
