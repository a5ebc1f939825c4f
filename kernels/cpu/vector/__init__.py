"""Vector kernels: Python functions that run once, to write LLVM code for this processor.

numba vectorises no `exp`, and keeps no tile of a product in registers. Here a kernel states its
vectors, and a loop compiles in 40 ms, so one can be generated for each chain of ops.
A Python loop in a kernel is unrolled; `loop` and `lanes` are loops in the code that it writes.
"""

from .control import (
    Register,
    accumulate,
    blocks,
    compensated,
    lanes,
    larger,
    largest,
    loop,
    total,
    when,
)
from .functions import exp_below_zero, log1p
from .jobs import parts, run, run_rows
from .lookahead import Lookahead, following, with_following
from .matrices import NARROW, WIDE, Tile, copy, fill, pack, panel, product, transpose, turns, width
from .staging import staged
from .target import lane_count
from .tensors import Tensor
from .values import Index, Mask, Size, Vector, first_lanes, least, vector, where

__all__ = [
    "NARROW",
    "WIDE",
    "Index",
    "Lookahead",
    "Mask",
    "Register",
    "Size",
    "Tensor",
    "Tile",
    "Vector",
    "accumulate",
    "blocks",
    "compensated",
    "copy",
    "exp_below_zero",
    "fill",
    "first_lanes",
    "following",
    "lane_count",
    "lanes",
    "larger",
    "largest",
    "least",
    "log1p",
    "loop",
    "pack",
    "panel",
    "parts",
    "product",
    "run",
    "run_rows",
    "staged",
    "total",
    "transpose",
    "turns",
    "vector",
    "when",
    "where",
    "width",
    "with_following",
]
