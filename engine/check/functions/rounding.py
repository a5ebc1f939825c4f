"""Rounding beyond what a function's type explains, and the op that it comes from."""

from collections.abc import Mapping
from contextlib import suppress

from ..precision import SINGLE, TF32
from ..replay.base import Unreplayable
from .formula import Formula, Gaps
from .function import Function

ORDINARY = 100
"""Outputs further than this many machine epsilons from float64's hide a narrower type."""
NEGLIGIBLE = 1e-4
"""Rounding below this is never worth a warning."""
TF32_ROUNDING = 4 * TF32.eps


def has_tf32(function: Function, formula: Formula) -> bool:
    """In a GPU's own matrix product it shows only in the results."""
    precision, gap = formula.replay.precision, formula.output_rounding
    is_likely = precision.eps <= SINGLE.eps and ORDINARY * SINGLE.eps < gap < TF32_ROUNDING
    is_on_a_device = not all(map(function.adapter.is_on_host, function.output_kinds))
    return function.precision == SINGLE and (precision == TF32 or (is_likely and is_on_a_device))


def at_fault(gaps: Gaps) -> str:
    return f"rounding is at fault, not the formula: it moves the gradient by {gaps.rounding:.1e}"


def excess(function: Function, formula: Formula, gaps: Mapping[int, Gaps | None]) -> str:
    """The one op whose rounding is too much alone, found by halving; empty if there is none."""
    explained = max(function.precision.eps, NEGLIGIBLE)
    explained = TF32_ROUNDING if has_tf32(function, formula) else explained
    measured = ((each.rounding, k) for k, each in gaps.items() if each and not each.is_zero)
    rounding, k = max(measured, default=(0.0, 0))
    if rounding <= explained:
        return ""
    with suppress(Unreplayable):
        j, ops = function.wrt.index(k), list(formula.replay.narrow_ops)
        while ops:
            halves = filter(None, [ops[: len(ops) // 2], ops[len(ops) // 2 :]])
            alone, ops = max((formula.rounding_by(half, j), half) for half in halves)
            if alone <= max(explained, rounding / 3):
                break
            if len(ops) == 1:
                return (
                    f"the gradient of {function.names[k]} is {rounding:.1e} from its formula, more "
                    f"than {function.precision.name} explains; {ops[0]} gives {alone:.1e} alone"
                )
    return ""
