"""How the fused kernels are compiled."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from numba.extending import register_jitable

from .. import formulas
from ..concurrency import loading
from .cache import KernelCache

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}

for _formula in filter(callable, vars(formulas).values()):
    if getattr(_formula, "__module__", None) == formulas.__name__:
        register_jitable(**_OPTIONS)(_formula)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile on first use, and keep the result on disk if there is somewhere to write."""
    kernel: Any = numba.njit(function, **_OPTIONS)
    with contextlib.suppress(RuntimeError):  # no folder can be written
        kernel._cache = KernelCache(function)  # where `cache=True` puts numba's own
    compile_unlocked = kernel.compile

    def compile_locked(signature: Any) -> Any:
        with loading:
            return compile_unlocked(signature)

    kernel.compile = compile_locked
    return kernel  # type: ignore[no-any-return]


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """A helper of compiled kernels, specialised to any constants that they pass."""
    helper: Callable[..., Any] = numba.njit(function, inline="always", **_OPTIONS)
    return helper
