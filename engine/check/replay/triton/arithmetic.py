"""Arithmetic on a kernel's blocks of floats, which can round, and can be differentiated."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from .....kernels.arrays import Array
from ...precision import DOUBLE
from ..base import place, users_line
from .floats import FORMATS, rounded
from .functions import RULES

Pull = Callable[[Array], Array]
"""From a result's adjoint to an operand's."""


class TritonBlock(TensorHandle):  # type: ignore[misc]
    moves = False
    """Whether it depends on the inputs being differentiated."""
    adjoint: Array | None = None

    def __post_init__(self) -> None:
        """The interpreter's own would refuse a narrow type that is held in float64."""

    def receive(self, adjoint: Array) -> None:
        if adjoint.shape != (shape := self.data.shape):  # it was broadcast
            padded = (1,) * (adjoint.ndim - len(shape)) + shape
            adjoint = adjoint.sum(tuple(k for k, n in enumerate(padded) if n == 1)).reshape(shape)
        self.adjoint = adjoint if self.adjoint is None else self.adjoint + adjoint


class Arithmetic:
    def __init__(self, rounds: Collection[str] | None, is_taping: bool = False) -> None:
        """`rounds` are the ops that round to their declared types. With None, all do."""
        self.rounds, self.precision = rounds, DOUBLE
        self.tape: list[Callable[[], None]] | None = [] if is_taping else None
        self.narrow_ops: dict[str, None] | None = None
        """If it is not None, the ops that round are entered."""

    def where(self) -> str:
        return place(*users_line(triton.__path__[0]))

    def narrowed(self, values: Array, name: str, op: str, toward_zero: bool = False) -> Array:
        if (precision := FORMATS[name].precision).eps > self.precision.eps:
            self.precision = precision
        if self.rounds is None:
            return rounded(values, name, toward_zero)
        if name != "tf32" and (self.rounds or self.narrow_ops is not None):
            label = f"{op} in {precision.name} at {self.where()}"
            if self.narrow_ops is not None:
                self.narrow_ops[label] = None
            if label in self.rounds:
                return rounded(values, name, toward_zero)
        return values

    def result(
        self, values: Array, dtype: Any, pulls: Sequence[tuple[Any, Pull]] = ()
    ) -> TritonBlock:
        block = TritonBlock(values, dtype)
        if self.tape is not None:
            moving = [(x, pull) for x, pull in pulls if getattr(x, "moves", False)]
            if moving:
                block.moves = True
                self.tape.append(partial(_pull_back, block, moving))
        return block

    def applied(self, name: str, *operands: Any) -> TritonBlock:
        """Element by element, on operands of one type."""
        function, *slopes = RULES[name]
        arguments, dtype = [x.data for x in operands], operands[0].dtype.scalar
        exact = function(*arguments)

        def pull(slope: Callable[..., Array], adjoint: Array) -> Array:
            # A lane that is masked out later may hold anything, such as the log of zero.
            return np.where(adjoint == 0, 0.0, adjoint * slope(*arguments, exact))

        pulls = [(x, partial(pull, slope)) for x, slope in zip(operands, slopes)]
        return self.result(self.narrowed(exact, dtype.name, name), dtype, pulls)

    def rearranged(self, block: Any, rearrange: Callable[[Array], Array]) -> TritonBlock:
        """`rearrange` may move, drop and repeat the elements."""

        def pull(adjoint: Array) -> Array:
            shape, size = block.data.shape, block.data.size
            sources = rearrange(np.arange(size).reshape(shape))
            return np.bincount(sources.reshape(-1), adjoint.reshape(-1), size).reshape(shape)

        return self.result(rearrange(block.data), block.dtype.scalar, [(block, pull)])

    def chosen(self, condition: Array, first: Any, second: Any) -> TritonBlock:
        pulls = [
            (first, lambda adjoint: np.where(condition, adjoint, 0.0)),
            (second, lambda adjoint: np.where(condition, 0.0, adjoint)),
        ]
        return self.result(np.where(condition, first.data, second.data), second.dtype.scalar, pulls)

    def summed(self, block: Any, axis: int) -> TritonBlock:
        total, dtype = block.data.sum(axis, keepdims=True), block.dtype.scalar
        pull = partial(np.broadcast_to, shape=block.data.shape)
        return self.result(self.narrowed(total, dtype.name, "sum"), dtype, [(block, pull)])

    def product(self, left: Any, right: Any, addend: Any, is_tf32: bool) -> TritonBlock:
        a, b, dtype = left.data, right.data, addend.dtype.scalar
        if is_tf32 and left.dtype.scalar == tl.float32:  # a tensor core ignores the last bits
            a, b = (self.narrowed(x, "tf32", "dot", toward_zero=True) for x in (a, b))
        pulls = [
            (left, lambda adjoint: adjoint @ _finite(b).swapaxes(-1, -2)),
            (right, lambda adjoint: _finite(a).swapaxes(-1, -2) @ adjoint),
            (addend, lambda adjoint: adjoint),
        ]
        return self.result(self.narrowed(a @ b + addend.data, dtype.name, "dot"), dtype, pulls)


def _pull_back(block: TritonBlock, pulls: Sequence[tuple[TritonBlock, Pull]]) -> None:
    if block.adjoint is not None:
        for operand, pull in pulls:
            operand.receive(pull(block.adjoint))


def _finite(values: Array) -> Array:
    """A row that is not finite makes results that no output can use, and whose adjoint is zero."""
    return np.where(np.isfinite(values), values, 0.0)
