"""Joining large tensors, with the copies shared among threads."""

from ..arrays import Array
from ..ops.layout import concat, pieces, split
from ..spec import Spec
from .elementwise import copy, repays


@concat.fast("cpu", when=repays)
def shared_concat(xs: list[Array], *, axis: int, out: Array) -> None:
    for x, target in zip(xs, pieces(out, [x.shape[axis] for x in xs], axis)):
        copy(x, target)


@split.fast_backward("cpu", when=repays)
def shared_split_grad(x: Spec, dys: list[Array], *, axis: int, out: Array) -> None:
    shared_concat(dys, axis=axis, out=out)
