"""Finite differences on a function, in the types that it runs in."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ....kernels.arrays import Array
from ....kernels.errors import InputError, UserCodeError
from ..closeness import Difference
from ..numeric.method import check_arrays
from ..pair import results_of
from ..precision import is_float, widened
from ..report import InputReport, Verdict
from ..weights import random_dys
from .function import Function

SAME = 1e-5
"""Two types whose results are this close run the same formula."""
ALIKE = 1e-3
"""Two that are further apart may well run different code."""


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
        return list(check(wrt=function.wrt, widen=widen).inputs)

    # Frameworks choose their kernels by type, so the given one is always judged by itself.
    reports = dict(zip(function.wrt, check(wrt=function.wrt, widen=False).inputs))
    is_narrow = any(is_float(x) and x.dtype != np.float64 for x in function.inputs)
    if widen and is_narrow and not function.carried:
        alike = max(ALIKE, 8 * function.precision.eps)
        # The more the given type has shown, the closer float64 must be to speak for it.
        limits = {Verdict.FAIL: SAME, Verdict.PASS: alike, Verdict.INCONCLUSIVE: math.inf}
        gaps = _gaps_to_float64(function, seed, alike)
        again = [k for k, gap in gaps.items() if gap <= limits[reports[k].verdict]]
        for k, wide in zip(again, check(wrt=again).inputs):
            reports[k] = _merged(reports[k], wide)
    return list(reports.values())


def _gaps_to_float64(function: Function, seed: int, alike: float) -> dict[int, float]:
    """How far the outputs or each gradient move in float64. Empty if the outputs are not alike."""
    runs = []
    try:
        for inputs in (function.inputs, widened(function.inputs)):
            outputs = results_of(function.forward, inputs, "forward")
            arguments = [*inputs, *random_dys(outputs, seed)]
            runs.append((outputs, results_of(function.backward, arguments, "backward")))
    except (UserCodeError, InputError):
        return {}
    (outputs, gradients), (wide_outputs, wide_gradients) = runs
    gap = max(map(_gap, outputs, wide_outputs))
    if gap > alike:
        return {}
    return {k: max(gap, _gap(gradients[k], wide_gradients[k])) for k in function.wrt}


def _gap(narrow: Array | None, wide: Array | None) -> float:
    if narrow is None or wide is None or narrow.shape != wide.shape:
        return math.inf
    return Difference(narrow, wide).relative


def _merged(given: InputReport, wide: InputReport) -> InputReport:
    """One report from two, which says what each type showed."""
    if wide.dtype == given.dtype or wide.verdict == Verdict.INCONCLUSIVE:
        return given
    main, other = (given, wide) if given.verdict == wide.verdict else (wide, given)
    note = f"in {other.dtype}: {other.verdict}"
    if other.resolution:
        note += f", with a resolution of {other.resolution}"
    if (given.verdict, wide.verdict) == (Verdict.FAIL, Verdict.PASS):
        note = f"in {given.dtype}: the same results, but finite differences are too rough there"
    calls = given.forward_calls + wide.forward_calls
    return replace(main, notes=(*main.notes, note), forward_calls=calls)
