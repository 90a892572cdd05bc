"""x Wᵀ for weights that were laid out beforehand, in fp32, bf16 or int8.

int8 has one scale for each row of x and of W. A few large values would leave the others no
precision, so both sides are first turned by the same Hadamard matrix, which spreads each value over
its block and leaves the product as it is (Ashkboos et al., 2024).
"""

import math
from typing import Any

import numpy as np
from numba import prange

from headway.kernels.simd import (
    LANES,
    Matrix,
    at,
    exp,
    fill,
    floats,
    get,
    helper,
    if_less,
    kernel,
    load,
    max_lanes,
    maximum,
    put,
    rounded,
    routine,
    sigmoid,
    store,
    sum_lanes,
)
from headway.kernels.tiles import (
    BF16,
    FP32,
    INT8,
    LINE,
    ROWS,
    WIDENED,
    mix_lanes,
    prefetch,
    store_int8,
    store_int16,
    tile,
)

BLOCK = 64  # inputs are padded to a multiple of this
HEADER = 64  # bytes before a row of x: its scale, its offset and its shift
ACTIVATIONS = None, "relu", "relu2", "gelu", "gelu_tanh", "silu", "tanh"


@helper
def padded(width: int) -> int:
    return (width + BLOCK - 1) // BLOCK * BLOCK


@helper
def _size(x: Any) -> Any:
    return maximum(x, 0.0 - x)


@helper
def _spread(x: Matrix, factors: Matrix, out: Matrix, width: int) -> float:
    """out = the Hadamard transform of each block of x * factors. Returns its largest size."""
    peak = fill(0)
    for start in range(0, padded(width), 4 * LANES):
        one, two, three = start + LANES, start + 2 * LANES, start + 3 * LANES
        a = load(x, 0, start) * load(factors, 0, start) if start < width else fill(0)
        b = load(x, 0, one) * load(factors, 0, one) if one < width else fill(0)
        c = load(x, 0, two) * load(factors, 0, two) if two < width else fill(0)
        d = load(x, 0, three) * load(factors, 0, three) if three < width else fill(0)
        for column in start, one, two, three:
            prefetch(at(x, 1, column))
        a, b, c, d = mix_lanes(a + b), mix_lanes(a - b), mix_lanes(c + d), mix_lanes(c - d)
        store(out, 0, start, a + c)
        store(out, 0, one, b + d)
        store(out, 0, two, a - c)
        store(out, 0, three, b - d)
        peak = maximum(peak, maximum(_size(a) + _size(c), _size(b) + _size(d)))
    if 4 * LANES < BLOCK:  # one more doubling, where vectors are short
        peak = fill(0)
        for start in range(0, padded(width), BLOCK):
            for column in range(start, start + 4 * LANES, LANES):
                a, b = load(out, 0, column), load(out, 0, column + 4 * LANES)
                store(out, 0, column, a + b)
                store(out, 0, column + 4 * LANES, a - b)
                peak = maximum(peak, _size(a) + _size(b))
    return max_lanes(peak)


@routine
def narrow(
    x: Matrix, factors: int, centre: int, out: int, width: int, kind: int, zero: float, scratch: int
) -> None:
    """A row as an operand of this kind, after a header. In int8, `zero` stands for 0."""
    row, header, values = floats(x.address, x.row_bytes), floats(out, 0), out + HEADER
    shift, scale, total = fill(0), np.float32(1), fill(0)
    for column in range(0, width if centre else 0, LANES):
        shift += load(row, 0, column) * load(floats(centre, 0), 0, column)
    if kind & INT8:
        spread = floats(scratch, 0)
        scale = np.float32(max(_spread(row, floats(factors, 0), spread, width), 1e-30) / 127)
        for column in range(0, padded(width), LANES):
            whole = rounded(load(spread, 0, column) * (1 / scale))
            if kind & WIDENED:
                store_int16(Matrix(values, 0, 2), 0, column, whole)
            else:
                store_int8(Matrix(values, 0, 1), 0, column, whole + zero)
            total += whole
    else:
        for column in range(0, padded(width), LANES):
            prefetch(at(row, 1, column))
            value = load(row, 0, column) if column < width else fill(0)
            store(Matrix(values, 0, FP32 if kind & WIDENED else kind), 0, column, value)
    put(header, 0, 0, scale)
    put(header, 0, 1, 128 * sum_lanes(total))  # what the weights' zero adds to each product
    put(header, 0, 2, sum_lanes(shift))


