"""Lists of tensors whose length is known while loading, as `chunk` and `unbind` leave them."""

import numpy as np

from .....kernels.arrays import Array
from .....kernels.errors import require
from ..builder import NetTensor, TensorSequence
from .layout import concat, split, unsqueeze
from .registry import CONVERTERS, converts, ints, number

CONVERTERS["SequenceConstruct"] = lambda *xs: TensorSequence(xs)


@converts("SplitToSequence")
def split_to_sequence(
    x: NetTensor, lengths: NetTensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = x.spec.axis(axis)
    total, sizes = x.shape[axis], ints(lengths) if lengths else [1]
    if not (lengths and lengths.ndim):
        require(sizes[0] > 0, f"cannot cut pieces of {sizes[0]}")
        x.builder.require_room(total // sizes[0], f"cutting {x.spec} into pieces")
        sizes = [min(sizes[0], total - start) for start in range(0, total, sizes[0])]
    require(sizes, "an empty sequence is not supported")
    pieces = split(x, sizes, axis=axis, outputs=len(sizes))
    kept = (*x.shape[:axis], *x.shape[axis + 1 :])
    return TensorSequence(
        piece if lengths or keepdims else piece.reshape(*kept) for piece in pieces
    )


@converts("SequenceAt")
def sequence_at(xs: TensorSequence, position: NetTensor) -> NetTensor:
    require(-len(xs) <= (k := number(position)) < len(xs), f"has no position {k} among {len(xs)}")
    return xs[int(k)]


@converts("SequenceLength")
def sequence_length(xs: TensorSequence) -> Array:
    return np.int64(len(xs))


@converts("ConcatFromSequence")
def concat_from_sequence(xs: TensorSequence, *, axis: int, new_axis: int = 0) -> NetTensor:
    return concat(*(unsqueeze(x, [axis]) if new_axis else x for x in xs), axis=axis)
