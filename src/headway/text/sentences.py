"""Cutting documents into sentences, and keeping what lies between them."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

_ENDED = re.compile(r"[.!?…:;。！？।؟][\"'”’»)\]」』]*$")
_LIST_MARK = re.compile(r"\s*(?:[-*•–]|\d{1,3}[.)]|#{1,6})\s+")
_NARROWEST, _WIDEST = 20, 200  # that a paragraph is wrapped to
_FULL = 0.8  # of the width, with the next line's first word


def joined_lines(lines: Sequence[str], surely: bool = False) -> Iterator[list[str]]:
    """The lines in runs. A hard-wrapped paragraph is one run, and any other line its own.

    With `surely`, lines that could each be an example of their own stay apart.
    """
    for filled, group in groupby(lines, key=lambda line: bool(line.strip())):
        block = list(group)
        soft = _soft_breaks(block, surely) if filled else [False] * (len(block) - 1)
        cuts = [0, *(n for n, joined in enumerate(soft, 1) if not joined), len(block)]
        yield from (block[first:last] for first, last in pairwise(cuts))


def _soft_breaks(block: list[str], surely: bool) -> list[bool]:
    lines = [line.strip() for line in block]
    width = max(len(line.rstrip()) for line in block)
    full, open_ended, runs_on = [], [], []
    for (line, following), raw in zip(pairwise(lines), block, strict=False):
        free = not _LIST_MARK.match(following) and not line.startswith("#")
        fits = len(raw.rstrip()) + 1 + len(following.split(maxsplit=1)[0]) < _FULL * width
        full.append(free and not fits and _NARROWEST <= width <= _WIDEST)
        open_ended.append(free and not _ENDED.search(line))
        runs_on.append(open_ended[-1] and following[0].islower())
    closed = bool(_ENDED.search(lines[-1]))
    if surely:
        # In wrapped text, only a line that ends a sentence or heads a paragraph may be short.
        broken = [is_full for is_full, on in zip(full, runs_on, strict=True) if on]
        wrapped = closed and broken and all(broken) and 3 * sum(full) >= 2 * len(full)
        return full if wrapped else [False] * len(full)
    wrapped = any(runs_on) or (closed and any(map(min, full, open_ended)))
    return [on or (wrapped and is_full) for on, is_full in zip(runs_on, full, strict=True)]


def unwrap(lines: Sequence[str]) -> str:
    text = lines[0].rstrip()
    for line in map(str.strip, lines[1:]):
        text += ("" if is_unspaced(text[-1]) and is_unspaced(line[0]) else " ") + line
    return text


def rewrap(text: str, count: int) -> list[str]:
    """In this many lines of about one length."""
    lines = [""] * count
    for word in re.finditer(r"\S+\s*" if " " in text else ".", text):
        lines[(word.start() + word.end()) * count // (2 * len(text))] += word[0]
    return [line.rstrip() for line in lines]


def is_unspaced(character: str) -> bool:
    """Of a script that puts no spaces between words: Thai to Burmese, Khmer, Chinese, Japanese."""
    ranges = "\u0e00\u109f", "\u1780\u17ff", "\u2e80\u9fff", "\uf900\ufaff", "\uff00\uffef"
    return character >= "\u0e00" and any(ends[0] <= character <= ends[1] for ends in ranges)


def sentences(text: str, language: str | None = None) -> tuple[list[str], list[str]]:
    """The sentences, and the spacing and list marks before each and after the last."""
    import sentencex

    found, gaps = [], [""]
    for number, run in enumerate(joined_lines(re.split(r"\r\n|[\n\r]", text))):
        line = unwrap(run)
        mark = _LIST_MARK.match(line)
        start = mark.end() if mark else len(line) - len(line.lstrip())
        gaps[-1] += "\n" * bool(number) + line[:start]
        parts = [part.strip() for part in sentencex.segment(language or "en", line[start:])]
        for place, part in enumerate(filter(None, parts)):
            gaps[-1] += " " * bool(place)
            if any(map(str.isalpha, part)):
                found.append(part)
                gaps.append("")
            else:  # a rule or a page number would only make a model invent words
                gaps[-1] += part
    return found, gaps


def woven(found: Sequence[str], gaps: Sequence[str]) -> str:
    """The inverse of `sentences`, for other sentences in their places."""
    text = [gaps[0]]
    for sentence, gap in zip(found, gaps[1:], strict=True):
        text += [sentence, "" if gap == " " and is_unspaced(sentence[-1:]) else gap]
    return "".join(text)
