"""Running a list of steps in one call, so that a pass through the layers costs no Python.

Each step is cut into jobs. A thread takes the next job once all those of earlier steps are done, so
a thread that the system has paused holds up the others only if it was in the middle of one.

Many sequences are dealt into shares, which go through the steps apart. A thread does its own share,
whose rows then never leave its core, before it helps with the others.
"""

import ctypes
import math
import sys
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, prange, types
from numpy.typing import NDArray

from headway.kernels import paged
from headway.kernels.matmul import multiply, narrow
from headway.kernels.rowwise import rotate_row
from headway.kernels.simd import (
    LANES,
    Matrix,
    at,
    fill,
    floats,
    get_long,
    helper,
    instruction,
    kernel,
    load,
    store,
    sum_lanes,
)
from headway.kernels.tiles import ROWS, prefetch

NARROW, RMS_NORM, LAYER_NORM, ROTATE, GATHER, MULTIPLY, ATTEND = range(7)
_WHOLE = [
    "op",
    "rows",  # their kind: a column of `bounds`
    *("x", "y", "z", "extra", "out"),  # places in `views`; 0 is nothing
    *("width", "size"),  # of a row, and of a head or a panel within it
    *("weight", "scales", "bias"),  # addresses
    *("operand", "inputs", "factors", "centre"),  # see matmul.narrow
    *("kind", "activation", "gate"),
    *("plan", "queries", "layer", "group", "back", "ahead"),  # of attention
]
STEP = np.dtype([*((name, np.int64) for name in _WHOLE), ("number", np.float64)])
# A row of a plan: where a sequence's queries and new keys are, how many keys came before, the table
# of their pages, and a page to copy into the last of those first.
QUERY, QUERIES, KEY, NEW, PAST, PAGES, ORIGIN = range(7)
COUNTERS = 128  # bytes for each share, at the start of the scratch
_ROWS_AT_ONCE = 256  # of a product: they stay in the CPU's cache while the panels go by
_SPINS = 2000

if sys.platform == "win32":
    _yield = ctypes.windll.kernel32.SwitchToThread
else:
    _yield = ctypes.CDLL(None).sched_yield
binding.add_symbol("headway_yield", ctypes.cast(_yield, ctypes.c_void_p).value)
_let_others_run = types.ExternalFunction("headway_yield", types.int32())
_part = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


