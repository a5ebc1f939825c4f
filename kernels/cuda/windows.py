"""Compiles the kernels that are built on windows.cu."""

from typing import Any

import numpy as np

from ..arrays import ArrayModule
from ..windows import Window
from .launch import Kernels, read


def with_window(
    name: str, xp: ArrayModule, dtype: np.dtype[Any], window: Window, **constants: int
) -> Kernels:
    pairs = {
        "IMAGE": window.image,
        "SIZE": window.size,
        "STRIDE": window.strides,
        "PADDING": window.paddings,
        "DILATION": window.dilations,
        "POSITIONS": window.positions,
    }
    geometry = {f"{key}_{axis}": n for key, pair in pairs.items() for axis, n in zip("YX", pair)}
    return Kernels(read("windows", name), xp, dtype, **geometry, **constants)
