"""A claimed gradient against the derivative of a step's loss, at one point.

Automatic differentiation without the rules sees every element, but is no derivative of a solver or
at a kink. So finite differences have the last word, wherever they have one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from ....kernels.arrays import Array
from ..functions.formula import FLOOR
from ..reductions import ratio
from ..replay.base import Unreplayable
from ..replay.jax_wide import JaxProgram
from . import jax_differences as differences
from .jax_differences import Changes, Measure, Move, Probe, dot, length, noise_like, size_of
from .jax_programs import Programs
from .jax_sites import CallSite, Cut

NEARBY = 1e-4
"""Far enough from a kink for short steps not to cross it."""
NOTHING = 1e-10
"""A gradient this far below the size that the loss suggests is what float64 leaves of zero."""
MOST_READINGS = 32
FINE = 1e-3
"""A parameter that a joint direction resolves worse than this gets directions of its own."""


@dataclass(frozen=True)
class Agreement:
    """On one parameter, in norm and relative to its gradient."""

    error: float = 0.0
    resolution: float = math.inf
    """Finite if they agree."""
    differs: bool = False
    why_not: str = ""
    """Why nothing is settled."""

    @classmethod
    def of(cls, found: Measure) -> "Agreement":
        if found.agrees:
            return cls(found.gap, found.resolution)
        if found.differs:
            return cls(found.error, differs=True)
        return cls(why_not="finite differences of the loss are too noisy to settle it")


class Assessment(NamedTuple):
    findings: list[Agreement]
    """One for each parameter."""
    comparison: "Comparison"
    """That gave them, which may be at another point or read the cuts otherwise."""


@dataclass(frozen=True)
class Comparison:
    programs: Programs
    inputs: Sequence[Array]
    dys: Sequence[Array]
    given: Sequence[Array] | None = None
    """The claim, if it is not the recorded backward's in float64."""
    prolonged: int = 1
    is_nearby: bool = False
    reading: frozenset[Cut] | None = None
    """The cuts that hold, if they are not those that the backward meets."""

    @cached_property
    def formula(self) -> list[Array]:
        """The outputs, and then the gradients."""
        program = self.programs.formula(True, self.prolonged)
        return usable(program).run(*self.inputs, *self.dys)

    @property
    def claim(self) -> Sequence[Array]:
        return self.given or self.formula[len(self.dys) :]

    @cached_property
    def true(self) -> Sequence[Array] | None:
        is_plain = self.prolonged == 1 and self.reading is None
        return self.true_trusting(None) if is_plain else None

    def true_trusting(self, site: CallSite | None) -> Sequence[Array] | None:
        program = self.programs.true(site)
        if isinstance(program, Unreplayable):
            return None
        is_formula = not self.given and program is self.programs.formula(True, 1)
        found = self.claim if is_formula else program.run(*self.inputs, *self.dys)[len(self.dys) :]
        return found if all(np.isfinite(x).all() for x in found) else None

    @cached_property
    def outputs(self) -> list[Array]:
        """Of the forward alone, where it can be replayed."""
        if isinstance(self.programs.differences(None, self.prolonged), Unreplayable):
            return self.formula[: len(self.dys)]
        return [y[0] for y in self._outputs_around({}, self._meant, None)]

    @cached_property
    def loss(self) -> float:
        """Its size, without cancellation."""
        return sum(dot(abs(dy), abs(y)) for dy, y in zip(self.dys, self.outputs))

    def is_negligible(self, j: int, gradient: Array) -> bool:
        return length(gradient) * size_of(self.inputs[j]) <= NOTHING * self.loss

    def wrong_elements(self, j: int, claim: Array, true: Array) -> Array:
        return abs(claim - true) > self._allowance(j, true)

    def changes(
        self, holds: frozenset[Cut] | None = None, trusted: CallSite | None = None
    ) -> Changes:
        return partial(self._changes, self._holds if holds is None else holds, trusted)

    def slopes(
        self,
        moves: Sequence[Move],
        holds: frozenset[Cut] | None = None,
        trusted: CallSite | None = None,
    ) -> Array:
        """At one step."""
        changes = self.changes(holds, trusted)
        return differences.sides_of(changes, moves, differences.STEPS[0]).mean(1)

    def probe(self, *positions: int) -> Probe:
        chosen = positions or range(self.programs.count)
        return Probe(self.inputs, {j: self.claim[j] for j in chosen}, self.loss)

    @cached_property
    def outcome(self) -> Assessment:
        positions = range(self.programs.count)
        by_elements = list(map(self._by_elements, positions)) if self.true else []
        program = self.programs.differences(None, self.prolonged)
        if isinstance(program, Unreplayable):
            suspects = by_elements or [Agreement(differs=True) for _ in positions]
            return self._unconfirmed(suspects, f"as {program}")
        joint = self._probe.measure(self.changes(), self.claim)
        is_refuted = joint.differs and self.programs.is_linearized
        if by_elements and not (is_refuted or any(x.differs for x in by_elements)):
            return Assessment(by_elements, self)
        if joint.agrees:
            return Assessment(self._by_differences(joint), self)
        if joint.is_kink and not (self.is_nearby or self.given):
            return self._nearby().outcome
        if self.reading is None and (reading := self._better_reading()) is not None:
            return replace(self, reading=reading).outcome
        is_suspect = joint.differs and not joint.is_staircase
        if is_suspect and self.true and self._probe.measure(self.changes(), self.true).agrees:
            return Assessment(by_elements, self)
        findings = list(map(self._alone, positions))
        if self.programs.is_linearized:
            return Assessment(findings, self)
        return self._unconfirmed(findings, "through a rule that is taken at its word")

    @property
    def made_up_for(self) -> frozenset[Cut]:
        return self._meant - self._holds

    def cut_sizes(self) -> dict[Cut, float]:
        """By how much the gradient would change without each, relative to its norm."""
        if not self._kept or isinstance(self.programs.differences(None, 1), Unreplayable):
            return {}
        xs = self.inputs[: self.programs.count]
        size = float(np.median(list(map(size_of, xs))))
        moves = [
            {j: size * noise_like(x, (k, j)) for j, x in enumerate(xs)}
            for k in range(differences.DIRECTIONS)
        ]
        meant = self.slopes(moves, self._holds)
        opened = {cut: self.slopes(moves, self._holds - {cut}) for cut in self._kept}
        sizes = {
            x: ratio(length(y - meant), max(length(y), length(meant))) for x, y in opened.items()
        }
        return {cut: size for cut, size in sizes.items() if size > FINE}

    @cached_property
    def _probe(self) -> Probe:
        return self.probe()

    @cached_property
    def _meant(self) -> frozenset[Cut]:
        return frozenset(cut for cut in self.programs.sites.cuts if not cut.is_in_rule)

    @property
    def _holds(self) -> frozenset[Cut]:
        return self._meant if self.reading is None else self.reading

    @property
    def _kept(self) -> frozenset[Cut]:
        return self._meant & self._holds

    def _unconfirmed(self, suspects: list[Agreement], why: str) -> Assessment:
        unsettled = Agreement(why_not=f"a disagreement cannot be confirmed, {why}")
        return Assessment([unsettled if x.differs else x for x in suspects], self)

    def _nearby(self) -> "Comparison":
        xs = enumerate(self.inputs[: self.programs.count])
        moved = [x + NEARBY * size_of(x) * noise_like(x, (j,)) for j, x in xs]
        return replace(self, inputs=[*moved, *self.inputs[len(moved) :]], is_nearby=True)

    def _allowance(self, j: int, true: Array) -> Array:
        typical = FLOOR * length(true) + NOTHING * self.loss / size_of(self.inputs[j])
        return FLOOR * abs(true) + typical / math.sqrt(true.size or 1)

    def _by_elements(self, j: int) -> Agreement:
        claim, true = self.claim[j], (self.true or ())[j]
        errors, size = abs(claim - true), max(length(claim), length(true))
        if self.wrong_elements(j, claim, true).any():
            return Agreement(ratio(length(errors), size), differs=True)
        if self.is_negligible(j, claim):
            return Agreement(resolution=FLOOR)
        return Agreement(length(errors) / size, length(errors + self._allowance(j, true)) / size)

    def _by_differences(self, joint: Measure) -> list[Agreement]:
        def finding(j: int, weight: float) -> Agreement:
            if weight == 1 or joint.resolution <= FINE * weight:
                return Agreement(joint.gap, joint.resolution / weight)
            return self._alone(j)

        return [finding(j, weight) for j, weight in self._probe.weights.items()]

    def _alone(self, j: int) -> Agreement:
        return Agreement.of(self.probe(j).measure(self.changes(), self.claim))

    def _better_reading(self) -> frozenset[Cut] | None:
        """Each cut may be meant, or be made up for."""
        cuts, probe = list(self.programs.sites.cuts), self._probe
        if not cuts:
            return None
        claimed = [sum(dot(self.claim[j], x) for j, x in move.items()) for move in probe.directions]

        def gap(holds: frozenset[Cut]) -> float:
            return length(self.slopes(probe.directions, holds) - claimed) / probe.unit

        extremes = frozenset(cuts), frozenset[Cut](), self._meant
        gaps = {holds: gap(holds) for holds in extremes}
        telling = [cut for cut in cuts if any(abs(gap(x ^ {cut}) - gaps[x]) > FLOOR for x in gaps)]
        flips = (set(x) for n in range(len(telling)) for x in combinations(telling, n + 1))
        gaps |= {self._meant ^ x: gap(self._meant ^ x) for x in islice(flips, MOST_READINGS)}
        best = min(gaps, key=lambda holds: (max(gaps[holds], FLOOR), len(holds ^ self._meant)))
        return best if gaps[best] < gaps[self._meant] / 4 else None

    def _changes(
        self, holds: frozenset[Cut], trusted: CallSite | None, move: Move
    ) -> tuple[float, float]:
        usable(self.programs.differences(trusted, self.prolonged))
        try:
            ys = self._outputs_around(move, holds, trusted)
        except Unreplayable:  # a check in the script refuses that point
            return math.nan, math.nan
        behind, ahead = (sum(dot(dy, y[k] - y[0]) for dy, y in zip(self.dys, ys)) for k in (1, 2))
        return behind, ahead

    def _outputs_around(
        self, move: Move, holds: frozenset[Cut], trusted: CallSite | None
    ) -> list[Array]:
        program = usable(self.programs.differences(trusted, self.prolonged))
        xs = enumerate(self.inputs[: self.programs.count])
        flags = np.array([cut in holds for cut in self.programs.sites.cuts], bool)
        return program.run(*self.inputs, *(move.get(j, np.zeros_like(x)) for j, x in xs), flags)


def usable(program: JaxProgram | Unreplayable) -> JaxProgram:
    if isinstance(program, Unreplayable):
        raise program
    return program
