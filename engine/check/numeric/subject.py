"""The function under test, seen as a map from one flat float64 vector to another."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from ....kernels.arrays import Array, module_of
from ....kernels.errors import InputError, UserCodeError, require, user_code
from ..precision import Precision, is_float, is_ordinary
from ..reductions import count, quantile
from ..report import Index
from ..weights import random_weights

Forward = Callable[..., Sequence[Array]]
"""`forward(*inputs)` gives a list of outputs."""

Backward = Callable[..., Sequence[Array | None]]
"""`backward(*inputs, *dys)` gives one gradient per input."""


FINEST = 2e-7
"""A relative error below this is never a fault: one float32 constant would explain it."""


def flatten(arrays: Sequence[Array]) -> Array:
    """A float64 copy of all the elements, end to end."""
    xp = module_of(arrays[0])
    return xp.concatenate([array.reshape(-1) for array in arrays], dtype=np.float64)


def unflatten(flat: Array, like: Sequence[Array], *, copy: bool = True) -> list[Array]:
    ends = itertools.accumulate(array.size for array in like)
    return [
        flat[end - array.size : end].reshape(array.shape).astype(array.dtype, copy=copy)
        for array, end in zip(like, ends)
    ]


class Subject:
    """The user's two functions. They get copies, because they may overwrite what they get."""

    def __init__(
        self, forward: Forward, backward: Backward, seed: int, precision: Precision
    ) -> None:
        self._forward, self._backward = forward, backward
        self.seed = seed
        self.precision = precision
        """The type that the user ships, which bounds how exact a right gradient is."""
        self.calls = 0
        self.last_point: Point | None = None

    def forward(self, copies: Sequence[Array]) -> list[Array]:
        self.calls += 1
        self.last_point = None
        with user_code("forward"):
            outputs = list(self._forward(*copies))
        for position, output in enumerate(outputs):
            require(output.dtype.kind != "c", f"output {position} is complex; only real ones work")
        return outputs

    def backward(self, point: "Point", dys: Sequence[Array]) -> list[Array | None]:
        if self.last_point is not point:  # backward may read what the latest forward saved
            self.forward(point.copies())
            self.last_point = point
        with user_code("backward"):
            gradients = list(self._backward(*point.copies(), *dys))
        require(
            len(gradients) == len(point.inputs),
            f"backward must return one gradient per input, {len(point.inputs)} in all "
            f"(None for an integer input), but returned {len(gradients)}",
        )
        return [None if gradient is None else gradient.copy() for gradient in gradients]


class Point:
    """The function at one set of inputs: its outputs `y`, a random `dy` and the gradients."""

    def __init__(self, subject: Subject, inputs: Sequence[Array], precision: Precision) -> None:
        self.subject, self.inputs = subject, inputs
        self.outputs = subject.forward(self.copies())  # kept for their shapes and types only
        subject.last_point = self
        self.floats = [output for output in self.outputs if is_float(output)]
        require(self.floats, "forward returns no floating-point output")
        self.precision = max(precision, Precision.coarsest(self.floats), key=lambda p: p.eps)
        """The type that runs here."""
        xp = module_of(self.floats[0])
        ordinary = xp.concatenate([is_ordinary(output).reshape(-1) for output in self.floats])
        self.left_out = xp.flatnonzero(~ordinary)
        self.y = flatten(self.floats)
        self.y[self.left_out] = 0
        self.dy = random_weights(np.random.default_rng([subject.seed, 0xD1]), self.y.size, self.y)
        self.dy[self.left_out] = 0

    def copies(self) -> list[Array]:
        return [array.copy() for array in self.inputs]

    def flat(self, outputs: Sequence[Array]) -> Array | None:
        """Outputs as one vector like `y`, or None if their shapes have changed."""
        floats = [output for output in outputs if is_float(output)]
        if [output.shape for output in floats] != [output.shape for output in self.floats]:
            return None
        y = flatten(floats)
        y[self.left_out] = 0
        return y

    def backward(self, dy: Array) -> list[Array | None]:
        pieces = iter(unflatten(dy, self.floats))
        dys = [
            next(pieces) if is_float(output) else module_of(output).zeros_like(output)
            for output in self.outputs
        ]
        return self.subject.backward(self, dys)

    @cached_property
    def gradients(self) -> list[Array | None]:
        return self.backward(self.dy)


