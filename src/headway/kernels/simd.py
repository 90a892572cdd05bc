"""A vector of float32 lanes for Numba, and matrices addressed by pointer.

Numba's auto-vectoriser gives up on reductions, bf16 and register tiles, so the kernels spell
their vectors out. LLVM maps them to AVX-512, AVX2 or NEON registers.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pickle import UnpicklingError
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba import njit, typeof, types, version_info
from numba.core import cgutils, config
from numba.core.runtime import rtsys
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from headway.kernels.cached import SOURCES

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
FEATURES = {name[1:] for name in _FEATURES.split(",") if name.startswith("+")}
LANES = 16 if "avx512f" in FEATURES else 8
HAS_BF16 = {"avx512f", "avx512bf16"} <= FEATURES

FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)
HALVES = ir.VectorType(ir.IntType(16), LANES)


class Matrix(NamedTuple):
    """A view of fp32 or bf16 memory. One compiled kernel serves both types and any stride."""

    address: int
    row_bytes: int
    column_bytes: int  # 4 for fp32 and 2 for bf16, unless transposed


class _VectorType(types.Type):
    pass


Vector = _VectorType("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


def instruction(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *values)` into a function that kernels can call.

    Scalars passed for a `Vector` fill every lane.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            given = zip(cgutils.unpack_tuple(builder, values[0]), signature.args[0], strict=True)
            cast = [_cast(context, builder, *a, to) for a, to in zip(given, arguments, strict=True)]
            return emit(builder, *cast)

        def signature(typing_context: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        signature.__doc__ = emit.__doc__
        return intrinsic(signature)

    return decorate


def _cast(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted is Matrix:
        return Matrix(*cgutils.unpack_tuple(builder, value))
    if wanted != Vector or given == Vector:
        return context.cast(builder, value, given, wanted)
    return broadcast(builder, context.cast(builder, value, given, types.float32), FLOATS)


def broadcast(builder: Any, scalar: Any, vector_type: Any) -> Any:
    empty = ir.Constant(vector_type, ir.Undefined)
    first = builder.insert_element(empty, scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, WORDS(0))


def call(builder: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, values, **flags)


def _call(builder: Any, name: str, result: Any, *values: Any, **flags: Any) -> Any:
    return call(builder, f"{name}.v{LANES}f32", result, *values, **flags)


def _define_operator(symbol: Any, name: str) -> None:
    @type_callable(symbol)
    def result_type(context: Any) -> Any:
        return lambda left, right: Vector if Vector in (left, right) else None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pair = [
            _cast(context, builder, *a, Vector) for a in zip(values, signature.args, strict=True)
        ]
        return getattr(builder, name)(*pair, flags=["contract"])

    for pair in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(symbol, *pair)(generate)


for _symbols, _name in [
    ((operator.add, operator.iadd), "fadd"),
    ((operator.sub, operator.isub), "fsub"),
    ((operator.mul, operator.imul), "fmul"),
    ((operator.truediv,), "fdiv"),
]:
    for _symbol in _symbols:
        _define_operator(_symbol, _name)


def pointer(builder: Any, matrix: Matrix, row: Any, column: Any, pointee: Any) -> Any:
    offset = builder.add(
        builder.mul(row, matrix.row_bytes), builder.mul(column, matrix.column_bytes)
    )
    # An empty instruction hides that the pointer was an integer. Otherwise LLVM may rewrite it as
    # an offset from null, and then discard stores through it as undefined.
    byte_pointer = ir.IntType(8).as_pointer()
    base = builder.inttoptr(matrix.address, byte_pointer)
    hide = ir.InlineAsm(ir.FunctionType(byte_pointer, [byte_pointer]), "", "=r,0")
    base = builder.call(hide, [base], attrs=["readnone", "nounwind"])
    return builder.bitcast(builder.gep(base, [offset]), pointee.as_pointer())


def _by_type(builder: Any, matrix: Matrix) -> Any:
    return builder.if_else(builder.icmp_signed("==", matrix.column_bytes, ir.IntType(64)(2)))


@instruction(Vector, Matrix, types.int64, types.int64)
def load(builder: Any, matrix: Matrix, row: Any, column: Any) -> Any:
    """`matrix[row, column : column + LANES]`."""
    result = cgutils.alloca_once(builder, FLOATS)
    with _by_type(builder, matrix) as (bf16, fp32):
        with bf16:  # the upper half of a float32
            halves = builder.load(pointer(builder, matrix, row, column, HALVES), align=2)
            words = builder.shl(builder.zext(halves, WORDS), WORDS(16))
            builder.store(builder.bitcast(words, FLOATS), result)
        with fp32:
            floats = builder.load(pointer(builder, matrix, row, column, FLOATS), align=4)
            builder.store(floats, result)
    return builder.load(result)


def to_bf16(builder: Any, vector: Any) -> Any:
    """To the nearest, ties to even. The NaN that arithmetic makes stays a NaN."""
    if HAS_BF16:
        return call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", HALVES, vector)
    words = builder.bitcast(vector, WORDS)
    odd = builder.and_(builder.lshr(words, WORDS(16)), WORDS(1))
    words = builder.add(words, builder.add(odd, WORDS(0x7FFF)))
    return builder.trunc(builder.lshr(words, WORDS(16)), HALVES)


@instruction(types.void, Matrix, types.int64, types.int64, Vector)
def store(builder: Any, matrix: Matrix, row: Any, column: Any, vector: Any) -> None:
    """`matrix[row, column : column + LANES] = vector`."""
    with _by_type(builder, matrix) as (bf16, fp32):
        with bf16:
            halves = to_bf16(builder, vector)
            builder.store(halves, pointer(builder, matrix, row, column, HALVES), align=2)
        with fp32:
            builder.store(vector, pointer(builder, matrix, row, column, FLOATS), align=4)


@instruction(types.float32, Matrix, types.int64, types.int64)
def get(builder: Any, matrix: Matrix, row: Any, column: Any) -> Any:
    """`matrix[row, column]`, of an fp32 matrix."""
    return builder.load(pointer(builder, matrix, row, column, ir.FloatType()))


@instruction(types.void, Matrix, types.int64, types.int64, types.float32)
def put(builder: Any, matrix: Matrix, row: Any, column: Any, value: Any) -> None:
    """`matrix[row, column] = value`, of an fp32 matrix."""
    builder.store(value, pointer(builder, matrix, row, column, ir.FloatType()))


@instruction(types.int64, types.int64, types.int64)
def get_long(builder: Any, address: Any, index: Any) -> Any:
    """From an array of int64."""
    table = Matrix(address, index.type(0), index.type(8))
    return builder.load(pointer(builder, table, index, index, index.type))


@instruction(Vector, Vector)
def fill(builder: Any, value: Any) -> Any:
    """`value` in every lane."""
    return value


@instruction(Vector, Vector)
def count_from(builder: Any, start: Any) -> Any:
    """`start`, `start + 1`, ..."""
    return builder.fadd(start, FLOATS([float(lane) for lane in range(LANES)]))


@instruction(Vector, Vector, Vector, Vector, Vector)
def if_less(builder: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """`then if left < right else otherwise`, lane by lane."""
    return builder.select(builder.fcmp_ordered("<", left, right), then, otherwise)


@instruction(types.float32, Vector)
def sum_lanes(builder: Any, vector: Any) -> Any:
    zero = ir.FloatType()(0)
    return _call(builder, "llvm.vector.reduce.fadd", zero.type, zero, vector, fastmath=["reassoc"])


@instruction(types.float32, Vector)
def max_lanes(builder: Any, vector: Any) -> Any:
    return _call(builder, "llvm.vector.reduce.fmax", ir.FloatType(), vector, fastmath=["nnan"])


@instruction(Vector, Vector)
def log(builder: Any, vector: Any) -> Any:
    return _call(builder, "llvm.log", FLOATS, vector)


@instruction(Vector, Vector)
def sqrt(builder: Any, vector: Any) -> Any:
    return _call(builder, "llvm.sqrt", FLOATS, vector)


@instruction(Vector, Vector)
def rounded(builder: Any, vector: Any) -> Any:
    return _call(builder, "llvm.rint", FLOATS, vector)


@instruction(Vector, Vector)
def _two_to_the(builder: Any, whole: Any) -> Any:
    exponent = builder.add(builder.fptosi(whole, WORDS), WORDS(127))
    return builder.bitcast(builder.shl(exponent, WORDS(23)), FLOATS)


@instruction(Vector, types.int32)
def uniform(builder: Any, counter: Any) -> Any:
    """Numbers in [0, 1) that depend only on `counter + lane`, by MurmurHash3's finaliser."""
    bits = builder.add(broadcast(builder, counter, WORDS), WORDS(list(range(LANES))))
    for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        bits = builder.mul(builder.xor(bits, builder.lshr(bits, WORDS(shift))), WORDS(multiplier))
    return builder.fmul(builder.sitofp(builder.lshr(bits, WORDS(8)), FLOATS), FLOATS(2.0**-24))


