"""Sums, products and scaling."""

import numpy as np

from .. import Array, ArrayModule, InputError, Sample, Slot, Spec, operator, require
from ..spec import Shape, shared_offsets


def broadcast_shape(*inputs: Spec) -> Spec:
    """The shape rule of an elementwise operator that broadcasts as NumPy does."""
    try:
        shape = np.broadcast_shapes(*(spec.shape for spec in inputs))
    except ValueError:
        raise InputError(f"shapes {' and '.join(map(str, inputs))} do not broadcast") from None
    same_rows = (s for s in inputs if s.ndim == len(shape) and s.shape[:1] == shape[:1])
    return Spec(shape, inputs[0].dtype, shared_offsets(*same_rows))


def unbroadcast(gradient: Array, shape: Shape) -> Array:
    """Sum `gradient` over the axes along which a tensor of `shape` was repeated."""
    aligned = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(aligned) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape)


@operator(
    [Slot("X", grad_needs="nothing"), Slot("Y", grad_needs="nothing")],
    samples=[Sample((3, 4), (3, 4)), Sample((1,), (1,))],
    overwrites="X",
)
def add_two(x: Array, y: Array, *, xp: ArrayModule, out: Array) -> None:
    """Out = X + Y, of equal shapes."""
    xp.add(x, y, out=out)


@add_two.backward
def add_two_grad(dout: Array) -> tuple[Array, Array]:
    return dout, dout


@operator(
    [Slot("X", variadic=True, grad_needs="nothing")],
    aliases=["sum"],
    samples=[Sample([(3, 4)] * 3), Sample([(2, 3, 4)] * 2), Sample([(5,)])],
    overwrites="X",
)
def add(xs: list[Array], *, xp: ArrayModule, out: Array) -> None:
    """Out = X[0] + X[1] + …, of equal shapes."""
    xp.add(xs[0], xs[1] if len(xs) > 1 else 0, out=out)
    for x in xs[2:]:
        out += x


@add.backward
def add_grad(dout: Array, *, wanted: list[bool]) -> list[Array]:
    return [dout] * len(wanted)


@operator(
    [Slot("X", grad_needs="nothing"), Slot("b", grad_needs="shape")],
    samples=[Sample((3, 4), (4,)), Sample((1, 5), (5,)), Sample((2, 3, 4), (4,))],
    overwrites="X",
)
def rowwise_add(x: Array, b: Array, *, xp: ArrayModule, out: Array) -> None:
    """Out[i] = X[i] + b, with b along the last axis."""
    xp.add(x, b, out=out)


@rowwise_add.shape
def rowwise_add_shape(x: Spec, b: Spec) -> Spec:
    require(x.ndim >= 2, f"X must have rows, but has shape {x}")
    require(b.shape == x.shape[-1:], f"b must have shape [{x.shape[-1]}] to fit X {x}, not {b}")
    return x


@rowwise_add.backward
def rowwise_add_grad(b: Spec, dout: Array, *, wanted: tuple[bool, bool]) -> tuple[Array, Array]:
    return dout, unbroadcast(dout, b.shape) if wanted[1] else None


@operator(
    ["X", "Y"],
    samples=[
        Sample((3, 4), (3, 4)),
        Sample((3, 4), (4,)),
        Sample((2, 1, 4), (3, 1)),
        Sample((1,), (2, 3)),
    ],
)
def elementwise_mul(x: Array, y: Array, *, xp: ArrayModule, out: Array) -> None:
    """Out = X · Y, element by element, broadcasting as NumPy does."""
    xp.multiply(x, y, out=out)


elementwise_mul.shape(broadcast_shape)


@elementwise_mul.backward
def elementwise_mul_grad(
    x: Array, y: Array, dout: Array, *, wanted: tuple[bool, bool]
) -> tuple[Array, Array]:
    return (
        unbroadcast(dout * y, x.shape) if wanted[0] else None,
        unbroadcast(dout * x, y.shape) if wanted[1] else None,
    )


@operator(
    [Slot("X", grad_needs="nothing")],
    samples=[Sample((3, 4), scale=-2.5), Sample((5,), scale=0.0)],
)
def scale(x: Array, *, scale: float = 1.0) -> Array:
    """Out = scale · X."""
    return scale * x


@scale.backward
def scale_grad(dout: Array, *, scale: float) -> Array:
    return scale * dout
