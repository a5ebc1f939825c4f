"""Explaining a wrong gradient when the right one is known in every element."""

import math
from collections.abc import Callable

import numpy as np

from ....kernels.arrays import Array
from .. import mistakes
from ..mistakes import Block, as_matrix, error_map
from ..report import Diagnosis, ErrorMap

LEFT_OVER = 1e-3
"""A likely mistake is named only if it leaves no more than this share of the error unexplained."""
MOST_RUNS = 4


def diagnose(
    x: Array, given: Array, true: Array, wrong: Array, given_for: Callable[[float], Array]
) -> Diagnosis:
    """`given_for` is the gradient under a multiple of dy."""
    misuse = mistakes.misuse_of_dy(given, given_for(2.0), float(np.linalg.norm(given - true)))
    mistake = misuse or _mistake(given, true, wrong)
    return Diagnosis(float(wrong.mean()), _where(x, wrong), mistake, _error_map(given, true, wrong))


def _where(x: Array, wrong: Array) -> str | None:
    if wrong.size < 2:
        return None
    if np.count_nonzero(wrong) == 1:
        return mistakes.ONE_ELEMENT
    if parts := [part for axis in range(wrong.ndim) if (part := _along(wrong, axis))]:
        return f"only in {' and '.join(parts)}"
    for where, region in mistakes.by_sign(x):
        is_telling = np.count_nonzero(wrong) >= max(mistakes.TELLING, int(region.sum()) // 2)
        if is_telling and not (region.all() or (wrong & ~region).any()):
            return where
    return None


def _along(wrong: Array, axis: int) -> str:
    """The indices that hold all the wrong elements, unless they are scattered or nearly all."""
    hit = wrong.any(tuple(k for k in range(wrong.ndim) if k != axis))
    indices, length = np.flatnonzero(hit), hit.size
    chance = (indices.size / length) ** np.count_nonzero(wrong)
    if chance > 1e-3:  # wrong elements at random would leave as many clean
        return ""
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    if len(runs) > 1 and np.count_nonzero(wrong) < 2 * indices.size and wrong.ndim > 1:
        return ""
    steps = set(np.diff(indices).tolist())
    if len(runs) <= MOST_RUNS:
        spans = ", ".join(f"{r[0]}:{r[-1] + 1}" if r.size > 1 else str(r[0]) for r in runs)
    elif len(steps) == 1:
        spans = f"{indices[0]}:{indices[-1] + 1}:{steps.pop()}"
    elif indices[-1] - indices[0] < length / 2:
        spans = f"some of {indices[0]}:{indices[-1] + 1}"
    else:
        return ""
    noun = {1: ["element"], 2: ["row", "column"]}.get(wrong.ndim)
    plural = indices.size > 1
    name = (
        noun[axis] + "s" * plural if noun else f"axis {axis} at {'indices' if plural else 'index'}"
    )
    is_tail = len(runs) == 1 and indices[-1] == length - 1 and plural
    return f"{name} {spans}" + (f" (the last {indices.size:,} of {length:,})" if is_tail else "")


def _mistake(given: Array, true: Array, wrong: Array) -> str | None:
    g, t = given[wrong], true[wrong]
    error = np.linalg.norm(g - t)

    def explains(guess: Array) -> bool:
        return bool(np.linalg.norm(g - guess) <= LEFT_OVER * error)

    if explains(0 * t):
        return mistakes.ZERO
    if explains(-t):
        return mistakes.FLIPPED
    if true.ndim > 1 and explains(true.swapaxes(-1, -2).reshape(true.shape)[wrong]):
        return mistakes.TRANSPOSED
    # Any wrong number is some multiple of the right one.
    if (
        t.any()
        and np.ptp(abs(t)) > 0.01 * abs(t).max()
        and explains((factor := g @ t / (t @ t)) * t)
    ):
        digits = min(7, 3 + max(0, round(-math.log10(abs(factor - 1)))))
        return mistakes.scaled(factor, digits)
    return None


def _error_map(given: Array, true: Array, wrong: Array) -> ErrorMap:
    errors = as_matrix(np.where(wrong, given - true, 0))
    sizes = as_matrix(np.maximum(abs(given), abs(true)))

    def cell(block: Block) -> float:
        error = float(np.linalg.norm(errors[block]))
        return error and min(1.0, error / float(np.linalg.norm(sizes[block])))

    return error_map(true.shape, cell)
