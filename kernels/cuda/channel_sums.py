"""Launches the kernels that are built on channel_sums.cu."""

from typing import Any

import numpy as np

from ..arrays import Array, ArrayModule
from .launch import THREADS, WARP, Kernels, blocks_for, cached, read, team_size

_LONG_RUN = 8
"""From this many neighbouring values of one channel up, threads read along the run."""
_MOST_BLOCKS = 1024
_TERMS_PER_THREAD = 8
_TERMS_IN_ONE_LAUNCH = 32
"""A thread takes up to this many terms, if that saves the second launch."""


@cached
def with_channel_sums(
    source: str, xp: ArrayModule, dtype: np.dtype[Any], channels: int, inner: int, **constants: int
) -> Kernels:
    lanes = 1 if inner >= _LONG_RUN else team_size(channels, WARP)
    layout = {"CHANNELS": channels, "INNER": inner, "LANES": lanes}
    return Kernels(read("channel_sums") + source, xp, dtype, **layout, **constants)


def launch_sums(kernels: Kernels, name: str, terms: int, sums: Array, *arguments: Array) -> None:
    """Fill `sums`, each of which has this many `terms`."""
    lanes = kernels.constants["LANES"]
    tiles, per_thread = blocks_for(sums.size, lanes), terms * lanes // THREADS
    parts = min(per_thread // _TERMS_PER_THREAD, _MOST_BLOCKS // tiles)
    if parts <= 1 or per_thread <= _TERMS_IN_ONE_LAUNCH:
        kernels.launch(name, (tiles,), terms, sums, *arguments)
        return
    partial = kernels.xp.empty((parts, sums.size), sums.dtype)
    kernels.launch(name, (tiles, parts), terms, partial, *arguments)
    kernels.launch("sum_parts", (tiles,), parts, sums, partial)


def sum_channels(x: Array, inner: int, out: Array, xp: ArrayModule, factor: float = 1.0) -> None:
    """out[c] = factor · Σ x[:, c, :], with x seen as [outer, out.size, inner]."""
    kernels = with_channel_sums("", xp, x.dtype, out.size, inner)
    launch_sums(kernels, "scaled_sums", x.size // out.size, out, x, factor)
