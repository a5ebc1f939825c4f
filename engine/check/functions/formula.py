"""Three gradients from one record, and what lies between them.

The shipped gradient is what the code returned. Its formula is the recorded backward in float64,
and the true one is the derivative of the recorded forward there. The first gap is rounding, and
the second a mistake, once finite differences have confirmed it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from ....kernels.arrays import Array
from ..closeness import Difference, index_of_largest
from ..log import Entry, Status
from ..precision import is_ordinary
from ..reductions import count, quantile, ratio
from ..replay.base import Manner, ReplayResult, Unreplayable
from ..report import Diagnosis, Index
from .recording import Recording
from .regions import diagnose

FLOOR = 4e-6
"""Less than this share of an element, plus a typical one, is a constant typed to six digits."""
MOST_ROUNDING = 0.1
"""Beyond this, a right formula is of little use, and the replay may not be what ran."""
NUDGES = 1, 2, 4
"""Any two of eight narrow constants move in opposite ways under one of these."""
SHORT, LONG = 1e-6, 1e-2
"""Steps, relative to an element. The long one is for a forward that is a fine staircase."""
SUSPECTS = 4
NOTHING = 1e-10
"""A gradient this far below the size that its function suggests is what float64 leaves of zero."""
NO_TRUE_GRADIENT = Entry("formula", Status.UNCLEAR, "the replay gives no finite derivative")


class Mistake(NamedTuple):
    element: Index
    slope: float
    """By finite differences."""
    diagnosis: Diagnosis


@dataclass(frozen=True)
class Gaps:
    """For one input. Errors are in norm, relative to the formula's gradient."""

    shipped: Array
    formula: Array
    rounding: float
    is_zero: bool
    resolution: float = math.inf
    """The least mistake that would have shown, if the formula agrees with the true gradient."""
    disagreement: float = math.inf
    entry: Entry = NO_TRUE_GRADIENT
    """The formula beside the true gradient, at the worst element."""
    mistake: Mistake | None = None
    is_staircase: bool = False
    """Whether short steps disagree with the formula, and long ones bear it out."""

    @property
    def agrees(self) -> bool:
        return self.resolution < math.inf


