"""A claimed gradient against the derivative of a step's loss, at one point.

Automatic differentiation without the rules sees every element, but is no derivative of a solver or
at a kink. So finite differences have the last word, wherever they have one.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations, islice

import numpy as np

from ....kernels.arrays import Array
from ..functions.formula import FLOOR
from ..reductions import ratio
from ..replay.base import Unreplayable
from ..replay.jax_wide import Program
from . import jax_differences as differences
from .jax_differences import Changes, Measure, Move, Probe, dot, length, noise_like, size_of
from .jax_programs import Programs
from .jax_sites import Cut, Site

NEARBY = 1e-4
"""Far enough from a kink for short steps not to cross it."""
NOTHING = 1e-10
"""A gradient this far below the size that the loss suggests is what float64 leaves of zero."""
MOST_READINGS = 64
FINE = 1e-3
"""A parameter that a joint direction resolves worse than this gets directions of its own."""


@dataclass(frozen=True)
class Finding:
    """On one parameter, in norm and relative to its gradient."""

    error: float = 0.0
    resolution: float = math.inf
    """Finite if they agree."""
    differs: bool = False
    why_not: str = ""
    """Why nothing is settled."""

    @classmethod
    def of(cls, found: Measure) -> "Finding":
        if found.agrees:
            return cls(found.gap, found.resolution)
        if found.differs:
            return cls(found.error, differs=True)
        return cls(why_not="finite differences of the loss are too noisy to settle it")


@dataclass(frozen=True)
class Comparison:
    programs: Programs
    inputs: Sequence[Array]
    dys: Sequence[Array]
    given: Sequence[Array] | None = None
    """The claim, if it is not the recorded backward's in float64."""
    is_prolonged: bool = False
    is_nearby: bool = False

    @cached_property
    def formula(self) -> list[Array]:
        """The outputs, and then the gradients."""
        program = self.programs.formula(**{"is_prolonged": True} if self.is_prolonged else {})
        return usable(program).run(*self.inputs, *self.dys)

    @property
    def claim(self) -> Sequence[Array]:
        return self.given or self.formula[len(self.dys) :]

    @cached_property
    def true(self) -> Sequence[Array] | None:
        return None if self.is_prolonged else self.true_trusting(None)

    def true_trusting(self, site: Site | None) -> Sequence[Array] | None:
        program = self.programs.true(site)
        if isinstance(program, Unreplayable):
            return None
        is_formula = not self.given and program is self.programs.formula()
        found = self.claim if is_formula else program.run(*self.inputs, *self.dys)[len(self.dys) :]
        return found if all(np.isfinite(x).all() for x in found) else None

    @cached_property
    def outputs(self) -> list[Array]:
        """Of the forward alone, where it can be replayed."""
        if isinstance(self.programs.differences(None, self.is_prolonged), Unreplayable):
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

    def changes(self, holds: frozenset[Cut] | None = None, trusted: Site | None = None) -> Changes:
        return partial(self._changes, self._meant if holds is None else holds, trusted)

    def probe(self, *positions: int) -> Probe:
        chosen = positions or range(self.programs.count)
        return Probe(self.inputs, {j: self.claim[j] for j in chosen}, self.loss)

    @cached_property
    def outcome(self) -> tuple[list[Finding], list[str]]:
        """A finding for each parameter, and notes."""
        by_elements = self.true and list(map(self._by_elements, range(self.programs.count)))
        agrees = bool(by_elements) and not any(x.differs for x in by_elements or ())
        program = self.programs.differences(None, self.is_prolonged)
        if isinstance(program, Unreplayable):
            unconfirmed = Finding(why_not=f"a disagreement cannot be confirmed, as {program}")
            suspects = by_elements or [Finding(differs=True)] * self.programs.count
            return [unconfirmed if x.differs else x for x in suspects], []
        joint = self._probe.measure(self.changes(), self.claim)
        if by_elements and agrees and not (joint.differs and self.programs.is_linearized):
            return by_elements, []
        if joint.agrees:
            return self._by_differences(joint, self._meant), []
        if joint.is_kink and not (self.is_nearby or self.given):
            findings, notes = self._nearby.outcome
            return findings, [*notes, "the loss has a kink here, so a point nearby was checked"]
        for holds in self._other_readings():
            if (found := self._probe.measure(self.changes(holds), self.claim)).agrees:
                lines = ", ".join(sorted({cut.line for cut in self._meant - holds}))
                note = f"it is the whole derivative, in spite of the stop_gradient at {lines}"
                return self._by_differences(found, holds), [note] * bool(lines)
        if by_elements and self.true and joint.differs and not joint.is_staircase:
            found = self._probe.measure(self.changes(), self.true)
            if found.agrees:
                return by_elements, []
        findings = [self._alone(j, self._meant) for j in range(self.programs.count)]
        if not self.programs.is_linearized:
            why = "a disagreement cannot be confirmed through a rule that is taken at its word"
            return [Finding(why_not=why) if x.differs else x for x in findings], []
        return findings, []

    def cut_sizes(self) -> dict[Cut, float]:
        """By how much the gradient would change without each, relative to its norm."""
        if not self._meant or isinstance(self.programs.differences(None, False), Unreplayable):
            return {}
        xs = self.inputs[: self.programs.count]
        size = float(np.median(list(map(size_of, xs))))
        moves = [
            {j: size * noise_like(x, (k, j)) for j, x in enumerate(xs)}
            for k in range(differences.DIRECTIONS)
        ]
        meant = self._slopes(moves, self._meant)
        opened = {cut: self._slopes(moves, self._meant - {cut}) for cut in self._meant}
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

    @cached_property
    def _nearby(self) -> "Comparison":
        xs = enumerate(self.inputs[: self.programs.count])
        moved = [x + NEARBY * size_of(x) * noise_like(x, (j,)) for j, x in xs]
        return replace(self, inputs=[*moved, *self.inputs[len(moved) :]], is_nearby=True)

    def _allowance(self, j: int, true: Array) -> Array:
        typical = FLOOR * length(true) + NOTHING * self.loss / size_of(self.inputs[j])
        return FLOOR * abs(true) + typical / math.sqrt(true.size or 1)

    def _by_elements(self, j: int) -> Finding:
        claim, true = self.claim[j], (self.true or ())[j]
        errors, size = abs(claim - true), max(length(claim), length(true))
        if self.wrong_elements(j, claim, true).any():
            return Finding(ratio(length(errors), size), differs=True)
        if self.is_negligible(j, claim):
            return Finding(resolution=FLOOR)
        return Finding(length(errors) / size, length(errors + self._allowance(j, true)) / size)

    def _by_differences(self, joint: Measure, holds: frozenset[Cut]) -> list[Finding]:
        def finding(j: int, weight: float) -> Finding:
            if weight == 1 or joint.resolution <= FINE * weight:
                return Finding(joint.gap, joint.resolution / weight)
            return self._alone(j, holds)

        return [finding(j, weight) for j, weight in self._probe.weights.items()]

    def _alone(self, j: int, holds: frozenset[Cut]) -> Finding:
        return Finding.of(self.probe(j).measure(self.changes(holds), self.claim))

    def _other_readings(self) -> Iterator[frozenset[Cut]]:
        """Each cut may be meant, or be made up for. Those that one step does not rule out."""
        cuts, probe = list(self.programs.sites.cuts), self._probe
        if not cuts:
            return
        moves = probe.directions[:1]
        claimed = sum(dot(self.claim[j], x) for j, x in moves[0].items())

        def gap(holds: frozenset[Cut]) -> float:
            return abs(self._slopes(moves, holds)[0] - claimed)

        extremes = frozenset(cuts), frozenset[Cut](), self._meant
        gaps = {holds: gap(holds) for holds in extremes}
        telling = [
            cut
            for cut in cuts
            if any(abs(gap(x ^ {cut}) - gaps[x]) > FLOOR * probe.unit for x in gaps)
        ]
        flips = (set(x) for n in range(len(telling)) for x in combinations(telling, n + 1))
        gaps |= {self._meant ^ x: gap(self._meant ^ x) for x in islice(flips, MOST_READINGS)}
        if (
            gaps[best := min(gaps, key=lambda x: (gaps[x], len(x ^ self._meant)))]
            < gaps[self._meant]
        ):
            yield best

    def _slopes(self, moves: Sequence[Move], holds: frozenset[Cut]) -> Array:
        return differences.sides_of(self.changes(holds), moves, differences.STEPS[0]).mean(1)

    def _changes(
        self, holds: frozenset[Cut], trusted: Site | None, move: Move
    ) -> tuple[float, float]:
        ys = self._outputs_around(move, holds, trusted)
        behind, ahead = (sum(dot(dy, y[k] - y[0]) for dy, y in zip(self.dys, ys)) for k in (1, 2))
        return behind, ahead

    def _outputs_around(
        self, move: Move, holds: frozenset[Cut], trusted: Site | None
    ) -> list[Array]:
        program = usable(self.programs.differences(trusted, self.is_prolonged))
        xs = enumerate(self.inputs[: self.programs.count])
        flags = np.array([cut in holds for cut in self.programs.sites.cuts], bool)
        return program.run(*self.inputs, *(move.get(j, np.zeros_like(x)) for j, x in xs), flags)


def usable(program: Program | Unreplayable) -> Program:
    if isinstance(program, Unreplayable):
        raise program
    return program
