"""Verdicts on the inputs of a function at a point."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..reductions import count, ratio
from ..report import InputReport, Verdict
from . import directions
from .diagnosis import diagnose
from .ladder import natural_step
from .singular import kink_fault
from .subject import Point, Site
from .survey import COARSEST, Survey, nearby, survey
from .witness import Fault

GOAL = 1e-4
NEARBY = "checked at a nearby point"


@dataclass(frozen=True)
class Judge:
    point: Point
    names: Sequence[str]
    require: float | None
    rough: list[int] = field(default_factory=list, init=False)
    """The inputs so far that had kinks at the point."""

    @property
    def goal(self) -> float:
        return min(GOAL, self.require or GOAL)

    def blank(self, position: int, verdict: Verdict, reason: str = "") -> InputReport:
        shape = self.point.inputs[position].shape
        return InputReport(self.names[position], shape, self.point.precision.name, verdict, reason)

    def malformed(self, position: int) -> InputReport | None:
        """A failure that shows without any probing."""
        gradient, shape = self.point.gradients[position], self.point.inputs[position].shape
        if gradient is None:
            reason = "backward returned no gradient for it"
        elif gradient.shape != shape:
            reason = f"the gradient has shape {list(gradient.shape)}, not {list(shape)}"
        elif gradient.dtype.kind == "c":
            reason = "the gradient is complex"
        else:
            return None
        return self.blank(position, Verdict.FAIL, reason)

    def alone(self, position: int) -> InputReport:
        """Check one input, at the point itself and, if that is rough, at a generic one too."""
        if not self.point.inputs[position].size:
            return replace(self.blank(position, Verdict.PASS), notes=("it has no elements",))
        rng = self._rng(position)
        here = survey(Site(self.point, [position]), rng, self.goal)
        if not here.fault and not here.settled:
            self.rough.append(position)
            here.fault = kink_fault(here.site, rng)
        notes = _notes(here)
        if not here.fault and not here.settled and (site := nearby(here.site, rng)):
            there = survey(site, rng, self.goal)
            if there.fault:
                return self._conclude(position, there, rng, [*notes, f"found when {NEARBY}"])
            notes.append(f"also {NEARBY}")
            here = min(here, there, key=lambda s: (len(s.doubts), s.resolution.factor))
        return self._conclude(position, here, rng, notes)

    def together(self, positions: Sequence[int]) -> InputReport:
        """Check all inputs at once. The report is on them all, or on the one found wrong."""
        rng = self._rng(len(self.names))
        given = Site(self.point, positions)
        site = nearby(given, rng) or given
        # Among millions of kinks, only a short step crosses none.
        step = natural_step(site) ** 1.5
        result = survey(site, rng, self.goal, (directions.broad, directions.broad), step)
        notes = _notes(result) + ([] if site is given else [NEARBY])
        report = self._conclude(positions[0], result, rng, notes)
        return report if result.fault else replace(report, name="all inputs", shape=site.x.shape)

    def across_ties(self) -> InputReport | None:
        """A failure at ties between inputs, as in maximum(a, b), which no one input shows."""
        if len(self.rough) < 2:
            return None
        rng = self._rng(len(self.names))
        fault = survey(Site(self.point, self.rough), rng, math.inf, [directions.tied]).fault
        return self._failure(fault, rng) if fault else None

    def _rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.point.subject.seed, 0xD2, stream])

    def _conclude(
        self, position: int, result: Survey, rng: np.random.Generator, notes: Sequence[str]
    ) -> InputReport:
        if result.fault:
            return replace(self._failure(result.fault, rng), notes=tuple(notes))
        reason = "" if result.is_flat else self._shortfall(result)
        return replace(
            self.blank(position, Verdict.INCONCLUSIVE if reason else Verdict.PASS, reason),
            max_abs_error=result.abs_error,
            max_rel_error=result.rel_error,
            resolution=result.resolution if result.factor < 1 else None,
            notes=tuple(notes),
        )

    def _failure(self, fault: Fault, rng: np.random.Generator) -> InputReport:
        witness = fault.witness()
        error = abs(witness.analytic - witness.numeric)
        return replace(
            self.blank(witness.input, Verdict.FAIL, fault.reason),
            max_abs_error=error,
            max_rel_error=ratio(error, max(abs(witness.analytic), abs(witness.numeric))),
            witness=witness,
            diagnosis=diagnose(fault, rng),
        )

    def _shortfall(self, result: Survey) -> str:
        """Why a survey that found no fault is still not a pass; empty if it is one."""
        factor = result.resolution.factor
        if len(result.doubts) > 1 and factor > 10 * GOAL:
            return (
                f"the gradient is off by up to {max(result.doubts):.1e} along some directions, "
                "but not repeatably: backward may be noisy"
            )
        if not count(result.site.gradient):
            return "the gradient is zero, which fits short steps but perhaps not long ones"
        if factor > COARSEST:
            return "the function is too rough or too coarsely rounded here to show a 10% error"
        if self.require is not None and factor > self.require:
            return f"the resolution is {factor:.1e}, coarser than the required {self.require:.1e}"
        return ""


def _notes(result: Survey) -> list[str]:
    site = result.site
    left_out = {
        "elements that are not finite or are masks": count(~site.ordinary),
        "outputs that are not finite or are masks": site.point.left_out.size,
        "elements with no finite gradient, where the function is not smooth": (
            0 if result.fault else site.non_finite.size
        ),
    }
    notes = [f"left out {what}: {number:,}" for what, number in left_out.items() if number]
    if result.is_flat and not result.fault:
        notes.append("the gradient is zero, and so is the slope")
    elif result.hidden_rounding:
        notes.append(
            f"forward rounds to about {result.hidden_rounding:.0e} inside, more than "
            f"{site.point.precision.name} does (a narrower type, TF32 or cancellation)"
        )
    elif result.rough >= 1e-3:
        share = round(100 * result.rough, 0 if result.rough > 0.1 else 1)
        notes.append(f"about {share:g}% of the outputs that move meet a kink or a jump")
    return notes
