"""How the fused kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

from .. import formulas

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}

for _formula in filter(callable, vars(formulas).values()):
    if getattr(_formula, "__module__", None) == formulas.__name__:
        register_jitable(**_OPTIONS)(_formula)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, and keep the result on disk if there is somewhere to write.

    numba notices changes to the function's own file only: after editing `formulas.py`, `rows.py`
    or `simd.py`, delete the `__pycache__` here.
    """
    try:
        kernel: Callable[..., Any] = numba.njit(function, cache=True, **_OPTIONS)
    except RuntimeError:
        kernel = numba.njit(function, **_OPTIONS)
    return kernel


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper of compiled kernels, specialised to any constants that they pass."""
    helper: Callable[..., Any] = numba.njit(function, inline="always", **_OPTIONS)
    return helper
