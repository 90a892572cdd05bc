"""Attention without gradients, over keys and values that lie in pages.

A page has PAGE positions of one head: its keys as two panels, then its values as a panel for each
LANES of their width. Both products are then those of `tiles`. Heads are taken in turn, and each
fetches the memory that the next will need.
"""

import math

from headway.kernels.simd import (
    LANES,
    Matrix,
    at,
    count_from,
    exp,
    fill,
    floats,
    get,
    get_long,
    helper,
    if_less,
    load,
    max_lanes,
    maximum,
    put,
    rough_exp,
    routine,
    store,
    sum_lanes,
)
from headway.kernels.tiles import FP32, LINE, ROWS, first_of_pairs, paired, prefetch, tile

PAGE = 2 * LANES


def scratch_bytes(longest: int, d_k: int) -> int:
    """Of one thread, with room for the pages of a sequence that has no cache."""
    keys = longest + 3 * PAGE
    return 8 * keys * d_k + 8 * ROWS * (keys + d_k) + 2 * LINE


@helper
def _page(pages: Matrix, number: int) -> int:
    """`pages` is a table of addresses with an offset to add, or else a start and a stride."""
    if pages.column_bytes:
        return get_long(pages.address, number) + pages.row_bytes
    return pages.address + number * pages.row_bytes