helper = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, _nrt=False)


def routine(function: Callable[..., None]) -> Any:
    """A part of kernels that is compiled once, not again for each constant that it is given."""
    known = {Matrix: typeof(Matrix(0, 0, 0)), int: types.int64, float: types.float32}
    *arguments, _ = function.__annotations__.values()
    signature = tuple((known | {bool: types.boolean})[argument] for argument in arguments)
    compiled = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)
    compile_for = compiled.get_call_template
    compiled.get_call_template = lambda *_: compile_for(signature, {})
    return compiled


def _load(cache: Any, signature: Any, context: Any) -> Any:
    """None, if the kernel must be compiled."""
    try:
        if version_info.short == (0, 68):  # known to need none of its compiler, to load a kernel
            rtsys.initialize(context)  # half a second sooner than importing all that it can compile
            return cache._load_overload(signature, context)
        return type(cache).load_overload(cache, signature, context)
    except UnpicklingError, EOFError:  # a file was cut short
        cache.flush()
        return None


def kernel(function: Callable[..., None]) -> Any:
    """Compiled on first use, and cached beside this file or else in the user's cache folder."""
    compiled = njit(error_model="numpy", parallel=True, nogil=True)(function)
    with suppress(RuntimeError):  # no folder can be written to
        compiled.enable_caching()
        # Numba would notice a change to the kernel's own file, but not to what it calls.
        compiled._cache._cache_file._source_stamp = SOURCES
        compiled._cache.load_overload = partial(_load, compiled._cache)
    return compiled


