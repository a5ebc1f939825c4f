"""The cases that an operator is checked on."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .spec import Shape
from .variable import Variable

Tensor = Shape | list[Any] | Variable


class Sample:
    """One input for each slot, then the attributes.

    An input is a shape (a tuple; standard normal values), a literal (a list) or a `Variable`.
    A variadic slot takes a list of those, and an optional slot may be None or left off the end.
    Give independent axes different sizes: `--shape` and `--sweep` resize equal ones together.
    """

    def __init__(self, *inputs: Tensor | list[Tensor] | None, **attrs: Any) -> None:
        self.inputs = inputs
        self.attrs = attrs


def as_variable(tensor: Tensor) -> Variable:
    if isinstance(tensor, tuple):
        return Variable(shape=tensor)
    return (Variable(value=tensor) if isinstance(tensor, list) else tensor).validated()


def uniform(shape: Shape, low: float, high: float) -> Variable:
    """Values within an operator's domain."""
    return Variable(shape=shape, range=(low, high))


def ids(shape: Shape, count: int) -> Variable:
    """Integers from 0 up to, but without, `count`."""
    return Variable(shape=shape, dtype="int64", range=(0, count))


def tied(shape: Shape) -> Variable:
    """Only -1, 0 and 1, in runs, so that maxima tie and values sit on kinks."""
    pattern = np.array([1.0, 1, 0, -1, 0, 0, 1, -1, -1, 1, 0])
    return Variable(value=np.resize(pattern, math.prod(shape)).reshape(shape))


def sequences(lengths: Sequence[int], *row_shape: int, ties: bool = False) -> Variable:
    """A batch of sequences with these numbers of rows."""
    shape, offsets = (sum(lengths), *row_shape), (0, *itertools.accumulate(lengths))
    return Variable(shape=shape, value=tied(shape).value if ties else None, offsets=offsets)
