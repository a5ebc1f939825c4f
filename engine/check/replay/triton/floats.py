"""Triton's floating-point types. Their values are held in float64, and rounded to fit."""

from typing import NamedTuple

import numpy as np

from .....kernels.arrays import Array
from ...precision import BFLOAT16, DOUBLE, HALF, SINGLE, TF32, Precision


class Format(NamedTuple):
    precision: Precision
    least_exponent: int
    """That of its smallest normal number."""
    largest: float
    saturates: bool = False


def _float8(name: str, digits: int, least_exponent: int, largest: float) -> Format:
    precision = Precision(name, 2.0**-digits, 2.0 ** (least_exponent - digits))
    return Format(precision, least_exponent, largest, saturates=True)


_SINGLE_RANGE = -126, float(np.finfo(np.float32).max)
FORMATS = {
    "fp64": Format(DOUBLE, -1022, np.inf),
    "fp32": Format(SINGLE, *_SINGLE_RANGE),
    "tf32": Format(TF32, *_SINGLE_RANGE),
    "bf16": Format(BFLOAT16, *_SINGLE_RANGE),
    "fp16": Format(HALF, -14, 65504),
    "fp8e4nv": _float8("float8_e4m3fn", 3, -6, 448),
    "fp8e4b8": _float8("float8_e4m3fnuz", 3, -7, 240),
    "fp8e5": _float8("float8_e5m2", 2, -14, 57344),
    "fp8e5b16": _float8("float8_e5m2fnuz", 2, -15, 57344),
}


def rounded(values: Array, name: str, toward_zero: bool = False) -> Array:
    """To the nearest value of the type, with ties to even."""
    if name == "fp64":
        return values
    if name == "fp32" and not toward_zero:
        return values.astype(np.float32).astype(np.float64)
    precision, least_exponent, largest, saturates = FORMATS[name]
    spacing = np.ldexp(precision.eps, np.maximum(np.frexp(values)[1] - 1, least_exponent))
    result = (np.trunc if toward_zero else np.rint)(values / spacing) * spacing
    beyond = np.copysign(largest if saturates else np.inf, result)
    return np.where(abs(result) > largest, beyond, result)


def to_bits(values: Array, name: str) -> Array:
    if name == "bf16":
        return (to_bits(rounded(values, name), "fp32") >> 16).astype(np.uint16)
    size = _SIZES[name]
    return values.astype(f"f{size}").view(f"u{size}")


def from_bits(bits: Array, name: str) -> Array:
    if name == "bf16":
        return from_bits(bits.view(np.uint16).astype(np.uint32) << 16, "fp32")
    return bits.view(f"f{_SIZES[name]}").astype(np.float64)


_SIZES = {"fp16": 2, "fp32": 4, "fp64": 8}
HAVE_BITS = {*_SIZES, "bf16"}
