"""A function of a few coefficients, whose gradient forward mode can give one at a time."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ....kernels.arrays import Array, module_of
from ..closeness import Results, are_identical
from ..reductions import dot
from .function import FunctionPair


class Subspace:
    """Coefficient i, less 1, moves block i of each input in `weights` by those weights.

    The coefficients come after the function's own inputs. Outputs that are not `kept` read NaN.
    """

    def __init__(
        self,
        function: FunctionPair,
        weights: Mapping[int, Array],
        blocks: Sequence[slice],
        kept: Sequence[Array],
    ) -> None:
        self.function, self.weights, self.blocks, self.kept = function, weights, blocks, kept
        self._latest: Sequence[Array] = ()
        self._columns: list[list[Array]] = []

    @property
    def start(self) -> Array:
        x = self.function.inputs[next(iter(self.weights))]
        return module_of(x).ones(len(self.blocks), x.dtype)

    def forward(self, *arguments: Array) -> list[Array]:
        outputs = self.function.forward(*self._point(arguments))
        return [module_of(y).where(kept, y, math.nan) for y, kept in zip(outputs, self.kept)]

    def backward(self, *arguments: Array) -> Results:
        count = len(self.function.inputs) + 1
        given, dys, coefficients = arguments[:count], arguments[count:], arguments[count - 1]
        if not self._is_latest(given):  # the probes try many a dy at one point
            point = self._point(given)
            self._columns = [self._column(point, block) for block in self.blocks]
            self._latest = given
        slopes = [sum(map(_weighted_sum, column, dys)) for column in self._columns]
        gradient = module_of(coefficients).asarray(slopes).reshape(coefficients.shape)
        return [*[None] * (count - 1), gradient]

    def _is_latest(self, given: Sequence[Array]) -> bool:
        pairs = zip(given, self._latest)
        return bool(self._latest) and all(
            a.dtype == b.dtype and are_identical(a, b) for a, b in pairs
        )

    def _point(self, arguments: Sequence[Array]) -> list[Array]:
        *inputs, coefficients = arguments
        for k in self.weights:
            x = inputs[k].astype(np.float64, order="C")
            self._move(x.reshape(-1), self.weights[k], coefficients.astype(np.float64))
            inputs[k] = x.astype(inputs[k].dtype)
        return inputs

    def _move(self, x: Array, weights: Array, coefficients: Array) -> None:
        for block, coefficient in zip(self.blocks, coefficients):
            x[block] += (coefficient - 1) * weights[block]

    def _column(self, point: Sequence[Array], block: slice) -> list[Array]:
        xp, function = module_of(point[0]), self.function
        tangents = {k: xp.zeros(point[k].shape, point[k].dtype) for k in function.wrt}
        for k, weights in self.weights.items():
            tangents[k].reshape(-1)[block] = weights[block]
        return function.tangents(point, tangents)


class Elements(Subspace):
    """The coefficients are the elements in `span` of input `k` themselves."""

    def __init__(self, function: FunctionPair, k: int, span: slice, kept: Sequence[Array]) -> None:
        self._x, self._span = function.inputs[k], span
        ones = module_of(self._x).ones(self._x.size)
        super().__init__(function, {k: ones}, split(span, span.stop - span.start), kept)

    @property
    def start(self) -> Array:
        is_whole = len(self.blocks) == self._x.size
        return self._x if is_whole else self._x.reshape(-1)[self._span]

    def _move(self, x: Array, weights: Array, coefficients: Array) -> None:
        x[self._span] = coefficients.reshape(-1)


def split(span: slice, parts: int) -> list[slice]:
    size = span.stop - span.start
    edges = (span.start + size * k // max(parts, 1) for k in range(parts + 1))
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def _weighted_sum(tangent: Array, dy: Array) -> float:
    tangent = module_of(dy).where(dy != 0, tangent, 0)
    return dot(tangent.astype(np.float64).reshape(-1), dy.astype(np.float64).reshape(-1))
