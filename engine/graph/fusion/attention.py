"""Attention: scores that are scaled and masked in any order, their softmax, and a product."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..op import Op
from .constants import bands, is_constant, number
from .flow import Flow, both_ways

_HIDES = -1e9
"""A score this low gets no weight beside an ordinary one."""
_MOST_OPS = 8
"""Between the first product and the softmax."""


@dataclass(frozen=True)
class _Mask:
    name: str
    factor: float
    """What it is multiplied by on its way to the softmax."""
    fill: str | None = None
    """What `where` puts in a score's place. Without it, the mask is added."""
    keeps_if: bool = True


@dataclass(frozen=True)
class _Scores:
    """What happens to a value on its way to the softmax."""

    factor: float = 1.0
    masks: tuple[_Mask, ...] = ()

    def behind(self, name: str, fill: str | None = None, keeps_if: bool = True) -> "_Scores":
        return replace(self, masks=(*self.masks, _Mask(name, self.factor, fill, keeps_if)))


def attention(flow: Flow, op: Op) -> str | None:
    if flow.kind(op) != "matmul":
        return None
    weights, v = op.reads
    softmax, zero_masked_rows = _softmax_behind(flow, weights)
    found = softmax and next(_products(flow, softmax.reads[0], _Scores(), _MOST_OPS), None)
    if not found or min(flow.specs[name].ndim for name in (*found[0].reads, v)) < 2:
        return None
    product, scores = found
    (q, q_factor), (keys, k_factor) = (_unscaled(flow, name) for name in product.reads)
    shape = flow.specs[weights].shape
    if shape != flow.specs[product.writes[0]].shape:
        return None

    # Low finite scores tie with those of another mask, which minus infinity would not.
    floor = _HIDES if len(scores.masks) == 1 else -math.inf
    masks = [mask for mask in scores.masks if not _is_causal(flow, mask, shape, floor)]
    # A fill of minus infinity may as well be added. A finite one would cover the other masks.
    replacing = [mask for mask in masks if mask.fill and number(flow, mask.fill) != -math.inf]
    is_causal = len(masks) < len(scores.masks)
    if replacing and (len(masks) > 1 or (is_causal and scores.masks[-1] is not masks[0])):
        return None
    term = None
    for mask in reversed(masks):
        term = _drafted(flow, mask, term)
    rank = flow.specs[keys].ndim
    k = flow.add("transpose", keys, axes=[*range(rank - 2), rank - 1, rank - 2])
    return flow.add(
        "attention",
        *(_for_each_head(flow, name, shape[:-2]) for name in (q, k, v)),
        term,
        scale=scores.factor * q_factor * k_factor,
        causal=is_causal,
        mask_replaces=bool(replacing),
        zero_masked_rows=zero_masked_rows,
    )


def _softmax_behind(flow: Flow, weights: str) -> tuple[Op | None, bool]:
    """And whether its NaNs become zeros, as PyTorch has it for a query that sees no key."""
    if where := flow.source(weights, "where"):
        condition, zero, raw = where.reads
        test = flow.source(condition, "compare")
        is_nan = test and test.reads == (raw, raw) and test.attrs["relation"] == "not_equal"
        if is_nan and number(flow, zero) == 0:
            return flow.source(raw, "softmax", readers=2), True
    return flow.source(weights, "softmax"), False


def _unscaled(flow: Flow, name: str) -> tuple[str, float]:
    """x and c, where `name` is c · x for a constant c above zero."""
    op = flow.source(name, "scale", "elementwise_mul", "elementwise_div")
    factors: list[tuple[str, float | None]] = []
    if op and op.type == "scale":
        factors = [(op.reads[0], op.attrs["scale"])]
    elif op and op.type == "elementwise_mul":
        factors = [(x, number(flow, c)) for x, c in both_ways(op)]
    elif op and (divisor := number(flow, op.reads[1])):
        factors = [(op.reads[0], 1 / divisor)]
    for x, factor in factors:
        if factor and 0 < factor < math.inf and flow.specs[x] == flow.specs[name]:
            return x, factor
    return name, 1.0


def _products(flow: Flow, name: str, scores: _Scores, room: int) -> Iterator[tuple[Op, _Scores]]:
    if product := flow.source(name, "matmul"):
        yield product, scores
    if not room:
        return
    inner, factor = _unscaled(flow, name)
    if inner != name:
        yield from _products(flow, inner, replace(scores, factor=scores.factor * factor), room - 1)
    if total := flow.source(name, "elementwise_add"):
        for inner, mask in both_ways(total):
            yield from _products(flow, inner, scores.behind(mask), room - 1)
    if difference := flow.source(name, "elementwise_sub"):
        inner, mask = difference.reads
        negated = replace(scores, masks=(*scores.masks, _Mask(mask, -scores.factor)))
        yield from _products(flow, inner, negated, room - 1)
    if where := flow.source(name, "where"):
        condition, chosen, otherwise = where.reads
        for inner, fill, keeps_if in (chosen, otherwise, True), (otherwise, chosen, False):
            if (number(flow, fill) or 0) < 0:
                yield from _products(
                    flow, inner, scores.behind(condition, fill, keeps_if), room - 1
                )


def _is_causal(flow: Flow, mask: _Mask, shape: tuple[int, ...], floor: float) -> bool:
    """Whether it hides the later keys from each query, and does nothing else."""
    spec = flow.specs[mask.name]
    if not spec.size or spec.shape[-2:] != shape[-2:] or not is_constant(flow, mask.name):
        return False
    fill = mask.fill and number(flow, mask.fill)
    for rows, values in bands(flow, mask.name):
        if fill:
            values = np.where((values != 0) == mask.keeps_if, 0, fill)
        is_later = np.arange(shape[-1]) > np.array(rows)[:, None]
        with np.errstate(over="ignore"):
            values = values.astype(float) * mask.factor
        if not np.where(is_later, values <= floor, values == 0).all():
            return False
    return True


def _drafted(flow: Flow, mask: _Mask, earlier: str | None) -> str:
    """What `mask` and the `earlier` ones add to the scores. A fill covers them, infinite or not."""
    own = mask.fill or mask.name
    own = own if mask.factor == 1 else flow.add("scale", own, scale=mask.factor)
    if not mask.fill:
        return flow.add("elementwise_add", earlier, own) if earlier else own
    branches = [earlier or flow.add("fill_zeros_like", own), own]
    return flow.add("where", mask.name, *(branches if mask.keeps_if else branches[::-1]))


def _for_each_head(flow: Flow, name: str, heads: tuple[int, ...]) -> str:
    """Heads may share their keys and values."""
    if flow.specs[name].shape[:-2] == heads:
        return name
    return flow.add("expand", name, shape=[*heads, 1, 1])
