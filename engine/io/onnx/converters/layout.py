"""Operators that only move values."""

import itertools
import math

import numpy as np

from .....kernels.errors import require
from ..builder import NetTensor
from .registry import Ints, axes_of, converts, ints, number, require_choice


@converts("Reshape")
def reshape(x: NetTensor, shape: NetTensor, *, allowzero: int = 0) -> NetTensor:
    sizes = ints(shape)
    if not allowzero:
        require(0 not in sizes[x.ndim :], f"shape {sizes} copies an axis that {x.spec} lacks")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(*sizes)


@converts("Flatten")
def flatten(x: NetTensor, *, axis: int = 1) -> NetTensor:
    require(abs(axis) <= x.ndim, f"shape {x.spec} has no axis {axis}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@converts("Squeeze")
def squeeze(x: NetTensor, axes: Ints = None) -> NetTensor:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = ones if axes is None else axes_of(x, axes)
    require(set(dropped) <= set(ones), f"axes {dropped} of shape {x.spec} must have size 1")
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in dropped))


@converts("Unsqueeze")
def unsqueeze(x: NetTensor, axes: Ints) -> NetTensor:
    listed, sizes = ints(axes), iter(x.shape)
    ndim = x.ndim + len(listed)
    added = {axis % ndim for axis in listed if -ndim <= axis < ndim}
    require(len(added) == len(listed), f"axes {listed} cannot be added to shape {x.spec}")
    return x.reshape(*(1 if axis in added else next(sizes) for axis in range(ndim)))


@converts("Transpose")
def transpose(x: NetTensor, *, perm: list[int] | None = None) -> NetTensor:
    return x.transpose(*(perm or reversed(range(x.ndim))))


@converts("Concat")
def concat(first: NetTensor, *others: NetTensor, axis: int) -> NetTensor:
    return first.op("concat", *others, axis=axis)


@converts("Split")
def split(
    x: NetTensor, split: Ints = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> list[NetTensor]:
    """As slices, so that a piece that nothing reads is not taken for a result."""
    axis = x.spec.axis(axis)
    total = x.shape[axis]
    even = -(-total // outputs)
    sizes = ints(split) or [*[even] * (outputs - 1), total - even * (outputs - 1)]
    require(
        sum(sizes) == total
        and min(sizes) >= 0
        and len(sizes) == outputs == (num_outputs or outputs),
        f"axis {axis} of {x.spec} cannot be cut into {outputs} pieces of sizes {sizes}",
    )
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x.part(axis, start, end) for start, end in ends]


@converts("Slice")
def strided_slice(
    x: NetTensor, starts: NetTensor, ends: NetTensor, axes: Ints = None, steps: Ints = None
) -> NetTensor:
    firsts, lasts = ints(starts), ints(ends)
    sliced = axes_of(x, axes or range(len(firsts)))
    strides = ints(steps) or [1] * len(firsts)
    require(
        len(firsts) == len(lasts) == len(sliced) == len(strides),
        "starts, ends, axes and steps must be equally long",
    )
    # Exporters write 2**63 - 1 for "to the end". Unlike Python, ONNX never starts before 0.
    sizes = [x.shape[axis] for axis in sliced]
    return x.op(
        "slice",
        axes=sliced,
        starts=[max(min(first, n), -n) for first, n in zip(firsts, sizes)],
        ends=[max(min(last, n), -n - 1) for last, n in zip(lasts, sizes)],
        steps=[max(min(step, n + 1), -n - 1) for step, n in zip(strides, sizes)],
    )


@converts("Pad")
def pad(
    x: NetTensor,
    pads: NetTensor,
    constant_value: NetTensor | None = None,
    axes: Ints = None,
    *,
    mode: str = "constant",
) -> NetTensor:
    require_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    amounts, padded = ints(pads), axes_of(x, axes or range(x.ndim))
    require(len(amounts) == 2 * len(padded), f"pads {amounts} must hold two sizes for each axis")
    margins = np.zeros((x.ndim, 2), np.int64)
    margins[padded] = np.reshape(amounts, (2, -1)).T
    if mode == "constant":
        fill = number(constant_value) if constant_value and constant_value.spec.size else 0
        if abs(fill) <= 2**53:
            return x.pad(margins.tolist(), fill)
        inside = x.builder.constant(np.array(True)).op("expand", shape=list(x.shape))
        return inside.pad(margins.tolist()).op("where", x.pad(margins.tolist()), x.like(fill))
    x = x.pad(np.minimum(margins, 0).tolist())
    for axis, (before, after) in enumerate(np.maximum(margins, 0).tolist()):
        if before or after:
            require(x.shape[axis], f"mode {mode!r} cannot pad the empty axis {axis}")
            x = x.take(np.pad(np.arange(x.shape[axis]), (before, after), mode), axis)  # type: ignore[call-overload]
    return x


@converts("Expand")
def expand(x: NetTensor, shape: NetTensor) -> NetTensor:
    return x.op("expand", shape=ints(shape))


@converts("Tile")
def tile(x: NetTensor, repeats: NetTensor) -> NetTensor:
    counts = ints(repeats)
    require(len(counts) == x.ndim, f"repeats {counts} must hold a count for each axis of {x.spec}")
    spread = x.reshape(*(n for size in x.shape for n in (1, size)))
    copies = spread.op("expand", shape=[n for count in counts for n in (count, 1)])
    return copies.reshape(*(count * size for count, size in zip(counts, x.shape)))


@converts("DepthToSpace")
def depth_to_space(x: NetTensor, *, blocksize: int, mode: str = "DCR") -> NetTensor:
    require_choice("mode", mode, ("DCR", "CRD"))
    require(x.ndim == 4 and blocksize > 0, f"{x.spec} has no blocks of {blocksize}")
    (n, channels, height, width), b = x.shape, blocksize
    depth = channels // b**2
    if mode == "DCR":
        blocks = x.reshape(n, b, b, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, depth, b, b, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, depth, height * b, width * b)


@converts("SpaceToDepth")
def space_to_depth(x: NetTensor, *, blocksize: int, mode: str = "DCR") -> NetTensor:
    require_choice("mode", mode, ("DCR", "CRD"))
    require(x.ndim == 4 and blocksize > 0, f"{x.spec} has no blocks of {blocksize}")
    (n, channels, height, width), b = x.shape, blocksize
    blocks = x.reshape(n, channels, height // b, b, width // b, b)
    moved = blocks.transpose(*((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)))
    return moved.reshape(n, channels * b * b, height // b, width // b)
