"""From a search to a row of the report, for the inputs of a function at one point."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ....kernels.arrays import Array, to_host
from ..budget import OutOfBudget
from ..log import Entry, Status
from ..options import Options
from ..precision import Precision
from ..reductions import count, ratio
from ..report import InputReport, Region, Verdict
from ..verdict import judged
from .diagnosis import diagnose
from .evidence import Evidence
from .fault import Fault
from .probes import Prober
from .restriction import Restriction
from .search import NEARBY, NEARBY_POINT, Plan, search
from .singular import nearby
from .steps import natural_step
from .subject import Point, spans

FINEST = 2e-7
"""A relative error below this is never a fault: one float32 constant would explain it."""


@dataclass(frozen=True)
class Searched:
    row: InputReport
    fault: Fault | None
    is_smooth: bool
    is_flat: bool


@dataclass(frozen=True)
class Targets:
    """Those at `wrt` are to be checked, in the type that runs at `point`."""

    point: Point
    names: Sequence[str]
    wrt: Sequence[int]
    seed: int
    options: Options
    shipped: Precision
    """The type that the user gave, which bounds how exact a right gradient is."""

    def row(self, position: int, *log: Entry) -> InputReport:
        shape = self.point.inputs[position].shape
        row = InputReport(self.names[position], shape, self.shipped.name, Verdict.INCONCLUSIVE)
        return judged(row, log, self.options)

    def search(self, plan: Plan, positions: Sequence[int]) -> Searched:
        return self._searched(plan, Evidence(self._restricted(positions)))

    def search_jointly(self, plan: Plan, positions: Sequence[int]) -> Searched:
        """The row is on them all, or on the one found wrong."""
        self.point.forget_gradients()
        f = self._restricted(positions)
        with suppress(OutOfBudget):  # the search will say so
            f = nearby(f, self._rng(2)) or f
        # Among millions of kinks, only a short step crosses none.
        found = self._searched(plan, Evidence(f, natural_step(f) ** 1.5))
        row = replace(found.row, notes=(*found.row.notes, *[NEARBY] * (f.point is not self.point)))
        whole = row if found.fault else replace(row, name="all inputs", shape=f.x.shape)
        return replace(found, row=whole)

    def _restricted(self, positions: Sequence[int]) -> Restriction:
        backward_error, accept = max(FINEST, 2 * self.shipped.eps), self.options.accept or 0.0
        return Restriction(self.point, positions, self.shipped, backward_error, accept)

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, 0xD2, *stream])

    def _searched(self, plan: Plan, evidence: Evidence) -> Searched:
        positions = evidence.f.positions
        others = [k for k in self.wrt if k not in positions]
        rngs = (self._rng(stream, len(others), positions[0]) for stream in range(2))
        search(plan, Prober(evidence, others, *rngs))
        fault = evidence.fault
        row = self._failure(evidence, fault) if fault else self._no_failure(evidence)
        is_smooth = all(entry.probe != NEARBY_POINT for entry in evidence.log)
        return Searched(row, fault, is_smooth, evidence.is_flat and not fault)

    def _no_failure(self, evidence: Evidence) -> InputReport:
        f, point, readings = evidence.f, evidence.f.point, evidence.readings
        unmoved, unweighted = ~f.ordinary, f.xp.zeros(point.y.size, bool)
        unweighted |= False if evidence.unweighted is None else evidence.unweighted
        unmoved[f.frozen] = unweighted[point.left_out] = True
        outputs = [f"output {k}" for k, y in enumerate(point.outputs) if y.dtype.kind == "f"]
        row = self.row(f.positions[0], *evidence.log)
        return replace(
            row,
            max_abs_error=max((reading.abs_error for reading in readings), default=0.0),
            max_rel_error=max((reading.rel_error for reading in readings), default=0.0),
            notes=(*_rounding_notes(f), *(x.remark for x in readings if x.remark), *row.notes),
            unmoved=region(unmoved, f.arrays, [self.names[k] for k in f.positions]),
            unweighted=region(unweighted, point.floats, outputs),
        )

    def _failure(self, evidence: Evidence, fault: Fault) -> InputReport:
        witness, remark = fault.witness(), evidence.readings[-1].remark
        row = replace(self.row(witness.input, *evidence.log), notes=(remark,) if remark else ())
        if not fault.is_certain:
            return row
        error, diagnosis = abs(witness.analytic - witness.numeric), None
        with suppress(OutOfBudget):  # the fault stands without its explanation
            diagnosis = diagnose(fault, self._rng(3))
        return replace(
            row,
            max_abs_error=error,
            max_rel_error=ratio(error, max(abs(witness.analytic), abs(witness.numeric))),
            witness=witness,
            diagnosis=diagnosis,
        )


def malformed(gradient: Array | None, x: Array) -> Entry | None:
    """A fault that shows without any probing."""
    if gradient is None:
        reason = "backward returned no gradient for it"
    elif gradient.shape != x.shape:
        reason = f"the gradient has shape {list(gradient.shape)}, not {list(x.shape)}"
    elif gradient.dtype.kind == "c":
        reason = "the gradient is complex"
    else:
        return None
    return Entry("shape", Status.FAULT, reason=reason)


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


def _rounding_notes(f: Restriction) -> list[str]:
    note = (
        f"the outputs are rough at {f.noise:.0e} of their size, more than {f.point.precision.name} "
        "explains; one cause of that is a narrower type inside, such as TF32"
    )
    return [note] if f.noise else []