class Site:
    """A point, with the inputs at `positions` free to move as one flat vector `x`."""

    def __init__(self, point: Point, positions: Sequence[int]) -> None:
        self.point, self.positions = point, positions
        self.arrays = [point.inputs[position] for position in positions]
        self.x = flatten(self.arrays)
        self.xp = module_of(self.x)
        ordinary = [is_ordinary(array).reshape(-1) for array in self.arrays]
        self.ordinary = self.xp.concatenate(ordinary)
        self.size = abs(self.x)
        """Each element's magnitude, or 0 for one that must not move."""
        self.size[~self.ordinary] = 0
        self.exactness = max(FINEST, 2 * point.subject.precision.eps)
        """The relative error that a right gradient may have. Rises if backward proves noisy."""

    @cached_property
    def scales(self) -> list[float]:
        """Each input's typical magnitude, which huge masks do not sway even as a majority."""
        ends = itertools.accumulate(array.size for array in self.arrays)
        pieces = [self.size[end - array.size : end] for array, end in zip(self.arrays, ends)]
        return [min(quantile(piece, 0.5), 1e3 * quantile(piece, 0.1)) or 1.0 for piece in pieces]

    @cached_property
    def non_finite(self) -> Array:
        """The ordinary elements whose gradient is NaN or infinite."""
        return self.xp.flatnonzero(self.ordinary & ~self.xp.isfinite(self.claimed))

    @property
    def claimed(self) -> Array:
        """The gradient as backward gave it."""
        return flatten([self.point.gradients[position] for position in self.positions])

    @cached_property
    def frozen(self) -> Array:
        """The elements that no direction moves."""
        return self.xp.concatenate([self.xp.flatnonzero(~self.ordinary), self.non_finite])

    @cached_property
    def gradient(self) -> Array:
        return self._picked(self.point.gradients)

    def gradient_for(self, dy: Array) -> Array:
        return self.gradient if dy is self.point.dy else self._picked(self.point.backward(dy))

    def _picked(self, gradients: Sequence[Array | None]) -> Array:
        gradient = flatten([gradients[position] for position in self.positions])
        gradient[self.frozen] = 0
        return gradient

    def _inputs_at(self, direction: Array, step: float) -> dict[int, Array]:
        x = direction * step
        x += self.x
        return dict(zip(self.positions, unflatten(x, self.arrays, copy=False)))

    def evaluate(self, direction: Array, step: float) -> Array | None:
        """The outputs at `x + step * direction`, or None where that is outside the domain."""
        moved = self._inputs_at(direction, step)
        copies = [moved[k] if k in moved else x.copy() for k, x in enumerate(self.point.inputs)]
        try:
            return self.point.flat(self.point.subject.forward(copies))
        except (UserCodeError, InputError):
            return None

    def shifted(self, direction: Array, step: float) -> "Site | None":
        """The site at `x + step * direction`, or None where that is outside the domain."""
        moved = self._inputs_at(direction, step)
        inputs = [moved.get(k, x) for k, x in enumerate(self.point.inputs)]
        try:
            point = Point(self.point.subject, inputs, self.point.precision)
        except (UserCodeError, InputError):
            return None
        inside = point.y.size == self.point.y.size and count(point.dy) >= count(self.point.dy)
        return Site(point, self.positions) if inside else None

    def locate(self, element: int) -> tuple[int, Index]:
        """An element of `x` as its input's position and its index there."""
        for position, array in zip(self.positions, self.arrays):
            if element < array.size:
                return position, tuple(map(int, np.unravel_index(element, array.shape)))
            element -= array.size
        raise IndexError(element)
