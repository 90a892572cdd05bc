"""Attention over packed sequences, a block of queries at a time, so scores stay in the CPU's cache.

A job is one head of one sequence. Scores are laid out `[key, query]`: each lane of a vector then
belongs to one query, and the softmax needs no sums across lanes. As in FlashAttention, the backward
pass recomputes the weights from each query's log-sum-exp. A query sees the keys from `back` places
before its own to `ahead` places after it. Any `bias` is addressed by the query's place minus the
key's, so it reaches to both sides of its address.
"""

import math
from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from headway.kernels.simd import (
    LANES,
    Matrix,
    at,
    count_from,
    exp,
    fill,
    get,
    helper,
    if_less,
    kernel,
    load,
    log,
    maximum,
    put,
    routine,
    store,
    transposed,
)

BLOCK = 2 * LANES  # queries at a time
Offsets = NDArray[np.int64]


def scratch_floats(longest_keys: int, d_k: int) -> int:
    """The working memory of one thread."""
    keys = longest_keys + BLOCK
    return 4 * keys * d_k + 2 * keys * BLOCK + 5 * BLOCK * d_k + BLOCK


@helper
def _carve(after: Matrix, rows: int, columns: int) -> Matrix:
    """The fp32 matrix that begins where `rows` rows of `after` end."""
    return Matrix(after.address + rows * after.row_bytes, 4 * columns, 4)


