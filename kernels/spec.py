"""What is known of a tensor before it has a value."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .arrays import Array, ArrayModule
from .errors import require

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Spec:
    """A tensor's shape, its type and, for a batch of sequences, where each one starts."""

    shape: Shape
    dtype: np.dtype[Any]
    offsets: tuple[int, ...] | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def with_shape(self, *shape: int) -> "Spec":
        """The same type in another shape, without offsets."""
        return Spec(shape, self.dtype)

    def with_row_shape(self, *row_shape: int) -> "Spec":
        """The same rows and offsets, with another shape for each row."""
        return Spec((self.shape[0], *row_shape), self.dtype, self.offsets)

    def axis(self, axis: int) -> int:
        """`axis` counted from the front; it must exist."""
        require(-self.ndim <= axis < self.ndim, f"shape {self} has no axis {axis}")
        return axis % self.ndim

    def axes(self, axes: Iterable[int]) -> tuple[int, ...]:
        """`axes` counted from the front; they must exist, and differ."""
        counted = tuple(map(self.axis, axes))
        require(len(set(counted)) == len(counted), f"axes {list(counted)} name one axis twice")
        return counted

    def __str__(self) -> str:
        return str(list(self.shape))


def shared_offsets(*specs: Spec) -> tuple[int, ...] | None:
    """The offsets of those `specs` that have any, which must agree."""
    found = {spec.offsets for spec in specs} - {None}
    require(len(found) <= 1, "the inputs are split into sequences at different offsets")
    return found.pop() if found else None


def same_shape(*specs: Spec) -> Spec:
    """The shape rule of an elementwise operator, and the default one."""
    first = specs[0]
    for other in specs[1:]:
        require(other.shape == first.shape, f"shapes {first} and {other} must be equal")
    return Spec(first.shape, first.dtype, shared_offsets(*specs))


@dataclass(frozen=True)
class Sequences:
    """A batch's offsets and what follows from them, as int64 arrays on the kernel's device."""

    offsets: Array
    lengths: Array
    owner: Array
    """For each row, the sequence that holds it."""
    filled: Array
    """The sequences that are not empty."""
    longest: int = 0

    @classmethod
    def of(cls, offsets: tuple[int, ...], xp: ArrayModule) -> "Sequences":
        lengths = np.diff(offsets)
        owner = np.repeat(np.arange(len(lengths)), lengths)
        parts = offsets, lengths, owner, np.flatnonzero(lengths)
        arrays = [xp.asarray(np.asarray(part, np.int64)) for part in parts]
        return cls(arrays[0], arrays[1], arrays[2], arrays[3], int(lengths.max(initial=0)))
