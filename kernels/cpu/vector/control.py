"""Loops, branches and variables, in the code that a kernel writes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .target import INDEX, stage
from .tensors import Tensor
from .values import Index, Mask, Size, Vector, first_lanes, index, least, vector, where

Term = Callable[[Index, Mask], Vector]
_BLOCK = 1024
"""A sum is taken in blocks of this many terms, so that a long one stays accurate."""


class Register:
    """A vector that changes as a loop goes round."""

    def __init__(self, value: Vector | float = 0) -> None:
        self._address = stage.variable(stage.floats)
        self.value = value

    @property
    def value(self) -> Any:
        return Vector(stage.builder.load(self._address))

    @value.setter
    def value(self, value: Any) -> None:
        stage.builder.store(vector(value).code, self._address)


def loop(start: Size, stop: Size, step: Size = 1) -> Iterator[Index]:
    """A `range`. Its body runs once in Python, and must not be left early."""
    builder = stage.builder
    before = builder.block
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    position = Index(builder.phi(INDEX))
    position.code.add_incoming(index(start).code, before)
    builder.cbranch((position < stop).code, body, after)
    builder.position_at_end(body)
    yield position
    position.code.add_incoming((position + step).code, builder.block)
    builder.branch(test)
    builder.position_at_end(after)


def blocks(size: Size, length: Size) -> Iterator[slice]:
    for first in loop(0, size, length):
        yield slice(first, least(first + length, size))


def until(condition: Callable[[], Index]) -> Iterator[None]:
    builder = stage.builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().code, after, body)
    builder.position_at_end(body)
    yield
    builder.branch(test)
    builder.position_at_end(after)


@contextmanager
def when(condition: Index) -> Iterator[None]:
    with stage.builder.if_then(condition.code):
        yield


def spans(count: Size, width: int) -> Iterator[tuple[Index, Index | None]]:
    """Where each span of `width` starts. A last one that is short comes with its length."""
    if isinstance(count, int) and count % width == 0:
        yield from ((start, None) for start in loop(0, count, width))
        return
    rest = index(count) % width
    yield from ((start, None) for start in loop(0, count - rest, width))
    with when(rest > 0):
        yield count - rest, rest


def lanes(count: Size) -> Iterator[tuple[Index, Mask]]:
    """Where each vector of a row starts, and which of its lanes are in the row."""
    for start, rest in spans(count, stage.lanes):
        yield start, None if rest is None else first_lanes(rest)


def total(count: Size, term: Term) -> Any:
    """The sum of the vectors' lanes along a row."""
    whole, excess = Register(), Register()
    for first in loop(0, count, _BLOCK):
        part = Register()
        for start, mask in lanes(least(_BLOCK, count - first)):
            part.value += _masked(term(first + start, mask), mask, 0)
        whole.value, excess.value = compensated(whole.value, excess.value, part.value)
    return whole.value.across(np.add)


def compensated(total: Any, excess: Any, term: Any) -> tuple[Any, Any]:
    """Kahan's step: the next total, and what rounding has made it too large by."""
    term = term - excess
    grown = total + term
    return grown, where(abs(grown) < math.inf, grown - total - term, 0)


def accumulate(totals: Tensor, excess: Tensor, at: Index, term: Any, mask: Mask) -> None:
    """`totals.add`, for a row that may be added to millions of times."""
    grown, error = compensated(totals.load(at, mask), excess.load(at, mask), term)
    totals.store(at, grown, mask)
    excess.store(at, error, mask)


def larger(a: Vector, b: Vector) -> Any:
    """One instruction, which gives `a` if either is NaN."""
    return where(b > a, b, a)


def largest(count: Size, term: Term) -> Any:
    """It passes over NaNs."""
    top = Register(-math.inf)
    for start, mask in lanes(count):
        top.value = larger(top.value, _masked(term(start, mask), mask, -math.inf))
    return top.value.across(larger)


def _masked(value: Vector, mask: Mask, neutral: float) -> Any:
    return value if mask is None else where(mask, value, neutral)