def _counter(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@instruction(types.int64, types.int64)
def _read(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_counter(builder, address), "acquire", 8)


@instruction(types.int64, types.int64)
def _count_up(builder: Any, address: Any) -> Any:
    return builder.atomic_rmw("add", _counter(builder, address), ir.IntType(64)(1), "release")


@instruction(types.boolean, types.int64, types.int64)
def _count_up_from(builder: Any, address: Any, value: Any) -> Any:
    """Unless another thread got there first."""
    after = builder.add(value, value.type(1))
    swap = builder.cmpxchg(_counter(builder, address), value, after, "acquire", "acquire")
    return builder.extract_value(swap, 1)


@helper
def _view(views: Any, number: int) -> Matrix:
    return floats(views[number, 0], views[number, 1])


@helper
def _norm(step: Any, x: Matrix, out: Matrix) -> None:
    sums, squares = fill(0), fill(0)
    for column in range(0, step.size if step.op == LAYER_NORM else 0, LANES):
        sums += load(x, 0, column)
    mean = sum_lanes(sums) / step.size
    for column in range(0, step.size, LANES):
        value = load(x, 0, column) - mean
        squares += value * value
    scale = 1 / math.sqrt(sum_lanes(squares) / step.size + step.number)
    for column in range(0, step.size, LANES):
        prefetch(at(x, 1, column))
        prefetch(at(out, 1, column))
        value = (load(x, 0, column) - mean) * scale
        if step.weight:
            value *= load(floats(step.weight, 0), 0, column)
        if step.bias:
            value += load(floats(step.bias, 0), 0, column)
        store(out, 0, column, value)


@_part
def _row_job(step: Any, views: Any, top: int, bottom: int, scratch: int) -> None:
    x, out, y = _view(views, step.x), _view(views, step.out), _view(views, step.y)
    for row in range(top, bottom):
        if step.op == ROTATE:
            rotate_row(x, y, _view(views, step.z), out, row, step.width, step.size // 2, 1)
        elif step.op == GATHER:
            for column in range(0, step.width, LANES):
                store(out, row, column, load(x, get_long(y.address, row), column))
        elif step.op != NARROW:
            for start in range(0, step.width, step.size):
                _norm(step, at(x, row, start), at(out, row, start))
        if step.operand:  # for the product that comes next
            source = at(x if step.op == NARROW else out, row, 0)
            to = at(_view(views, step.operand), row, 0).address
            narrow(source, step.factors, step.centre, to, step.inputs, step.kind, 0.0, scratch)


@_part
def _product_job(
    step: Any, views: Any, start: int, rows: int, job: int, jobs: int, scratch: int
) -> None:
    blocks, panels = (rows + _ROWS_AT_ONCE - 1) // _ROWS_AT_ONCE, step.width // LANES
    runs, stride = jobs // blocks, 1 if step.gate else 2
    (block, run), units = divmod(job, runs), (panels + stride - 1) // stride
    top, bottom = start + block * rows // blocks, start + (block + 1) * rows // blocks
    multiply(
        at(_view(views, step.x), top, 0), floats(step.weight, step.size), step.scales, step.bias,
        at(_view(views, step.y), top, 0), at(_view(views, step.out), top, 0), bottom - top,
        run * units // runs * stride, min(panels, (run + 1) * units // runs * stride),
        step.gate, step.activation, step.kind, scratch,
    )  # fmt: skip


@helper
def _count(bounds: Any, share: int, kind: int) -> int:
    return bounds[share + 1, kind] - bounds[share, kind]


@helper
def _parts(step: Any, sequences: int, queries: int, threads: int) -> int:
    """How many threads share one head's queries: several, if the heads are few and long."""
    heads, long = step.width // step.size // step.group, queries > 8 * ROWS * sequences
    return threads if long and sequences * heads < 4 * threads else 1


@_part
def _attend(step: Any, views: Any, unit: int, parts: int, scratch: int) -> None:
    d_k, heads = step.size, step.width // step.size // step.group
    (sequence, head), part = divmod(unit // parts, heads), unit % parts
    plan = at(_view(views, step.plan), sequence, 0).address
    query, key = get_long(plan, QUERY), get_long(plan, KEY)
    past, new, origin = get_long(plan, PAST), get_long(plan, NEW), get_long(plan, ORIGIN)
    size = 2 * paged.PAGE * d_k * step.kind
    pages = Matrix(get_long(plan, PAGES), (step.layer * heads + head) * size, 8)
    if not pages.address:
        pages, scratch = Matrix(scratch, size, 0), scratch + (new // paged.PAGE + 1) * size
    if origin:
        paged.copy_last(origin + pages.row_bytes, pages, past, d_k, step.kind)
    k, v = at(_view(views, step.y), key, head * d_k), at(_view(views, step.z), key, head * d_k)
    paged.remember(k, v, pages, past, new, d_k, step.kind, scratch)
    first = head * step.group
    paged.attend(
        at(_view(views, step.x), query, first * d_k), at(_view(views, step.extra), first, 0), pages,
        at(_view(views, step.out), query, first * d_k), get_long(plan, QUERIES), past + new,
        step.group, d_k, step.number, step.back, step.ahead, part, parts, step.kind, scratch,
    )  # fmt: skip


@helper
def _jobs(step: Any, rows: int, queries: int, threads: int) -> int:
    """Small steps get one a thread. Large ones get more, so that the threads end together."""
    if step.op == ATTEND:
        heads = rows * step.width // step.size // step.group
        return min(heads * _parts(step, rows, queries, threads), 6 * threads)
    if step.op == MULTIPLY:
        work = step.width // LANES * step.size * (rows + 16)
        runs = min(step.width // (2 * LANES), threads * min(6, 1 + work // (threads << 25)))
        return max(1, runs) * ((rows + _ROWS_AT_ONCE - 1) // _ROWS_AT_ONCE)
    return min((rows + 3) // 4, threads * (1 + rows // 128))


@_part
def _work(
    steps: Any, views: Any, bounds: Any, share: int, threads: int, counters: int, scratch: int
) -> None:
    taken, done, first = counters, counters + 8, 0
    for index in range(len(steps)):
        step, spins = steps[index], 0
        start, rows = bounds[share, step.rows], _count(bounds, share, step.rows)
        queries = _count(bounds, share, step.queries)
        jobs = _jobs(step, rows, queries, threads)
        while _read(done) < first:
            spins += 1
            if spins > _SPINS:
                _let_others_run()
        while True:
            job = _read(taken) - first
            if job >= jobs:
                break
            if not _count_up_from(taken, first + job):
                continue
            if step.op == MULTIPLY:
                _product_job(step, views, start, rows, job, jobs, scratch)
            elif step.op == ATTEND:
                parts = _parts(step, rows, queries, threads)
                each = step.width // step.size // step.group * parts  # units of a sequence
                for unit in range(job * rows * each // jobs, (job + 1) * rows * each // jobs):
                    _attend(step, views, start * each + unit, parts, scratch)
            else:
                top, bottom = start + job * rows // jobs, start + (job + 1) * rows // jobs
                _row_job(step, views, top, bottom, scratch)
            _count_up(done)
        first += jobs


@kernel
def run(
    steps: NDArray[Any], views: NDArray[np.int64], bounds: NDArray[np.int64],
    scratch: int, scratch_bytes: int, threads: int,
) -> None:  # fmt: skip
    """A view is an address and the bytes of a row. `bounds` is `[shares + 1, kinds of rows]`."""
    shares = len(bounds) - 1
    for number in range(shares):
        store(floats(scratch, COUNTERS), number, 0, 0.0)
    for thread in prange(threads):
        own = scratch + shares * COUNTERS + np.int64(thread) * scratch_bytes
        for turn in range(shares):
            share = int(np.int64(thread) * shares // threads + turn) % shares
            _work(steps, views, bounds, share, threads, scratch + share * COUNTERS, own)