@kernel
def pack(
    weight: Matrix, factors: Matrix, centre: Matrix, panels: Matrix, scales: Matrix,
    outputs: int, width: int, kind: int, scratch: Matrix, threads: int,
) -> None:  # fmt: skip
    """The rows of `weight`, less any `centre`, as panels."""
    count, words = (outputs + LANES - 1) // LANES, padded(width) * kind // 4
    for thread in prange(threads):
        row = floats(at(scratch, np.int64(thread), 0).address, 0)
        spread, out = at(row, 0, padded(width)).address, at(row, 0, 2 * padded(width)).address
        for panel in range(np.int64(thread) * count // threads, (thread + 1) * count // threads):
            lines = floats(at(panels, panel, 0).address, LINE)
            for lane in range(LANES):
                output = min(panel * LANES + lane, outputs - 1)
                for column in range(0, width, LANES):
                    value = load(weight, output, column)
                    value -= load(centre, 0, column) if centre.address else fill(0)
                    store(row, 0, column, value)
                narrow(row, factors.address, 0, out, width, kind, 128.0, spread)
                put(scales, panel, lane, get(floats(out, 0), 0, 0) / (BLOCK if kind == INT8 else 1))
                for word in range(words):
                    put(lines, word, lane, get(floats(out + HEADER, 0), 0, word))


@helper
def _rough_gelu(x: Any) -> Any:
    """To 2e-4, which is less than rounding the next operand costs. A minimax fit on [-4, 4]."""
    x = maximum(x, -4.0)
    near = if_less(4.0, x, 4.0, x)
    s = near * near
    series = -8.12192034e-4 + s * (4.77643392e-5 + s * (-1.58884897e-6 + s * 2.25886167e-8))
    series = 0.397870306 + s * (-0.0645544645 + s * (8.76371391e-3 + s * series))
    return x * (0.5 + near * series)


@helper
def _activate(x: Any, activation: int, kind: int) -> Any:
    """By its place in ACTIVATIONS."""
    if activation < 3:
        positive = if_less(x, 0.0, 0.0, x)
        return positive if activation == 1 else positive * positive
    if activation == 3 and kind != FP32 and kind != BF16 + WIDENED:
        return _rough_gelu(x)
    if activation == 3:  # by erfc, to 2e-7 (Abramowitz and Stegun, 7.1.26)
        t = 1 / (1 + _size(x) * (0.3275911 / math.sqrt(2)))
        series = 1.421413741 + t * (-1.453152027 + t * 1.061405429)
        tail = t * (0.127414796 + t * (-0.142248368 + t * 0.5 * series)) * exp(x * x * -0.5)
        return x * if_less(x, 0.0, tail, 1 - tail)
    # The rest are built on σ, since tanh(y) = 2σ(2y) - 1.
    cubic = 1.5957691216 * 0.044715 if activation == 4 else 0.0
    linear = 1.5957691216 if activation == 4 else 1.0 if activation == 5 else 2.0
    share = sigmoid(x * (linear + x * x * cubic))
    return x * share if activation < 6 else 2 * share - 1


@routine
def multiply(
    x: Matrix, panels: Matrix, scales: int, bias: int, residual: Matrix, out: Matrix,
    rows: int, first: int, last: int, gate: int, activation: int, kind: int, scratch: int,
) -> None:  # fmt: skip
    """residual + activation(x Wᵀ + bias), for the outputs of panels `first` to `last`.

    With a `gate`, each activation is multiplied by the output that is so many panels further on.
    """
    x, out = floats(x.address, x.row_bytes), floats(out.address, out.row_bytes)
    residual, sums = floats(residual.address, residual.row_bytes), floats(scratch, 2 * LINE)
    most = ROWS - 1 if LANES < 16 and kind == INT8 + WIDENED else ROWS  # it needs spare registers
    size, stride, tiles = panels.row_bytes, 1 if gate else 2, (rows + most - 1) // most
    for panel in range(first, last, stride):
        other = panel + gate if gate else min(panel + 1, last - 1)
        w = floats(at(panels, panel, 0).address, (other - panel) * size)
        left, right = panel * LANES, other * LANES
        left_scale, right_scale = (
            load(floats(scales, 0), 0, left),
            load(floats(scales, 0), 0, right),
        )
        left_bias = load(floats(bias, 0), 0, left) if bias else fill(0)
        right_bias = load(floats(bias, 0), 0, right) if bias else fill(0)
        for number in range(tiles):
            top = number * rows // tiles
            count = (number + 1) * rows // tiles - top
            for row in range(top, top + count):
                for column in left, left + LANES:
                    prefetch(at(out, row, column))
                    prefetch(at(residual if residual.address else out, row, column))
            # Each tile fetches its share of the next panels.
            share = w.address + stride * size + number * size // tiles
            coming = Matrix(share, w.row_bytes, (LINE + tiles - 1) // tiles)
            tile(kind, count, at(x, top, HEADER // 4), w, size // LINE, sums, False, coming)
            for row in range(top, top + count):
                scale, offset, shift = get(x, row, 0), get(x, row, 1), get(x, row, 2)
                a, b = load(sums, row - top, 0), load(sums, row - top, LANES)
                a = (a - offset) * (left_scale * scale) + (left_bias + shift)
                b = (b - offset) * (right_scale * scale) + (right_bias + shift)
                if gate:
                    store(out, row, left, _activate(a, activation, kind) * b)
                    continue
                if activation:
                    a, b = _activate(a, activation, kind), _activate(b, activation, kind)
                if residual.address:
                    a, b = a + load(residual, row, left), b + load(residual, row, right)
                store(out, row, left, a)
                store(out, row, right, b)
