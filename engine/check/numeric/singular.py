"""Faults at single elements that whole directions have to leave out."""

import numpy as np

from ....kernels.arrays import Array, to_host
from ..reductions import dot, norm, thinned
from . import directions
from .ladder import natural_step
from .probe import MARGIN, slopes_along
from .subject import Site
from .witness import Fault, jittered


def non_finite_fault(site: Site) -> Fault | None:
    """An element whose gradient is NaN or infinite although the function is smooth there."""
    point, step = site.point, natural_step(site)
    for element in to_host(thinned(site.non_finite, 6)).tolist():
        direction = directions.only(directions.reach(site), site, element)
        slopes = slopes_along(site, direction, step)
        if slopes is None or slopes.lost.size:
            continue
        slope = norm(slopes.value)
        if point.left_out.size and not slope:  # it may feed only outputs that are not finite
            continue
        rounding = point.precision.eps * norm(point.y * (slopes.bend != 0)) / step
        if max(norm(slopes.bend), norm(slopes.skew)) <= step * slope + MARGIN * rounding:
            claimed = float(site.claimed[element])
            numeric = dot(point.dy, slopes.value) / float(direction[element])
            reason = f"the gradient is {claimed} where the function is smooth"
            return Fault(site, site.xp.asarray([element]), claimed, numeric, step, reason)
    return None


def kink_fault(site: Site, rng: np.random.Generator) -> Fault | None:
    """An element at a kink whose gradient no convention could give.

    Anything between the two one-sided slopes is right, and so is anything from there to zero.
    """
    xp, step = site.xp, natural_step(site)
    offset = directions.broad(site, rng)
    ahead, behind = site.shifted(offset, step), site.shifted(offset, -step)
    if ahead is None or behind is None:
        return None
    highest = xp.maximum(xp.maximum(ahead.gradient, behind.gradient), 0)
    lowest = xp.minimum(xp.minimum(ahead.gradient, behind.gradient), 0)
    outside = xp.maximum(site.gradient - highest, lowest - site.gradient)
    element = xp.argmax(outside).reshape(1)
    if not float(outside[element[0]]) > 0.01 * abs(float(site.gradient[element[0]])):
        return None
    numeric = _slope_if_overshot(site, element, step)
    if numeric is None:
        return None
    # Where kinks meet, the chain rule can give almost anything. Moving the others parts them.
    for shorter in (step / 2, step / 4, step / 8):
        nearby = jittered(site, element, 10 * step, rng)
        if nearby is None or _slope_if_overshot(nearby, element, shorter) is None:
            return None
    reason = "at a kink, the gradient is not between the two one-sided slopes"
    return Fault(site, element, float(site.gradient[element[0]]), numeric, step, reason)


def _slope_if_overshot(site: Site, element: Array, step: float) -> float | None:
    """The mean of the one-sided slopes, if the element is at a clean kink and overshoots them."""
    direction = directions.only(directions.reach(site), site, element)
    slopes, dy = slopes_along(site, direction, step), site.point.dy
    if slopes is None or slopes.lost.size or not norm(slopes.skew) < 1e-3 * norm(slopes.bend):
        return None
    analytic, numeric = dot(site.gradient, direction), dot(dy, slopes.value)
    # Each output has its own kink, so the slopes of the weighted sum would not bracket it.
    play = 1.01 * dot(abs(dy), abs(slopes.bend))
    play += 0.01 * abs(numeric) + site.point.precision.eps * norm(dy * site.point.y) / step
    if min(numeric - play, 0) <= analytic <= max(numeric + play, 0):
        return None
    return numeric / float(direction[element[0]])
