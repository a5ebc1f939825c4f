"""Matrix products."""

import math

import numpy as np

from .. import Array, ArrayModule, Sample, Slot, Spec, operator, require
from ..sums import sum_over
from .broadcasting import broadcast_shape, unbroadcast


@operator(
    ["X", "Y"],
    samples=[Sample((3, 4), (4, 5)), Sample((1, 4), (4, 1)), Sample((5, 2, 3), (6, 4))],
)
def mul(x: Array, y: Array, *, xp: ArrayModule, out: Array) -> None:
    """Out = X @ Y, with X flattened after its first axis."""
    xp.matmul(x.reshape(len(x), len(y)), y, out=out)


@mul.shape
def mul_shape(x: Spec, y: Spec) -> Spec:
    require(x.ndim >= 2 and y.ndim == 2, f"X must have rows and Y be a matrix, not {x} and {y}")
    width = math.prod(x.shape[1:])
    require(
        width == y.shape[0], f"X {x} has {width} values in a row, but Y {y} has {y.shape[0]} rows"
    )
    return x.with_row_shape(y.shape[1])


@mul.backward
def mul_grad(x: Array, y: Array, dout: Array, *, xp: ArrayModule, out: tuple[Array, Array]) -> None:
    dx, dy = out
    flat = len(x), len(y)
    if dx is not None:
        xp.matmul(dout, y.T, out=dx.reshape(flat))
    if dy is not None:
        xp.matmul(x.reshape(flat).T, dout, out=dy)


def _as_matrices(x: Array, y: Array) -> tuple[Array, Array]:
    return x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y


@operator(
    ["X", "Y"],
    samples=[
        Sample((2, 3, 4), (2, 4, 5)),
        Sample((2, 3, 4), (4, 5)),
        Sample((2, 1, 3, 4), (6, 4, 5)),
        Sample((4,), (2, 4, 5)),
        Sample((3, 4), (4,)),
        Sample((4,), (4,)),
    ],
)
def matmul(x: Array, y: Array, *, xp: ArrayModule) -> Array:
    """Out = X @ Y over the last two axes, broadcasting the others, as NumPy does."""
    if y.ndim == 2:  # one large product beats many small ones
        rows = x.reshape(math.prod(x.shape[:-1]), len(y))
        return xp.matmul(rows, y).reshape(*x.shape[:-1], y.shape[1])
    return xp.matmul(x, y)


@matmul.shape
def matmul_shape(x: Spec, y: Spec) -> Spec:
    require(x.ndim and y.ndim, f"X and Y need an axis each, not {x} and {y}")
    inner = y.shape[max(0, y.ndim - 2)]
    require(x.shape[-1] == inner, f"X {x} has {x.shape[-1]} columns, but Y {y} has {inner} rows")
    batch = broadcast_shape(x.with_shape(*x.shape[:-2]), y.with_shape(*y.shape[:-2])).shape
    shape = (*batch, *x.shape[-2:-1], *y.shape[1:][-1:])
    return Spec(shape, x.dtype, x.offsets if y.ndim <= 2 <= x.ndim else None)


@matmul.backward
def matmul_grad(
    x: Array, y: Array, dout: Array, *, wanted: tuple[bool, bool], xp: ArrayModule
) -> tuple[Array, Array]:
    left, right = _as_matrices(x, y)
    if right.ndim == 2:
        left = left.reshape(math.prod(left.shape[:-1]), len(right))
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    dout = dout.reshape(*batch, left.shape[-2], right.shape[-1])
    dx = dy = None
    if wanted[0]:
        dx = unbroadcast(xp.matmul(dout, right.swapaxes(-1, -2)), left.shape).reshape(x.shape)
    if wanted[1]:
        dy = unbroadcast(xp.matmul(left.swapaxes(-1, -2), dout), right.shape).reshape(y.shape)
    return dx, dy


def as_matrix(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


@operator(
    ["X", "W", Slot("Bias", optional=True, grad_needs="shape")],
    samples=[
        Sample((2, 3, 4), (4, 5), (5,)),
        Sample((3, 4), (5, 4), (5,), transposed=True),
        Sample((4,), (2, 4), transposed=True),
    ],
)
def linear(
    x: Array, w: Array, bias: Array | None, *, transposed: bool = False, xp: ArrayModule, out: Array
) -> None:
    """Out = X @ W + Bias, over X's last axis. With `transposed`, W is [outputs, inputs]."""
    xp.matmul(as_matrix(x), w.T if transposed else w, out=as_matrix(out))
    if bias is not None:
        out += bias


@linear.shape
def linear_shape(x: Spec, w: Spec, bias: Spec | None, *, transposed: bool) -> Spec:
    require(w.ndim == 2, f"W must be a matrix, not {w}")
    out = matmul_shape(x, w.with_shape(*w.shape[::-1]) if transposed else w)
    require(not bias or bias.shape == out.shape[-1:], f"Bias must have shape [{out.shape[-1]}]")
    return out


@linear.backward
def linear_grad(
    x: Array,
    w: Array,
    bias: Spec | None,
    dout: Array,
    *,
    transposed: bool,
    xp: ArrayModule,
    out: tuple[Array, Array, Array],
) -> None:
    (dx, dw, dbias), x, dout = out, as_matrix(x), as_matrix(dout)
    if dx is not None:
        xp.matmul(dout, w if transposed else w.T, out=as_matrix(dx))
    if dw is not None:
        xp.matmul(*((dout.T, x) if transposed else (x.T, dout)), out=dw)
    if dbias is not None:
        dbias[...] = sum_over(dout, 0)
