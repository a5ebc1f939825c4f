"""Sums and scaling."""

from .. import Array, ArrayModule, Sample, Slot, Spec, operator, require
from .broadcasting import unbroadcast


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
    [Slot("X", grad_needs="nothing")],
    samples=[Sample((3, 4), scale=-2.5), Sample((5,), scale=0.0)],
)
def scale(x: Array, *, scale: float = 1.0) -> Array:
    """Out = scale · X."""
    return scale * x


@scale.backward
def scale_grad(dout: Array, *, scale: float) -> Array:
    return scale * dout
