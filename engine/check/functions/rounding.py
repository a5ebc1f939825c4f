"""Rounding beyond what a function's type explains, and the op that it comes from."""

import math
from collections.abc import Mapping
from contextlib import suppress

from ..precision import SINGLE, TF32
from ..replay.base import Unreplayable
from .formula import Gaps, ReplayedFormula
from .function import FunctionPair

ORDINARY = 100
"""Outputs further than this many machine epsilons from float64's hide a narrower type."""
NEGLIGIBLE = 1e-4
"""Rounding below this is never worth a warning."""
TF32_ROUNDING = 4 * TF32.eps


def has_tf32(function: FunctionPair, formula: ReplayedFormula) -> bool:
    """In a GPU's own matrix product it shows only in the results."""
    precision, gap = formula.replay.precision, formula.output_rounding
    is_likely = precision.eps <= SINGLE.eps and ORDINARY * SINGLE.eps < gap < TF32_ROUNDING
    is_on_a_device = not all(map(function.adapter.is_on_host, function.output_kinds))
    return function.precision == SINGLE and (precision == TF32 or (is_likely and is_on_a_device))


def at_fault(gaps: Gaps) -> str:
    return f"rounding is at fault, not the formula: it moves the gradient by {gaps.rounding:.1e}"


def excess(
    function: FunctionPair, formula: ReplayedFormula, gaps: Mapping[int, Gaps | None]
) -> str:
    """The one op whose rounding is too much alone, found by halving; empty if there is none."""
    explained = max(function.precision.eps, NEGLIGIBLE)
    explained = TF32_ROUNDING if has_tf32(function, formula) else explained
    measured = ((each.rounding, k) for k, each in gaps.items() if each and not each.is_zero)
    rounding, k = max(measured, default=(0.0, 0))
    if not explained < rounding < math.inf:
        return ""
    j, enough = function.wrt.index(k), max(explained, rounding / 3)
    with suppress(Unreplayable):
        ops, left = formula.replay.narrow_ops, rounding
        while len(ops) > 1 and left > enough:
            first, second = ops[: len(ops) // 2], ops[len(ops) // 2 :]
            share = formula.rounding_by(first, j)
            # Independent errors add up in their squares.
            left, ops = max((share, first), (math.sqrt(max(0.0, left**2 - share**2)), second))
        if len(ops) == 1 and (alone := formula.rounding_by(ops, j)) > enough:
            return (
                f"the gradient of {function.names[k]} is {rounding:.1e} from its formula, more "
                f"than {function.precision.name} explains; {ops[0]} gives {alone:.1e} alone"
            )
    return ""