class ReplayedFormula:
    """Inputs are known by their position among those whose gradients are wanted."""

    def __init__(self, recording: Recording) -> None:
        self.replay, self.inputs, self.dys = recording.replay, recording.inputs, recording.dys
        self.shipped, self.is_as_shipped = recording.shipped, recording.is_as_shipped
        self.run = self.replay.run(self.inputs, self.dys, Manner())
        self._nudged, self._in_manner = cache(self._gradients_at), cache(self._run_in)
        self._for_dy = cache(self._run_for_dy)

    @cached_property
    def output_rounding(self) -> float:
        def gap(run: ReplayResult) -> float:
            pairs = zip(self.shipped.outputs, run.outputs)
            return max(
                _gap(a[is_ordinary(dy) & (dy != 0)], b[dy != 0])
                for (a, b), dy in zip(pairs, self.dys)
            )

        return self._least(gap)

    @cached_property
    def true(self) -> Sequence[Array] | None:
        with suppress(Unreplayable):
            return self.replay.derivative(self.inputs, self.dys, Manner())
        return None

    def gaps(self, j: int) -> Gaps | None:
        """None where the formula is not finite, as at an infinite slope."""
        known = is_ordinary(self.inputs[j])
        shipped, formula = (
            np.where(known, run.gradients[j], 0) for run in (self.shipped, self.run)
        )
        if not (formula.size and np.isfinite(formula).all()):
            return None
        rounding = self._least(lambda run: _gap(shipped, np.where(known, run.gradients[j], 0)))
        negligible = NOTHING * self._natural_size(j)
        is_zero = _length(formula) <= negligible and bool(np.isfinite(shipped).all())
        gaps = Gaps(shipped, formula, rounding, is_zero)
        if self.true is None or not np.isfinite(true := np.where(known, self.true[j], 0)).all():
            return gaps
        allowed = self._allowance(j, true) + negligible / math.sqrt(true.size)
        found, size = Difference(formula, true, allowed), max(_length(true), _length(formula))
        entry = replace(found.entry("formula", ""), status=Status.MISMATCH)
        gaps = replace(gaps, entry=entry, disagreement=ratio(_length(found.gaps), size))
        if not found.count:
            entry = replace(entry, status=Status.AGREES)
            return replace(gaps, entry=entry, resolution=found.resolution.norm)
        with suppress(Unreplayable):
            return self._confirmed(j, gaps, true, found.wrong)
        return gaps

    def is_borne_out(self, j: int) -> bool:
        """Whether a finite difference agrees, since automatic differentiation can err too."""
        return self._are_all_borne_out or self._are_borne_out([j])

    @cached_property
    def _are_all_borne_out(self) -> bool:
        return self._are_borne_out(range(len(self.inputs)))

    def _are_borne_out(self, positions: Sequence[int]) -> bool:
        """Along one direction, which keeps ties tied, and in which each input counts alike."""
        directions, terms = {}, {}
        for j in positions:
            x = np.where(is_ordinary(self.inputs[j]), self.inputs[j], 0)
            directions[j] = x * np.sin(1e3 * x + 1)
            terms[j] = np.where(x != 0, self.run.gradients[j] * directions[j], 0)
        sizes = {j: size for j in positions if (size := _length(terms[j]))}
        if not sizes:
            return False
        least = min(sizes.values())
        directions = {j: directions[j] * least / size for j, size in sizes.items()}
        claimed = sum(terms[j].sum() * least / size for j, size in sizes.items())
        with suppress(Unreplayable):
            slope = np.mean(self._slopes(directions, SHORT))
            return bool(abs(slope - claimed) <= 10 * FLOOR * least)
        return False

    def diagnosis(self, j: int, true: Array, wrong: Array) -> Diagnosis:
        given = self.run.gradients[j]
        return diagnose(self.inputs[j], given, true, wrong, lambda n: self._for_dy(n).gradients[j])

    def rounding_by(self, ops: Sequence[str], j: int) -> float:
        """How far the gradient moves if only these ops round."""
        rounded = self._in_manner(Manner(rounds=frozenset(ops))).gradients[j]
        return _gap(rounded, self.run.gradients[j])

    def _least(self, gap: Callable[[ReplayResult], float]) -> float:
        """An index that fell otherwise in float64, as among ties, is no fault of the arithmetic.

        Only the forward's are excused: one that backward got wrong by rounding is a fault.
        """
        if (found := gap(self.run)) > self.replay.precision.eps and self.replay.has_decisions:
            with suppress(Unreplayable):
                return min(found, gap(self._as_decided))
        return found

    @cached_property
    def _as_decided(self) -> ReplayResult:
        manner = Manner(keeps_decisions=True)
        true = self.replay.derivative(self.inputs, self.dys, manner)
        return ReplayResult(self.replay.run(self.inputs, None, manner).outputs, true)

    def _run_in(self, manner: Manner) -> ReplayResult:
        return self.replay.run(self.inputs, self.dys, manner)

    def _run_for_dy(self, factor: float) -> ReplayResult:
        return self.replay.run(self.inputs, [factor * dy for dy in self.dys], Manner())

    def _gradients_at(self, manner: Manner) -> tuple[Sequence[Array], Sequence[Array]]:
        true = self.replay.derivative(self.inputs, self.dys, manner)
        return self._run_in(manner).gradients, true

    def _natural_size(self, j: int) -> float:
        """Of a gradient by which a step of the input's own size changes the outputs by theirs."""
        outputs = (np.where(dy != 0, y, 0) for y, dy in zip(self.run.outputs, self.dys))
        x = self.inputs[j]
        return max(map(_length, outputs)) / (quantile(x[is_ordinary(x)], 0.9) or 1.0)

    def _allowance(self, j: int, true: Array) -> Array:
        """Forward and backward may round different constants, such as c and 3c, apart."""
        allowed = floor_for(true)
        if self.replay.narrow_constants and self.true:
            here = self.run.gradients[j] - self.true[j]
            nudged = (self._nudged(Manner(nudge=bit)) for bit in NUDGES)
            moves = np.nan_to_num([abs(formula[j] - other[j] - here) for formula, other in nudged])
            moved = moves.max(0)
            allowed += moved + _length(moved) / math.sqrt(moved.size) / 2
        return allowed

    def _confirmed(self, j: int, gaps: Gaps, true: Array, wrong: Array) -> Gaps:
        """At an element where the forward is smooth, and finite differences side with `true`."""
        x, formula = self.inputs[j], gaps.formula
        errors = np.where(wrong, abs(formula - true), 0)
        for _ in range(min(SUSPECTS, count(wrong))):
            index = index_of_largest(errors)
            error, errors[index] = errors[index], 0
            direction, scale = (
                np.zeros(x.shape),
                abs(x[index]) or quantile(x.reshape(-1), 0.5) or 1.0,
            )
            direction[index] = 1
            slopes = self._slopes({j: direction}, SHORT * scale)
            is_smooth = np.ptp(slopes) <= max(error, SHORT**0.5 * abs(true[index]))
            if not (is_smooth and abs(np.mean(slopes) - true[index]) < error / 4):
                continue
            if (
                abs(np.mean(self._slopes({j: direction}, LONG * scale)) - formula[index])
                < error / 4
            ):
                return replace(gaps, is_staircase=error > 10 * LONG * abs(formula[index]))
            if self._is_wrong_nearby(j, gaps):
                diagnosis = self.diagnosis(j, true, wrong)
                return replace(gaps, mistake=Mistake(index, float(np.mean(slopes)), diagnosis))
            break
        return gaps

    def _is_wrong_nearby(self, j: int, gaps: Gaps) -> bool:
        """Where kinks meet, as at zeros, the chain rule has more than one right answer."""
        formula, true = self._nearby
        known = is_ordinary(self.inputs[j])
        return _gap(formula[j][known], true[j][known]) > gaps.disagreement / 4

    @cached_property
    def _nearby(self) -> tuple[Sequence[Array], Sequence[Array]]:
        rng, inputs = np.random.default_rng(0), []
        for x in self.inputs:
            sizes = np.where(x == 0, quantile(x.reshape(-1), 0.5) or 1.0, x)
            inputs.append(np.where(is_ordinary(x), x + SHORT * sizes * rng.random(x.shape), x))
        true = self.replay.derivative(inputs, self.dys, Manner())
        return self.replay.run(inputs, self.dys, Manner()).gradients, true

    def _slopes(self, directions: Mapping[int, Array], step: float) -> list[float]:
        """Of ⟨dy, y⟩, behind and ahead."""

        def slope(step: float) -> float:
            moved = [x + step * directions.get(j, 0) for j, x in enumerate(self.inputs)]
            each = zip(self.replay.run(moved, None, Manner()).outputs, self.run.outputs, self.dys)
            return sum(float((dy * (y - y0))[dy != 0].sum()) for y, y0, dy in each) / step

        return [slope(-step), slope(step)]


def beyond_floor(given: Array, expected: Array) -> Array:
    """Which elements of two float64 results differ, of those that are numbers in `expected`."""
    known = is_ordinary(expected)
    return known & Difference(given, expected, floor_for(np.where(known, expected, 0))).wrong


def floor_for(true: Array) -> Array:
    return FLOOR * (abs(true) + _length(true) / math.sqrt(true.size or 1))


def _length(array: Array) -> float:
    return float(np.linalg.norm(array.reshape(-1)))


def _gap(given: Array, expected: Array) -> float:
    if not np.isfinite(expected[np.isfinite(given)]).all():
        return math.inf
    return Difference(given.reshape(-1), expected.reshape(-1)).relative
