"""Joining and reshaping large tensors, with the copies shared among threads."""

import numpy as np

from ..arrays import Array
from ..ops.layout import concat, pieces, reshape, split
from ..spec import Spec
from .elementwise import copy, repays


@concat.fast("cpu", when=repays)
def shared_concat(xs: list[Array], *, axis: int, out: Array) -> None:
    for x, target in zip(xs, pieces(out, [x.shape[axis] for x in xs], axis)):
        copy(x, target)


@split.fast_backward("cpu", when=repays)
def shared_split_grad(x: Spec, dys: list[Array], *, axis: int, out: Array) -> None:
    shared_concat(dys, axis=axis, out=out)


def _reshaped(x: Array, shape: tuple[int, ...]) -> Array:
    """A view where NumPy can make one. The heads of an attention need a copy."""
    try:
        return x.reshape(shape, copy=False)
    except ValueError:
        copy(x, dense := np.empty(x.shape, x.dtype))
        return dense.reshape(shape)


@reshape.fast("cpu", when=repays)
def shared_reshape(x: Array, *, shape: list[int]) -> Array:
    return _reshaped(x, tuple(shape))


@reshape.fast_backward("cpu", when=repays)
def shared_reshape_grad(x: Spec, dy: Array) -> Array:
    return _reshaped(dy, x.shape)
