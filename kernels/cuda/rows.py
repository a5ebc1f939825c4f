"""Launches the kernels that are built on rows.cu."""

from typing import Any

import numpy as np

from ..arrays import Array, ArrayModule
from .launch import THREADS, Kernels, blocks_for, cached, read, team_size

_VALUES_PER_THREAD = 4


@cached
def _kernels(source: str, xp: ArrayModule, dtype: np.dtype[Any], width: int) -> Kernels:
    team = team_size(blocks_for(width, _VALUES_PER_THREAD), THREADS)
    return Kernels(read("rows") + source, xp, dtype, WIDTH=width, TEAM=team)


def launch_rows(source: str, name: str, xp: ArrayModule, x: Array, *arguments: Array) -> None:
    """Rows lie along x's last axis. The kernel takes their number, x and then `arguments`."""
    width = x.shape[-1]
    kernels, rows = _kernels(source, xp, x.dtype, width), x.size // width
    grid = (blocks_for(rows * kernels.constants["TEAM"], THREADS),)
    kernels.launch(name, grid, rows, x, *arguments)
