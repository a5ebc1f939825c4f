"""exp, log, tanh and erf on vectors, each within a few roundings in both float types."""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...symbols import Symbol
from .target import stage
from .values import FORMS, Vector, vector, where

_LN2_HIGH = 0.693359375
"""Has few bits, so that its product with an exponent is exact."""
_LN2_LOW = -2.121944400546905827679e-4
"""ln 2, less the above."""


def _limits() -> Any:
    return np.finfo(stage.dtype)


def _terms(single: int, double: int) -> int:
    """How many terms of a series reach the precision of the type."""
    return single if stage.dtype.itemsize == 4 else double


def _polynomial(x: Vector, rising: Iterable[float]) -> Vector:
    *others, highest = rising
    return functools.reduce(lambda total, c: total * x + c, reversed(others), vector(highest))


def _on_bits(instruction: str, x: Vector, operand: int) -> Vector:
    bits = stage.builder.bitcast(x.code, stage.bits)
    changed = getattr(stage.builder, instruction)(bits, stage.bits([operand] * stage.lanes))
    return Vector(stage.builder.bitcast(changed, stage.floats))


def _rounded(x: Vector) -> Any:
    """A sum that is this large has no bits left for a fraction."""
    large = 1.5 * 2.0 ** _limits().nmant
    return x + large - large


def _power_of_two(whole: Vector) -> Vector:
    """The same sum leaves the exponent in the lowest bits."""
    fraction_bits, bias = int(_limits().nmant), _limits().maxexp - 1
    return _on_bits("shl", whole + (1.5 * 2.0**fraction_bits + bias), fraction_bits)


def _reduced(x: Vector) -> tuple[Any, Any]:
    """n and e, such that exp(x) = 2ⁿ · (1 + e)."""
    whole = _rounded(x * math.log2(math.e))
    rest = x - whole * _LN2_HIGH - whole * _LN2_LOW
    series = (1 / math.factorial(k + 1) for k in range(_terms(7, 13)))
    return whole, rest * _polynomial(rest, series)


def _clip(x: Any, low: Any, high: Any) -> Any:
    return where(x < low, low, where(x > high, high, x))


def _exp(x: Vector) -> Any:
    """In two factors, which reach both the subnormal numbers and infinity."""
    # From the exponents, since the least subnormal reads as 0 where a library has them flushed.
    reach = 1 + math.log(2) * (_limits().nmant - _limits().minexp)
    whole, rest = _reduced(_clip(x, -reach, reach))
    half = _rounded(whole * 0.5)
    return (1 + rest) * _power_of_two(half) * _power_of_two(whole - half)


def exp_below_zero(x: Vector) -> Any:
    """For the terms of a softmax, where a subnormal one, which is slow, may as well be zero."""
    vanishes = x < math.log(_limits().smallest_normal) + 1
    whole, rest = _reduced(where(vanishes, 0, x))
    scale = where(vanishes, 0, _power_of_two(whole))
    return scale * rest + scale


def _expm1(x: Vector) -> Any:
    """For an x that cannot overflow."""
    whole, rest = _reduced(x)
    scale = _power_of_two(whole)
    return scale * rest + (scale - 1)


def _tanh(x: Any) -> Any:
    saturated = -math.log(_limits().eps)
    growth = _expm1(2 * _clip(abs(x), 0, saturated))
    return np.copysign(growth / (growth + 2), x)


def _log(x: Vector) -> Any:
    """With x = 2ⁿ · m, and m near 1, log m = 2 artanh((m - 1) / (m + 1))."""
    bits, bias = int(_limits().nmant), _limits().maxexp - 1
    is_subnormal = x < _limits().smallest_normal
    normal = where(is_subnormal, x * 2.0**bits, x)
    exponent = _on_bits("or_", _on_bits("lshr", normal, bits), bias + bits << bits)
    whole = exponent - (2.0**bits + bias) - where(is_subnormal, bits, 0)
    m = _on_bits("or_", _on_bits("and_", normal, (1 << bits) - 1), bias << bits)
    whole, m = where(m > math.sqrt(2), whole + 1, whole), where(m > math.sqrt(2), m / 2, m)
    ratio = (m - 1) / (m + 1)
    series = _polynomial(ratio * ratio, (2 / (2 * k + 1) for k in range(_terms(5, 11))))
    finite = whole * _LN2_HIGH + (ratio * series + whole * _LN2_LOW)
    odd = where(x == 0, -math.inf, where(x > 0, x, math.nan))
    return where((x > 0) & (x < math.inf), finite, odd)


def log1p(x: Vector) -> Any:
    """For a finite x. The quotient undoes the rounding of the sum."""
    rounded = 1 + x
    return where(rounded == 1, x, _log(rounded) * (x / (rounded - 1)))


@functools.cache
def _erf_series(end: float, terms: int) -> list[float]:
    """-log(erfc(x)) / x, which is nearly a line, with 0 to `end` mapped to -1 to 1."""

    def exponent(t: float) -> float:
        x = (t + 1) * end / 2
        return -(math.log1p(-math.erf(x)) if x < 0.5 else math.log(math.erfc(x))) / x

    nodes = np.polynomial.chebyshev.chebpts1(8 * terms)
    fit = np.polynomial.chebyshev.chebfit(nodes, list(map(exponent, nodes)), terms - 1)
    return list(np.polynomial.chebyshev.cheb2poly(fit))


def _erf(x: Any) -> Any:
    end = _terms(4, 6)  # where it rounds to 1
    size = _clip(abs(x), 0, end)
    exponent = size * _polynomial(size * (2 / end) - 1, _erf_series(end, _terms(12, 32)))
    return np.copysign(_expm1(-exponent), x)


FORMS.update(
    {
        np.exp: _exp,
        np.log: _log,
        np.log1p: log1p,
        np.tanh: _tanh,
        Symbol.erf: _erf,
        np.clip: _clip,
        np.square: lambda x: x * x,
        np.maximum: lambda x, y: where((x > y) | (x != x), x, y),
        np.sign: lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    }
)
