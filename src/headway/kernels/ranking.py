"""From rows of logits to tokens, each row within the CPU's cache. See `plain` for the formulas."""

import math
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy.typing import NDArray
from torch import Tensor

from headway.kernels import plain
from headway.kernels.launch import launch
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
    store,
    sum_lanes,
)

_NORMALIZE, _TOP, _SAMPLE = range(3)
_STRIDE = 4 * LANES


@helper
def _largest(row: Matrix, start: int) -> Any:
    left = maximum(load(row, 0, start), load(row, 0, start + LANES))
    return maximum(left, maximum(load(row, 0, start + 2 * LANES), load(row, 0, start + 3 * LANES)))


@helper
def _copy(source: Matrix, out: Matrix, size: int, shift: float) -> None:
    for column in range(0, size, LANES):  # the last vector may overlap the one before it
        start = min(column, size - LANES)
        store(out, 0, start, load(source, 0, start) - shift)


@helper
def _top(row: Matrix, size: int, values: Matrix, places: NDArray[np.int64]) -> None:
    last = len(places) - 1
    for rank in range(len(places)):
        put(values, 0, rank, -math.inf)
        places[rank] = rank
    for start in range(0, size, _STRIDE):
        if max_lanes(_largest(row, start)) <= get(values, 0, last):
            continue
        for column in range(start, start + _STRIDE):
            value, rank = get(row, 0, column), last
            if value > get(values, 0, last):
                while rank and value > get(values, 0, rank - 1):
                    put(values, 0, rank, get(values, 0, rank - 1))
                    places[rank], rank = places[rank - 1], rank - 1
                put(values, 0, rank, value)
                places[rank] = column


@helper
def _from(odds: Matrix, size: int, floor: float) -> tuple[float, float]:
    """How many odds are at least `floor`, and their sum."""
    count, mass = fill(0), fill(0)
    for start in range(0, size, 2 * LANES):
        a, b = load(odds, 0, start), load(odds, 0, start + LANES)
        count += if_less(a, floor, 0.0, 1.0) + if_less(b, floor, 0.0, 1.0)
        mass += if_less(a, floor, 0.0, a) + if_less(b, floor, 0.0, b)
    return sum_lanes(count), sum_lanes(mass)


@helper
def _sample(odds: Matrix, size: int, total: float, top_k: int, top_p: float, draw: float) -> int:
    """The lowest odds that are allowed are found by bisection, which needs no sorting."""
    floor = 1e-30
    for limit in range(2):
        most, enough = (top_k, math.inf) if limit == 0 else (size, top_p * total)
        above, between, beyond = 2.0, float(size), 0.0
        while (top_k if limit == 0 else top_p < 1) and between - beyond > 1:
            middle = float(np.float32(math.sqrt(floor * above)))
            if not floor < middle < above:
                break
            count, mass = _from(odds, size, middle)
            if count >= most or mass >= enough:
                floor, between, total = middle, count, mass
            else:
                above, beyond = middle, count
    left, chosen = draw * total, 0
    for start in range(0, size, LANES):
        part = load(odds, 0, start)
        mass = sum_lanes(if_less(part, floor, 0.0, part))
        chosen = start if mass else chosen
        if mass and mass >= left:
            break
        left -= mass
    for column in range(chosen, chosen + LANES):
        if get(odds, 0, column) >= floor:
            chosen, left = column, left - get(odds, 0, column)
            if left <= 0:
                break
    return chosen


@kernel
def _rank(
    op: int, logits: Matrix, size: int, values: Matrix, places: NDArray[np.int64],
    temperature: float, top_k: int, top_p: float, scratch: Matrix, threads: int,
) -> None:  # fmt: skip
    for thread in prange(threads):
        own = floats(at(scratch, np.int64(thread), 0).address, 0)
        for number in range(np.int64(thread), len(places), threads):
            row, peaks, sums = floats(at(logits, number, 0).address, 0), fill(-math.inf), fill(0)
            for column in range(size, size + _STRIDE, LANES):
                store(own, 0, column, peaks)
            _copy(row, own, size, 0.0)
            if op == _TOP:
                _top(own, size, at(values, number, 0), places[number])
                continue
            for start in range(0, size, _STRIDE):
                peaks = maximum(peaks, _largest(own, start))
            peak = max_lanes(peaks)
            for column in range(0, size + 2 * LANES, LANES):
                odds = exp((load(own, 0, column) - peak) * (1 / temperature))
                sums += odds
                if op == _SAMPLE:
                    store(own, 0, column, odds)
            if op == _SAMPLE:
                draw = get(values, number, 0)
                places[number, 0] = _sample(own, size, sum_lanes(sums), top_k, top_p, draw)
            else:
                _copy(own, row, size, peak + math.log(sum_lanes(sums)))


def _run(op: int, logits: Tensor, values: Tensor, *settings: float) -> np.ndarray:
    size, threads = logits.shape[1], min(len(logits), torch.get_num_threads())
    places, scratch = (
        np.empty(values.shape, np.int64),
        logits.new_empty(threads, size + 2 * _STRIDE),
    )
    launch(_rank, op, logits, size, values, places, *settings or (1.0, 0, 1.0), scratch, threads)
    return places


def _fits(logits: Tensor) -> bool:
    return logits.dtype == torch.float32 and logits.stride(1) == 1 and logits.shape[1] >= LANES


def log_odds(logits: Tensor) -> Tensor:
    if not _fits(logits):
        return plain.log_odds(logits)
    _run(_NORMALIZE, logits, logits.new_empty(len(logits), 1))
    return logits


def likeliest(scores: Tensor, count: int) -> tuple[np.ndarray, np.ndarray]:
    if not _fits(scores):
        return plain.likeliest(scores, count)
    places = _run(_TOP, scores, values := scores.new_empty(len(scores), count))
    return values.numpy(), places


def sample(
    logits: Tensor, draws: list[float], temperature: float, top_k: int, top_p: float
) -> list[int]:
    if not _fits(logits):
        return plain.sample(logits, draws, temperature, top_k, top_p)
    settings = float(temperature), min(top_k, logits.shape[1]), float(top_p)
    return _run(_SAMPLE, logits, logits.new_tensor(draws)[:, None], *settings)[:, 0].tolist()
