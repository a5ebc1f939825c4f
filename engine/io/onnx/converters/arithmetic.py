"""Elementwise arithmetic, comparisons, logic, casts and matrix products."""

import functools
import math
import operator

import numpy as np

from .....kernels.errors import require
from ..builder import NetTensor
from ..exporters.dynamo import SourceOp
from ..reader import dtype_of
from .registry import CONVERTERS, converts


@converts("Abs")
def absolute(x: NetTensor) -> NetTensor:
    return x.op("abs") if x.is_float else x.compare("less", 0).op("where", -x, x)


def maximum(*xs: NetTensor) -> NetTensor:
    return functools.reduce(lambda a, b: a.binary("maximum", b), xs)


def minimum(*xs: NetTensor) -> NetTensor:
    if xs[0].is_float:
        return -maximum(*(-x for x in xs))
    return functools.reduce(lambda a, b: a.binary("minimum", b), xs)


def at_least(x: NetTensor, low: NetTensor) -> NetTensor:
    """At the bound, all of the gradient goes to x."""
    return x.compare("less", low).op("where", low, x)


def at_most(x: NetTensor, high: NetTensor) -> NetTensor:
    return high.compare("less", x).op("where", high, x)


@converts("Max")
def largest(*xs: NetTensor, call: SourceOp) -> NetTensor:
    return functools.reduce(at_least, xs) if call.operator.startswith("clamp") else maximum(*xs)


@converts("Min")
def smallest(*xs: NetTensor, call: SourceOp) -> NetTensor:
    return functools.reduce(at_most, xs) if call.operator.startswith("clamp") else minimum(*xs)


@converts("Pow")
def power(x: NetTensor, y: NetTensor) -> NetTensor:
    if x.is_float:
        return x.op("elementwise_pow", y.cast(x.dtype))
    require(not y.is_float, "an integer to the power of a float is not supported")
    exponents = y.known()
    require((exponents >= 0).all(), "an integer to a negative power is not supported")
    result, square = x.like(np.ones_like(exponents)) + x * 0, x
    for bit in range(int(exponents.max(initial=0)).bit_length()):
        result = y.like(exponents >> bit & 1).op("where", result * square, result).cast(x.dtype)
        square = square * square
    return result


@converts("Mod")
def modulo(a: NetTensor, b: NetTensor, *, fmod: int = 0) -> NetTensor:
    require(not a.is_float, "the remainder of floats is not supported")
    return a.binary("fmod" if fmod else "mod", b)


@converts("IsInf")
def is_infinite(x: NetTensor, *, detect_negative: int = 1, detect_positive: int = 1) -> NetTensor:
    low = -math.inf if detect_negative else math.nan  # which equals nothing
    high = math.inf if detect_positive else math.nan
    return maximum(x.compare("equal", low), x.compare("equal", high))


@converts("Cast")
def cast(x: NetTensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> NetTensor:
    """`saturate` and `round_mode` concern only 8-bit floats."""
    return x.cast(dtype_of(to))


@converts("CastLike")
def cast_like(
    x: NetTensor, like: NetTensor, *, saturate: int = 1, round_mode: str = "up"
) -> NetTensor:
    return x.cast(like.dtype)


@converts("Gemm")
def gemm(
    a: NetTensor,
    b: NetTensor,
    c: NetTensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> NetTensor:
    require(a.ndim and b.ndim == 2, f"cannot multiply {a.spec} by {b.spec}")
    if transA and a.ndim > 1:
        a = a.transpose(*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)
    product = a.op("matmul", b.transpose(1, 0) if transB else b) * alpha
    return product + c * beta if c and beta else product


CONVERTERS.update(
    Add=lambda a, b: a + b,
    Sub=lambda a, b: a - b,
    Mul=lambda a, b: a * b,
    Div=lambda a, b: a / b,
    Neg=lambda x: -x,
    Reciprocal=lambda x: x.like(1) / x,
    Sum=lambda *xs: functools.reduce(operator.add, xs),
    Mean=lambda *xs: functools.reduce(operator.add, xs) / len(xs),
    MatMul=lambda a, b: a.op("matmul", b),
    Equal=lambda a, b: a.compare("equal", b),
    Less=lambda a, b: a.compare("less", b),
    LessOrEqual=lambda a, b: a.compare("less_equal", b),
    Greater=lambda a, b: b.compare("less", a),
    GreaterOrEqual=lambda a, b: b.compare("less_equal", a),
    IsNaN=lambda x: x.compare("not_equal", x),
    Not=lambda x: x.compare("equal", 0),
    And=lambda a, b: minimum(a, b),
    Or=lambda a, b: maximum(a, b),
    Xor=lambda a, b: a.compare("not_equal", b),
    Where=lambda condition, x, y: condition.op("where", x, y),
)
