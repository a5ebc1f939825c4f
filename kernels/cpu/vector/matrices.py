"""Products, transposes and copies of matrices that are in cache."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from .control import Register, blocks, lanes, loop, spans, when
from .lookahead import TURN, Lookahead
from .target import REGISTERS, lane_count, stage
from .tensors import Tensor
from .values import Index, Size, Vector, first_lanes, index, least


class Tile(NamedTuple):
    """The part of a product that is summed at once, with a register for each of its vectors."""

    rows: int
    vectors: int

    def columns(self, dtype: np.dtype[Any]) -> int:
        return self.vectors * lane_count(dtype)


NARROW = Tile(8 if REGISTERS == 32 else 6, 2)
WIDE = Tile(6, 4) if REGISTERS == 32 else NARROW
"""It loads less for each multiplication, but a thin product leaves more of it empty."""
_PACKED_ROWS = 8
"""The rows that go into every panel before the next ones are read."""


class Matrix(Protocol):
    @property
    def shape(self) -> tuple[Size, ...]: ...

    def __getitem__(self, row: Size, /) -> Any: ...


def width() -> int:
    """The number of lanes."""
    return stage.lanes


def panel(shape: Tile = NARROW) -> int:
    """The number of columns that a product takes at once."""
    return shape.columns(stage.dtype)


def product(
    a: Matrix,
    b: Tensor,
    out: Matrix,
    shape: Tile = NARROW,
    *,
    add: bool = False,
    bias: Tensor | None = None,
    ahead: Sequence[Lookahead] = (),
) -> None:
    """out = a @ b + bias, or out += a @ b. Only `a` may be a transpose."""
    rows, depth = a.shape
    offsets = range(0, panel(shape), stage.lanes)
    for left, rest in spans(out.shape[1], panel(shape)):
        columns = [(left + k, None if rest is None else first_lanes(rest - k)) for k in offsets]
        for top in loop(0, rows, shape.rows):
            lines = [a[least(top + row, rows - 1)] for row in range(shape.rows)]
            tile = [[Register(bias.load(*each) if bias else 0) for each in columns] for _ in lines]
            for row, (start, _) in itertools.product(range(shape.rows), columns):
                out[least(top + row, rows - 1)].prefetch(start)
            for k in _along(depth, ahead):
                factors = [b[k].load(*column) for column in columns]
                for line, registers in zip(lines, tile):
                    weight = line[k]
                    for register, factor in zip(registers, factors):
                        register.value += weight * factor
            for row, registers in enumerate(tile):
                with when(top + row < rows):
                    target = out[top + row]
                    for register, (start, mask) in zip(registers, columns):
                        (target.add if add else target.store)(start, register.value, mask)


def _along(depth: Size, ahead: Sequence[Lookahead]) -> Iterator[Index]:
    for turn in blocks(depth, TURN) if ahead else [slice(0, depth)]:
        for each in ahead:
            each.advance()
        yield from loop(turn.start, turn.stop)


def turns(rows: Size, columns: Size, depth: Size, shape: Tile) -> Index:
    """How often a product of this size lets its lookaheads advance."""
    steps = zip((rows, columns, depth), (shape.rows, panel(shape), TURN))
    return math.prod(((index(size) + step - 1) // step for size, step in steps), start=index(1))


def transposed(block: list[Vector]) -> list[Vector]:
    """Interleaving the two halves of the rows, once for each bit of their number."""
    count, half = len(block), len(block) // 2
    orders = [[first + i // 2 + count * (i % 2) for i in range(count)] for first in (0, half)]
    for _ in range(half.bit_length()):
        block = [a.shuffled(b, order) for a, b in zip(block, block[half:]) for order in orders]
    return block


def transpose(source: Tensor, target: Tensor) -> None:
    """target = sourceᵀ. Where `target` is wider, its last vectors repeat the last row."""
    rows, columns = source.shape
    for top, kept in lanes(target.shape[1]):  # AMD's masked stores are slow, even if all is kept
        lines = [source[least(top + row, rows - 1)] for row in range(stage.lanes)]
        for left, rest in spans(columns, stage.lanes):
            mask = None if rest is None else first_lanes(rest)
            for row, value in enumerate(transposed([line.load(left, mask) for line in lines])):
                with when(index(row) < (stage.lanes if rest is None else rest)):
                    target[left + row].store(top, value, kept)


def copy(source: Tensor, target: Tensor) -> None:
    for row in loop(0, source.shape[0]):
        for start, mask in lanes(source.shape[1]):
            target[row].store(start, source[row].load(start, mask), mask)


def pack(matrix: Tensor, packed: Tensor, shape: Tile, *, is_transpose: bool) -> None:
    """Into panels, for `product`. It reads along the rows in memory, which are fetched ahead."""
    columns = panel(shape)
    if is_transpose:
        for strip in blocks(matrix.shape[1], columns):
            transpose(matrix[:, strip].T, packed[strip.start // columns, :, :columns])
        return
    for rows in blocks(matrix.shape[0], _PACKED_ROWS):
        for strip in blocks(matrix.shape[1], columns):
            copy(matrix[rows, strip], packed[strip.start // columns, rows])


def fill(target: Tensor, value: Vector | float) -> None:
    for row in loop(0, target.shape[0]):
        for start, mask in lanes(target.shape[1]):
            target[row].store(start, value, mask)
