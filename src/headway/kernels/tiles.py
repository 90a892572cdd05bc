"""The innermost loop of every product, and the instructions that feed it.

Both operands are 32-bit words, each holding one fp32 value, two of bf16 or four of int8. The right
operand lies in panels, `[word, LANES]`, so that one load brings a word of each of LANES outputs.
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
ROWS = LANES // 2  # of a tile, whose sums then take half the CPU's vector registers
LINE = 4 * LANES  # bytes in a row of a panel
_BYTE, _WORD, _LONG = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _dot_fp32(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    product = builder.fmul(*(builder.bitcast(each, FLOATS) for each in (w, x)), flags=["contract"])
    return builder.fadd(sums, product, flags=["contract"])


def _dot_bf16(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, w, x)


def _dot_int8(builder: Any, sums: Any, w: Any, x: Any) -> Any:
    """w is unsigned and x is signed. All three forms are exact."""
    if ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, sums, w, x)
    in_pairs = ("avx512bw" if LANES == 16 else "avx2") in FEATURES
    bits = 16 if in_pairs else 32
    wide = ir.VectorType(ir.IntType(bits), 32 * LANES // bits)
    for shift in range(0, bits, 8):
        a, b = (builder.shl(builder.bitcast(each, wide), wide(shift)) for each in (w, x))
        a, b = builder.lshr(a, wide(bits - 8)), builder.ashr(b, wide(bits - 8))
        name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        product = call(builder, name, WORDS, a, b) if in_pairs else builder.mul(a, b)
        sums = builder.add(sums, product)
    return sums


_DOTS = {FP32: _dot_fp32, INT8: _dot_int8} | ({BF16: _dot_bf16} if HAS_BF16 else {})


def _prefetch(builder: Any, address: Any, locality: int) -> None:
    settings = _WORD(0), _WORD(locality), _WORD(1)
    place = builder.inttoptr(address, _BYTE.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), place, *settings)


def _emit_tile(
    builder: Any, kind: int, rows: int, x: Matrix, w: Matrix, depth: Any, out: Matrix,
    keep: Any, coming: Matrix,
) -> None:  # fmt: skip
    of_sums = WORDS if kind == INT8 else FLOATS
    places = [(row, side) for row in range(rows) for side in range(2)]
    outs = {(r, s): pointer(builder, out, _LONG(r), _LONG(s * LANES), FLOATS) for r, s in places}
    sums = {place: cgutils.alloca_once(builder, of_sums) for place in places}
    for place in places:
        builder.store(of_sums(None), sums[place])
    with builder.if_then(keep if kind != INT8 else cgutils.false_bit):
        for place in places:
            before = builder.load(outs[place], align=4)
            builder.store(builder.bitcast(before, of_sums), sums[place])
    with cgutils.for_range(builder, depth) as loop:
        panels = [builder.load(pointer(builder, w, _LONG(s), loop.index, WORDS), align=4)
                  for s in range(2)]  # fmt: skip
        soon = builder.add(coming.address, builder.mul(loop.index, coming.column_bytes))
        _prefetch(builder, soon, 2)
        _prefetch(builder, builder.add(soon, coming.row_bytes), 2)
        for row in range(rows):
            word = builder.load(pointer(builder, x, _LONG(row), loop.index, _WORD))
            word = broadcast(builder, word, WORDS)
            for side, panel in enumerate(panels):
                total = sums[row, side]
                builder.store(_DOTS[kind](builder, builder.load(total), panel, word), total)
    for place in places:
        total = builder.load(sums[place])
        total = builder.sitofp(total, FLOATS) if kind == INT8 else total
        builder.store(total, outs[place], align=4)


@instruction(
    types.void, types.int64, types.int64, Matrix, Matrix, types.int64, Matrix, types.boolean, Matrix
)
def _tile(builder: Any, kind: Any, rows: Any, x: Matrix, w: Matrix, *others: Any) -> None:
    """A loop for each kind and number of rows, so that each keeps its sums in registers."""
    depth, out, keep, coming = others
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
