"""Cosine similarity."""

from .. import Array, ArrayModule, Sample, Spec, operator, require
from ..sums import sum_over
from .broadcasting import unbroadcast

_SHORTEST = 1e-8


def _directions(x: Array, xp: ArrayModule) -> tuple[Array, Array]:
    length = xp.maximum(xp.sqrt(sum_over(x * x, 1, keepdims=True)), _SHORTEST)
    return x / length, length


@operator(["X", "Y"], samples=[Sample((3, 5), (3, 5)), Sample((4, 3), (1, 3))])
def cos_sim(x: Array, y: Array, *, xp: ArrayModule) -> Array:
    """Out[i] = X[i] · Y[i] / (|X[i]| |Y[i]|), with lengths of at least 1e-8. Y may have one row."""
    return sum_over(_directions(x, xp)[0] * _directions(y, xp)[0], 1)


@cos_sim.shape
def cos_sim_shape(x: Spec, y: Spec) -> Spec:
    require(x.ndim == 2, f"X must be a matrix, not {x}")
    require(
        y.shape in (x.shape, (1, x.shape[1])), f"Y {y} must be like X {x}, or like one row of it"
    )
    return x.with_row_shape()


@cos_sim.backward
def cos_sim_grad(x: Array, y: Array, dout: Array, *, xp: ArrayModule) -> tuple[Array, Array]:
    (u, x_length), (v, y_length) = _directions(x, xp), _directions(y, xp)
    cosine, dout = sum_over(u * v, 1, keepdims=True), dout[:, None]
    dx = dout * (v - u * cosine * (x_length > _SHORTEST)) / x_length
    dy = dout * (u - v * cosine * (y_length > _SHORTEST)) / y_length
    return dx, unbroadcast(dy, y.shape)
