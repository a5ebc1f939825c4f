"""Explaining a fault: how much is wrong, where, and what the mistake probably was.

Every statement is a hypothesis that was tested with more probes. One that fails is left unsaid.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ....kernels.arrays import Array, to_host
from ..reductions import count, dot, norm, ratio, thinned
from ..report import Diagnosis, ErrorMap, Index
from ..weights import random_weights
from . import directions
from .confirm import Fault
from .probe import Comparison, measure, slopes_along

SAMPLED = 12
CELLS = 16
Block = tuple[slice, slice]


def diagnose(fault: Fault, rng: np.random.Generator) -> Diagnosis:
    if not math.isfinite(fault.analytic):
        return Diagnosis(share=fault.site.non_finite.size / fault.site.x.size)
    values = fault.site.x[fault.elements]
    if values.size > 1 and not count(values != values[0]):
        return Diagnosis(where="among tied elements", mistake=_tie_mistake(fault))
    return _Inquiry(fault, rng).diagnosis()


def _tie_mistake(fault: Fault) -> str | None:
    each_gets_all = math.isclose(fault.analytic, fault.elements.size * fault.numeric, rel_tol=1e-2)
    return "each tied element gets all of the gradient" if each_gets_all else None


class _Inquiry:
    """Probes of parts of the one input that holds the witness."""

    def __init__(self, fault: Fault, rng: np.random.Generator) -> None:
        self.fault, self.witness, self.rng = fault, fault.witness(), rng
        position = self.witness.input
        alone = len(fault.site.positions) == 1
        self.site = fault.site if alone else replace(fault.site, positions=[position])
        self.xp, self.shape = self.site.xp, self.site.arrays[0].shape
        self.element = int(np.ravel_multi_index(self.witness.index, self.shape or ()))
        # What takes many elements to see shows best when their errors add up.
        draw = directions.level if self.witness.count == 1 else directions.uphill
        self.direction = draw(self.site, rng)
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

    def _probe(self, elements: Array) -> Comparison:
        part = directions.only(self.direction, self.site, elements)
        return measure(self.site, part, self.fault.step)

    def _halves(self, members: Array) -> list[Comparison]:
        """One comparison fits some factor whatever the mistake, so it takes others to show one."""
        return [self._probe(half) for half in self.xp.array_split(members, 2) if half.size]

    def _with_other_signs(self, members: Array) -> Comparison:
        """Under a dy with a pattern, a dropped term can be in proportion to the gradient."""
        dy = self.site.point.dy
        site = self.site.weighted(dy * self.xp.sign(random_weights(self.rng, dy.size, dy)))
        part = directions.only(directions.uphill(site, self.rng), site, members)
        return measure(site, part, self.fault.step)

    def _is_clean(self, found: Comparison) -> bool:
        """It agrees, and would not have if it held an error like the witness's."""
        return not found.disagrees and found.tolerance < self.error / 10 and found.rough < 0.1

    def _region(self) -> tuple[str | None, Array]:
        """The smallest of the usual suspects outside which everything is right."""
        size = self.site.x.size
        for where, region in sorted(self._suspects(), key=lambda suspect: count(suspect[1])):
            if count(region) < size and self._is_clean(self._probe(~region)):
                return where, region
        return None, self.xp.ones(size, bool)

    def _suspects(self) -> Iterator[tuple[str, Array]]:
        x, index = self.site.x, self.witness.index
        yield "only this element", self._box(slice(k, k + 1) for k in index)
        for axis, k in enumerate(index if len(index) > 1 else ()):
            name = ("row", "column")[axis] if len(index) == 2 else f"axis {axis} at index"
            yield f"only in {name} {k}", self._box([*[slice(None)] * axis, slice(k, k + 1)])
        # The search finds the first wrong element, so a wrong tail starts at the witness.
        tail = x.size - self.element
        if 1 < tail <= 0.75 * x.size and self._probe(x.size - 1).disagrees:
            yield f"only in the last {tail:,} elements", self.xp.arange(x.size) >= self.element
        for sign, region in {"negative": x < 0, "zero": x == 0, "positive": x > 0}.items():
            if region[self.element] and count(region) >= 8:  # fewer could be chance
                yield f"only where the input is {sign}", region

    def _box(self, slices: Iterator[slice] | list[slice]) -> Array:
        mask = self.xp.zeros(self.shape, bool)
        mask[tuple(slices)] = True
        return mask.reshape(-1)

    def _dy_mistake(self) -> str | None:
        """A right backward is linear in dy."""
        once, twice = self.site.gradient, self.site.gradient_for(2 * self.site.point.dy)
        if not norm(twice - 2 * once) > 0.01 * norm(once):
            return None
        if norm(twice - once) < 1e-3 * norm(once):
            return "dy is ignored"
        return "the gradient is not proportional to dy: some term leaves it out or misuses it"

    def _transposed(self, overall: Comparison) -> str | None:
        if len(self.shape) < 2 or overall.significance < 100:
            return None
        *batch, rows, columns = self.shape
        gradient = self.site.gradient_for(overall.dy).reshape(*batch, columns, rows)
        analytic = dot(gradient.swapaxes(-1, -2).reshape(-1), self.direction)
        fits = abs(analytic - overall.numeric) < overall.tolerance
        return "the gradient is transposed" if fits else None

    def _assigned(self) -> str | None:
        """Whether the witness got just one of the several contributions that it is due."""
        part = directions.only(self.direction, self.site, self.element)
        slopes = slopes_along(self.site, part, self.fault.step)
        analytic = float(self.site.gradient[self.element] * part[self.element])
        if slopes is None or not analytic:
            return None
        terms = self.site.point.dy * slopes.value
        terms = terms[abs(terms) > 1e-3 * abs(analytic)]
        # With many contributions, one of them would match by chance.
        if 1 < terms.size <= 16 and count(abs(terms - analytic) < 1e-6 * abs(analytic)):
            return "contributions are assigned instead of accumulated"
        return None

    def _factor(self, evidence: list[Comparison], members: Array) -> str | None:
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
            return "the gradient is left at zero"
        if abs(factor + 1) < max(uncertainty, 1e-6):
            return "the sign is flipped"
        if members.size == 1:  # any wrong number is some multiple of the right one
            return None
        digits = max(2, min(6, round(-math.log10(max(uncertainty, 1e-6)))))
        return f"a constant factor: it is {factor:.{digits + 1}g} times the right gradient"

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


def error_map(shape: Index, cell: Callable[[Block], float | None]) -> ErrorMap:
    """`cell` gives the error in one block of the tensor, seen `as_matrix`."""
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    down = min(rows, max(4, CELLS // columns))
    row_edges, column_edges = _edges(rows, down), _edges(columns, min(columns, CELLS // down))
    cells = tuple(
        tuple(cell((slice(*r), slice(*c))) for c in itertools.pairwise(column_edges))
        for r in itertools.pairwise(row_edges)
    )
    return ErrorMap(cells, row_edges, column_edges)


def as_matrix(array: Array) -> Array:
    return array.reshape(-1, math.prod(array.shape[-1:]))


def _edges(length: int, parts: int) -> tuple[int, ...]:
    return tuple(length * k // parts for k in range(parts + 1))
