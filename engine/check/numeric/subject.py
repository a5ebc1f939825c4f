"""The function under test, seen as a map from one flat float64 vector to another.

Such a vector may hold all the weights of a model, so few are kept, and views serve where they can.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ....kernels.arrays import Array, module_of
from ....kernels.errors import require, user_code
from ..budget import Budget
from ..closeness import Results
from ..precision import Precision, is_float, is_ordinary
from ..weights import random_weights
from .blocks import copied, joined, return_freed_memory

Forward = Callable[..., Sequence[Array]]
Backward = Callable[..., Results]


class Subject:
    """The user's two functions. They get copies, because they may overwrite what they get."""

    def __init__(self, forward: Forward, backward: Backward, budget: Budget) -> None:
        self._forward, self._backward, self.budget = forward, backward, budget
        self.calls = 0
        self._latest: Sequence[Array] = ()

    def forward(self, inputs: Sequence[Array], spare: Sequence[int] = ()) -> list[Array]:
        """The inputs at the positions in `spare` need no copy."""
        self.calls, self._latest = self.calls + 1, () if spare else inputs
        self.budget.calls += 1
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
    emulated: Precision | None
    """The type that runs, if the arrays only hold its values, as float32 does bfloat16's."""

    @classmethod
    def at(
        cls, subject: Subject, inputs: Sequence[Array], dy: Array | int, emulated: Precision | None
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
        return cls(subject, inputs, outputs, y, dy, left_out, emulated)

    @cached_property
    def floats(self) -> list[Array]:
        return list(filter(is_float, self.outputs))

    @cached_property
    def precision(self) -> Precision:
        return self.emulated or Precision.coarsest([*self.inputs, *self.floats])

    @cached_property
    def output_eps(self) -> float:
        return (self.emulated or Precision.coarsest(self.floats)).eps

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
