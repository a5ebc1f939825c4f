"""Stand-ins for arrays, which turn a plain elementwise kernel into code for a device."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """One element of an array. Each NumPy function that meets it goes to `emit`."""

    shape: tuple[int, ...] = ()
    ndim = 0

    def __init__(self, code: Any) -> None:
        self.code = code

    def emit(self, function: Callable[..., Any], *operands: Any) -> Self:
        raise NotImplementedError

    def erf(self) -> Self:
        """NumPy has none."""
        return self.emit(Symbol.erf, self)

    def reshape(self, _shape: object) -> Self:
        return self

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *operands: Any, out: Any = (), **_: Any
    ) -> Self:
        result = self.emit(ufunc, *operands)
        for target in out:
            if target.code is None:  # a kernel's `out`; after `+=`, others still hold the old value
                target.code = result.code
        return result

    def __array_function__(self, function: Any, types: Any, operands: Any, _: Any) -> Self:
        return self.emit(function, *operands)

    def __bool__(self) -> bool:
        raise TypeError("a traced formula cannot branch; use select or xp.where")
