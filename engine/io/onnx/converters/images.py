"""Convolution and pooling."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from .....kernels.arrays import Array
from .....kernels.errors import require
from ..builder import NetTensor
from .registry import CONVERTERS, converts, require_choice

OptionalSizes = Sequence[int] | None
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class _WindowAxis:
    """How a window moves along one axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, ceil_mode: int = 0) -> int:
        room = self.size + self.before + self.after - self.span
        if not ceil_mode:
            return room // self.stride + 1
        count = -(-room // self.stride) + 1
        return count - ((count - 1) * self.stride >= self.size + self.before)  # starts in padding

    def places(self, ceil_mode: int) -> Array:
        """[window, tap]: the index that each tap sees, which is outside the axis for padding."""
        starts = np.arange(self.count(ceil_mode)) * self.stride - self.before
        return starts[:, None] + np.arange(self.kernel) * self.dilation

    def padded_by(self, total: int, auto_pad: str) -> "_WindowAxis":
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return replace(self, before=before, after=total - before)


def _sweeps(
    x: NetTensor,
    kernel: Sequence[int],
    strides: OptionalSizes,
    dilations: OptionalSizes,
    pads: OptionalSizes,
    auto_pad: str,
) -> list[_WindowAxis]:
    require_choice("auto_pad", auto_pad, _AUTO_PADS)
    rank = len(kernel)
    require(0 < rank == x.ndim - 2, f"a kernel of {list(kernel)} does not fit shape {x.spec}")
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    require(
        len(strides) == len(dilations) == rank and len(pads) == 2 * rank,
        f"strides, dilations and pads must fit a kernel of {rank} axes",
    )
    require(min(*kernel, *strides, *dilations) > 0, "kernel, strides and dilations must be above 0")
    require(min(pads) >= 0, f"pads {pads} must not be negative")
    require(auto_pad == "NOTSET" or not any(pads), "has both pads and auto_pad")
    return list(map(_WindowAxis, x.shape[2:], kernel, strides, dilations, pads[:rank], pads[rank:]))


def _auto_padded(sweep: _WindowAxis, auto_pad: str) -> _WindowAxis:
    if not auto_pad.startswith("SAME"):
        return sweep
    reach = (sweep.size - 1) // sweep.stride * sweep.stride + sweep.span
    return sweep.padded_by(max(reach - sweep.size, 0), auto_pad)


def _kernel_of(filters: NetTensor, kernel_shape: OptionalSizes) -> Sequence[int]:
    kernel = list(filters.shape[2:])
    require(kernel, f"the filters {filters.spec} have no axis to slide along")
    require(kernel_shape in (None, kernel), f"kernel_shape does not fit the filters {filters.spec}")
    return kernel


def _convolve(
    x: NetTensor, filters: NetTensor, bias: NetTensor | None, sweeps: list[_WindowAxis], groups: int
) -> NetTensor:
    if len(sweeps) == 1:
        x, filters = x.reshape(*x.shape, 1), filters.reshape(*filters.shape, 1)
        y = _convolve(x, filters, bias, [*sweeps, _WindowAxis(1, 1, 1, 1, 0, 0)], groups)
        return y.reshape(*y.shape[:3])
    if len(sweeps) > 2:
        return _convolve_slices(x, filters, bias, sweeps, groups)
    shared = [max(min(s.before, s.after), 0) for s in sweeps]
    x = x.pad([(s.before - both, s.after - both) for s, both in zip(sweeps, shared)])
    strides, dilations = [s.stride for s in sweeps], [s.dilation for s in sweeps]
    return x.op(
        "conv2d",
        filters,
        bias,
        strides=strides,
        paddings=shared,
        dilations=dilations,
        groups=groups,
    )


def _convolve_slices(
    x: NetTensor, filters: NetTensor, bias: NetTensor | None, sweeps: list[_WindowAxis], groups: int
) -> NetTensor:
    """The places along the first axis join the batch, and the taps along it join the channels."""
    depth, *others = sweeps
    (batch, channels, _, *rest), count = x.shape, depth.count()
    require(count > 0, f"a kernel of {list(filters.shape[2:])} does not fit shape {x.spec}")
    x.builder.require_room(2 * depth.kernel, f"a kernel of {list(filters.shape[2:])}")
    padded = x.pad([(depth.before, depth.after), *[(0, 0)] * len(rest)])
    by_depth = padded.transpose(0, 2, 1, *range(3, x.ndim)).reshape(
        batch, padded.shape[2], channels, 1, *rest
    )
    first, *later = (
        by_depth.op("slice", axes=[1], starts=[start], ends=[None], steps=[depth.stride]).part(
            1, 0, count
        )
        for start in range(0, depth.span, depth.dilation)
    )
    slices = first.op("concat", *later, axis=3).reshape(
        batch * count, channels * depth.kernel, *rest
    )
    flat = filters.reshape(filters.shape[0], filters.shape[1] * depth.kernel, *filters.shape[3:])
    y = _convolve(slices, flat, bias, others, groups)
    return y.reshape(batch, count, *y.shape[1:]).transpose(0, 2, 1, *range(3, x.ndim))


@converts("Conv")
def conv(
    x: NetTensor,
    filters: NetTensor,
    bias: NetTensor | None = None,
    *,
    kernel_shape: OptionalSizes = None,
    strides: OptionalSizes = None,
    dilations: OptionalSizes = None,
    pads: OptionalSizes = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
) -> NetTensor:
    sweeps = _sweeps(x, _kernel_of(filters, kernel_shape), strides, dilations, pads, auto_pad)
    return _convolve(x, filters, bias, [_auto_padded(s, auto_pad) for s in sweeps], group)


@converts("ConvTranspose")
def conv_transpose(
    x: NetTensor,
    filters: NetTensor,
    bias: NetTensor | None = None,
    *,
    kernel_shape: OptionalSizes = None,
    strides: OptionalSizes = None,
    dilations: OptionalSizes = None,
    pads: OptionalSizes = None,
    output_padding: OptionalSizes = None,
    output_shape: OptionalSizes = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
) -> NetTensor:
    """A convolution with mirrored filters, over X with zeros between its values."""
    kernel = _kernel_of(filters, kernel_shape)
    sweeps = _sweeps(x, kernel, strides, dilations, pads, auto_pad)
    extra = output_padding or [0] * len(sweeps)
    require(len(extra) == len(sweeps), f"output_padding must fit a kernel of {len(sweeps)} axes")
    require(group > 0, "group must be above 0")
    if output_shape or auto_pad.startswith("SAME"):
        sizes = output_shape or [s.size * s.stride for s in sweeps]
        require(len(sizes) == len(sweeps), f"output_shape must fit a kernel of {len(sweeps)} axes")
        whole = (s.stride * (s.size - 1) + s.span + more for s, more in zip(sweeps, extra))
        sweeps = [s.padded_by(n - size, auto_pad) for s, n, size in zip(sweeps, whole, sizes)]

    spread = x.reshape(*x.shape[:2], *(n for s in sweeps for n in (s.size, 1)))
    spread = spread.pad([pair for s in sweeps for pair in ((0, 0), (0, s.stride - 1))])
    spread = spread.reshape(*x.shape[:2], *(s.size * s.stride for s in sweeps))
    channels, per_group = filters.shape[:2]
    mirrored = filters.reshape(group, channels // group, per_group, *kernel)
    mirrored = mirrored.transpose(0, 2, 1, *range(3, mirrored.ndim))
    mirrored = mirrored.reshape(group * per_group, channels // group, *kernel)
    mirrored = functools.reduce(NetTensor.flip, range(2, filters.ndim), mirrored)
    plain = [
        replace(
            s,
            size=s.size * s.stride,
            stride=1,
            before=s.span - 1 - s.before,
            after=s.span - s.stride - s.after + more,
        )
        for s, more in zip(sweeps, extra)
    ]
    return _convolve(spread, mirrored, bias, plain, group)


def _pool(
    pool_type: str,
    x: NetTensor,
    *,
    kernel_shape: Sequence[int],
    strides: OptionalSizes = None,
    dilations: OptionalSizes = None,
    pads: OptionalSizes = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    storage_order: int = 0,
) -> NetTensor:
    """`storage_order` concerns only MaxPool's indices."""
    require(x.is_float, "pooling integers is not supported")
    sweeps = _sweeps(x, kernel_shape, strides, dilations, pads, auto_pad)
    sweeps = [_auto_padded(sweep, auto_pad) for sweep in sweeps]
    ceil_mode = ceil_mode and auto_pad == "NOTSET"
    require(
        all(s.count(ceil_mode) > 0 for s in sweeps),
        f"a window of {list(kernel_shape)} does not fit shape {x.spec}",
    )
    regular = (
        s.dilation == 1
        and s.before == s.after < (1 if count_include_pad else s.kernel)
        and s.count(ceil_mode) == s.count()
        for s in sweeps
    )
    if len(sweeps) == 2 and all(regular):
        strides, paddings = [s.stride for s in sweeps], [s.before for s in sweeps]
        return x.op(
            "pool2d", pool_type=pool_type, ksize=kernel_shape, strides=strides, paddings=paddings
        )
    # A box can be pooled one axis after another. Last axis first, the first maximum still wins.
    for axis, sweep in reversed(list(enumerate(sweeps, 2))):
        x = _pool_axis(pool_type, x, axis, sweep, ceil_mode, count_include_pad)
    return x


def _pool_axis(
    pool_type: str,
    x: NetTensor,
    axis: int,
    sweep: _WindowAxis,
    ceil_mode: int,
    count_include_pad: int,
) -> NetTensor:
    places = sweep.places(ceil_mode)
    inside = (places >= 0) & (places < sweep.size)
    counted = places < sweep.size + sweep.after if count_include_pad else inside
    require(counted.any(1).all(), "a window that covers only padding is not supported")
    require(  # ONNX's reference counts the overhang, and ONNX Runtime does not
        sweep.dilation == 1 or not count_include_pad or counted.all(),
        "count_include_pad with a dilated window that ceil_mode adds is not supported",
    )
    if pool_type == "max":  # in place of padding, the window's first value is seen once more
        first = np.take_along_axis(places, inside.argmax(1, keepdims=True), 1)
        return x.take(np.where(inside, places, first), axis).op("reduce_max", axes=[axis + 1])
    trailing = x.ndim - axis - 1
    with_zero = x.pad([(0, 1), *[(0, 0)] * trailing])
    sums = with_zero.take(np.where(inside, places, -1), axis).op("reduce_sum", axes=[axis + 1])
    return sums / sums.like(counted.sum(1).reshape(-1, *[1] * trailing))


CONVERTERS["MaxPool"] = functools.partial(_pool, "max")
CONVERTERS["AveragePool"] = functools.partial(_pool, "average")
