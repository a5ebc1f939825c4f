"""Vector code that LLVM does not find by itself: short runs, transposes and small transforms.

Each takes flat arrays and offsets into them, and checks no bounds.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

SHORT, WIDE = 8, 16
"""Lanes. LLVM splits a vector that is wider than the processor's."""

_FAST = ("contract",)


class _Memory:
    """Vector loads and stores at `start + row · stride` in an array."""

    def __init__(self, builder: Any, data: Any, start: Any, lanes: int, element: Any) -> None:
        self.builder, self.data, self.start = builder, data, start
        self.vector = ir.VectorType(element, lanes)

    def _address(self, steps: Sequence[tuple[int, Any]]) -> Any:
        offset = self.start
        for count, stride in steps:
            offset = self.builder.add(offset, self.builder.mul(stride, stride.type(count)))
        return self.builder.bitcast(self.builder.gep(self.data, [offset]), self.vector.as_pointer())

    def load(self, *steps: tuple[int, Any]) -> Any:
        return self.builder.load(self._address(steps), align=1)

    def store(self, value: Any, *steps: tuple[int, Any], add: bool = False) -> None:
        total = self.builder.fadd(self.load(*steps), value) if add else value
        self.builder.store(total, self._address(steps), align=1)


def _mover(lanes: int, emit: Callable[[Any, _Memory, _Memory, list[Any]], None]) -> Any:
    """An intrinsic `f(source, start, target, start, strides)` whose body `emit` writes."""

    def typer(_typing: Any, source: Any, at: Any, target: Any, to: Any, strides: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            element = context.get_value_type(source.dtype)
            reads, writes = (
                _Memory(
                    builder,
                    context.make_array(kind)(context, builder, array).data,
                    start,
                    lanes,
                    element,
                )
                for kind, array, start in [(source, *values[:2]), (target, *values[2:4])]
            )
            emit(
                builder,
                reads,
                writes,
                [builder.extract_value(values[4], i) for i in range(len(strides))],
            )

        steps = types.UniTuple(types.intp, len(strides)) if len(strides) else strides
        return types.void(source, types.intp, target, types.intp, steps), generate

    return intrinsic(typer)


def _transpose(builder: Any, source: _Memory, target: _Memory, strides: list[Any]) -> None:
    """Interleaving the two halves of the rows, three times over, transposes 8×8 values."""
    rows, half = [source.load((row, strides[0])) for row in range(SHORT)], SHORT // 2
    masks = [
        ir.Constant(
            ir.VectorType(ir.IntType(32), SHORT),
            [first + i // 2 + SHORT * (i % 2) for i in range(SHORT)],
        )
        for first in (0, half)
    ]
    for _ in range(3):
        rows = [
            builder.shuffle_vector(a, b, mask) for a, b in zip(rows, rows[half:]) for mask in masks
        ]
    for row, value in enumerate(rows):
        target.store(value, (row, strides[1]))


def _every_other(builder: Any, source: _Memory, target: _Memory, _strides: list[Any]) -> None:
    """The second load starts one early, so that it ends on the last value that is needed."""
    halves = source.load(), source.load((SHORT - 1, source.start.type(1)))
    order = [2 * i + (i >= SHORT // 2) for i in range(SHORT)]
    target.store(builder.shuffle_vector(*halves, ir.VectorType(ir.IntType(32), SHORT)(order)))


copy_every_other = _mover(SHORT, _every_other)
copy_short = _mover(SHORT, lambda _builder, source, target, _strides: target.store(source.load()))
add_short = _mover(
    SHORT, lambda _builder, source, target, _strides: target.store(source.load(), add=True)
)
transpose_block = _mover(SHORT, _transpose)


def sandwich(matrix: Sequence[Sequence[float]], *, add: bool = False) -> Any:
    """An intrinsic for `matrix` · tile · `matrix`ᵀ, on WIDE tiles that lie side by side.

    Its strides are those of the source's rows and columns, then the target's.
    """

    def emit(builder: Any, source: _Memory, target: _Memory, strides: list[Any]) -> None:
        def combine(weights: Sequence[float], vectors: Sequence[Any]) -> Any:
            total = None
            for weight, term in zip(weights, vectors):
                if weight:
                    term = builder.fmul(term, source.vector([float(weight)] * WIDE), flags=_FAST)
                    total = term if total is None else builder.fadd(total, term, flags=_FAST)
            return total

        size = range(len(matrix[0]))
        halfway = []
        for row in size:
            vectors = [source.load((row, strides[0]), (column, strides[1])) for column in size]
            halfway.append([combine(weights, vectors) for weights in matrix])
        for column, vectors_down in enumerate(zip(*halfway)):
            for row, weights in enumerate(matrix):
                value = combine(weights, vectors_down)
                target.store(value, (row, strides[2]), (column, strides[3]), add=add)

    return _mover(WIDE, emit)
