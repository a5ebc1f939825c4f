"""The function near a point, as a function of some of its inputs. The method calls it `f`."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ....kernels.arrays import Array, ArrayModule, module_of
from ....kernels.errors import InputError, UserCodeError
from ..closeness import Results
from ..precision import Precision, is_ordinary
from ..reductions import norm, quantile
from ..report import Index
from .subject import Point, as_vector, flatten, spans, unflatten

SCALE_RANGE = 1e3
"""A tensor's scale is at most this far above its lowest decile, so that masks cannot set it."""


@dataclass(frozen=True, eq=False)
class Restriction:
    """Only the inputs at `positions` are free to move, as one flat vector `x`."""

    point: Point
    positions: Sequence[int]
    shipped: Precision
    """The type that the user gave."""
    backward_error: float
    """The relative error that rounding may leave in a right gradient."""
    accept: float = 0.0
    noise: float = 0.0
    """The relative rounding error that the outputs are known to have, beyond their type's."""
    uncancelled: Array | None = None
    """The gradient under a random dy, if this one may make its terms cancel."""

    @cached_property
    def arrays(self) -> list[Array]:
        return [self.point.inputs[position] for position in self.positions]

    @cached_property
    def x(self) -> Array:
        return as_vector(self.arrays)

    @property
    def xp(self) -> ArrayModule:
        return module_of(self.point.y)

    @property
    def ordinary(self) -> Array:
        return self.xp.concatenate([is_ordinary(array).reshape(-1) for array in self.arrays])

    @cached_property
    def no_numbers(self) -> Array:
        """The elements that are not `ordinary`."""
        return self.xp.flatnonzero(~self.ordinary)

    @property
    def size(self) -> Array:
        """Each element's magnitude, or 0 for one that is no number, in a new array."""
        size = abs(self.x)
        size[self.no_numbers] = 0
        return size

    @cached_property
    def scales(self) -> list[float]:
        """Each input's typical magnitude."""
        size = self.size
        pieces = [size[span] for span in spans(self.arrays)]
        return [min(quantile(x, 0.5), SCALE_RANGE * quantile(x, 0.1)) or 1.0 for x in pieces]

    @property
    def claimed(self) -> Array:
        """The gradient as backward gave it."""
        return as_vector([self.point.gradients[position] for position in self.positions])

    @cached_property
    def non_finite(self) -> Array:
        """The ordinary elements whose gradient is NaN or infinite."""
        found = self.xp.flatnonzero(~self.xp.isfinite(self.claimed))
        return found[self.ordinary[found]] if found.size else found

    @cached_property
    def frozen(self) -> Array:
        """The elements that no direction moves."""
        return self.xp.concatenate([self.no_numbers, self.non_finite])

    @cached_property
    def gradient(self) -> Array:
        return self._picked(self.point.gradients)

    @cached_property
    def gradient_norm(self) -> float:
        return norm(self.gradient)

    def gradient_for(self, dy: Array) -> Array:
        return self.gradient if dy is self.point.dy else self._picked(self.point.backward(dy))

    def weighted(self, dy: Array) -> "Restriction":
        """With a dy that is not random."""
        return replace(self, point=replace(self.point, dy=dy), uncancelled=self.gradient)

    def along_outputs(self) -> "Restriction":
        """With a dy that has the outputs' signs."""
        return self.weighted(self.xp.copysign(self.point.dy, self.point.y))

    def with_rounding(self, noise: float, backward_error: float) -> "Restriction":
        """It shares the arrays that this one has worked out, which `replace` would not."""
        twin = copy.copy(self)
        vars(twin).update(noise=noise, backward_error=backward_error)
        return self if (noise, backward_error) == (self.noise, self.backward_error) else twin

    def evaluate(self, direction: Array, step: float) -> Array | None:
        """The outputs at `x + step * direction`, or None where that is outside the domain."""
        self.point.subject.budget.require_room()
        try:
            outputs = self.point.subject.forward(self._inputs_at(direction, step), self.positions)
        except (UserCodeError, InputError):
            return None
        return self.point.flat(outputs)

    def shifted(self, direction: Array, step: float) -> "Restriction | None":
        """The same at `x + step * direction`, or None where that is outside the domain."""
        here = self.point
        here.subject.budget.require_room()
        try:
            there = Point.at(here.subject, self._inputs_at(direction, step), here.dy, here.emulated)
        except (UserCodeError, InputError):
            return None
        inside = there.y.size == here.y.size and not here.dy[there.left_out].any()
        return replace(self, point=there) if inside else None

    def locate(self, element: int) -> tuple[int, Index]:
        """An element of `x` as its input's position and its index there."""
        owners = zip(self.positions, self.arrays, spans(self.arrays))
        position, array, span = next(owner for owner in owners if element < owner[2].stop)
        return position, tuple(map(int, np.unravel_index(element - span.start, array.shape)))

    def _picked(self, gradients: Results) -> Array:
        picked = [gradients[position] for position in self.positions]
        if not self.frozen.size:
            return as_vector(picked)
        gradient = flatten(picked)
        gradient[self.frozen] = 0
        return gradient

    def _inputs_at(self, direction: Array, step: float) -> list[Array]:
        x, inputs = direction * step, self.point.inputs
        x += self.x
        moved = dict(zip(self.positions, unflatten(x, self.arrays, copy=False)))
        return [moved[k] if k in moved else inputs[k] for k in range(len(inputs))]