@helper
def _in_reach(start: int, end: int, keys: int) -> tuple[int, int]:
    """The first key and the count, in whole tiles of four, since `_multiply` writes whole tiles."""
    low = max(start, 0) // 4 * 4
    return low, min((end + 3) // 4 * 4, keys) - low


@helper
def _write(out: Matrix, row: int, column: int, left: Any, right: Any, keep: bool) -> None:
    if keep:
        left, right = left + load(out, row, column), right + load(out, row, column + LANES)
    store(out, row, column, left)
    store(out, row, column + LANES, right)


@routine
def _multiply(
    a: Matrix, b: Matrix, out: Matrix, rows: int, depth: int, columns: int, keep: bool
) -> None:
    """out = a @ b, plus out if `keep`, in tiles of 4 x BLOCK that stay in registers."""
    b, out = Matrix(b.address, b.row_bytes, 4), Matrix(out.address, out.row_bytes, 4)
    for i in range(0, rows, 4):
        for left in range(0, columns, BLOCK):
            right = left + LANES
            l0 = l1 = l2 = l3 = r0 = r1 = r2 = r3 = fill(0)
            for k in range(depth):
                b_left, b_right = load(b, k, left), load(b, k, right)
                a0, a1, a2, a3 = get(a, i, k), get(a, i + 1, k), get(a, i + 2, k), get(a, i + 3, k)
                l0, r0 = l0 + a0 * b_left, r0 + a0 * b_right
                l1, r1 = l1 + a1 * b_left, r1 + a1 * b_right
                l2, r2 = l2 + a2 * b_left, r2 + a2 * b_right
                l3, r3 = l3 + a3 * b_left, r3 + a3 * b_right
            _write(out, i, left, l0, r0, keep)
            _write(out, i + 1, left, l1, r1, keep)
            _write(out, i + 2, left, l2, r2, keep)
            _write(out, i + 3, left, l3, r3, keep)


@routine
def _copy(source: Matrix, out: Matrix, rows: int, padded: int, columns: int, scale: float) -> None:
    """out = source * scale, then zeros up to `padded` rows."""
    for row in range(padded):
        for column in range(0, columns, LANES):
            store(out, row, column, load(source, row, column) * scale if row < rows else fill(0))


@routine
def _transpose(block: Matrix, out: Matrix, columns: int) -> None:
    block, out = Matrix(block.address, block.row_bytes, 4), Matrix(out.address, 4 * BLOCK, 4)
    for column in range(columns):
        for row in range(BLOCK):
            put(out, column, row, get(block, row, column))


@routine
def _score(
    k: Matrix, q_t: Matrix, scores: Matrix, bias: Matrix,
    keys: int, d_k: int, first: int, back: int, ahead: int,
) -> None:  # fmt: skip
    """Scores of a block whose first query is at `first`; minus infinity where out of reach."""
    _multiply(k, q_t, scores, keys, d_k, BLOCK, False)
    for key in range(keys):
        for lane in range(0, BLOCK if bias.row_bytes else 0, LANES):
            store(scores, key, lane, load(scores, key, lane) + load(bias, 0, first + lane - key))
        if first + BLOCK - 1 - back <= key <= first + ahead:  # every query of the block sees it
            continue
        for lane in range(0, BLOCK, LANES):
            distance = count_from(first + lane - key)
            score = if_less(distance, -ahead, -math.inf, load(scores, key, lane))
            store(scores, key, lane, if_less(back, distance, -math.inf, score))


@routine
def _forward(
    query: Matrix, key: Matrix, value: Matrix, bias: Matrix, out: Matrix, log_sums: Matrix,
    queries: int, keys: int, d_k: int, scale: float, back: int, ahead: int, scratch: Matrix,
) -> None:  # fmt: skip
    padded = (keys + 3) // 4 * 4
    k = _carve(scratch, 0, d_k)
    v = _carve(k, padded, d_k)
    scores = _carve(v, padded, BLOCK)
    q = _carve(scores, padded, d_k)
    q_t = _carve(q, BLOCK, BLOCK)
    stats = _carve(q_t, d_k, BLOCK)
    _copy(key, k, keys, padded, d_k, 1.0)
    _copy(value, v, keys, padded, d_k, 1.0)
    for first in range(0, queries, BLOCK):
        count = min(BLOCK, queries - first)
        low, seen = _in_reach(first - back, first + count + ahead, keys)
        _copy(at(query, first, 0), q, count, BLOCK, d_k, scale)
        _transpose(q, q_t, d_k)
        _score(at(k, low, 0), q_t, scores, bias, seen, d_k, first - low, back, ahead)
        for lane in range(0, count, LANES):
            peak, total = fill(-math.inf), fill(0)
            for row in range(seen):
                peak = maximum(peak, load(scores, row, lane))
            for row in range(seen):
                weight = exp(load(scores, row, lane) - peak)
                store(scores, row, lane, weight)
                total += weight
            store(stats, 0, lane, 1 / total)
            store(stats, 1, lane, peak + log(total))
        _multiply(transposed(scores), at(v, low, 0), q, count, seen, d_k, False)
        for row in range(count):
            put(log_sums, first + row, 0, get(stats, 1, row))
            for column in range(0, d_k, LANES):
                store(out, first + row, column, load(q, row, column) * get(stats, 0, row))


@routine
def _backward(
    query: Matrix, key: Matrix, value: Matrix, bias: Matrix, grad: Matrix, log_sums: Matrix,
    query_grad: Matrix, key_grad: Matrix, value_grad: Matrix, bias_grad: Matrix,
    queries: int, keys: int, d_k: int, scale: float, back: int, ahead: int, scratch: Matrix,
) -> None:  # fmt: skip
    padded = (keys + 3) // 4 * 4
    k = _carve(scratch, 0, d_k)
    v = _carve(k, padded, d_k)
    k_grad = _carve(v, padded, d_k)
    v_grad = _carve(k_grad, padded, d_k)
    weights = _carve(v_grad, padded, BLOCK)
    score_grad = _carve(weights, padded, BLOCK)
    q = _carve(score_grad, padded, d_k)
    g = _carve(q, BLOCK, d_k)
    block_t = _carve(g, BLOCK, BLOCK)
    stats = _carve(block_t, d_k, BLOCK)
    _copy(key, k, keys, padded, d_k, 1.0)
    _copy(value, v, keys, padded, d_k, 1.0)
    _copy(k, k_grad, 0, 2 * padded, d_k, 1.0)  # zeros v_grad too
    for first in range(0, queries, BLOCK):
        count = min(BLOCK, queries - first)
        low, seen = _in_reach(first - back, first + count + ahead, keys)
        _copy(at(query, first, 0), q, count, BLOCK, d_k, scale)
        _copy(at(grad, first, 0), g, count, BLOCK, d_k, 1.0)
        _transpose(q, block_t, d_k)
        _score(at(k, low, 0), block_t, weights, bias, seen, d_k, first - low, back, ahead)
        _transpose(g, block_t, d_k)
        _multiply(at(v, low, 0), block_t, score_grad, seen, d_k, BLOCK, False)
        for row in range(BLOCK):
            put(stats, 0, row, get(log_sums, first + row, 0) if row < count else 0.0)
        for lane in range(0, count, LANES):
            log_sum, mean = load(stats, 0, lane), fill(0)
            for row in range(seen):
                weight = exp(load(weights, row, lane) - log_sum)
                store(weights, row, lane, weight)
                mean += weight * load(score_grad, row, lane)
            for row in range(seen):
                centred = load(score_grad, row, lane) - mean
                store(score_grad, row, lane, centred * load(weights, row, lane))
            for row in range(seen if bias_grad.row_bytes else 0):
                distance, change = first + lane - low - row, load(score_grad, row, lane)
                change = if_less(count_from(lane), count, change, 0.0)
                store(bias_grad, 0, distance, load(bias_grad, 0, distance) + change)
        _multiply(weights, g, at(v_grad, low, 0), seen, count, d_k, True)
        _multiply(score_grad, q, at(k_grad, low, 0), seen, count, d_k, True)
        _multiply(transposed(score_grad), at(k, low, 0), q, count, seen, d_k, False)
        _copy(q, at(query_grad, first, 0), count, count, d_k, scale)
    _copy(k_grad, key_grad, keys, keys, d_k, 1.0)
    _copy(v_grad, value_grad, keys, keys, d_k, 1.0)


@kernel
def attend(
    query: Matrix, key: Matrix, value: Matrix, bias: Matrix, out: Matrix, log_sums: Matrix,
    query_offsets: Offsets, key_offsets: Offsets, heads: int, d_k: int, scale: float,
    back: int, ahead: int, middle: int, scratch: Matrix, threads: int,
) -> None:  # fmt: skip
    for thread in prange(threads):
        for job in range(np.int64(thread), (len(query_offsets) - 1) * heads, threads):
            sequence, head = divmod(job, heads)
            q, k, column = query_offsets[sequence], key_offsets[sequence], head * d_k
            _forward(
                at(query, q, column), at(key, k, column), at(value, k, column),
                at(bias, head, middle), at(out, q, column), at(log_sums, q, head),
                query_offsets[sequence + 1] - q, key_offsets[sequence + 1] - k, d_k,
                scale, back, ahead, at(scratch, np.int64(thread), 0),
            )  # fmt: skip


@kernel
def attend_backward(
    query: Matrix, key: Matrix, value: Matrix, bias: Matrix, grad: Matrix, log_sums: Matrix,
    query_grad: Matrix, key_grad: Matrix, value_grad: Matrix, bias_grad: Matrix,
    query_offsets: Offsets, key_offsets: Offsets, heads: int, d_k: int, scale: float,
    back: int, ahead: int, middle: int, scratch: Matrix, threads: int,
) -> None:  # fmt: skip
    for thread in prange(threads):
        for job in range(np.int64(thread), (len(query_offsets) - 1) * heads, threads):
            sequence, head = divmod(job, heads)
            q, k, column = query_offsets[sequence], key_offsets[sequence], head * d_k
            _backward(
                at(query, q, column), at(key, k, column), at(value, k, column),
                at(bias, head, middle), at(grad, q, column), at(log_sums, q, head),
                at(query_grad, q, column), at(key_grad, k, column), at(value_grad, k, column),
                at(bias_grad, np.int64(thread) * heads + head, middle),
                query_offsets[sequence + 1] - q, key_offsets[sequence + 1] - k, d_k,
                scale, back, ahead, at(scratch, np.int64(thread), 0),
            )  # fmt: skip
