"""Folding a batch norm into large filters, in one pass over them."""

import numpy as np

from ..arrays import Array
from ..ops.folding import centred, fold_batch_norm
from ..spec import Spec
from .elementwise import evaluate, repays


def _is_large(filters: Spec, *_others: Spec | None) -> bool:
    return repays(filters)


def _scaled(filters: Array, gain: Array) -> list[Array]:
    return [filters * gain]


def _gradients(filters: Array, gain: Array, dfilters: Array) -> list[Array]:
    return [dfilters * gain, dfilters * filters]


def _by_filter(x: Array) -> Array:
    return x.reshape(-1, 1, 1, 1)


@fold_batch_norm.fast("cpu", when=_is_large)
def shared_folding(
    filters: Array,
    scale: Array,
    shift: Array,
    mean: Array,
    variance: Array,
    bias: Array | None,
    *,
    epsilon: float,
    out: tuple[Array, Array],
) -> None:
    gain = scale * (variance + epsilon) ** -0.5
    if out[0] is not None:
        evaluate(_scaled, [filters, _by_filter(gain)], out[:1])
    if out[1] is not None:
        out[1][...] = gain * centred(bias, mean) + shift


@fold_batch_norm.fast_backward("cpu", when=_is_large)
def shared_folding_grad(
    filters: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    bias: Array | None,
    dfilters: Array,
    dbias: Array,
    *,
    epsilon: float,
    out: tuple[Array, ...],
) -> None:
    inverse, overlap = (variance + epsilon) ** -0.5, np.empty(len(filters), filters.dtype)
    gain = scale * inverse
    evaluate(_gradients, [filters, _by_filter(gain), dfilters], [out[0], _by_filter(overlap)])
    dscale = (overlap + dbias * centred(bias, mean)) * inverse
    for target, value in (out[1], dscale), (out[2], dbias), (out[-1], dbias * gain):
        if target is not None:
            target[...] = value
