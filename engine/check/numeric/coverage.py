"""Measuring every output along one direction, each at a step where it has a clear slope."""

from collections.abc import Iterator

from ....kernels.arrays import Array
from ..reductions import count, quantile
from .measurement import Measurement, compare
from .restriction import Restriction
from .rule import Rule
from .slopes import OutputErrors, slopes_along
from .steps import RUNG, SAME_KINK, shorter


def cover(f: Restriction, direction: Array, first: float) -> Iterator[Measurement]:
    """Measurements under disjoint parts of the point's dy. Outputs in none of them stayed rough."""
    dy, steps = f.point.dy, shorter(f, first, RUNG**2)
    pending, slopes = dy != 0, slopes_along(f, direction, first)
    while slopes is None and (step := next(steps, None)):
        slopes = slopes_along(f, direction, step)
    errors = slopes and OutputErrors(f, slopes)
    while errors:
        retry = pending & (errors.rough | sharply_curved(errors, pending))
        step = next(steps, None) if count(retry) else None
        slopes = slopes_along(f, direction, step) if step else None
        closer = slopes and OutputErrors(f, slopes)
        if closer:
            # A kink at the point itself looks the same at every step.
            changes = ~(abs(closer.error - errors.error) < SAME_KINK * errors.error)
            retry &= f.xp.where(errors.rough, changes, RUNG * closer.error < errors.error)
        else:
            retry[:] = False
        if count(taken := pending & ~errors.rough & ~retry):
            part = dy if count(taken) == count(dy) else dy * taken
            yield compare(f, direction, errors.slopes, part)
        pending, errors = retry, closer if count(retry) else None


OUTLIER = 30


@Rule
def sharply_curved(errors: OutputErrors, pending: Array) -> Array:
    """An output with `OUTLIER` times the usual error bar gets a shorter step of its own."""
    return errors.curved & (errors.error > OUTLIER * quantile(errors.error * pending, 0.5))
