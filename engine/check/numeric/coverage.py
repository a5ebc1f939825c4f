"""Measuring every output along one direction, each at a step where it has a clear slope."""

from collections.abc import Iterator

from ....kernels.arrays import Array
from ..reductions import count, quantile
from .ladder import RUNG, shorter
from .probe import OUTLIER, SHARP, Comparison, OutputErrors, compare, slopes_along
from .subject import Site


def cover(site: Site, direction: Array, first: float) -> Iterator[Comparison]:
    """Comparisons under disjoint parts of the point's dy. Outputs in none of them stayed rough."""
    dy, steps = site.point.dy, shorter(site, first, RUNG**2)
    pending, slopes = dy != 0, slopes_along(site, direction, first)
    while slopes is None and (step := next(steps, None)):
        slopes = slopes_along(site, direction, step)
    errors = slopes and OutputErrors(site, slopes)
    while errors:
        typical = quantile(errors.error * pending, 0.5)
        retry = pending & (errors.rough | (errors.curved & (errors.error > OUTLIER * typical)))
        step = next(steps, None) if count(retry) else None
        slopes = slopes_along(site, direction, step) if step else None
        closer = slopes and OutputErrors(site, slopes)
        if closer:
            # A kink at the point itself looks the same at every step.
            changes = ~(abs(closer.error - errors.error) < SHARP * errors.error)
            retry &= site.xp.where(errors.rough, changes, RUNG * closer.error < errors.error)
        else:
            retry[:] = False
        if count(taken := pending & ~errors.rough & ~retry):
            part = dy if count(taken) == count(dy) else dy * taken
            yield compare(site, direction, errors.slopes, part)
        pending, errors = retry, closer if count(retry) else None
