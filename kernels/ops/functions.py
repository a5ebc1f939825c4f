"""Functions of one number, applied to each element."""

import math
from typing import Literal

import numpy as np

from .. import Array, ArrayModule, Sample, Slot, Spec, operator, require, tied, uniform
from ..symbols import Symbol
from .activation import sigmoid_of

_X = [Slot("X", grad_needs="nothing")]
_OUT = [Slot("Out", grad_needs="value")]
_ANY = [Sample((3, 4)), Sample(tied((2, 3, 4))), Sample(uniform((4, 6), -8, 8))]
_POSITIVE = [Sample(uniform((3, 4), 0.1, 4)), Sample(uniform((5,), 1e-6, 1e-3))]
_TANH_SCALE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


@operator(_X, _OUT, samples=_ANY)
def exp(x: Array, *, xp: ArrayModule) -> Array:
    """Out = e to the power X."""
    return xp.exp(x)


@exp.backward
def exp_grad(y: Array, dy: Array) -> Array:
    return dy * y


@operator(samples=_POSITIVE)
def log(x: Array, *, xp: ArrayModule) -> Array:
    """Out = the natural logarithm of X."""
    return xp.log(x)


@log.backward
def log_grad(x: Array, dy: Array) -> Array:
    return dy / x


@operator(_X, _OUT, samples=_POSITIVE)
def sqrt(x: Array, *, xp: ArrayModule) -> Array:
    """Out = √X."""
    return xp.sqrt(x)


@sqrt.backward
def sqrt_grad(y: Array, dy: Array) -> Array:
    return dy / (2 * y)


@operator(type="abs", samples=_ANY)
def absolute(x: Array, *, xp: ArrayModule) -> Array:
    """Out = |X|."""
    return xp.abs(x)


@absolute.backward
def abs_grad(x: Array, dy: Array, *, xp: ArrayModule) -> Array:
    return dy * xp.sign(x)


@operator(samples=[*_ANY, Sample(uniform((3, 5), -30, -10))])
def softplus(x: Array, *, xp: ArrayModule) -> Array:
    """Out = log(1 + exp(X))."""
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


@softplus.backward
def softplus_grad(x: Array, dy: Array, *, xp: ArrayModule) -> Array:
    return dy * sigmoid_of(x, xp)


_BOUNDED = [
    Sample((3, 4), min=-0.5, max=0.8),
    Sample(tied((3, 5)), min=-1.0, max=0.0),
    Sample((6,), min=0.0),
    Sample((2, 3), max=0.3),
]


def _bounds(low: float | None, high: float | None) -> tuple[float, float]:
    return -math.inf if low is None else low, math.inf if high is None else high


@operator(samples=_BOUNDED)
def clip(x: Array, *, min: float | None = None, max: float | None = None, xp: ArrayModule) -> Array:
    """Out = X, held between `min` and `max`. Either may be null. A bound passes the gradient."""
    return xp.clip(x, *_bounds(min, max))


@clip.shape
def clip_shape(x: Spec, *, min: float | None, max: float | None) -> Spec:
    require(min is None or max is None or min <= max, f"min {min} is above max {max}")
    return x


@clip.backward
def clip_grad(
    x: Array, dy: Array, *, min: float | None, max: float | None, xp: ArrayModule
) -> Array:
    low, high = _bounds(min, max)
    return xp.where((x >= low) & (x <= high), dy, 0)


@operator(samples=_BOUNDED)
def hardtanh(
    x: Array, *, min: float | None = None, max: float | None = None, xp: ArrayModule
) -> Array:
    """Out = X, held between `min` and `max`. A bound stops the gradient, as it does in relu."""
    return xp.clip(x, *_bounds(min, max))


hardtanh.shape(clip_shape)


@hardtanh.backward
def hardtanh_grad(
    x: Array, dy: Array, *, min: float | None, max: float | None, xp: ArrayModule
) -> Array:
    low, high = _bounds(min, max)
    return xp.where((x > low) & (x < high), dy, 0)


def _erf(x: Array, xp: ArrayModule) -> Array:
    """NumPy has no erf. This is the trapezoid rule on (2/π) ∫ exp(-t²) sin(2xt) / t dt.

    With a step of π/12 it is exact to rounding up to |x| = 6, where erf has reached ±1.
    """
    if isinstance(x, Symbol):
        return x.erf()
    step = math.pi / 12
    angle = 2 * step * xp.clip(x.astype(np.float64), -6, 6)
    twice_cosine, current, previous = 2 * xp.cos(angle), 0, 0
    for n in range(23, 0, -1):  # Clenshaw's recurrence for a sum of sines
        current, previous = (
            twice_cosine * current + (math.exp(-((n * step) ** 2)) / n - previous),
            current,
        )
    series = (angle + 2 * current * xp.sin(angle)) / math.pi
    return xp.where(xp.abs(x) >= 6, xp.sign(x), xp.clip(series, -1, 1)).astype(x.dtype)


@operator(samples=_ANY)
def erf(x: Array, *, xp: ArrayModule) -> Array:
    """Out = (2/√π) ∫ exp(-t²) dt, from 0 to X."""
    return _erf(x, xp)


@erf.backward
def erf_grad(x: Array, dy: Array, *, xp: ArrayModule) -> Array:
    return dy * (2 / math.sqrt(math.pi)) * xp.exp(-x * x)


def _tanh_form(x: Array, xp: ArrayModule) -> Array:
    return xp.tanh(_TANH_SCALE * x * (1 + _TANH_CUBIC * x * x))


@operator(samples=[*_ANY, Sample(uniform((4, 5), -4, 4), approximate=True)])
def gelu(x: Array, *, approximate: bool = False, xp: ArrayModule) -> Array:
    """Out = X · (1 + erf(X / √2)) / 2.

    If `approximate`, tanh(√(2/π) · (X + 0.044715 X³)) stands in for the erf.
    """
    return x * (1 + (_tanh_form(x, xp) if approximate else _erf(x / math.sqrt(2), xp))) / 2


@gelu.backward
def gelu_grad(x: Array, dy: Array, *, approximate: bool, xp: ArrayModule) -> Array:
    if approximate:
        gate = _tanh_form(x, xp)
        slope = (1 - gate * gate) * _TANH_SCALE * (1 + 3 * _TANH_CUBIC * x * x)
    else:
        gate, slope = _erf(x / math.sqrt(2), xp), _TANH_SCALE * xp.exp(-x * x / 2)
    return dy * (1 + gate + x * slope) / 2


@operator(
    [Slot("X", differentiable=False)],
    type="round",
    samples=[Sample(uniform((3, 4), -5, 5), mode=mode) for mode in ("nearest", "floor", "ceil")],
)
def rounded(
    x: Array, *, mode: Literal["nearest", "floor", "ceil"] = "nearest", xp: ArrayModule
) -> Array:
    """Out = X as a whole number, which has no gradient. A tie for `nearest` goes to the even."""
    return getattr(xp, "rint" if mode == "nearest" else mode)(x)
