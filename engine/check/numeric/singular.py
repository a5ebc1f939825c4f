"""Kinks and non-finite gradients at the point itself, and the way to a point that has none."""

import copy
import math

import numpy as np

from ....kernels.arrays import Array, to_host
from ..reductions import count, dot, norm, thinned
from . import directions
from .confirm import Fault
from .ladder import LONGEST, natural_step
from .probe import DECISIVE, MARGIN, SHARP, slopes_along
from .subject import Site

SAMPLED = 6
"""How many of the elements without a finite gradient are tried."""
OVERSHOOT = 0.01
"""How far beyond the one-sided slopes curvature and rounding may take a right gradient."""
CLEARANCE = 300
"""How many steps away a generic point is, so that few of its steps reach back to the kinks."""
AT_A_KINK = "at a kink, the gradient is not between the two one-sided slopes"


def nearby(site: Site, rng: np.random.Generator) -> Site | None:
    """A generic point: ties are broken and zeros lifted, but no sign changes."""
    xp, distance = site.xp, min(CLEARANCE * natural_step(site), LONGEST)
    again = copy.deepcopy(rng)  # to draw the same amounts, which are too many to keep
    zeros = xp.flatnonzero(site.x == 0)
    lifted = directions.reach(site)[zeros]
    offset = xp.asarray(rng.uniform(-1, 1, site.x.size))
    lifted *= (1 + abs(offset[zeros])) / 2
    offset *= site.size
    offset[zeros] = lifted
    if found := site.shifted(offset, distance) or site.shifted(offset, distance / DECISIVE**2):
        return found
    # Values on both edges of a domain stay inside it when they move towards their mean.
    shares = (1 + abs(xp.asarray(again.uniform(-1, 1, site.x.size)))) / 2
    inward = (site.x[site.ordinary].mean() - site.x) * shares
    return site.shifted(xp.where(site.ordinary, inward, 0), distance)


def non_finite_fault(site: Site) -> Fault | None:
    """An element whose gradient is NaN or infinite although the function is smooth there."""
    point, step = site.point, natural_step(site)
    for element in to_host(thinned(site.non_finite, SAMPLED)).tolist():
        direction = directions.only(directions.reach(site), site, element)
        slopes = slopes_along(site, direction, step)
        if slopes is None or slopes.lost.size:
            continue
        slope = norm(slopes.value)
        if point.left_out.size and not slope:  # it may feed only outputs that are not finite
            continue
        rounding = point.precision.eps * norm(point.y * (slopes.kink != 0)) / step
        if max(norm(slopes.kink), norm(slopes.truncation)) <= step * slope + MARGIN * rounding:
            claimed = float(site.claimed[element])
            numeric = dot(point.dy, slopes.value) / float(direction[element])
            if math.isinf(claimed) and abs(numeric) > np.finfo(site.arrays[0].dtype).max / 2:
                continue  # the right gradient overflows too
            where = site, site.xp.asarray([element]), claimed, numeric, step
            if count(slopes.value) > 1 and any(count(y != y) for y in point.floats):
                reason = f"the gradient is {claimed}, which the outputs that are NaN may explain"
                return Fault(*where, reason, is_certain=False)
            return Fault(*where, f"the gradient is {claimed} where the function is smooth")
    return None


def kink_fault(site: Site, rng: np.random.Generator) -> Fault | None:
    """An element at a kink whose gradient no convention could give.

    Anything between the two one-sided slopes is right, and so is anything from there to zero.
    """
    xp, step = site.xp, natural_step(site)
    offset = directions.level(site, rng)
    ahead, behind = site.shifted(offset, step), site.shifted(offset, -step)
    if ahead is None or behind is None:
        return None
    highest = xp.maximum(xp.maximum(ahead.gradient, behind.gradient), 0)
    lowest = xp.minimum(xp.minimum(ahead.gradient, behind.gradient), 0)
    outside = xp.maximum(site.gradient - highest, lowest - site.gradient)
    element = xp.argmax(outside).reshape(1)
    if not float(outside[element[0]]) > OVERSHOOT * abs(float(site.gradient[element[0]])):
        return None
    numeric = _slope_if_overshot(site, element, step)
    if numeric is None:
        return None
    # Where kinks meet, the chain rule can give almost anything. Moving the others parts them.
    for shorter in (step / 2, step / 4, step / 8):
        offset = directions.level(site, rng)
        offset[element] = 0
        parted = site.shifted(offset, DECISIVE * step)
        if parted is None or _slope_if_overshot(parted, element, shorter) is None:
            return None
    return Fault(site, element, float(site.gradient[element[0]]), numeric, step, AT_A_KINK)


def _slope_if_overshot(site: Site, element: Array, step: float) -> float | None:
    """The mean of the one-sided slopes, if the element is at a clean kink and overshoots them."""
    direction = directions.only(directions.reach(site), site, element)
    slopes, dy = slopes_along(site, direction, step), site.point.dy
    if (
        slopes is None
        or slopes.lost.size
        or not norm(slopes.truncation) < SHARP * norm(slopes.kink)
    ):
        return None
    analytic, numeric = dot(site.gradient, direction), dot(dy, slopes.value)
    # Each output has its own kink, so the slopes of the weighted sum would not bracket it.
    play = (1 + OVERSHOOT) * dot(abs(dy), abs(slopes.kink))
    play += OVERSHOOT * abs(numeric) + site.point.precision.eps * norm(dy * site.point.y) / step
    if min(numeric - play, 0) <= analytic <= max(numeric + play, 0):
        return None
    return numeric / float(direction[element[0]])
