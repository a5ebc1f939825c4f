"""Matrix products."""

import math

from .. import Array, ArrayModule, Sample, Spec, operator, require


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
