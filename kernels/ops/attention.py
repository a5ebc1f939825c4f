"""Scaled dot-product attention, a band of queries at a time, so that memory is linear in length."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .. import Array, ArrayModule, Sample, Slot, Spec, Variable, operator, require
from .activation import softmax_grad, softmax_of
from .broadcasting import broadcast_shape, unbroadcast

_BAND_SCORES = 1 << 20
_FILLED = np.array([0, -math.inf, 0, -2, 0])
_HOLES = np.where(np.eye(4, 5, 1) + (np.arange(4) == 2)[:, None], -math.inf, 0.3)


@dataclass(frozen=True)
class Masking:
    """Which scores count, and how."""

    causal: bool
    mask_replaces: bool
    zero_masked_rows: bool

    def applied(self, scores: Array, mask: Array, xp: ArrayModule) -> Array:
        """Minus infinity hides any score, a NaN too."""
        if self.mask_replaces:
            return xp.where(mask != 0, mask, scores)
        return xp.where(mask == -math.inf, mask, scores + mask)

    def hiding(self, x: Array, fill: float, mask: Array, first: int, xp: ArrayModule) -> Array:
        """`x`, which is like the scores, with `fill` wherever a query does not see a key."""
        if mask is not None:
            x = xp.where(mask > -math.inf, x, fill)
        if self.causal:
            queries, keys = x.shape[-2:]
            x = xp.where(xp.arange(keys) > xp.arange(first, first + queries)[:, None], fill, x)
        return x

    def weights(self, scores: Array, mask: Array | None, first: int, xp: ArrayModule) -> Array:
        if mask is not None:
            scores = self.applied(scores, mask, xp)
        scores = self.hiding(scores, -math.inf, None, first, xp)
        weights = softmax_of(scores, xp)
        if self.zero_masked_rows:
            return xp.where(xp.isnan(weights), 0, weights)
        if self.causal and mask is None:  # it may stand for a finite mask, which leaves no NaN here
            return xp.where(scores.max(-1, keepdims=True) == -math.inf, 0, weights)
        return weights


def _bands(q: Array, k: Array) -> Iterator[slice]:
    height = max(_BAND_SCORES // max(math.prod(k.shape[:-1]), 1), 1)
    return (slice(first, first + height) for first in range(0, q.shape[-2], height))


def _rows(mask: Array | None, band: slice) -> Array:
    has_rows = mask is not None and mask.ndim > 1 and mask.shape[-2] > 1
    return mask[..., band, :] if mask is not None and has_rows else mask


@operator(
    ["Q", "K", "V", Slot("Mask", optional=True)],
    samples=[
        Sample((2, 3, 4, 6), (2, 3, 5, 6), (2, 3, 5, 7), scale=0.4),
        Sample((2, 5, 3), (2, 5, 3), (2, 5, 4), (2, 1, 5), causal=True),
        Sample((2, 4, 3), (2, 5, 3), (2, 5, 3), (4, 5), scale=0.7),
        Sample((4, 3), (5, 3), (5, 2), Variable(value=_HOLES), zero_masked_rows=True),
        Sample((2, 3, 4), (2, 5, 4), (2, 5, 2), Variable(value=_FILLED), mask_replaces=True),
    ],
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    *,
    scale: float = 1.0,
    causal: bool = False,
    mask_replaces: bool = False,
    zero_masked_rows: bool = False,
    xp: ArrayModule,
    out: Array,
) -> None:
    """Out = softmax(scale · Q Kᵀ + Mask) V, over the last two axes.

    With `causal`, query i sees keys 0 to i. With `mask_replaces`, Mask takes the place of a score
    where it is not 0. A query from which Mask hides every key gives NaN. With `zero_masked_rows`,
    weights that are NaN count as 0.
    """
    masking = Masking(causal, mask_replaces, zero_masked_rows)
    for band in _bands(q, k):
        scores = xp.matmul(q[..., band, :] * scale, k.swapaxes(-1, -2))
        out[..., band, :] = xp.matmul(masking.weights(scores, _rows(mask, band), band.start, xp), v)


@attention.shape
def attention_shape(q: Spec, k: Spec, v: Spec, mask: Spec | None) -> Spec:
    require(q.ndim == k.ndim == v.ndim >= 2, "Q, K and V need as many axes, and two at least")
    require(q.shape[:-2] == k.shape[:-2], "Q and K must agree on all but the last two axes")
    require(q.shape[-1] == k.shape[-1], "a query and a key must be equally long")
    require(k.shape[:-1] == v.shape[:-1] and k.shape[-2], "K and V need as many rows, and some")
    scores = q.with_shape(*q.shape[:-1], k.shape[-2])
    fits = mask is None or broadcast_shape(scores, mask).shape == scores.shape
    require(fits, f"Mask must broadcast to the scores, which have shape {scores}")
    return q.with_shape(*q.shape[:-1], v.shape[-1])


@attention.backward
def attention_grad(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    dy: Array,
    *,
    scale: float,
    causal: bool,
    mask_replaces: bool,
    zero_masked_rows: bool,
    xp: ArrayModule,
    out: tuple[Array, Array, Array, Array],
) -> None:
    masking, (dq, dk, dv, dmask) = Masking(causal, mask_replaces, zero_masked_rows), out
    for total in dk, dv, dmask:
        if total is not None:
            total.fill(0)
    for band in _bands(q, k):
        queries, rows = q[..., band, :] * scale, _rows(mask, band)
        weights = masking.weights(xp.matmul(queries, k.swapaxes(-1, -2)), rows, band.start, xp)
        if dv is not None:
            dv += xp.matmul(weights.swapaxes(-1, -2), dy[..., band, :])
        dscores = softmax_grad(weights, xp.matmul(dy[..., band, :], v.swapaxes(-1, -2)))
        # A hidden score's weight is 0, but in a row that holds a NaN its gradient would not be.
        dscores = dadded = masking.hiding(dscores, 0, rows, band.start, xp)
        if rows is not None and mask_replaces:
            dscores, dadded = xp.where(rows != 0, 0, dscores), xp.where(rows != 0, dscores, 0)
        if dmask is not None:
            _rows(dmask, band)[...] += unbroadcast(dadded, rows.shape)
        if dq is not None:
            dq[..., band, :] = xp.matmul(dscores, k) * scale
        if dk is not None:
            dk += xp.matmul(dscores.swapaxes(-1, -2), queries)
