"""Max pooling on vectors, which repays turning the images when windows overlap."""

import functools
import math
from typing import Any

import numpy as np

from ..arrays import Array
from ..windows import Window
from .rows import as_planes
from .slabs import Slabs, shares
from .vector import Tensor, fill, run, staged, transpose, where


@staged
def _forward(x: Tensor, y: Tensor, *share: Any, size: int) -> None:
    slabs = Slabs(*share)
    fill(slabs.canvas, -math.inf)
    for image, channels in slabs.of(x):
        slabs.read(x[image, channels])
        for position, window in slabs.windows(size, slabs.canvas):
            slabs.outputs[position].store(
                0, functools.reduce(np.maximum, (tap.load() for tap in window))
            )
        slabs.write_outputs(y[image, channels])


@staged
def _backward(x: Tensor, y: Tensor, dy: Tensor, dx: Tensor, *share: Any, size: int) -> None:
    slabs = Slabs(*share)
    fill(slabs.canvas, math.nan)  # which equals nothing, so padding never wins
    for image, channels in slabs.of(x):
        slabs.read(x[image, channels])
        transpose(y[image, channels], slabs.outputs)
        transpose(dy[image, channels], slabs.spare)
        fill(slabs.dcanvas, 0)
        for position, window, dwindow in slabs.windows(size, slabs.canvas, slabs.dcanvas):
            best, unclaimed = slabs.outputs[position].load(), slabs.spare[position].load()
            for tap, dtap in zip(window, dwindow):  # the first of a tie takes it all
                wins = tap.load() == best
                dtap.add(0, where(wins, unclaimed, 0))
                unclaimed = where(wins, 0, unclaimed)
        slabs.write_gradient(dx[image, channels])


def over_slabs(arrays: list[Array], window: Window) -> None:
    """Of x and y, and then dy and dx for backward."""
    kernel, planes = _forward if len(arrays) == 2 else _backward, list(map(as_planes, arrays))
    size = math.prod(window.size)
    run([kernel(*planes, *share, size=size) for share in shares(arrays[0], window)])
