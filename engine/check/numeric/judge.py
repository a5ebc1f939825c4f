"""Verdicts on the inputs of a function at a point, in the type that runs there."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ....kernels.arrays import Array, to_host
from ..options import Options
from ..precision import DOUBLE, Precision
from ..reductions import count, ratio
from ..report import InputReport, Region, Verdict
from . import directions
from .confirm import Fault
from .diagnosis import diagnose
from .ladder import LONGEST, natural_step
from .probe import SHARP
from .singular import kink_fault, nearby
from .subject import Point, Site, spans
from .survey import COARSEST, GOAL, Survey

FINEST = 2e-7
"""A relative error below this is never a fault: one float32 constant would explain it."""
NEARBY = "checked at a nearby point"


@dataclass(frozen=True)
class Judgement:
    report: InputReport
    fault: Fault | None = None
    is_smooth: bool = True
    is_flat: bool = False


@dataclass(frozen=True)
class Judge:
    point: Point
    names: Sequence[str]
    wrt: Sequence[int]
    seed: int
    options: Options
    shipped: Precision
    """The type that the user gave, which bounds how exact a right gradient is."""

    def blank(self, position: int, verdict: Verdict, reason: str = "") -> InputReport:
        shape = self.point.inputs[position].shape
        return InputReport(self.names[position], shape, self.shipped.name, verdict, reason)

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

    def alone(self, position: int, brief: bool = False) -> Judgement:
        """Check one input, at the point itself and, if that is rough, at a generic one too."""
        here = self._survey(self._site([position]))
        here.scan(directions.relative)
        if brief:
            here.scan(directions.level)
        else:
            here.bound()
        here.scan(directions.tied)
        if not brief and not (
            here.is_flat and (here.is_staircase or self.point.precision == DOUBLE)
        ):
            if here.norm > GOAL or here.doubt:
                here.look_for_patterns()
            here.look_at_groups()
        if brief or here.fault or here.is_flat or (here.is_smooth and not here.doubt):
            return self._conclude(here, here)
        if fault := kink_fault(here.site, here.rng):
            return Judgement(self._failure(fault), fault)
        # Afresh, since kinks here may have been taken for rounding.
        start = self._with_others_moved(here) if here.is_backward_rough else self
        if (site := nearby(start._site([position]), here.rng)) is None:
            return replace(self._conclude(here, here), is_smooth=False)
        there = self._survey(site, stream=1)
        for draw in directions.relative, directions.level, directions.tied:
            there.scan(draw)
        if there.factor > GOAL or there.doubt:
            there.look_for_patterns()
        best = min(here, there, key=lambda s: (not s.fault, s.doubt, s.resolution.factor))
        note = f"found when {NEARBY}" if there.fault else f"also {NEARBY}"
        return replace(self._conclude(here, best, note), is_smooth=False)

    def together(self, positions: Sequence[int], brief: bool = False) -> Judgement:
        """Check all inputs at once. The report is on them all, or on the one found wrong."""
        self.point.forget_gradients()
        site = nearby(self._site(positions), self._rng(2)) or self._site(positions)
        # Among millions of kinks, only a short step crosses none.
        survey = self._survey(site, step=natural_step(site) ** 1.5)
        survey.bound()
        if not brief and (survey.factor > SHARP or survey.doubt):
            survey.look_for_patterns()
        found = self._conclude(survey, survey, *([] if site.point is self.point else [NEARBY]))
        if found.fault:
            return found
        return Judgement(replace(found.report, name="all inputs", shape=site.x.shape))

    def across_ties(self, positions: Sequence[int]) -> InputReport | None:
        """A failure at ties between inputs, as in maximum(a, b), which no one input shows."""
        survey = self._survey(self._site(positions))
        survey.scan(directions.tied)
        return self._failure(survey.fault) if survey.fault else None

    def _with_others_moved(self, survey: Survey) -> "Judge":
        """Forgetting a weight near 1 looks like rounding it, until the weight moves away."""
        if not survey.others:
            return self
        rest = self._site(survey.others)
        shares = rest.xp.asarray(survey.rng.uniform(-1, 1, rest.x.size))
        moved = rest.shifted(rest.size * shares, LONGEST)
        return replace(self, point=moved.point) if moved else self

    def _site(self, positions: Sequence[int]) -> Site:
        backward_error = max(FINEST, 2 * self.shipped.eps)
        return Site(self.point, positions, self.shipped, backward_error, self.options.accept or 0.0)

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, 0xD2, *stream])

    def _survey(self, site: Site, stream: int = 0, step: float = 0.0) -> Survey:
        others = [k for k in self.wrt if k not in site.positions]
        return Survey(site, others, self._rng(stream, len(others), site.positions[0]), step)

    def _conclude(self, here: Survey, best: Survey, *notes: str) -> Judgement:
        """`norm` is what was seen `here`. The rest comes from the `best` survey."""
        if best.fault:
            return Judgement(replace(self._failure(best.fault), notes=notes), best.fault)
        site, point = here.site, here.site.point
        reason = self._shortfall(best, here.is_flat)
        unmoved, unweighted = ~site.ordinary, here.unweighted.copy()
        unmoved[site.frozen] = unweighted[point.left_out] = True
        outputs = [f"output {k}" for k, y in enumerate(point.outputs) if y.dtype.kind == "f"]
        resolution = replace(best.resolution, norm=here.resolution.norm)
        report = replace(
            self.blank(site.positions[0], Verdict.INCONCLUSIVE if reason else Verdict.PASS, reason),
            max_abs_error=best.abs_error,
            max_rel_error=best.rel_error,
            resolution=resolution if best.factor < 1 else None,
            notes=(*_notes(here, best), *notes),
            unmoved=region(unmoved, site.arrays, [self.names[k] for k in site.positions]),
            unweighted=region(unweighted, point.floats, outputs),
        )
        return Judgement(report, is_flat=here.is_flat)

    def _failure(self, fault: Fault) -> InputReport:
        witness = fault.witness()
        if not fault.is_certain:
            return self.blank(witness.input, Verdict.INCONCLUSIVE, fault.reason)
        error = abs(witness.analytic - witness.numeric)
        return replace(
            self.blank(witness.input, Verdict.FAIL, fault.reason),
            max_abs_error=error,
            max_rel_error=ratio(error, max(abs(witness.analytic), abs(witness.numeric))),
            witness=witness,
            diagnosis=diagnose(fault, self._rng(3)),
        )

    def _shortfall(self, survey: Survey, is_flat: bool) -> str:
        """Why a survey that found no fault is still not a pass; empty if it is one."""
        if survey.doubt > SHARP:
            return (
                f"gradient and slope differ by up to {survey.doubt:.1e}, "
                "which could be neither confirmed nor explained"
            )
        if survey.site.non_finite.size and survey.site.frozen.size == survey.site.x.size:
            return "no element has a finite gradient"
        is_zero = not count(survey.site.gradient)
        if is_flat:
            is_lost = not is_zero and self.point.precision != DOUBLE
            return "no relative error could show" if is_lost and self.options.require else ""
        if is_zero:
            return "the gradient is zero, but no step showed clearly that the slope is"
        if survey.resolution.factor > COARSEST + 4 * survey.site.accept:
            return "the function is too rough or too coarsely rounded here to show a 10% error"
        return ""


def _notes(here: Survey, best: Survey) -> list[str]:
    if here.is_flat and best.factor > COARSEST:
        if count(here.site.gradient):
            return ["the gradient and the slope are both as small as the outputs' rounding"]
        return ["the gradient is zero, and no slope shows in the outputs"]
    if here.hidden_rounding:
        return [
            f"the outputs are rough at {here.hidden_rounding:.0e} of their size, more than "
            f"{here.site.point.precision.name} explains; one cause of that is a narrower type "
            "inside, such as TF32"
        ]
    return []


def region(mask: Array, arrays: Sequence[Array], names: Sequence[str]) -> Region | None:
    """The box around the marked elements of each array."""
    boxes = []
    for name, array, span in zip(names, arrays, spans(arrays)) if count(mask) else ():
        if count(mask[span]):
            marked = to_host(mask[span]).reshape(array.shape)
            ends = [(int(k.min()), int(k.max())) for k in np.nonzero(marked)] if marked.ndim else []
            box = ", ".join(f"{a}" if a == b else f"{a}:{b + 1}" for a, b in ends)
            boxes.append(f"{name}[{box}]" if ends else name)
    return Region(count(mask), mask.size, ", ".join(boxes)) if boxes else None
