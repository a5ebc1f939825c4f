"""Fetches the operands of later products into cache, while this one keeps the multipliers busy.

The processor's own prefetcher follows long rows only, and a block of a matrix has short ones.
"""

from collections.abc import Callable, Iterator

from .control import loop
from .target import INDEX, stage
from .tensors import Tensor
from .values import Index, Size, index, least

TURN = 32
"""A product calls each lookahead once for this much of its depth."""
_LINE = 64


class Lookahead:
    """Spreads `fetch(row, column)` for a table of cache lines evenly over so many `turns`."""

    def __init__(
        self, rows: Size, columns: Size, fetch: Callable[[Index, Index], None], turns: Size
    ) -> None:
        self._columns, self._fetch, self._count = columns, fetch, index(rows) * columns
        self._each = (self._count + turns - 1) // turns
        self._done = stage.variable(INDEX)
        stage.builder.store(INDEX(0), self._done)

    @classmethod
    def of(cls, matrix: Tensor, turns: Size) -> "Lookahead":
        """It may be a transpose."""
        matrix = matrix if isinstance(matrix.strides[-1], int) else matrix.T
        step = _LINE // stage.dtype.itemsize
        lines = (index(matrix.shape[1]) + step - 1) // step
        return cls(matrix.shape[0], lines, lambda row, k: matrix[row].prefetch(k * step), turns)

    def advance(self) -> None:
        done = Index(stage.builder.load(self._done))
        for number in loop(done, stop := least(done + self._each, self._count)):
            self._fetch(number // self._columns, number % self._columns)
        stage.builder.store(stop.code, self._done)


Block = tuple[slice, slice]


def with_following(
    shape: tuple[Size, ...], most: tuple[Size, Size]
) -> Iterator[tuple[Block, Block]]:
    """The blocks of a matrix in reading order, each with the next. That of the last is empty."""
    down, across = ((index(size) + length - 1) // length for size, length in zip(shape, most))

    def block(number: Index) -> Block:
        rows, columns = (
            slice(least(k * length, size), least((k + 1) * length, size))
            for k, length, size in zip((number // across, number % across), most, shape)
        )
        return rows, columns

    for number in loop(0, down * across):
        yield block(number), block(number + 1)


def following(block: slice, size: Size) -> slice:
    return slice(block.stop, least(2 * block.stop - block.start, size))
