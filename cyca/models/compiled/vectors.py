"""A register of float32 values as a Numba type. LLVM turns its operations into any processor's instructions.

Arrays are addressed by the number of an element, whatever their shape, and nothing is checked.
"""

import math
import operator
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils, codegen, types
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Any = numba.extending.intrinsic  # its stubs take the typing context for an argument
_chosen = numba.config.CPU_FEATURES  # type: ignore[attr-defined]
_FEATURES = (codegen.get_host_cpu_features() if _chosen is None else _chosen).split(",")
HAS_AVX2 = "+avx2" in _FEATURES
LANES = 16 if "+avx512bw" in _FEATURES and torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
LINE_BYTES, LINE = 64, 16  # a cache line, and the floats in it
INT32 = ir.IntType(32)
FLOATS, INTEGERS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT32, LANES)
_FAST = ("contract",)
_POWER_SERIES = [math.log(2) ** order / math.factorial(order) for order in range(7)]  # of 2 ** x


class _Vector(types.Type):
    pass


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


_VECTOR = _Vector("Vector")


def pointer(context: Any, builder: Any, kind: Any, array: Any, at: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [at])


def read(builder: Any, address: Any, kind: ir.Type) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1, typ=kind)


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, LANES)(ir.Undefined), value, INT32(0))
    return builder.shuffle_vector(first, first, INTEGERS(None))


def call(builder: Any, name: str, result: ir.Type, *arguments: Any, **options: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments, **options)


def prefetch(builder: Any, address: Any, offset: int = 0, locality: int = 3) -> None:
    """Into the first cache, or with a locality of 2, the second. No address can fault."""
    address = builder.gep(builder.bitcast(address, cgutils.voidptr_t), [INT32(offset)])
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, INT32(0), INT32(locality), INT32(1))


def _widened(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    return [
        value if kind == _VECTOR else broadcast(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(kinds, values, strict=True)
    ]


def _define(function: Any, instruction: str) -> None:
    """Between two vectors, or a vector and a number."""

    @type_callable(function)
    def typed(context: Any) -> Any:
        return lambda left, right: _VECTOR if left == _VECTOR else None

    @lower_builtin(function, _Vector, types.Any)
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*_widened(context, builder, signature.args, arguments), flags=_FAST)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _instruction)


@intrinsic
def zeros(typing: Any) -> Any:
    return _VECTOR(), lambda *_: FLOATS(None)


@intrinsic
def load(typing: Any, array: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return read(builder, pointer(context, builder, array, *arguments), FLOATS)

    return _VECTOR(array, types.int64), generate


@intrinsic
def fetch(typing: Any, array: Any, at: Any) -> Any:
    """Ask for an element's line to be brought to the second cache."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        prefetch(builder, pointer(context, builder, array, *arguments), 0, 2)

    return types.void(array, types.int64), generate


@intrinsic
def store(typing: Any, array: Any, at: Any, value: Any) -> Any:
    """An int16 array takes the nearest integers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        stored = arguments[2]
        if array.dtype == types.int16:
            rounded = builder.fptosi(call(builder, f"llvm.rint.v{LANES}f32", FLOATS, stored), INTEGERS)
            stored = builder.trunc(rounded, ir.VectorType(ir.IntType(16), LANES))
        write(builder, pointer(context, builder, array, *arguments[:2]), stored)

    return types.void(array, types.int64, value), generate


def _first_lanes(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTEGERS(list(range(LANES))), broadcast(builder, builder.trunc(count, INT32)))


@intrinsic
def load_some(typing: Any, array: Any, at: Any, count: Any) -> Any:
    """Up to `count` values, and zeros after them."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, mask = pointer(context, builder, array, *arguments[:2]), _first_lanes(builder, arguments[2])
        return call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, address, INT32(4), mask, FLOATS(None))

    return _VECTOR(array, types.int64, types.int64), generate


@intrinsic
def store_some(typing: Any, array: Any, at: Any, count: Any, value: Any) -> Any:
    """Up to `count` values. Masks are slow on some processors, so a whole vector goes without."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, (count, stored) = pointer(context, builder, array, *arguments[:2]), arguments[2:]
        with builder.if_else(builder.icmp_signed(">=", count, count.type(LANES)), likely=True) as (whole, some):
            with whole:
                write(builder, address, stored)
            with some:
                mask = _first_lanes(builder, count)
                call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), stored, address, INT32(4), mask)

    return types.void(array, types.int64, types.int64, value), generate


def _extreme(builder: Any, order: str, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(order, left, right), left, right)


@intrinsic
def maximum(typing: Any, left: Any, right: Any) -> Any:
    return _VECTOR(left, right), lambda context, builder, _, arguments: _extreme(builder, ">", *arguments)


@intrinsic
def minimum(typing: Any, left: Any, right: Any) -> Any:
    return _VECTOR(left, right), lambda context, builder, _, arguments: _extreme(builder, "<", *arguments)


@intrinsic
def exp(typing: Any, value: Any) -> Any:
    """To six digits, and level where it would pass 2 ** ±100. LLVM's own takes one value at a time."""

    def constant(number: float) -> Any:
        return FLOATS([number] * LANES)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        power = builder.fmul(arguments[0], constant(math.log2(math.e)))
        power = _extreme(builder, "<", _extreme(builder, ">", power, constant(-100)), constant(100))
        whole = call(builder, f"llvm.rint.v{LANES}f32", FLOATS, power)
        rest, series = builder.fsub(power, whole), constant(_POWER_SERIES[-1])
        for term in reversed(_POWER_SERIES[:-1]):
            series = builder.fadd(builder.fmul(series, rest, flags=_FAST), constant(term), flags=_FAST)
        exponent = builder.shl(builder.fptosi(whole, INTEGERS), INTEGERS([23] * LANES))
        return builder.bitcast(builder.add(builder.bitcast(series, INTEGERS), exponent), FLOATS)

    return _VECTOR(value), generate


@intrinsic
def total(typing: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        name, kind = f"llvm.vector.reduce.fadd.v{LANES}f32", FLOATS.element
        return call(builder, name, kind, kind(0), arguments[0], fastmath=("reassoc", "nsz"))

    return types.float32(value), generate
