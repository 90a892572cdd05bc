"""Cutting documents into sentences, and keeping what lies between them."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from headway.text.language import language_code

_CLOSERS = "\"'”’»«“)]}」』）"
_ENDED = re.compile(rf"[.!?…:;。！？।؟][{re.escape(_CLOSERS)}]*(\[\d+\])*$")
_ENCLOSING = re.compile(r"[\"“”„«»‹›()\[\]{}「」『』（）]|(?<!\w)['‘’]|['‘’](?!\w)")
_LIST_MARK = re.compile(r"\s*(?:[-*•–]|\d{1,3}[.)]|#{1,6})\s+")
_NARROWEST, _WIDEST = 20, 200  # that a paragraph is wrapped to
_FULL = 0.8  # of the width, with the next line's first word


class _Break(NamedTuple):
    """Between two lines."""

    full: bool  # the next word would not have fitted
    open: bool  # no sentence ends here
    runs_on: bool  # and the next line begins in lower case


def joined_lines(lines: Sequence[str]) -> Iterator[list[str]]:
    """The lines in runs. A hard-wrapped paragraph is one run, and any other line its own."""
    for filled, group in groupby(lines, key=lambda line: bool(line.strip())):
        block = list(group)
        soft = _soft_breaks(block) if filled else [False] * (len(block) - 1)
        cuts = [0, *(n for n, joined in enumerate(soft, 1) if not joined), len(block)]
        yield from (block[first:last] for first, last in pairwise(cuts))


def is_wrapped(lines: Sequence[str]) -> bool:
    """Whether a file's lines break at a common margin, and not at the ends of examples."""
    pairs = [pair for pair in pairwise(lines) if all(map(str.strip, pair))]
    breaks = _breaks(pairs) if pairs else []
    within = [each.full for each in breaks if each.open]
    punctuated = any(_ENDED.search(x.rstrip()) or ". " in x for x in lines)
    return punctuated and 2 * len(within) >= len(breaks) > 0 and sum(within) >= 0.75 * len(within)


def _breaks(pairs: list[tuple[str, str]]) -> list[_Break]:
    lengths = sorted(len(line.rstrip()) for line in [*(x for x, _ in pairs), pairs[-1][1]])
    width = lengths[-1 - (len(lengths) + 6) // 10]  # a link may run past the margin
    found = []
    for line, following in pairs:
        free = not _LIST_MARK.match(following) and not line.lstrip().startswith("#")
        word = following.split(maxsplit=1)[0]
        reach = len(line.rstrip()) + 1 + (1 if is_unspaced(word[0]) else len(word))
        narrowest = _NARROWEST // (1 + is_unspaced(word[0]))
        is_open = free and not _ENDED.search(line.rstrip())
        full = free and reach >= _FULL * width and narrowest <= width <= _WIDEST
        found.append(_Break(full, is_open, is_open and word[0].islower()))
    return found


def _soft_breaks(block: list[str]) -> list[bool]:
    breaks = _breaks(list(pairwise(block))) if block[1:] else []
    punctuated = any(_ENDED.search(x.rstrip()) or ". " in x for x in block)  # or it may be a list
    wrapped = any(x.full and x.open and (punctuated or x.runs_on) for x in breaks)
    return [(wrapped and x.full) or (x.runs_on and (wrapped or punctuated)) for x in breaks]


def unwrap(lines: Sequence[str]) -> str:
    text = lines[0].rstrip()
    for line in map(str.strip, lines[1:]):
        text += ("" if is_unspaced(text[-1]) and is_unspaced(line[0]) else " ") + line
    return text


def rewrap(text: str, count: int) -> list[str]:
    """In this many lines of about one length."""
    lines, by_character = [""] * count, any(map(is_unspaced, text))
    for word in re.finditer(r"[!-~]+\s*|." if by_character else r"\S+\s*", text):
        lines[(word.start() + word.end()) * count // (2 * len(text))] += word[0]
    return sorted((line.rstrip() for line in lines), key=lambda line: not line)


def is_unspaced(character: str) -> bool:
    """Of a script that puts no spaces between words: Thai to Burmese, Khmer, Chinese, Japanese."""
    ranges = "\u0e00\u109f", "\u1780\u17ff", "\u2e80\u9fff", "\uf900\ufaff", "\uff00\uffef"
    return character >= "\u0e00" and any(ends[0] <= character <= ends[1] for ends in ranges)


def sentences(text: str, language: str | None = None) -> tuple[list[str], list[str]]:
    """The sentences, and the spacing and list marks before each and after the last."""
    found, gaps = [], [""]
    for number, run in enumerate(joined_lines(re.split(r"\r\n|[\n\r]", text))):
        line = unwrap(run)
        mark = _LIST_MARK.match(line)
        start = mark.end() if mark else len(line) - len(line.lstrip())
        gaps[-1] += "\n" * bool(number) + line[:start]
        parts = [part.strip() for part in _split(line[start:], language)]
        for place, part in enumerate(filter(None, parts)):
            gaps[-1] += " " * bool(place)
            if any(map(str.isalpha, part)):
                found.append(part)
                gaps.append("")
            else:  # a rule or a page number would only make a model invent words
                gaps[-1] += part
    return found, gaps


def _split(line: str, language: str | None) -> Iterator[str]:
    import sentencex

    # It would not split between quotes or brackets, where a model then drops sentences.
    masked, first, end = _ENCLOSING.sub(" ", line), 0, 0
    for part in sentencex.segment(language_code(language or "en"), masked):
        if (at := masked.find(part.strip(), end)) < 0 or not part.strip():
            continue
        cut = end = at + len(part.strip())
        while cut < len(line) and line[cut] in _CLOSERS:
            cut += 1
        spaced = line[cut : cut + 1].isspace() or is_unspaced(line[end - 1])  # unlike ASP.NET
        if spaced and not (cut > end and line[cut : cut + 2].strip().islower()):  # "Hi!" he said
            yield line[first:cut]
            first = cut
    yield line[first:]


def woven(found: Sequence[str], gaps: Sequence[str]) -> str:
    """The inverse of `sentences`, for other sentences in their places."""
    text = [gaps[0]]
    for sentence, gap in zip(found, gaps[1:], strict=True):
        text += [sentence, "" if gap == " " and is_unspaced(sentence[-1:]) else gap]
    return "".join(text)
