"""Response normalisation, an image at a time, so that its channels stay in cache."""

import numpy as np

from ..arrays import Array
from ..formulas import response_norm_dx
from ..ops.response_norm import cross_map_normal
from .jit import compiled, inlined
from .rows import add_row, as_planes
from .threads import share

_COST = 4  # elements moved in the time that one is normalised


@inlined
def _bases(image: Array, channel: int, size: int, scale: float, bases: Array) -> None:
    bases[:] = 1
    for k in range(max(0, channel - (size - 1) // 2), min(len(image), channel + size // 2 + 1)):
        xs = image[k]
        for i in range(len(bases)):
            bases[i] += scale * xs[i] * xs[i]


@inlined
def _scaled(values: Array, bases: Array, pow: float, out: Array) -> None:
    """values · bases^-pow. Square roots vectorise and powers do not, so usual powers use roots."""
    if pow == 0.75:
        for i in range(len(out)):
            root = np.sqrt(bases[i])
            out[i] = values[i] / (root * np.sqrt(root))
    elif pow == 0.5:
        for i in range(len(out)):
            out[i] = values[i] / np.sqrt(bases[i])
    else:
        for i in range(len(out)):
            out[i] = values[i] * bases[i] ** -pow


@compiled
def _forward(
    x: Array, size: int, scale: float, pow: float, y: Array, start: int, stop: int
) -> None:
    bases = np.empty(x.shape[2], x.dtype)
    for n in range(start, stop):
        for channel in range(x.shape[1]):
            _bases(x[n], channel, size, scale, bases)
            _scaled(x[n, channel], bases, pow, y[n, channel])


@compiled
def _backward(
    x: Array, dy: Array, size: int, scale: float, pow: float, dx: Array, start: int, stop: int
) -> None:
    channels, factor = x.shape[1], x.dtype.type(2 * scale * pow)
    row, terms = np.empty(x.shape[2], x.dtype), np.empty(x.shape[1:], x.dtype)
    for n in range(start, stop):
        for channel in range(channels):
            xs, direct, term = x[n, channel], dx[n, channel], terms[channel]
            _bases(x[n], channel, size, scale, row)
            _scaled(dy[n, channel], row, pow, direct)
            for i in range(len(row)):
                term[i] = direct[i] * xs[i] / row[i]
        for channel in range(channels):
            xs, direct = x[n, channel], dx[n, channel]
            row[:] = 0
            for k in range(
                max(0, channel - size // 2), min(channels, channel + (size - 1) // 2 + 1)
            ):
                add_row(terms[k], row)
            for i in range(len(row)):
                direct[i] = response_norm_dx(xs[i], direct[i], row[i], factor)


@cross_map_normal.fast("cpu")
def fused_norm(x: Array, *, size: int, scale: float, pow: float, out: Array) -> None:
    number = x.dtype.type
    share(
        _forward,
        len(x),
        _COST * x.size,
        as_planes(x),
        size,
        number(scale),
        number(pow),
        as_planes(out),
    )


@cross_map_normal.fast_backward("cpu")
def fused_norm_grad(
    x: Array, dy: Array, *, size: int, scale: float, pow: float, out: Array
) -> None:
    number, arrays = x.dtype.type, (as_planes(x), as_planes(dy))
    share(
        _backward, len(x), _COST * x.size, *arrays, size, number(scale), number(pow), as_planes(out)
    )
