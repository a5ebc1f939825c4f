"""The log while it is being written, and what the next probe wants to know from it.

Readings are appended and never changed. Everything else here is worked out from them.
"""

import math
from dataclasses import dataclass, replace

from ....kernels.arrays import Array
from ..log import Entry, Log, Status
from ..reductions import count
from ..report import Resolution
from ..verdict import COARSEST, doubt_in, resolution_of
from .fault import Fault
from .measurement import Measurement
from .restriction import Restriction
from .rule import Rule
from .steps import LONGEST, PROGRESS, USABLE, natural_step

SMOOTH = 1e-3
"""A direction is smooth if this bounds its relative tolerance, and its share of rough outputs."""


@dataclass(frozen=True)
class Reading:
    """An entry of the log, with what is of use only to later probes and to the report's details."""

    entry: Entry
    scan: Measurement | None = None
    """If it was along a random direction of the whole tensor."""
    is_flat: bool = False
    is_rough_in_backward: bool = False
    """A clear mismatch on smooth outputs did not repeat."""
    backward_error: float = 0.0
    abs_error: float = 0.0
    rel_error: float = 0.0
    unweighted: Array | None = None
    """The outputs that the entry's `norm` does not cover."""
    fault: Fault | None = None
    remark: str = ""
    """For the report's notes."""


class Evidence:
    def __init__(self, f: Restriction, first_step: float = 0.0) -> None:
        self.fresh, self._first_step = f, first_step or natural_step(f)
        """`fresh` is the function with nothing yet known of its rounding."""
        self.readings: list[Reading] = []

    @property
    def log(self) -> Log:
        return tuple(reading.entry for reading in self.readings)

    @property
    def resolution(self) -> Resolution:
        return resolution_of(self.log)

    @property
    def doubt(self) -> float:
        return doubt_in(self.log)

    @property
    def fault(self) -> Fault | None:
        return self.readings[-1].fault if self.readings else None

    @property
    def scans(self) -> list[Measurement]:
        return [reading.scan for reading in self.readings if reading.scan]

    @property
    def f(self) -> Restriction:
        """With the rounding that has been seen in forward and in backward."""
        f, noise = self.fresh, hidden_rounding(self.fresh, self.scans)
        backward_error = max([f.backward_error, *(x.backward_error for x in self.readings)])
        return f.with_rounding(noise, backward_error)

    @property
    def step(self) -> float:
        """Where the next walk starts."""
        return last_good_step(self._usable) or self._first_step

    @property
    def enough(self) -> float:
        """The relative tolerance at which it may stop."""
        return as_good_as_before(self._usable)

    @property
    def hidden(self) -> float:
        """The norm of the largest error that may have gone unseen."""
        length = self.fresh.gradient_norm
        return self.resolution.norm * length if length else math.inf

    @property
    def unweighted(self) -> Array | None:
        bounds = [reading for reading in self.readings if reading.unweighted is not None]
        return min(reversed(bounds), key=lambda x: x.entry.norm).unweighted if bounds else None

    @property
    def is_flat(self) -> bool:
        """Gradient and slope were zero in every random direction, to within rounding."""
        return not self.fresh.non_finite.size and all(x.is_flat for x in self.readings if x.scan)

    @property
    def is_extremum(self) -> bool:
        return bool(self.scans) and all(scan.is_extremum for scan in self.scans)

    @property
    def is_staircase(self) -> bool:
        """The gradient is zero and some outputs jumped."""
        return any(scan.rough for scan in self.scans) and not count(self.fresh.gradient)

    @property
    def is_smooth(self) -> bool:
        is_dismissed = any(entry.status == Status.DISMISSED for entry in self.log)
        are_clear = (x.rough < SMOOTH and x.relative_tolerance <= SMOOTH for x in self.scans)
        return not (self.fresh.non_finite.size or is_dismissed) and all(are_clear)

    @property
    def _usable(self) -> list[Measurement]:
        return [x for x in self.scans if x.relative_tolerance < USABLE and not x.is_constant]


def without_dy(found: Measurement) -> Measurement:
    """Fit to be kept: a dy is as large as the outputs."""
    return replace(found, dy=None)


@Rule
def last_good_step(usable: list[Measurement]) -> float:
    """A step that suited one direction is likely to suit the next."""
    return min(usable[-1].step, LONGEST) if usable else 0.0


AS_GOOD = 3


@Rule
def as_good_as_before(usable: list[Measurement]) -> float:
    """After a whole walk, the next may stop within `AS_GOOD` times its tolerance."""
    blunt = [scan for scan in usable if not (scan.sharp or scan.disagrees)]
    return AS_GOOD * blunt[-1].relative_tolerance if blunt else 0.0


NARROWER = 1e3


@Rule
def hidden_rounding(f: Restriction, scans: list[Measurement]) -> float:
    """Roughness of `NARROWER` epsilons that has forced long steps is a narrower type inside."""
    usable = [scan for scan in scans if scan.relative_tolerance < COARSEST]
    long = all(scan.step > PROGRESS * natural_step(f) for scan in usable)
    noise = min((scan.noise for scan in usable), default=0.0)
    return noise if long and noise > NARROWER * f.point.precision.eps else 0.0
