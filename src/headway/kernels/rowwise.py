"""Numba kernels that each make one pass over the rows of a matrix. See `plain` for the formulas."""

import math
from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from headway.kernels.simd import (
    LANES,
    Matrix,
    count_from,
    exp,
    fill,
    helper,
    if_less,
    kernel,
    load,
    max_lanes,
    maximum,
    put,
    sigmoid,
    sqrt,
    store,
    sum_lanes,
    uniform,
)


@helper
def _or_one(gain: Matrix, column: int) -> Any:
    return load(gain, 0, column) if gain.address else fill(1)


@kernel
def rms_norm(
    x: Matrix, gain: Matrix, out: Matrix, rows: int, columns: int, width: int, eps: float
) -> None:
    """Normalise each run of `width` columns."""
    for row in prange(rows):
        for start in range(0, columns, width):
            squares = fill(0)
            for column in range(start, start + width, LANES):
                value = load(x, row, column)
                squares += value * value
            scale = 1 / math.sqrt(sum_lanes(squares) / width + eps)
            for column in range(0, width, LANES):
                value = load(x, row, start + column) * scale
                store(out, row, start + column, value * _or_one(gain, column))


@kernel
def rms_norm_backward(
    x: Matrix, gain: Matrix, grad: Matrix, out: Matrix, gain_grads: Matrix,
    rows: int, columns: int, width: int, eps: float, threads: int,
) -> None:  # fmt: skip
    """Each thread adds to its own row of `gain_grads`."""
    for thread in prange(threads):
        for row in range(np.int64(thread) * rows // threads, (thread + 1) * rows // threads):
            for start in range(0, columns, width):
                squares, dot = fill(0), fill(0)
                for column in range(0, width, LANES):
                    value = load(x, row, start + column)
                    squares += value * value
                    dot += value * load(grad, row, start + column) * _or_one(gain, column)
                scale = 1 / math.sqrt(sum_lanes(squares) / width + eps)
                along_x = sum_lanes(dot) / width * scale * scale
                for column in range(0, width, LANES):
                    value, g = load(x, row, start + column), load(grad, row, start + column) * scale
                    across_x = g * _or_one(gain, column) - value * (along_x * scale)
                    store(out, row, start + column, across_x)
                    if gain_grads.address:
                        total = load(gain_grads, thread, column) + g * value
                        store(gain_grads, thread, column, total)


@helper
def rotate_row(
    x: Matrix, cos: Matrix, sin: Matrix, out: Matrix, row: int, columns: int, half: int, sign: int
) -> None:
    for head in range(0, columns, 2 * half):
        for pair in range(0, half, LANES):
            first, second = load(x, row, head + pair), load(x, row, head + half + pair)
            c, s = load(cos, row, pair), load(sin, row, pair) * sign
            store(out, row, head + pair, first * c - second * s)
            store(out, row, head + half + pair, second * c + first * s)


@kernel
def rotate(
    x: Matrix, cos: Matrix, sin: Matrix, out: Matrix, rows: int, columns: int, half: int, sign: int
) -> None:
    """Rotate each head; `sign` -1 turns back, which is also the gradient."""
    for row in prange(rows):
        rotate_row(x, cos, sin, out, np.int64(row), columns, half, sign)


@kernel
def relu_times(x: Matrix, y: Matrix, out: Matrix, rows: int, columns: int, scale: float) -> None:
    """relu(x) * y * scale: the squared ReLU when y is x, and its gradient."""
    for row in prange(rows):
        for column in range(0, columns, LANES):
            store(
                out, row, column, maximum(load(x, row, column), 0.0) * load(y, row, column) * scale
            )


@kernel
def smooth_relu(
    x: Matrix, out: Matrix, rows: int, columns: int, gated: bool, linear: float, cubic: float
) -> None:
    """x σ(linear x + cubic x³). If `gated`, times the `columns` that follow in x."""
    for row in prange(rows):
        for column in range(0, columns, LANES):
            value = load(x, row, column)
            value *= sigmoid(value * (linear + cubic * value * value))
            store(out, row, column, value * load(x, row, columns + column) if gated else value)


@kernel
def smooth_relu_backward(
    x: Matrix, grad: Matrix, out: Matrix,
    rows: int, columns: int, gated: bool, linear: float, cubic: float,
) -> None:  # fmt: skip
    for row in prange(rows):
        for column in range(0, columns, LANES):
            value, g = load(x, row, column), load(grad, row, column)
            bend = cubic * value * value
            share = sigmoid(value * (linear + bend))
            if gated:
                store(out, row, columns + column, g * value * share)
                g *= load(x, row, columns + column)
            store(out, row, column, g * share * (1 + value * (1 - share) * (linear + 3 * bend)))


@kernel
def dropout(
    x: Matrix, addend: Matrix, out: Matrix, rows: int, columns: int, rate: float, seed: int
) -> None:
    """addend + dropout(x). The mask follows from the seed, so the gradient redraws it."""
    for row in prange(rows):
        for column in range(0, columns, LANES):
            value = load(x, row, column)
            if rate:
                draw = uniform(seed + row * columns + column)
                value = if_less(draw, rate, 0.0, value * (1 / (1 - rate)))
            if addend.address:
                value += load(addend, row, column)
            store(out, row, column, value)


@kernel
def cross_entropy(
    logits: Matrix, targets: NDArray[np.int64], losses: Matrix,
    columns: int, gradient: bool, smoothing: float,
) -> None:  # fmt: skip
    """Each row's loss. With `gradient`, the logits are overwritten by theirs."""
    last = columns - LANES  # the last vector may overlap the one before it
    overlap, floor = -columns % LANES, smoothing / columns
    for row in prange(len(targets)):
        target = targets[row]
        counted = 1.0 if target >= 0 else 0.0
        peaks = end = load(logits, row, last)
        for column in range(0, last, LANES):
            peaks = maximum(peaks, load(logits, row, column))
        peak = max_lanes(peaks)
        sums = if_less(count_from(0), overlap, 0.0, exp(end - peak))
        for column in range(0, last, LANES):
            sums += exp(load(logits, row, column) - peak)
        log_total = peak + math.log(sum_lanes(sums))
        start = min(max(target, 0), last)
        distance = count_from(start - target)
        one_hot = if_less(distance * distance, 0.5, 1.0, 0.0)
        chosen = load(logits, row, start)
        put(losses, row, 0, (log_total - sum_lanes(chosen * one_hot)) * counted)
        if gradient:
            for column in range(0, last, LANES):
                odds = exp(load(logits, row, column) - log_total)
                store(logits, row, column, (odds - floor) * counted)
            store(logits, row, last, (exp(end - log_total) - floor) * counted)
            odds = exp(chosen - log_total) - one_hot * (1 - smoothing)
            store(logits, row, start, (odds - floor) * counted)


@kernel
def sum_squares(x: Matrix, out: Matrix, rows: int, columns: int) -> None:
    for row in prange(rows):
        squares = fill(0)
        for column in range(0, columns, LANES):
            value = load(x, row, column)
            squares += value * value
        put(out, row, 0, sum_lanes(squares))


@kernel
def adam(
    weight: Matrix, grad: Matrix, mean: Matrix, variance: Matrix, copy: Matrix,
    rows: int, columns: int, grad_scale: float, beta1: float, beta2: float,
    eps: float, rate: float, shrink: float,
) -> None:  # fmt: skip
    """`rate` and `eps` already include the corrections for the early steps."""
    for row in prange(rows):
        for column in range(0, columns, LANES):
            g = load(grad, row, column) * grad_scale
            m = load(mean, row, column) * beta1 + g * (1 - beta1)
            v = load(variance, row, column) * beta2 + g * g * (1 - beta2)
            # Where gradients have stopped, these would decay into slow denormal numbers.
            m, v = if_less(maximum(m, 0.0 - m), 1e-18, 0.0, m), if_less(v, 1e-36, 0.0, v)
            w = load(weight, row, column) * shrink - m * rate / (sqrt(v) + eps)
            store(mean, row, column, m)
            store(variance, row, column, v)
            store(weight, row, column, w)
            if copy.address:
                store(copy, row, column, w)
