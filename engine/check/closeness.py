"""The one way to say how far apart two arrays are, and whether that is too far."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...kernels.arrays import Array, module_of
from .log import Entry, Status
from .precision import Precision, is_float, is_ordinary
from .reductions import count, norm, quantile, ratio
from .report import Index, Resolution

Results = Sequence[Array | None]


class Difference:
    """Two arrays of one shape, each element of which may differ by its entry in `allowed`.

    Equal infinities agree, and so do two NaNs. Any other pair that holds one is infinitely apart.
    """

    @np.errstate(all="ignore")
    def __init__(self, given: Array, expected: Array, allowed: Array | float = 0.0) -> None:
        self.given, self.expected, self.allowed = given, expected, allowed
        xp = self._xp = module_of(expected)
        same = (given == expected) | ((given != given) & (expected != expected))
        gaps = abs(given.astype(np.float64) - expected)
        if not is_float(expected):  # neighbours above 2^53 are one float
            gaps = xp.maximum(gaps, 1)
        self.gaps = xp.where(same, 0, xp.where(gaps == gaps, gaps, math.inf))

    @property
    def wrong(self) -> Array:
        """Which elements are further apart than they may be."""
        return self.gaps > self.allowed

    @cached_property
    def count(self) -> int:
        return count(self.wrong)

    @property
    def first(self) -> Index:
        return index_of_largest(self.wrong)

    @property
    @np.errstate(all="ignore")
    def worst(self) -> Index:
        """The element that is furthest beyond its allowance."""
        if np.ndim(self.allowed) == 0:
            return index_of_largest(self.gaps)
        return index_of_largest(self._xp.where(self.gaps > 0, self.gaps / self.allowed, 0))

    @property
    def relative(self) -> float:
        """The gaps' norm over that of `expected`, whose masks and infinities are left out."""
        known = is_ordinary(self.expected.astype(np.float32 if self._is_narrowed else np.float64))
        return ratio(norm(self.gaps[known]), norm(self.expected[known].astype(np.float64)))

    @property
    def resolution(self) -> Resolution:
        """The least errors in `given` that would have shown, where `expected` is finite."""
        known = self._xp.isfinite(self.expected)
        hidden, sizes = (self.gaps + self.allowed)[known], self.expected[known].astype(np.float64)
        factor = ratio(float(hidden[abs(sizes).argmax()]), largest(sizes)) if sizes.size else 0.0
        element = ratio(quantile(hidden, 0.5), quantile(sizes, 0.5))
        return Resolution(factor, element, ratio(norm(hidden), norm(sizes)))

    def entry(self, probe: str, reason: str) -> Entry:
        """For a log, with the gap and the allowance of the worst element."""
        at, allowed = self.worst, self.allowed + self._xp.zeros_like(self.gaps)
        status, reason = (Status.FAULT, reason) if self.count else (Status.AGREES, "")
        return Entry(
            probe, status, "", reason, residual=float(self.gaps[at]), tolerance=float(allowed[at])
        )

    @property
    def _is_narrowed(self) -> bool:
        """A float32 mask is still one in a float64 copy."""
        return bool(self.given.dtype.itemsize < 8)


def largest(array: Array) -> float:
    """Of the finite magnitudes."""
    xp = module_of(array)
    return float(xp.where(xp.isfinite(array), abs(array), 0).max()) if array.size else 0.0


def first_change(
    given: Results,
    expected: Results,
    names: Sequence[str],
    like: Results = (),
    eps: float = 0.0,
    may_be_zero: bool = True,
) -> str:
    """The first result that is off in more than the last half of its digits; empty if none is.

    A result that cancels to nothing is all rounding, so `like` may give its magnitudes.
    `eps` is for a function that rounds more coarsely than its results' type.
    Unless they `may_be_zero`, results count however small they are.
    """
    for name, a, b, other in zip(names, given, expected, like or expected):
        if b is None:
            continue
        if a is None or a.shape != b.shape:
            return f"{name} to {'nothing' if a is None else f'shape {list(a.shape)}'}"
        if not count(a != b):
            continue
        unit = max(eps, Precision.coarsest([b]).eps) if is_float(b) else 0.0
        scale = max(largest(b), 0 if other is None else largest(other))
        found = Difference(a, b, max(unit**0.5 * scale, unit**0.75 * may_be_zero))
        if found.count:
            at = found.first
            return f"{name} at {list(at)} from {float(b[at]):.9g} to {float(a[at]):.9g}"
    return ""


def are_identical(a: Array, b: Array) -> bool:
    return not (count(a != b) and Difference(a, b).count)


def index_of_largest(array: Array) -> Index:
    return tuple(map(int, np.unravel_index(int(array.argmax()), array.shape)))
