"""Explaining a fault: how much is wrong, where, and what the mistake probably was.

Every statement is a hypothesis that was tested with more probes. One that fails is left unsaid.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ....kernels.arrays import Array, to_host
from .. import mistakes
from ..mistakes import Block, as_matrix, error_map
from ..reductions import count, dot, ratio, thinned
from ..report import Diagnosis, ErrorMap
from ..weights import random_weights
from . import directions
from .fault import Fault
from .measurement import Measurement, measure
from .slopes import slopes_along

SAMPLED = 12


def diagnose(fault: Fault, rng: np.random.Generator) -> Diagnosis:
    if not math.isfinite(fault.analytic):
        return Diagnosis(share=fault.f.non_finite.size / fault.f.x.size)
    values = fault.f.x[fault.elements]
    if values.size > 1 and not count(values != values[0]):
        return Diagnosis(where="among tied elements", mistake=_tie_mistake(fault))
    return _Parts(fault, rng).diagnosis()


def _tie_mistake(fault: Fault) -> str | None:
    each_gets_all = math.isclose(fault.analytic, fault.elements.size * fault.numeric, rel_tol=1e-2)
    return "each tied element gets all of the gradient" if each_gets_all else None


class _Parts:
    """Probes of parts of the one input that holds the witness."""

    def __init__(self, fault: Fault, rng: np.random.Generator) -> None:
        self.fault, self.witness, self.rng = fault, fault.witness(), rng
        position = self.witness.input
        alone = len(fault.f.positions) == 1
        self.f = fault.f if alone else replace(fault.f, positions=[position])
        self.xp, self.shape = self.f.xp, self.f.arrays[0].shape
        self.element = int(np.ravel_multi_index(self.witness.index, self.shape or ()))
        # What takes many elements to see shows best when their errors add up.
        draw = directions.level if self.witness.count == 1 else directions.uphill
        self.direction = draw(self.f, rng)
        reach = float(abs(self.direction[self.element]))
        self.error = abs(fault.analytic - fault.numeric) * reach

    def diagnosis(self) -> Diagnosis:
        where, region = self._region()
        overall = self._probe(region)
        members = self.xp.flatnonzero(region)
        singles = [self._probe(k) for k in to_host(thinned(members, SAMPLED)).tolist()]
        wrong = [single for single in singles if single.disagrees]
        decided = sum(single.disagrees or self._is_clean(single) for single in singles)
        share = len(wrong) / decided * members.size / region.size if wrong else None
        mistake = (
            self._dy_mistake()
            or self._transposed(overall)
            or self._assigned()
            or self._factor([overall, *(wrong or self._halves(members))], members)
        )
        return Diagnosis(share, where, mistake, self._error_map(region))

    def _probe(self, elements: Array) -> Measurement:
        part = directions.only(self.direction, self.f, elements)
        return measure(self.f, part, self.fault.step)

    def _halves(self, members: Array) -> list[Measurement]:
        """One comparison fits some factor whatever the mistake, so it takes others to show one."""
        return [self._probe(half) for half in self.xp.array_split(members, 2) if half.size]

    def _with_other_signs(self, members: Array) -> Measurement:
        """Under a dy with a pattern, a dropped term can be in proportion to the gradient."""
        dy = self.f.point.dy
        f = self.f.weighted(dy * self.xp.sign(random_weights(self.rng, dy.size, dy)))
        part = directions.only(directions.uphill(f, self.rng), f, members)
        return measure(f, part, self.fault.step)

    def _is_clean(self, found: Measurement) -> bool:
        """It agrees, and would not have if it held an error like the witness's."""
        return not found.disagrees and found.tolerance < self.error / 10 and found.rough < 0.1

    def _region(self) -> tuple[str | None, Array]:
        """The smallest of the usual suspects outside which everything is right."""
        size = self.f.x.size
        for where, region in sorted(self._suspects(), key=lambda suspect: count(suspect[1])):
            if count(region) < size and self._is_clean(self._probe(~region)):
                return where, region
        return None, self.xp.ones(size, bool)

    def _suspects(self) -> Iterator[tuple[str, Array]]:
        x, index = self.f.x, self.witness.index
        yield mistakes.ONE_ELEMENT, self._box(slice(k, k + 1) for k in index)
        for axis, k in enumerate(index if len(index) > 1 else ()):
            name = ("row", "column")[axis] if len(index) == 2 else f"axis {axis} at index"
            yield f"only in {name} {k}", self._box([*[slice(None)] * axis, slice(k, k + 1)])
        # The search finds the first wrong element, so a wrong tail starts at the witness.
        tail = x.size - self.element
        if 1 < tail <= 0.75 * x.size and self._probe(x.size - 1).disagrees:
            yield f"only in the last {tail:,} elements", self.xp.arange(x.size) >= self.element
        for where, region in mistakes.by_sign(x):
            if region[self.element] and count(region) >= mistakes.TELLING:
                yield where, region

    def _box(self, slices: Iterator[slice] | list[slice]) -> Array:
        mask = self.xp.zeros(self.shape, bool)
        mask[tuple(slices)] = True
        return mask.reshape(-1)

    def _dy_mistake(self) -> str | None:
        once, twice = self.f.gradient, self.f.gradient_for(2 * self.f.point.dy)
        return mistakes.misuse_of_dy(once, twice, self.f.gradient_norm / 10)

    def _transposed(self, overall: Measurement) -> str | None:
        if len(self.shape) < 2 or overall.significance < 100:
            return None
        *batch, rows, columns = self.shape
        gradient = self.f.gradient_for(overall.dy).reshape(*batch, columns, rows)
        analytic = dot(gradient.swapaxes(-1, -2).reshape(-1), self.direction)
        fits = abs(analytic - overall.numeric) < overall.tolerance
        return mistakes.TRANSPOSED if fits else None

    def _assigned(self) -> str | None:
        """Whether the witness got just one of the several contributions that it is due."""
        part = directions.only(self.direction, self.f, self.element)
        slopes = slopes_along(self.f, part, self.fault.step)
        analytic = float(self.f.gradient[self.element] * part[self.element])
        if slopes is None or not analytic:
            return None
        terms = self.f.point.dy * slopes.value
        terms = terms[abs(terms) > 1e-3 * abs(analytic)]
        # With many contributions, one of them would match by chance.
        if 1 < terms.size <= 16 and count(abs(terms - analytic) < 1e-6 * abs(analytic)):
            return "contributions are assigned instead of accumulated"
        return None

    def _factor(self, evidence: list[Measurement], members: Array) -> str | None:
        clearest = max(evidence, key=lambda found: found.significance)
        if clearest.significance < 3 or not abs(clearest.numeric) > clearest.tolerance:
            return None
        factor = clearest.analytic / clearest.numeric
        uncertainty = ratio(clearest.tolerance, abs(clearest.numeric))
        if not all(found.disagrees for found in evidence[1:]):
            return None
        for found in *evidence, self._with_other_signs(members):
            slack = (found.tolerance + uncertainty * abs(found.numeric)) * max(1, abs(factor))
            if abs(found.analytic - factor * found.numeric) > slack:
                return None
        if factor == 0:
            return mistakes.ZERO
        if abs(factor + 1) < max(uncertainty, 1e-6):
            return mistakes.FLIPPED
        if members.size == 1:  # any wrong number is some multiple of the right one
            return None
        digits = max(2, min(6, round(-math.log10(max(uncertainty, 1e-6)))))
        return mistakes.scaled(factor, digits + 1)

    def _error_map(self, region: Array) -> ErrorMap:
        def cell(block: Block) -> float | None:
            inside = as_matrix(self.xp.zeros(self.shape, bool))
            inside[block] = True
            suspects = inside.reshape(-1) & region
            if not count(suspects):
                return 0.0
            found = self._probe(suspects)
            if found.disagrees:
                return min(1.0, ratio(abs(found.residual), found.size))
            return 0.0 if self._is_clean(found) or found.relative_tolerance < 1e-3 else None

        return error_map(self.shape, cell)
