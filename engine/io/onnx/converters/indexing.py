"""Operators that pick values by their position."""

import math

import numpy as np

from .....kernels.errors import require
from ..builder import NetTensor
from ..exporters.dynamo import SourceOp
from .registry import converts, number


@converts("Gather")
def gather(x: NetTensor, indices: NetTensor, *, axis: int = 0, call: SourceOp) -> NetTensor:
    rows = x.op("gather", indices, axis=axis)
    padding = call.arguments[2:3] if call.operator == "embedding.default" and x.ndim == 2 else ()
    if not (padding and padding[0].isdecimal()):
        return rows
    is_padding = indices.compare("equal", int(padding[0])).reshape(*indices.shape, 1)
    return is_padding.op("where", rows.detach(), rows)


def _require_elementwise(x: NetTensor, indices: NetTensor, axis: int) -> list[int]:
    """Gives the other axes."""
    others = [other for other in range(x.ndim) if other != axis]
    require(
        indices.ndim == x.ndim and all(indices.shape[k] <= x.shape[k] for k in others),
        f"indices {indices.spec} do not fit data {x.spec}",
    )
    return others


@converts("GatherElements")
def gather_elements(x: NetTensor, indices: NetTensor, *, axis: int = 0) -> NetTensor:
    axis = x.spec.axis(axis)
    for other in _require_elementwise(x, indices, axis):
        x = x if x.shape[other] == indices.shape[other] else x.part(other, 0, indices.shape[other])
    from_the_front = _offsets(x, axis, axis + 1).op("gather", indices, axis=0)
    return x.op("gather_elements", from_the_front, axis=axis)


def flat_places(x: NetTensor, indices: NetTensor, axis: int) -> NetTensor:
    """Where in all of x each index along `axis` points."""
    others = _require_elementwise(x, indices, axis)
    places = _offsets(x, axis).op("gather", indices, axis=0)
    for other in others:
        offsets = _offsets(x, other).part(0, 0, indices.shape[other])
        places += offsets.reshape(indices.shape[other], *[1] * (x.ndim - other - 1))
    return places


def row_places(x: NetTensor, indices: NetTensor, batch_dims: int) -> tuple[NetTensor, NetTensor]:
    """x with the axes that are indexed as one, and where on it each tuple of indices points."""
    require(
        0 <= batch_dims < indices.ndim
        and indices.shape[:batch_dims] == x.shape[:batch_dims]
        and batch_dims + indices.shape[-1] <= x.ndim,
        f"indices {indices.spec} with batch_dims {batch_dims} do not fit data {x.spec}",
    )
    *outer, depth = indices.shape
    indexed, batches = batch_dims + depth, x.shape[:batch_dims]
    starts = np.arange(math.prod(batches)) * math.prod(x.shape[batch_dims:indexed])
    places = x.builder.constant(starts.reshape(batches + (1,) * (len(outer) - batch_dims)))
    places = places.op("expand", shape=outer)
    for column, axis in enumerate(range(batch_dims, indexed)):
        places += _offsets(x, axis, indexed).op("gather", indices.take(column, -1), axis=0)
    return x.reshape(math.prod(x.shape[:indexed]), *x.shape[indexed:]), places


@converts("GatherND")
def gather_nd(x: NetTensor, indices: NetTensor, *, batch_dims: int = 0) -> NetTensor:
    rows, places = row_places(x, indices, batch_dims)
    return rows.op("gather", places, axis=0)


@converts("Trilu")
def triangle(x: NetTensor, k: NetTensor | None = None, *, upper: int = 1) -> NetTensor:
    require(x.ndim >= 2, f"needs matrices, not shape {x.spec}")
    rows, columns = (x.builder.constant(np.arange(size)) for size in x.shape[-2:])
    diagonal = columns - rows.reshape(x.shape[-2], 1)
    edge = diagonal.like(number(k) if k else 0)
    kept = edge.compare("less_equal", diagonal) if upper else diagonal.compare("less_equal", edge)
    return kept.op("where", x, x.like(0))


def _offsets(x: NetTensor, axis: int, ndim: int | None = None) -> NetTensor:
    """Where each index of `axis` lies once the first `ndim` axes are flattened.

    Looking indices up here, and not multiplying them, has the illegal ones refused.
    """
    return x.builder.constant(np.arange(x.shape[axis]) * math.prod(x.shape[axis + 1 : ndim]))
