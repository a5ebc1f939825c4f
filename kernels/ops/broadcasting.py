"""Elementwise arithmetic on two tensors that broadcast as NumPy's do."""

import numpy as np

from .. import Array, ArrayModule, InputError, Sample, Slot, Spec, operator, uniform
from ..spec import Shape, shared_offsets
from ..sums import sum_over

Wanted = tuple[bool, bool]
Pair = tuple[Array, Array]
_SHAPES = [((3, 4), (3, 4)), ((3, 4), (4,)), ((2, 1, 4), (3, 1)), ((1,), (2, 3)), ((5, 2), ())]
_SAMPLES = [Sample(x, y) for x, y in _SHAPES]
_ONLY_SHAPES = [Slot("X", grad_needs="shape"), Slot("Y", grad_needs="shape")]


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
    return (sum_over(gradient, axes) if axes else gradient).reshape(shape)


@operator(_ONLY_SHAPES, samples=_SAMPLES)
def elementwise_add(x: Array, y: Array, *, xp: ArrayModule, out: Array) -> None:
    """Out = X + Y, broadcasting."""
    xp.add(x, y, out=out)


@elementwise_add.backward
def elementwise_add_grad(x: Spec, y: Spec, dout: Array, *, wanted: Wanted) -> Pair:
    return (
        unbroadcast(dout, x.shape) if wanted[0] else None,
        unbroadcast(dout, y.shape) if wanted[1] else None,
    )


@operator(_ONLY_SHAPES, samples=_SAMPLES)
def elementwise_sub(x: Array, y: Array, *, xp: ArrayModule, out: Array) -> None:
    """Out = X - Y, broadcasting."""
    xp.subtract(x, y, out=out)


@elementwise_sub.backward
def elementwise_sub_grad(x: Spec, y: Spec, dout: Array, *, wanted: Wanted) -> Pair:
    return (
        unbroadcast(dout, x.shape) if wanted[0] else None,
        -unbroadcast(dout, y.shape) if wanted[1] else None,
    )


@operator(["X", "Y"], samples=_SAMPLES)
def elementwise_mul(x: Array, y: Array, *, xp: ArrayModule, out: Array) -> None:
    """Out = X · Y, broadcasting."""
    xp.multiply(x, y, out=out)


@elementwise_mul.backward
def elementwise_mul_grad(x: Array, y: Array, dout: Array, *, wanted: Wanted) -> Pair:
    return (
        unbroadcast(dout * y, x.shape) if wanted[0] else None,
        unbroadcast(dout * x, y.shape) if wanted[1] else None,
    )


@operator(
    ["X", "Y"],
    samples=[
        *(Sample(x, uniform(y, 0.5, 2)) for x, y in _SHAPES),
        Sample((3, 4), uniform((4,), -2, -0.1)),
    ],
)
def elementwise_div(x: Array, y: Array, *, xp: ArrayModule, out: Array) -> None:
    """Out = X / Y, broadcasting."""
    xp.divide(x, y, out=out)


@elementwise_div.backward
def elementwise_div_grad(x: Array, y: Array, dout: Array, *, wanted: Wanted) -> Pair:
    quotient = dout / y
    return (
        unbroadcast(quotient, x.shape) if wanted[0] else None,
        -unbroadcast(quotient * (x / y), y.shape) if wanted[1] else None,
    )


@operator(["X", "Y"], samples=[Sample(uniform(x, 0.2, 3), uniform(y, -3, 3)) for x, y in _SHAPES])
def elementwise_pow(x: Array, y: Array, *, xp: ArrayModule, out: Array) -> None:
    """Out = X to the power Y, broadcasting. Y has no gradient where X is negative: it is NaN."""
    xp.power(x, y, out=out)


@elementwise_pow.backward
def elementwise_pow_grad(
    x: Array, y: Array, dout: Array, *, wanted: Wanted, xp: ArrayModule
) -> Pair:
    # Each `where` stands in for a limit that the formula would give as 0 · inf.
    return (
        unbroadcast(dout * xp.where(y == 0, 0, y * x ** (y - 1)), x.shape) if wanted[0] else None,
        unbroadcast(dout * xp.where(x == 0, 0, x**y * xp.log(x)), y.shape) if wanted[1] else None,
    )


for declared in elementwise_add, elementwise_sub, elementwise_mul, elementwise_div, elementwise_pow:
    declared.shape(broadcast_shape)
