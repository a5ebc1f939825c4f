"""One pool of threads for fused loops and matrix products alike.

BLAS's threads spin after each product and starve any other pool. So while work is shared out
here, BLAS is held to one thread, and each part of a product runs on one of ours.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from ..arrays import Array

T = TypeVar("T")

GRAIN = 1 << 16
"""The least work, in elements moved, that repays waking another thread."""

_BLAS = ThreadpoolController().select(user_api="blas").lib_controllers
THREADS: int = min((library.num_threads for library in _BLAS), default=os.cpu_count() or 1)
_pool = ThreadPoolExecutor(max(THREADS - 1, 1))
_in_use = threading.Lock()


def share(task: Callable[..., T], count: int, work: int, *arguments: Any) -> list[T]:
    """Call `task(*arguments, start, stop)` on parts of `range(count)`, and give each result.

    The parts depend on the sizes alone, so sums of the results repeat exactly.
    """
    if work < 2 * GRAIN or (parts := min(THREADS, count, work // GRAIN)) < 2:
        return [task(*arguments, 0, count)]

    def run(part: int) -> T:
        with np.errstate(all="ignore"):  # each thread has its own setting
            return task(*arguments, count * part // parts, count * (part + 1) // parts)

    with _in_use:
        before = [library.num_threads for library in _BLAS]
        others: list[Future[T]] = []
        try:
            for library in _BLAS:
                library.set_num_threads(1)
            others += (_pool.submit(run, part) for part in range(1, parts))
            return [run(0), *(other.result() for other in others)]
        finally:
            wait(others)
            for library, threads in zip(_BLAS, before):
                library.set_num_threads(threads)


def share_ufunc(ufunc: np.ufunc, x: Array, y: Array, out: Array) -> None:
    """`ufunc(x, y, out=out)` for arrays of one shape."""
    share(_apply, out.size, out.size, ufunc, x.ravel(), y.ravel(), out.ravel())


def _apply(ufunc: np.ufunc, x: Array, y: Array, out: Array, start: int, stop: int) -> None:
    ufunc(x[start:stop], y[start:stop], out=out[start:stop])
