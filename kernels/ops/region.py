"""Cutting a region out of a tensor, and padding around one."""

from .. import Array, Sample, Slot, Spec, operator, require
from ..attributes import Count, Integer
from ..spec import Shape
from ..variable import Int64

_X = [Slot("X", dtype="any", grad_needs="shape")]
Bounds = list[Int64 | None]


def _region(
    ndim: int, axes: list[int], starts: Bounds, ends: Bounds, steps: list[int] | None
) -> tuple[slice, ...]:
    spans = map(slice, starts, ends, steps or [1] * len(axes))
    by_axis = {axis % ndim: span for axis, span in zip(axes, spans)}
    return tuple(by_axis.get(axis, slice(None)) for axis in range(ndim))


@operator(
    _X,
    type="slice",
    samples=[
        Sample((4, 5), axes=[1], starts=[1], ends=[-1]),
        Sample((3, 4, 7), axes=[-1, 0], starts=[0, 1], ends=[100, None], steps=[3, 1]),
        Sample((6, 2), axes=[0], starts=[-1], ends=[None], steps=[-2]),
    ],
)
def cut(
    x: Array,
    *,
    axes: list[Integer],
    starts: Bounds,
    ends: Bounds,
    steps: list[Integer] | None = None,
) -> Array:
    """Out = X[start:end:step] along each of `axes`, by Python's rules; null is an open end."""
    return x[_region(x.ndim, axes, starts, ends, steps)]


@cut.shape
def slice_shape(
    x: Spec, *, axes: list[int], starts: Bounds, ends: Bounds, steps: list[int] | None
) -> Spec:
    lengths = {len(axes), len(starts), len(ends), len(steps or axes)}
    require(len(lengths) == 1, "axes, starts, ends and steps must be equally long")
    require(all(steps or ()), "a step cannot be 0")
    offsets = None if 0 in x.axes(axes) else x.offsets
    spans = zip(x.shape, _region(x.ndim, axes, starts, ends, steps))
    return Spec(tuple(len(range(size)[span]) for size, span in spans), x.dtype, offsets)


@cut.backward
def slice_grad(
    x: Spec,
    dy: Array,
    *,
    axes: list[int],
    starts: Bounds,
    ends: Bounds,
    steps: list[int] | None,
    out: Array,
) -> None:
    out.fill(0)
    out[_region(x.ndim, axes, starts, ends, steps)] = dy


def _interior(shape: Shape, paddings: list[tuple[int, int]]) -> tuple[slice, ...]:
    return tuple(slice(before, before + size) for size, (before, _) in zip(shape, paddings))


@operator(
    _X,
    samples=[
        Sample((3, 4), paddings=[[1, 0], [2, 3]]),
        Sample((2, 3, 4), paddings=[[0, 0], [0, 1], [1, 1]], value=-1.5),
    ],
)
def pad(x: Array, *, paddings: list[tuple[Count, Count]], value: float = 0.0, out: Array) -> None:
    """Out = X surrounded by `value`. `paddings` has [before, after] for each axis."""
    out.fill(value)
    out[_interior(x.shape, paddings)] = x


@pad.shape
def pad_shape(x: Spec, *, paddings: list[tuple[int, int]], value: float) -> Spec:
    require(len(paddings) == x.ndim, f"paddings needs a pair for each axis of X {x}")
    require(x.is_float or value % 1 == 0, f"integers cannot be padded with {value}")
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, paddings))
    return Spec(shape, x.dtype, x.offsets if shape[:1] == x.shape[:1] else None)


@pad.backward
def pad_grad(x: Spec, dy: Array, *, paddings: list[tuple[int, int]]) -> Array:
    return dy[_interior(x.shape, paddings)]
