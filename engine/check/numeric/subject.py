"""The function under test, seen as a map from one flat float64 vector to another.

Such a vector may hold all the weights of a model, so few are kept, and views serve where they can.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ....kernels.arrays import Array, ArrayModule, module_of
from ....kernels.errors import InputError, UserCodeError, require, user_code
from ..closeness import Results
from ..precision import Precision, is_float, is_ordinary
from ..reductions import norm, quantile
from ..report import Index
from ..weights import random_weights
from .blocks import copied, joined, return_freed_memory

Forward = Callable[..., Sequence[Array]]
Backward = Callable[..., Results]

SCALE_RANGE = 1e3
"""A tensor's scale is at most this far above its lowest decile, so that masks cannot set it."""


class Subject:
    """The user's two functions. They get copies, because they may overwrite what they get."""

    def __init__(self, forward: Forward, backward: Backward) -> None:
        self._forward, self._backward = forward, backward
        self.calls = 0
        self._latest: Sequence[Array] = ()

    def forward(self, inputs: Sequence[Array], spare: Sequence[int] = ()) -> list[Array]:
        """The inputs at the positions in `spare` need no copy."""
        self.calls, self._latest = self.calls + 1, () if spare else inputs
        with user_code("forward"):
            return list(self._forward(*copied(inputs, but=spare)))

    def backward(self, inputs: Sequence[Array], dys: Sequence[Array]) -> Results:
        if self._latest is not inputs:  # backward may read what the latest forward saved
            self.forward(inputs)
        with user_code("backward"):
            gradients = self._backward(*copied(inputs), *dys)
        gradients = copied(gradients)
        return_freed_memory(after=gradients)
        return gradients


@dataclass(frozen=True, eq=False)
class Point:
    """The function at one set of inputs: its outputs `y`, a `dy` and the gradients for that."""

    subject: Subject
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    """Kept for their shapes and types only."""
    y: Array
    dy: Array
    left_out: Array
    """The outputs that are not numbers. They are zero in `y` and `dy`."""
    carried: Precision | None
    """The type that runs, if the arrays do not show it."""

    @classmethod
    def at(
        cls, subject: Subject, inputs: Sequence[Array], dy: Array | int, carried: Precision | None
    ) -> "Point":
        """`dy` may be the seed of a random one."""
        outputs = subject.forward(inputs)
        floats = list(filter(is_float, outputs))
        require(floats, "forward returns no floating-point output")
        y, xp = flatten(floats), module_of(floats[0])
        left_out = xp.flatnonzero(~xp.concatenate([is_ordinary(a).reshape(-1) for a in floats]))
        if isinstance(dy, int):
            dy = random_weights(np.random.default_rng([dy, 0xD1]), y.size, y)
            dy[left_out] = 0
        y[left_out] = 0
        return cls(subject, inputs, outputs, y, dy, left_out, carried)

    @cached_property
    def floats(self) -> list[Array]:
        return list(filter(is_float, self.outputs))

    @cached_property
    def precision(self) -> Precision:
        return self.carried or Precision.coarsest([*self.inputs, *self.floats])

    @cached_property
    def output_eps(self) -> float:
        return (self.carried or Precision.coarsest(self.floats)).eps

    @cached_property
    def gradients(self) -> Results:
        return self.backward(self.dy)

    def forget_gradients(self) -> None:
        """To free their memory. They are computed again if they are asked for."""
        vars(self).pop("gradients", None)

    @cached_property
    def summed_gradients(self) -> Results:
        """For a dy of one sign, under which a sum grows until a narrow accumulator stalls."""
        return self.backward(abs(self.dy))

    def flat(self, outputs: Sequence[Array]) -> Array | None:
        """Outputs as one vector like `y`, or None if their shapes have changed."""
        floats = list(filter(is_float, outputs))
        if [output.shape for output in floats] != [output.shape for output in self.floats]:
            return None
        y = flatten(floats)
        y[self.left_out] = 0
        return y

    def representable(self, dy: Array) -> Array:
        return flatten(unflatten(dy, self.floats))

    def backward(self, dy: Array) -> Results:
        pieces = iter(unflatten(dy, self.floats))
        dys = [next(pieces) if is_float(y) else module_of(y).zeros_like(y) for y in self.outputs]
        return self.subject.backward(self.inputs, dys)


@dataclass(frozen=True, eq=False)
class Site:
    """A point, with the inputs at `positions` free to move as one flat vector `x`."""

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

    def weighted(self, dy: Array) -> "Site":
        """With a dy that is not random."""
        return replace(self, point=replace(self.point, dy=dy), uncancelled=self.gradient)

    def evaluate(self, direction: Array, step: float) -> Array | None:
        """The outputs at `x + step * direction`, or None where that is outside the domain."""
        try:
            outputs = self.point.subject.forward(self._inputs_at(direction, step), self.positions)
        except (UserCodeError, InputError):
            return None
        return self.point.flat(outputs)

    def shifted(self, direction: Array, step: float) -> "Site | None":
        """The site at `x + step * direction`, or None where that is outside the domain."""
        here = self.point
        try:
            there = Point.at(here.subject, self._inputs_at(direction, step), here.dy, here.carried)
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


def flatten(arrays: Sequence[Array]) -> Array:
    """A float64 copy of all the elements, end to end."""
    xp = module_of(arrays[0])
    return xp.concatenate([array.reshape(-1) for array in arrays], dtype=np.float64)


def as_vector(arrays: Sequence[Array]) -> Array:
    """`flatten`, only for reading, and so without a copy where that is possible."""
    return flatten(arrays) if (view := joined(arrays)) is None else view


def unflatten(flat: Array, like: Sequence[Array], *, copy: bool = True) -> list[Array]:
    pieces = zip(like, spans(like))
    return [flat[span].reshape(a.shape).astype(a.dtype, copy=copy) for a, span in pieces]


def spans(arrays: Sequence[Array]) -> list[slice]:
    ends = itertools.accumulate(array.size for array in arrays)
    return [slice(end - array.size, end) for array, end in zip(arrays, ends)]
