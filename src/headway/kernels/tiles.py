"""The innermost loop of every product, and the instructions that feed it.

Both operands are 32-bit words, each holding one fp32 value, two of bf16 or four of int8. The right
operand lies in panels, `[word, LANES]`, so that one load brings a word of each of LANES outputs.
For values that the CPU cannot multiply as they are, the left operand has twice the bits, and each
word of the right one is widened to two as it is loaded.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from headway.kernels.simd import (
    FEATURES,
    FLOATS,
    HALVES,
    HAS_BF16,
    LANES,
    WORDS,
    Matrix,
    Vector,
    broadcast,
    call,
    instruction,
    pointer,
    routine,
    to_bf16,
)

FP32, BF16, INT8 = 4, 2, 1  # a kind of number goes by its bytes
WIDENED = 8  # added to the kind of the right operand
HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
ROWS = 8 if LANES == 16 else 6  # of a tile, whose sums must fit in the CPU's vector registers
LINE = 4 * LANES  # bytes in a row of a panel
_BYTE, _WORD, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)


def _dot_fp32(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    product = builder.fmul(*(builder.bitcast(each, FLOATS) for each in (w, x)), flags=["contract"])
    return builder.fadd(sums, product, flags=["contract"])


def _dot_bf16(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, w, x)


def _dot_int8(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    """w is unsigned and x is signed."""
    return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, w, x)


def _dot_int16(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    if ("avx512bw" if LANES == 16 else "avx2") in FEATURES:
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        w, x = (builder.bitcast(each, _SHORTS) for each in (w, x))
        sums = builder.add(sums, call(builder, name, WORDS, w, x))
        # Without this empty instruction, LLVM regroups the sums, and runs out of registers.
        return builder.asm(ir.FunctionType(WORDS, [WORDS]), "", "=v,0", [sums], side_effect=True)
    for shift in 0, 16:
        a, b = (builder.ashr(builder.shl(each, WORDS(shift)), WORDS(16)) for each in (w, x))
        sums = builder.add(sums, builder.mul(a, b))
    return sums


_DOTS = {FP32: _dot_fp32, BF16 + WIDENED: _dot_fp32}
_DOTS |= {INT8: _dot_int8} if HAS_VNNI else {INT8 + WIDENED: _dot_int16}
_DOTS |= {BF16: _dot_bf16} if HAS_BF16 else {}


def _widen(builder: Any, kind: int, w: Any, odd: int) -> Any:
    """The values at even or odd places."""
    if kind == BF16 + WIDENED:
        return builder.and_(w, WORDS(-0x10000)) if odd else builder.shl(w, WORDS(16))
    if kind == INT8 + WIDENED:
        w = builder.bitcast(w, _SHORTS)
        w = builder.lshr(w, _SHORTS(8)) if odd else builder.and_(w, _SHORTS(0xFF))
    return builder.bitcast(w, WORDS)


def _prefetch(builder: Any, address: Any, locality: int) -> None:
    settings = _WORD(0), _WORD(locality), _WORD(1)
    place = builder.inttoptr(address, _BYTE.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), place, *settings)


def _emit_tile(
    builder: Any, kind: int, rows: int, x: Matrix, w: Matrix, depth: Any, out: Matrix,
    keep: Any, coming: Matrix,
) -> None:  # fmt: skip
    is_whole, parts = kind & INT8, 2 if kind & WIDENED else 1
    of_sums = WORDS if is_whole else FLOATS
    places = [(row, side) for row in range(rows) for side in range(2)]
    outs = {(r, s): pointer(builder, out, _LONG(r), _LONG(s * LANES), FLOATS) for r, s in places}
    sums = {place: cgutils.alloca_once(builder, of_sums) for place in places}
    for place in places:
        builder.store(of_sums(None), sums[place])
    with builder.if_then(cgutils.false_bit if is_whole else keep):
        for place in places:
            before = builder.load(outs[place], align=4)
            builder.store(builder.bitcast(before, of_sums), sums[place])
    with cgutils.for_range(builder, depth) as loop:
        loaded = [builder.load(pointer(builder, w, _LONG(s), loop.index, WORDS), align=4)
                  for s in range(2)]  # fmt: skip
        soon = builder.add(coming.address, builder.mul(loop.index, coming.column_bytes))
        _prefetch(builder, soon, 2)
        _prefetch(builder, builder.add(soon, coming.row_bytes), 2)
        for part in range(parts):
            panels = [_widen(builder, kind, each, part) for each in loaded]
            column = builder.add(builder.mul(loop.index, _LONG(parts)), _LONG(part))
            for row in range(rows):
                word = builder.load(pointer(builder, x, _LONG(row), column, _WORD))
                word = broadcast(builder, word, WORDS)
                for side, panel in enumerate(panels):
                    total = sums[row, side]
                    builder.store(_DOTS[kind](builder, builder.load(total), panel, word), total)
    for place in places:
        total = builder.load(sums[place])
        total = builder.sitofp(total, FLOATS) if is_whole else total
        builder.store(total, outs[place], align=4)


@instruction(
    types.void, types.int64, types.int64, Matrix, Matrix, types.int64, Matrix, types.boolean, Matrix
)
def _tile(builder: Any, kind: Any, rows: Any, x: Matrix, w: Matrix, *others: Any) -> None:
    """A loop for each kind and number of rows, so that each keeps its sums in registers."""
    depth, out, keep, coming = others
    if LANES < 16:  # inlined or unrolled, a loop outgrows 16 registers, and halves in speed
        builder.function.attributes.add("noinline")
        builder.function.attributes.add("optsize")
    x, out = (each._replace(column_bytes=_LONG(4)) for each in (x, out))
    w, done = w._replace(column_bytes=_LONG(LINE)), builder.append_basic_block()
    switch = builder.switch(builder.add(builder.mul(kind, _LONG(ROWS)), rows), done)
    for each in _DOTS:
        for count in range(1, ROWS + 1):
            switch.add_case(each * ROWS + count, block := builder.append_basic_block())
            builder.position_at_end(block)
            _emit_tile(builder, each, count, x, w, depth, out, keep, coming)
            builder.branch(done)
    builder.position_at_end(done)


@routine
def tile(
    kind: int, rows: int, x: Matrix, w: Matrix, depth: int, out: Matrix, keep: bool, coming: Matrix
) -> None:
    """out[:rows, : 2 LANES] = x @ w over `depth` words, plus out if `keep` (but not in int8).

    The two "rows" of w are panels. Meanwhile, the memory at `coming` is fetched, a column a word.
    """
    _tile(kind, rows, x, w, depth, out, keep, coming)


@instruction(types.void, Matrix)
def prefetch(builder: Any, matrix: Matrix) -> None:
    _prefetch(builder, matrix.address, 3)


@instruction(types.void, Matrix, types.int64, types.int64, Vector)
def store_int8(builder: Any, matrix: Matrix, row: Any, column: Any, whole: Any) -> None:
    """The lowest byte of each whole number."""
    narrow = ir.VectorType(_BYTE, LANES)
    values = builder.trunc(builder.fptosi(whole, WORDS), narrow)
    builder.store(values, pointer(builder, matrix, row, column, narrow), align=1)


@instruction(types.void, Matrix, types.int64, types.int64, Vector)
def store_int16(builder: Any, matrix: Matrix, row: Any, column: Any, whole: Any) -> None:
    """Each four in the order that int8 is widened in: the even places, then the odd ones."""
    order = WORDS([lane + (0, 1, -1, 0)[lane % 4] for lane in range(LANES)])
    values = builder.trunc(builder.fptosi(whole, WORDS), HALVES)
    values = builder.shuffle_vector(values, values, order)
    builder.store(values, pointer(builder, matrix, row, column, HALVES), align=2)


@instruction(Vector, Vector, Vector)
def paired(builder: Any, first: Any, second: Any) -> Any:
    """Words of two bf16 values."""
    order = [lane + side * LANES for lane in range(LANES) for side in range(2)]
    halves = (builder.bitcast(to_bf16(builder, each), HALVES) for each in (first, second))
    woven = builder.shuffle_vector(*halves, ir.VectorType(_WORD, 2 * LANES)(order))
    return builder.bitcast(woven, FLOATS)


@instruction(Vector, Vector)
def first_of_pairs(builder: Any, words: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(words, WORDS), WORDS(16)), FLOATS)


@instruction(Vector, Vector)
def mix_lanes(builder: Any, vector: Any) -> Any:
    """The Hadamard transform of the lanes."""
    for gap in (1 << bit for bit in range(LANES.bit_length() - 1)):
        others = builder.shuffle_vector(vector, vector, WORDS([n ^ gap for n in range(LANES)]))
        signs = FLOATS([-1.0 if lane & gap else 1.0 for lane in range(LANES)])
        signed = builder.fmul(vector, signs, flags=["contract"])
        vector = builder.fadd(others, signed, flags=["contract"])
    return vector
