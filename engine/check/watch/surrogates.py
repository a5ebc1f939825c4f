"""Recognising a surrogate from outside, where no replay can see into its forward."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ....kernels.arrays import Array, to_host
from ....kernels.errors import InputError, UserCodeError
from ..pair import results_of
from ..precision import is_float
from ..report import Report, Verdict
from .call_check import CallCheck, Outcome

SHORT, LONG = 1e-3, 0.5
"""Steps, relative to each input's typical size."""
FEW = 0.1
"""The share of its outputs that a short step may take over a jump."""
SURROGATE = "surrogate"


class CheckOrSurrogate(CallCheck):
    def run(self) -> Outcome:
        outcome = super().run()
        if _has_no_slope(outcome.report):
            with suppress(InputError, UserCodeError):
                if self._is_piecewise_constant():
                    return replace(outcome, notes=(*outcome.notes, SURROGATE))
        return outcome

    def _is_piecewise_constant(self) -> bool:
        """A long step changes its outputs, and a short one changes none but by a jump."""
        with (
            self._prepared(self.snapshot.callee.function) as (check, args),
            check.prepared(args) as function,
        ):
            assert function

            def outputs(step: float) -> Array:
                inputs = [
                    _moved(x, step) if k in function.wrt else x
                    for k, x in enumerate(function.inputs)
                ]
                found = results_of(function.forward, inputs, "forward")
                return np.concatenate([to_host(y).astype(np.float64).reshape(-1) for y in found])

            here = outputs(0)
            near, far = (abs(outputs(step) - here) for step in (max(SHORT, 2 * function.eps), LONG))
        jumps = near[near > 0]
        return bool(
            far.any() and jumps.size <= FEW * here.size and (jumps > far[far > 0].min() / 2).all()
        )


def _has_no_slope(report: Report) -> bool:
    witnesses = [row.witness for row in report.inputs if row.verdict == Verdict.FAIL]
    return bool(witnesses) and all(x and x.numeric == 0 for x in witnesses)


def _moved(x: Array, step: float) -> Array:
    if not (is_float(x) and x.size):
        return x
    wide = x.astype(np.float64)
    return (wide + step * (float(abs(wide).mean()) or 1.0)).astype(x.dtype)
