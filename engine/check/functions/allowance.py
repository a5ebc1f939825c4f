"""How far a right result may be from a reference's in float64.

The allowance is measured: it is a multiple of the error that the reference itself makes in the
given type. One run's error at one element may be small by luck, so the reference is observed at
several points a few roundings apart, and an element is allowed what its row or column shows too.
Where terms cancel, the reference may be exact by luck, so there the whole tensor's error counts.
"""

from dataclasses import dataclass

import numpy as np

from ....kernels.arrays import Array, module_of
from ..closeness import Difference
from ..mistakes import scaled
from ..precision import is_ordinary
from ..reductions import count, dot, norm, quantile, ratio
from ..report import Index, Resolution

MULTIPLE = 4
"""How many times the reference's own error a right result may have."""
USUAL = 0.99
"""The quantile of the errors around an element that it may have too."""
NEGLIGIBLE = 1e-6
"""A result this far below its allowance is what float64 leaves of a zero."""
CROWD = 32
"""A row or column with fewer elements says too little about its errors."""


class Allowance:
    """One result of the reference in float64, and how far off a right one may be."""

    def __init__(self, exact: Array, eps: float, typical: float = 0.0) -> None:
        """`typical` stands for the size of its terms, if the result is zero throughout."""
        self.xp = module_of(exact)
        self.exact, self.eps = exact.astype(np.float64), eps
        self.worst = self.xp.zeros(exact.shape)
        self.bias, self.typical = 0.0, typical
        # Another order of summation costs float32 more than the reference's own shows.
        self.slack = min(1e-5, eps**0.5)

    def observe(self, rounded: Array, exact: Array) -> None:
        known = self.xp.isfinite(rounded - exact)
        error, exact = (self.xp.where(known, a, 0) for a in (rounded - exact, exact))
        self.worst = self.xp.maximum(self.worst, abs(error))
        self.bias = max(self.bias, abs(_factor(error, exact)))

    def per_element(self, exact: Array) -> Array:
        xp, worst = self.xp, self.worst
        shared = overall = xp.quantile(worst, USUAL, method="higher")
        for axis, length in enumerate(worst.shape):
            if worst.size >= CROWD * length and worst.ndim > 1:
                others = tuple(k for k in range(worst.ndim) if k != axis)
                line = xp.quantile(worst, USUAL, axis=others, method="higher", keepdims=True)
                shared = xp.minimum(shared, line)
        typical, has_no_digits = quantile(exact.reshape(-1), 0.5), 2 * worst >= abs(exact)
        of_terms = xp.maximum(overall, self.eps * (typical or self.typical))
        shared = xp.where(has_no_digits, of_terms, shared)
        measured = xp.maximum(xp.maximum(worst, shared), self.eps / 2 * abs(exact))
        return MULTIPLE * measured + self.slack * (abs(exact) + typical)

    def mismatch(self, given: Array, rounded: Array) -> Index | None:
        """Where an output is wrong. Unlike a gradient, it must share the reference's masks."""
        masked = ~is_ordinary(rounded) & (self.exact == self.exact)
        unmasked = masked & (abs(given) < abs(self.exact) / 2) & is_ordinary(given * 1.0)
        if count(unmasked):
            return Difference(unmasked, self.xp.zeros_like(unmasked)).first
        found = self.deviation(given, rounded)
        return found.difference.worst if found.differs else None

    def deviation(self, given: Array, rounded: Array, accept: float = 0.0) -> "Deviation":
        """Only where the reference, as `rounded`, still gives a number in the given type."""
        xp = self.xp
        known = xp.isfinite(self.exact) & is_ordinary(rounded)
        unseen = norm(given[~known & xp.isfinite(given)].astype(np.float64))
        exact, given = (xp.where(known, a, 0).astype(np.float64) for a in (self.exact, given))
        allowed, length = self.per_element(exact), norm(exact.reshape(-1))
        difference = Difference(given, exact, allowed)
        is_accepted = norm(xp.maximum(difference.gaps - allowed, 0).reshape(-1)) <= accept * length
        factor = _factor(given - exact, exact)
        limit = MULTIPLE * self.bias + 2 * self.eps + self.slack + accept
        rescaled = Difference(given, (1 + factor) * exact, allowed * max(1, abs(1 + factor)))
        seen = difference.resolution
        in_norm = seen.norm + ratio(unseen, length) + accept
        return Deviation(
            difference,
            wrong=0.0 if is_accepted else difference.count / exact.size,
            factor=factor,
            is_biased=abs(factor) > limit,
            is_scaled=not rescaled.count,
            is_zero=length <= NEGLIGIBLE * norm(allowed.reshape(-1)),
            resolution=Resolution(limit + abs(factor), seen.element, in_norm),
            left_out=count(~known),
        )


@dataclass(frozen=True)
class Deviation:
    difference: Difference
    wrong: float
    """The share of the elements that are beyond their allowance."""
    factor: float
    """By how much the whole is too high, as a fraction."""
    is_biased: bool
    is_scaled: bool
    """Whether that factor explains every element."""
    is_zero: bool
    resolution: Resolution
    left_out: int

    @property
    def differs(self) -> bool:
        return self.wrong > 0 or (self.is_biased and not self.is_zero)

    @property
    def mistake(self) -> str | None:
        digits = 3 if abs(self.factor) > 0.01 else 7
        return scaled(1 + self.factor, digits) if self.is_biased and self.is_scaled else None


def _factor(error: Array, exact: Array) -> float:
    """The multiple of `exact` that is nearest to `error`."""
    length = norm(exact.reshape(-1))
    return dot(error.reshape(-1), exact.reshape(-1) / length) / length if length else 0.0
