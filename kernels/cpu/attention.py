"""Attention for a panel of queries at a time, whose scores stay in cache and are never stored.

The queries lie along the lanes, so the sums of the softmax run down them, and keys and values are
read as they are. A causal panel stops at the last key that it can see.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Array
from ..ops.attention import Masking, attention, attention_grad
from .elementwise import has_values
from .gemm import FLOPS_PER_ELEMENT
from .scratch import scratch
from .vector import (
    NARROW,
    Index,
    Register,
    Size,
    Tensor,
    Vector,
    blocks,
    copy,
    exp_below_zero,
    fill,
    first_lanes,
    lanes,
    larger,
    least,
    loop,
    panel,
    parts,
    product,
    run,
    staged,
    transpose,
    where,
)


@dataclass
class _Panel:
    """One head's scratch space. All but keys and values have a column for each query of a panel."""

    masking: Masking
    keys: Tensor
    values: Tensor
    queries: Tensor
    outputs: Tensor
    weights: Tensor
    dweights: Tensor
    mask: Tensor

    def __post_init__(self) -> None:
        for name in "queries", "outputs", "weights", "dweights", "mask":
            setattr(self, name, getattr(self, name)[:, : panel()])  # a width that is known

    def weigh(self, q: Tensor, mask: Tensor | None, first: Index, scale: Vector) -> Size:
        """Fill `weights` for the queries `q`, which start at `first`. Gives the keys in sight."""
        count, causal = self.keys.shape[0], self.masking.causal
        count = least(count, first + q.shape[0]) if causal else count
        transpose(q, self.queries)
        _scale(self.queries, scale)
        product(self.keys[:count], self.queries, self.weights)
        if mask:
            transpose(mask[first : first + q.shape[0], :count], self.mask)
        for at, _ in lanes(panel()):
            top, total = Register(-math.inf), Register()
            for key in loop(0, count):
                score = self.weights[key].load(at)
                if mask:
                    score = self.masking.applied(score, self.mask[key].load(at), np)
                if causal:
                    score = where(first_lanes(key - first - at), -math.inf, score)
                self.weights[key].store(at, score)
                top.value = larger(top.value, score)
            shift = top.value
            if causal and not mask:
                shift = where(shift == -math.inf, 0, shift)
            for key in loop(0, count):
                term = exp_below_zero(self.weights[key].load(at) - shift)
                self.weights[key].store(at, term)
                total.value += term
            inverse = where(total.value == 0, 0, 1 / total.value)
            for key in loop(0, count):
                weight = self.weights[key].load(at) * inverse
                if self.masking.zero_masked_rows:
                    weight = where(weight != weight, 0, weight)
                self.weights[key].store(at, weight)
        return count

    def differentiate(self, count: Size, first: Index, is_masked: bool, scale: Vector) -> None:
        """Turn `dweights` into the gradient of the unscaled scores."""
        for at, _ in lanes(panel()):
            overlap = Register()
            for key in loop(0, count):
                overlap.value += self.weights[key].load(at) * self.dweights[key].load(at)
            for key in loop(0, count):
                excess = self.dweights[key].load(at) - overlap.value
                dscore = self.weights[key].load(at) * excess * scale
                if is_masked:
                    mask = self.mask[key].load(at)
                    counts = mask == 0 if self.masking.mask_replaces else mask > -math.inf
                    dscore = where(counts, dscore, 0)
                if self.masking.causal:
                    dscore = where(first_lanes(key - first - at), 0, dscore)
                self.dweights[key].store(at, dscore)


def _scale(x: Tensor, factor: Vector) -> None:
    for row in loop(0, x.shape[0]):
        for at, mask in lanes(x.shape[1]):
            x[row].store(at, x[row].load(at, mask) * factor, mask)


@staged
def _forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, y: Tensor, *rest: Any, masking: Masking
) -> None:
    *space, scale, start, stop = rest
    work, length = _Panel(masking, *space), q.shape[-2]
    for head in loop(start, stop):
        copy(k.nth(head, 2), work.keys)
        copy(v.nth(head, 2), work.values)
        for rows in blocks(length, panel()):
            first = rows.start
            count = work.weigh(q.nth(head, 2)[rows], mask and mask.nth(head, 2), first, scale)
            product(work.values[:count].T, work.weights, work.outputs)
            transpose(work.outputs[:, : rows.stop - first], y.nth(head, 2)[rows])


@staged
def _backward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *rest: Any, masking: Masking
) -> None:
    dy, dq, dk, dv, *space, scale, start, stop = rest
    work, length = _Panel(masking, *space), q.shape[-2]
    for head in loop(start, stop):
        copy(k.nth(head, 2), work.keys)
        copy(v.nth(head, 2), work.values)
        for gradient in filter(None, (dk, dv)):
            fill(gradient.nth(head, 2), 0)
        for rows in blocks(length, panel()):
            first = rows.start
            queries, given, height = q.nth(head, 2)[rows], dy.nth(head, 2)[rows], rows.stop - first
            count = work.weigh(queries, mask and mask.nth(head, 2), first, scale)
            if dv:
                product(work.weights[:count, :height], given, dv.nth(head, 2), add=True)
            transpose(given, work.outputs)
            product(work.values[:count], work.outputs, work.dweights)
            work.differentiate(count, first, bool(mask), scale)
            if dk:
                product(work.dweights[:count, :height], queries, dk.nth(head, 2), add=True)
            if dq:
                product(work.keys[:count].T, work.dweights, work.queries)
                transpose(work.queries[:, :height], dq.nth(head, 2)[rows])


def _over_heads(kernel: Any, arrays: list[Array], scale: float, masking: Masking) -> None:
    q, k, v, mask, *others = arrays
    (keys, depth), width = k.shape[-2:], v.shape[-1]
    if mask is not None:
        mask = np.broadcast_to(mask, (*q.shape[:-1], keys))
    columns = NARROW.columns(q.dtype)
    panels = [(rows, columns) for rows in (depth, width, keys, keys, keys)]
    work, jobs = q.size // depth * keys * (1 + (depth + width) // FLOPS_PER_ELEMENT), []
    for part, span in enumerate(parts(math.prod(q.shape[:-2]), work)):
        space = scratch(q, (keys, depth), (keys, width), *panels, part=part)
        jobs.append(kernel(q, k, v, mask, *others, *space, float(scale), *span, masking=masking))
    run(jobs)


@attention.fast("cpu", when=has_values)
def tiled_attention(
    *inputs: Array,
    scale: float,
    causal: bool,
    mask_replaces: bool,
    zero_masked_rows: bool,
    out: Array,
) -> None:
    _over_heads(_forward, [*inputs, out], scale, Masking(causal, mask_replaces, zero_masked_rows))


@attention.fast_backward("cpu", when=has_values)
def tiled_attention_grad(
    *inputs: Array,
    scale: float,
    causal: bool,
    mask_replaces: bool,
    zero_masked_rows: bool,
    out: tuple[Array, Array, Array, Array],
) -> None:
    masking = Masking(causal, mask_replaces, zero_masked_rows)
    if out[3] is None:
        _over_heads(_backward, [*inputs, *out[:3]], scale, masking)
    else:  # a learnt mask's gradient is a sum over heads, which threads would race for
        attention_grad(*inputs, scale=scale, **vars(masking), xp=np, out=out)
