"""Attention that stores no scores. Beside its results it needs three numbers for each query."""

import math
from typing import Any

from ..arrays import Array, ArrayModule
from ..ops.attention import attention, attention_grad
from ..spec import Spec
from .launch import THREADS, WARP, blocks_for, compiled, read, servable, team_size

_SOURCE = read("attention")
_VALUES_PER_THREAD = 16


def _fits_a_warp(q: Spec, k: Spec, v: Spec, *others: Spec | None) -> bool:
    return servable(q, k, v, *others) and max(q.shape[-1], v.shape[-1]) <= WARP * _VALUES_PER_THREAD


class _Launcher:
    """Starts a kernel of attention.cu with the arguments that they all begin with."""

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        mask: Array | None,
        xp: ArrayModule,
        scale: float,
        **masking: bool,
    ) -> None:
        depth, width = q.shape[-1], v.shape[-1]
        team = team_size(blocks_for(max(depth, width), _VALUES_PER_THREAD), WARP)
        flags = {name.upper(): flag for name, flag in masking.items()}
        self._kernels = compiled(_SOURCE, xp, q.dtype, DEPTH=depth, WIDTH=width, TEAM=team, **flags)
        self._heads, self._teams = math.prod(q.shape[:-2]), THREADS // team
        dense = map(xp.ascontiguousarray, (q, k, v))
        self._inputs = q.shape[-2], k.shape[-2], *dense, *_located(mask, q, xp), float(scale)

    def __call__(self, name: str, along: Array, *arguments: Array) -> None:
        """With a team for each row of `along`."""
        grid = (self._heads * blocks_for(along.shape[-2], self._teams),)
        self._kernels.launch(name, grid, *self._inputs, *arguments)


def _located(mask: Array | None, q: Array, xp: ArrayModule) -> tuple[Array, Array, int, int]:
    """The mask, where each head's part of it starts, and its strides along queries and keys."""
    if mask is None:
        return None, None, 0, 0
    *heads, rows, columns = (1,) * (q.ndim - mask.ndim) + mask.shape
    starts = xp.arange(0, mask.size, rows * columns, dtype="int64").reshape(heads)
    return mask, xp.broadcast_to(starts, q.shape[:-2]), columns * (rows > 1), int(columns > 1)


@attention.fast("gpu", when=_fits_a_warp)
def forward(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    *,
    scale: float,
    causal: bool,
    mask_replaces: bool,
    zero_masked_rows: bool,
    xp: ArrayModule,
    out: Array,
) -> None:
    masking = {"mask_replaces": mask_replaces, "zero_masked_rows": zero_masked_rows}
    _Launcher(q, k, v, mask, xp, scale, causal=causal, **masking)("attention", q, out)


@attention.fast_backward("gpu", when=_fits_a_warp)
def backward(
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
    attrs: dict[str, Any] = {"scale": scale, "causal": causal, "mask_replaces": mask_replaces}
    attrs |= {"zero_masked_rows": zero_masked_rows, "xp": xp}
    dq, dk, dv, dmask = out
    if dmask is not None:  # a sum over heads or queries, which the plain kernel takes in bands
        attention_grad(q, k, v, mask, dy, out=out, **attrs)
        return
    launch, dy = _Launcher(q, k, v, mask, **attrs), xp.ascontiguousarray(dy)
    summaries = xp.empty((*q.shape[:-1], 3), q.dtype)
    launch("attention_query_grad", q, dy, dq, summaries)
    if dk is not None or dv is not None:
        launch("attention_key_grad", k, dy, summaries, dk, dv)