@helper
def maximum(left: Any, right: Any) -> Any:
    return if_less(left, right, right, left)


@helper
def exp(x: Any) -> Any:
    """e^x to float32 rounding, for x up to 88. Zero below -60, well before slow denormals."""
    power = rounded(maximum(x, -60.0) * 1.4426950408889634)
    r = x - power * 0.693359375 + power * 2.12194440e-4  # ln 2 in two parts keeps r exact
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return if_less(x, -60.0, 0.0, series * _two_to_the(power))


@helper
def rough_exp(x: Any) -> Any:
    """e^x to four digits, which is more than bf16 keeps, for x up to 88. It never reaches zero."""
    power = maximum(x * 1.4426950408889634, -100.0)
    whole = rounded(power)
    r = power - whole
    return (0.9999281 + r * (0.6932610 + r * (0.2426111 + r * 0.0551717))) * _two_to_the(whole)


@helper
def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(0.0 - maximum(x, -40.0)))


@helper
def floats(address: int, row_bytes: int) -> Matrix:
    """Its type is known when it is compiled, so loads need not ask."""
    return Matrix(address, row_bytes, 4)


@helper
def at(matrix: Matrix, row: int, column: int) -> Matrix:
    """`matrix[row:, column:]`."""
    address = matrix.address + row * matrix.row_bytes + column * matrix.column_bytes
    return Matrix(address, matrix.row_bytes, matrix.column_bytes)


@helper
def transposed(matrix: Matrix) -> Matrix:
    return Matrix(matrix.address, matrix.column_bytes, matrix.row_bytes)
