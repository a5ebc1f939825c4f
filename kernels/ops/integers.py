"""Arithmetic on ids and masks, and the way from integers to floats and back."""

from dataclasses import replace
from typing import Literal

import numpy as np

from .. import Array, ArrayModule, Sample, Slot, Spec, Variable, ids, operator, require, uniform
from ..attributes import Integer
from .broadcasting import broadcast_shape

_OUT = [Slot("Out", dtype="int")]
_SIGNED = Variable(shape=(3, 4), dtype="int64", range=(-9, 10))
_DIVISORS = Variable(value=[2, -3, 5, -1], dtype="int64")


@operator(
    [Slot("X", dtype="int"), Slot("Y", dtype="int")],
    _OUT,
    samples=[
        Sample(_SIGNED, _DIVISORS, operation=operation)
        for operation in ("add", "subtract", "multiply", "divide", "mod", "fmod", "maximum")
    ],
)
def integer_binary(
    x: Array,
    y: Array,
    *,
    operation: Literal[
        "add", "subtract", "multiply", "divide", "mod", "fmod", "maximum", "minimum"
    ],
    xp: ArrayModule,
) -> Array:
    """Out = `operation` of X and Y, broadcasting as NumPy does.

    `divide` rounds toward zero, and `fmod` is its remainder; `mod` has the sign of Y.
    """
    if operation not in ("divide", "fmod"):
        return getattr(xp, operation)(x, y)
    remainder = x % y  # CuPy's fmod goes through floats, and is wrong above 2^53
    remainder = xp.where((remainder != 0) & ((x < 0) != (y < 0)), remainder - y, remainder)
    return remainder if operation == "fmod" else (x - remainder) // y


integer_binary.shape(broadcast_shape)


@operator(
    [Slot("X", dtype="int")],
    _OUT,
    samples=[
        Sample(_SIGNED, reduction="sum", axes=[0, 1]),
        Sample(_SIGNED, reduction="prod", axes=[0]),
        Sample(_SIGNED, reduction="max", axes=[-1]),
    ],
)
def integer_reduce(
    x: Array, *, reduction: Literal["sum", "prod", "max", "min"], axes: list[Integer]
) -> Array:
    """Out = the `reduction` of X over `axes`, which stay with size 1."""
    return getattr(x, reduction)(tuple(axes), keepdims=True)


@integer_reduce.shape
def integer_reduce_shape(x: Spec, *, reduction: str, axes: list[int]) -> Spec:
    reduced = set(map(x.axis, axes))
    require(len(reduced) == len(axes), f"axes {axes} name one axis twice")
    require(
        reduction in ("sum", "prod") or all(x.shape[axis] for axis in reduced),
        f"X has shape {x}, and nothing has no {reduction}",
    )
    return x.with_shape(*(1 if axis in reduced else n for axis, n in enumerate(x.shape)))


@operator(
    [Slot("X", dtype="any", differentiable=False)],
    _OUT,
    samples=[
        Sample(uniform((3, 4), -9, 9)),
        Sample(_SIGNED, through="bool"),
        Sample(_SIGNED, through="uint8"),
    ],
)
def to_integer(
    x: Array,
    *,
    through: Literal[
        "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32"
    ] = "int64",
) -> Array:
    """Out = X as the type `through` would hold it: rounded toward zero and wrapped, or 0 or 1."""
    whole = x if through == "bool" else x.astype("int64")
    return whole.astype(through).astype("int64")


@to_integer.shape
def to_integer_shape(x: Spec) -> Spec:
    return replace(x, dtype=np.dtype("int64"))


@operator(
    [
        Slot("X", dtype="any", grad_needs="shape"),
        Slot("Like", differentiable=False, reads="shape", grad_needs="shape"),
    ],
    samples=[Sample((3, 4), (1,)), Sample(ids((2, 5), 9), (1,))],
)
def cast_like(x: Array, like: Spec) -> Array:
    """Out = X in the float type of Like, which thus follows `--dtype`."""
    return x.astype(like.dtype)


@cast_like.shape
def cast_like_shape(x: Spec, like: Spec) -> Spec:
    return replace(x, dtype=like.dtype)


@cast_like.backward
def cast_like_grad(x: Spec, like: Spec, dy: Array) -> tuple[Array, None]:
    return dy.astype(x.dtype), None
