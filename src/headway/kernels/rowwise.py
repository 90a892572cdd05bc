"""Numba kernels that each make one pass over the rows of a matrix. See `plain` for the formulas."""

import math

import numpy as np
from numba import prange
from numpy.typing import NDArray

from headway.kernels.simd import (
    LANES,
    Matrix,
    count_from,
    exp,
    fill,
    if_less,
    kernel,
    load,
    max_lanes,
    maximum,
    put,
    sqrt,
    store,
    sum_lanes,
    uniform,
)


@kernel
def rms_norm(x: Matrix, out: Matrix, rows: int, columns: int, width: int, eps: float) -> None:
    """Normalise each run of `width` columns."""
    for row in prange(rows):
        for start in range(0, columns, width):
            squares = fill(0)
            for column in range(start, start + width, LANES):
                value = load(x, row, column)
                squares += value * value
            scale = 1 / math.sqrt(sum_lanes(squares) / width + eps)
            for column in range(start, start + width, LANES):
                store(out, row, column, load(x, row, column) * scale)


@kernel
def rms_norm_backward(
    x: Matrix, grad: Matrix, out: Matrix, rows: int, columns: int, width: int, eps: float
) -> None:
    for row in prange(rows):
        for start in range(0, columns, width):
            squares, dot = fill(0), fill(0)
            for column in range(start, start + width, LANES):
                value = load(x, row, column)
                squares += value * value
                dot += value * load(grad, row, column)
            scale = 1 / math.sqrt(sum_lanes(squares) / width + eps)
            along_x = sum_lanes(dot) / width * scale * scale
            for column in range(start, start + width, LANES):
                across_x = load(grad, row, column) - load(x, row, column) * along_x
                store(out, row, column, across_x * scale)


@kernel
def rotate(
    x: Matrix, cos: Matrix, sin: Matrix, out: Matrix, rows: int, columns: int, half: int, sign: int
) -> None:
    """Rotate each head; `sign` -1 turns back, which is also the gradient."""
    for row in prange(rows):
        for head in range(0, columns, 2 * half):
            for pair in range(0, half, LANES):
                first, second = load(x, row, head + pair), load(x, row, head + half + pair)
                c, s = load(cos, row, pair), load(sin, row, pair) * sign
                store(out, row, head + pair, first * c - second * s)
                store(out, row, head + half + pair, second * c + first * s)


@kernel
def relu_times(x: Matrix, y: Matrix, out: Matrix, rows: int, columns: int, scale: float) -> None:
    """relu(x) * y * scale: the squared ReLU when y is x, and its gradient."""
    for row in prange(rows):
        for column in range(0, columns, LANES):
            store(
                out, row, column, maximum(load(x, row, column), 0.0) * load(y, row, column) * scale
            )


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
    logits: Matrix, targets: NDArray[np.int64], losses: Matrix, columns: int, gradient: bool
) -> None:
    """Each row's loss. With `gradient`, the logits are overwritten by theirs."""
    for row in prange(len(targets)):
        target = targets[row]
        counted = 1.0 if target >= 0 else 0.0
        peaks, sums = fill(-math.inf), fill(0)
        for column in range(0, columns, LANES):
            peaks = maximum(peaks, load(logits, row, column))
        peak = max_lanes(peaks)
        for column in range(0, columns, LANES):
            sums += exp(load(logits, row, column) - peak)
        log_total = peak + math.log(sum_lanes(sums))
        start = max(target, 0) // LANES * LANES
        distance = count_from(start - target)
        one_hot = if_less(distance * distance, 0.5, 1.0, 0.0)
        chosen = load(logits, row, start)
        put(losses, row, 0, (log_total - sum_lanes(chosen * one_hot)) * counted)
        if gradient:
            for column in range(0, columns, LANES):
                store(logits, row, column, exp(load(logits, row, column) - log_total) * counted)
            store(logits, row, start, (exp(chosen - log_total) - one_hot) * counted)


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
