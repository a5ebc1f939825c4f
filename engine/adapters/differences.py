"""Finite differences on a function, in the types that it runs in."""

from dataclasses import replace
from functools import partial

import numpy as np

from ...kernels.arrays import Array, module_of
from ...kernels.errors import InputError, UserCodeError
from ..check.contracts import results_of
from ..check.function import check_arrays
from ..check.reductions import norm
from ..check.report import InputReport, Verdict
from ..check.subject import flatten, is_float, is_ordinary
from .function import Function, dys_for


def by_differences(
    function: Function, seed: int, require: float | None, widen: bool
) -> list[InputReport]:
    """A report on each wanted input."""
    check = partial(
        check_arrays,
        function.forward,
        function.inputs,
        function.backward,
        seed,
        names=function.names,
        precision=function.carried,
        require=require,
    )
    if not function.adapter.differentiates:
        return list(check(wrt=function.wanted, widen=widen).inputs)

    # Frameworks choose their kernels by type, so the given one is always judged by itself.
    reports = dict(zip(function.wanted, check(wrt=function.wanted, widen=False).inputs))
    open_ = [k for k, report in reports.items() if report.verdict != Verdict.FAIL]
    narrow = any(is_float(x) and x.dtype != np.float64 for x in function.inputs)
    if not (widen and narrow and open_) or function.carried:
        return list(reports.values())
    alike = _alike_in_float64(function, seed)
    again = [k for k in open_ if alike and (alike[k] or reports[k].verdict != Verdict.PASS)]
    for k, wide in zip(again, check(wrt=again).inputs):
        reports[k] = _merged(reports[k], wide)
    return list(reports.values())


def _alike_in_float64(function: Function, seed: int) -> list[bool]:
    """For each input, whether float64 gives the same gradient. Empty unless the outputs do."""
    limit = max(1e-3, 8 * function.precision.eps)

    def close(a: Array, b: Array) -> bool:
        if a is None or b is None or a.shape != b.shape:
            return False
        known = is_ordinary(a).reshape(-1) if is_float(a) else slice(None)
        # What cancels to nothing in float64 is all rounding in the given type.
        length = norm(flatten([b])[known])
        error = norm((flatten([a]) - flatten([b]))[known])
        return error <= limit * length or length <= 1e-6 * error < module_of(a).inf

    wide = [x.astype(np.float64) if is_float(x) else x for x in function.inputs]
    try:
        results = []
        for inputs in (function.inputs, wide):
            outputs = results_of(function.forward, inputs, "forward")
            dys = dys_for(outputs, seed)
            results.append((outputs, results_of(function.backward, [*inputs, *dys], "backward")))
    except (UserCodeError, InputError):
        return []
    (outputs, gradients), (wide_outputs, wide_gradients) = results
    if not all(map(close, outputs, wide_outputs)):
        return []
    return list(map(close, gradients, wide_gradients))


def _merged(given: InputReport, wide: InputReport) -> InputReport:
    """One report from two, which says what each type showed."""
    if wide.dtype == given.dtype or wide.verdict == Verdict.INCONCLUSIVE:
        return given
    calls = given.forward_calls + wide.forward_calls
    main, other = (given, wide) if given.verdict == wide.verdict else (wide, given)
    note = f"in {other.dtype}: {other.verdict}"
    if other.resolution:
        note += f", with a resolution of {other.resolution}"
    return replace(main, notes=(*main.notes, note), forward_calls=calls)
