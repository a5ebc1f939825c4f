"""Kinks and non-finite gradients at the point itself, and the way to a point that has none."""

import copy
import math

import numpy as np

from ....kernels.arrays import Array, to_host
from ..reductions import count, dot, norm, thinned
from . import directions
from .fault import Fault
from .measurement import MARGIN
from .restriction import Restriction
from .rule import Rule
from .slopes import slopes_along
from .steps import LONGEST, natural_step

SAMPLED = 6
"""How many of the elements without a finite gradient are tried."""
OVERSHOOT = 0.01
"""How far beyond the one-sided slopes curvature and rounding may take a right gradient."""
CLEARANCE = 300
"""How many steps away a generic point is, so that few of its steps reach back to the kinks."""
CLEAN_KINK = 1e-3
"""At a lone kink, the odd part of the error bar is below this share of the even part."""
PARTING = 10
"""How many steps the other elements move, to part kinks that meet."""
AT_A_KINK = "at a kink, the gradient is not between the two one-sided slopes"


def nearby(f: Restriction, rng: np.random.Generator) -> Restriction | None:
    """A generic point: ties are broken and zeros lifted, but no sign changes."""
    xp, distance = f.xp, min(CLEARANCE * natural_step(f), LONGEST)
    again = copy.deepcopy(rng)  # to draw the same amounts, which are too many to keep
    zeros = xp.flatnonzero(f.x == 0)
    lifted = directions.reach(f)[zeros]
    offset = xp.asarray(rng.uniform(-1, 1, f.x.size))
    lifted *= (1 + abs(offset[zeros])) / 2
    offset *= f.size
    offset[zeros] = lifted
    if found := f.shifted(offset, distance) or f.shifted(offset, distance / 100):
        return found
    # Values on both edges of a domain stay inside it when they move towards their mean.
    shares = (1 + abs(xp.asarray(again.uniform(-1, 1, f.x.size)))) / 2
    inward = (f.x[f.ordinary].mean() - f.x) * shares
    return f.shifted(xp.where(f.ordinary, inward, 0), distance)


@Rule
def non_finite_fault(f: Restriction) -> Fault | None:
    """An element whose gradient is NaN or infinite although the function is smooth there."""
    point, step = f.point, natural_step(f)
    for element in to_host(thinned(f.non_finite, SAMPLED)).tolist():
        direction = directions.only(directions.reach(f), f, element)
        slopes = slopes_along(f, direction, step)
        if slopes is None or slopes.lost.size:
            continue
        slope = norm(slopes.value)
        if point.left_out.size and not slope:  # it may feed only outputs that are not finite
            continue
        rounding = point.precision.eps * norm(point.y * (slopes.kink != 0)) / step
        if max(norm(slopes.kink), norm(slopes.truncation)) <= step * slope + MARGIN * rounding:
            claimed = float(f.claimed[element])
            numeric = dot(point.dy, slopes.value) / float(direction[element])
            if math.isinf(claimed) and abs(numeric) > np.finfo(f.arrays[0].dtype).max / 2:
                continue  # the right gradient overflows too
            where = f, f.xp.asarray([element]), claimed, numeric, step
            if count(slopes.value) > 1 and any(count(y != y) for y in point.floats):
                reason = f"the gradient is {claimed}, which the outputs that are NaN may explain"
                return Fault(*where, reason, is_certain=False)
            return Fault(*where, f"the gradient is {claimed} where the function is smooth")
    return None


@Rule
def kink_fault(f: Restriction, rng: np.random.Generator) -> Fault | None:
    """An element at a kink whose gradient no convention could give.

    Anything between the two one-sided slopes is right, and so is anything from there to zero.
    """
    xp, step = f.xp, natural_step(f)
    offset = directions.level(f, rng)
    ahead, behind = f.shifted(offset, step), f.shifted(offset, -step)
    if ahead is None or behind is None:
        return None
    highest = xp.maximum(xp.maximum(ahead.gradient, behind.gradient), 0)
    lowest = xp.minimum(xp.minimum(ahead.gradient, behind.gradient), 0)
    outside = xp.maximum(f.gradient - highest, lowest - f.gradient)
    element = xp.argmax(outside).reshape(1)
    if not float(outside[element[0]]) > OVERSHOOT * abs(float(f.gradient[element[0]])):
        return None
    numeric = _slope_if_overshot(f, element, step)
    if numeric is None or kinks_meet(f, element, rng):
        return None
    return Fault(f, element, float(f.gradient[element[0]]), numeric, step, AT_A_KINK)


@Rule
def kinks_meet(f: Restriction, element: Array, rng: np.random.Generator) -> bool:
    """There the chain rule can give almost anything. Moving the other elements parts them."""
    step = natural_step(f)
    for shorter in (step / 2, step / 4, step / 8):
        offset = directions.level(f, rng)
        offset[element] = 0
        parted = f.shifted(offset, PARTING * step)
        if parted is None or _slope_if_overshot(parted, element, shorter) is None:
            return True
    return False


def _slope_if_overshot(f: Restriction, element: Array, step: float) -> float | None:
    """The mean of the one-sided slopes, if the element is at a clean kink and overshoots them."""
    direction = directions.only(directions.reach(f), f, element)
    slopes, dy = slopes_along(f, direction, step), f.point.dy
    if (
        slopes is None
        or slopes.lost.size
        or not norm(slopes.truncation) < CLEAN_KINK * norm(slopes.kink)
    ):
        return None
    analytic, numeric = dot(f.gradient, direction), dot(dy, slopes.value)
    # Each output has its own kink, so the slopes of the weighted sum would not bracket it.
    play = (1 + OVERSHOOT) * dot(abs(dy), abs(slopes.kink))
    play += OVERSHOOT * abs(numeric) + f.point.precision.eps * norm(dy * f.point.y) / step
    if min(numeric - play, 0) <= analytic <= max(numeric + play, 0):
        return None
    return numeric / float(direction[element[0]])
