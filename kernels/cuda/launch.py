"""Compiles CUDA sources for the sizes at hand, and launches their kernels.

Sizes that belong to the net, such as a window's, are compile-time constants, so that divisions
become products and loops unroll. Sizes that follow the batch are arguments, so that a new batch
compiles nothing. An argument is an array, None, an int (`Index`) or a float (`double`).
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Array, ArrayModule
from ..spec import Spec

THREADS = 256
WARP = 32
_C_TYPES = {"float32": "float", "float64": "double"}

cached = functools.lru_cache(256)
"""For what depends on a layer's sizes, of which a long process may see any number."""


def servable(*specs: Spec | None) -> bool:
    """Whether the fused kernels take these tensors. Empty ones are left to the plain kernels."""
    given = [spec for spec in specs if spec is not None]
    floats = {spec.dtype.name for spec in given} - {"int64"}
    return all(spec.size for spec in given) and len(floats) == 1 and floats <= _C_TYPES.keys()


def read(*names: str) -> str:
    """The .cu files of these names, joined."""
    return "\n".join(Path(__file__).with_name(f"{name}.cu").read_text("utf-8") for name in names)


def blocks_for(count: int, per_block: int) -> int:
    return -(-count // per_block)


def team_size(count: int, most: int) -> int:
    """The power of two of threads that covers `count` items, up to `most`."""
    return min(1 << (count - 1).bit_length(), most)


class Kernels:
    """The kernels of one source, for one float type and one set of constants."""

    def __init__(self, source: str, xp: ArrayModule, dtype: np.dtype[Any], **constants: int):
        lines = [f"using T = {_C_TYPES[dtype.name]};", "using Index = long long;"]
        for name, value in {"THREADS": THREADS, **constants}.items():
            lines.append(f"constexpr Index {name} = {value:d};")
        code = "\n".join([*lines, read("common"), source])
        self.xp, self.constants = xp, constants
        self._kernel = functools.cache(lambda name: xp.RawKernel(code, name))

    def launch(self, name: str, grid: tuple[int, ...], *arguments: Array) -> None:
        """Inputs are made contiguous, because a kernel sees no strides. Outputs already are."""
        array, contiguous = self.xp.ndarray, self.xp.ascontiguousarray
        dense = tuple([contiguous(a) if isinstance(a, array) else a for a in arguments])
        self._kernel(name)(grid, (THREADS,), dense)

    def each(self, name: str, count: int, *arguments: Array) -> None:
        """One thread for each of `count` items. The kernel's first parameter is the count."""
        self.launch(name, (blocks_for(count, THREADS),), count, *arguments)


compiled = cached(Kernels)
