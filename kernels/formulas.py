"""Scalar formulas that the fused kernels of both devices share.

numba compiles them for the CPU, and they are traced into CUDA for the GPU, so each is one
expression of arithmetic, comparisons and `select`.
"""

from typing import Any


def select(condition: Any, chosen: Any, otherwise: Any) -> Any:
    return chosen if condition else otherwise


def prelu_value(x: Any, alpha: Any) -> Any:
    return select(x > 0, x, alpha * x)


def prelu_dx(x: Any, alpha: Any, dy: Any) -> Any:
    return select(x > 0, dy, alpha * dy)


def prelu_dalpha(x: Any, dy: Any, zero: Any) -> Any:
    """`zero` has the type of x: a literal would widen float32."""
    return select(x > 0, zero, x * dy)


def response_norm_dx(x: Any, direct: Any, window_sum: Any, factor: Any) -> Any:
    """direct is dy·base^-pow, window_sum is Σ direct·x/base, and factor is 2·scale·pow."""
    return direct - factor * x * window_sum