@helper
def copy_last(origin: int, pages: Matrix, past: int, d_k: int, kind: int) -> None:
    """Only the lines that hold something."""
    source, out = floats(origin, LINE), floats(_page(pages, past // PAGE), LINE)
    filled, of_keys, of_values = past % PAGE, d_k * kind // 4, PAGE * kind // 4  # lines a panel
    for line in range((filled + LANES - 1) // LANES * of_keys):
        prefetch(at(source, line + 4 * of_keys, 0))
        store(out, line, 0, load(source, line, 0))
    for first in range(2 * of_keys, 4 * of_keys, of_values):
        for line in range(first, first + (filled * kind + 3) // 4):
            prefetch(at(source, line + 4 * of_keys, 0))
            store(out, line, 0, load(source, line, 0))


@routine
def remember(
    k: Matrix, v: Matrix, pages: Matrix, past: int, new: int, d_k: int, kind: int, scratch: int
) -> None:
    """Write new keys and values. Several threads may write the same ones at once."""
    k, v, half = floats(k.address, k.row_bytes), floats(v.address, v.row_bytes), PAGE * d_k * kind
    later, aside = (ROWS, 0) if new > 4 * PAGE else (0, d_k)  # where to fetch from
    for token in range(new):
        number, place = divmod(past + token, PAGE)
        page = _page(pages, number)
        for column in range(0, d_k, LANES):
            prefetch(at(k, token + later, column + aside))
            prefetch(at(v, token + later, column + aside))
            store(Matrix(scratch, 0, kind), 0, column, load(k, token, column))
        panel = floats(page + place // LANES * half // 2, LINE)
        for word in range(d_k * kind // 4):
            put(panel, word, place % LANES, get(floats(scratch, 0), 0, word))
        if kind != FP32 and place % 2 and token:  # it was written with the token before it
            continue
        values = floats(page + half + place * kind // 4 * LINE, PAGE * LANES * kind)
        for column in range(0, d_k, LANES):
            words = load(v, token, column)
            if kind != FP32 and place % 2:
                words = paired(first_of_pairs(load(values, column // LANES, 0)), words)
            elif kind != FP32:
                words = paired(words, load(v, token + 1, column) if token + 1 < new else fill(0))
            store(values, column // LANES, 0, words)


@helper
def _peak(scores: Matrix, bias: int, span: int, low: int, high: int) -> float:
    """Of the scores from `low` to `high`. The others become -inf."""
    peaks = fill(-math.inf)
    for key in range(0, span if bias else 0, LANES):
        store(scores, 0, key, load(scores, 0, key) + load(floats(bias, 0), 0, key))
    for key in range(0, low, LANES):
        store(scores, 0, key, if_less(count_from(key), low, -math.inf, load(scores, 0, key)))
    whole = high // PAGE * PAGE
    for key in range(0, whole, PAGE):
        peaks = maximum(peaks, maximum(load(scores, 0, key), load(scores, 0, key + LANES)))
    for key in range(whole, span, LANES):
        score = if_less(count_from(key), high, load(scores, 0, key), -math.inf)
        store(scores, 0, key, score)
        peaks = maximum(peaks, score)
    return max_lanes(peaks)


@helper
def _weigh(scores: Matrix, peak: float, out: Matrix, span: int) -> float:
    """The softmax, but for the division by what this returns."""
    sums = fill(0)
    for key in range(0, span, LANES):
        score = load(scores, 0, key) - peak
        weight = exp(score) if out.column_bytes == FP32 else rough_exp(score)
        store(out, 0, key, weight)
        sums += weight
    return sum_lanes(sums)


@helper
def _token_and_head(row: int, group: int) -> tuple[int, int]:
    return divmod(row, group) if group > 1 else (row, 0)  # dividing is slow


@routine
def attend(
    q: Matrix, bias: Matrix, pages: Matrix, out: Matrix, queries: int, keys: int, group: int,
    d_k: int, scale: float, back: int, ahead: int, part: int, parts: int, kind: int, scratch: int,
) -> None:  # fmt: skip
    """For the `group` of heads that share these pages. The queries are the sequence's last tokens.

    Each sees the keys from `back` places before it to `ahead` places after. Any `bias` is addressed
    by the key's place minus the query's.
    """
    q, out = floats(q.address, q.row_bytes), floats(out.address, out.row_bytes)
    half, room = PAGE * d_k * kind, (keys // PAGE + 1) * PAGE + LANES
    totals, asked = floats(scratch, 0), Matrix(scratch + LINE, 4 * d_k, kind)
    found = floats(at(asked, ROWS, 0).address, 4 * d_k)
    scores = floats(at(found, ROWS, 0).address, 4 * room)
    weights = Matrix(at(scores, ROWS, 0).address, 4 * room, kind)
    later, aside = (ROWS, 0) if queries > 4 * PAGE else (0, group * d_k)
    for top in range(part * ROWS, queries * group, parts * ROWS):
        count = min(ROWS, queries * group - top)
        for row in range(count):
            token, head = _token_and_head(top + row, group)
            for column in range(0, d_k, LANES):
                prefetch(at(q, token + later, head * d_k + column + aside))
                prefetch(at(out, token, head * d_k + column))
                store(asked, row, column, load(q, token, head * d_k + column) * scale)
        first = max(0, keys - queries + top // group - back) // PAGE
        start, pace = first * PAGE, LINE if top + ROWS >= queries * group else 0
        span = min(keys, keys - queries + (top + count - 1) // group + ahead + 1) - start
        for key in range(0, span, PAGE):
            page = _page(pages, first + key // PAGE)
            panels = floats(page, half // 2 if key + LANES < span else 0)
            coming = Matrix(page + 2 * half, panels.row_bytes, pace)
            tile(kind, count, asked, panels, d_k * kind // 4, at(scores, 0, key), False, coming)
        for row in range(count):
            token, head = _token_and_head(top + row, group)
            place = keys - queries + token - start
            added = at(bias, head, -place).address if bias.row_bytes else 0
            seen = place - back, min(span, place + ahead + 1)
            put(totals, 0, row, _peak(at(scores, row, 0), added, span, *seen))
        for row in range(count):  # apart, so that the CPU works on several short rows at once
            total = _weigh(at(scores, row, 0), get(totals, 0, row), at(weights, row, 0), span)
            put(totals, 0, row, total)
        store(totals, 0, 0, 1 / load(totals, 0, 0))
        for key in range(0, span, PAGE):
            values = floats(_page(pages, first + key // PAGE) + half, PAGE * LANES * kind)
            depth = (min(PAGE, span - key) * kind + 3) // 4
            for column in range(0, d_k, PAGE):
                panels, sums = at(values, column // LANES, 0), at(found, 0, column)
                coming = Matrix(panels.address + 2 * half, panels.row_bytes, pace)
                tile(kind, count, at(weights, 0, key), panels, depth, sums, key > 0, coming)
        for row in range(count):
            token, head = _token_and_head(top + row, group)
            for column in range(0, d_k, LANES):
                value = load(found, row, column) * get(totals, 0, row)
                store(out, token, head * d_k + column, value)
