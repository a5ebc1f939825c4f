"""The sweep: other shapes and values to try, and the way from a failure to a small one."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from ...kernels.arrays import Array
from ...kernels.spec import Shape

SweptCase = TypeVar("SweptCase")
Result = TypeVar("Result")

_SIZES = (1, *range(1, 10), 12, 15, 16, 17, 31, 32, 33, 63, 65, 127, 129, 255, 257, 1025)
_MAX_ELEMENTS = 1 << 17
_MAX_TRIES = 200

STRESSES: dict[str, Callable[[Array, np.random.Generator], Array]] = {
    "ordinary values": lambda x, rng: x,
    "large values": lambda x, rng: x * rng.choice([10, 100, 1000]),
    "small values": lambda x, rng: x * 1e-3,
    "tied values": lambda x, rng: np.round(x),
    "zero rows": lambda x, rng: x * (rng.random(x.shape[:1] + (1,) * (x.ndim - 1)) < 0.6),
}
"""Ways to make standard normal values awkward."""


def swept(
    cases: Iterable[SweptCase],
    check: Callable[[SweptCase], Result],
    fails: Callable[[Result], bool],
    smaller: Callable[[SweptCase, Result], Iterable[SweptCase]],
) -> Iterator[tuple[SweptCase, Result]]:
    """Each case and its result, up to the first failure, which is shrunk while it still fails."""
    for case in cases:
        result = check(case)
        if not fails(result):
            yield case, result
            continue
        candidates = iter(smaller(case, result))
        for _ in range(_MAX_TRIES):
            if (candidate := next(candidates, None)) is None:
                break
            if fails(outcome := check(candidate)):
                case, result, candidates = candidate, outcome, iter(smaller(candidate, outcome))
        yield case, result
        return


def resized(shapes: Sequence[Shape], sizes: dict[int, int]) -> list[Shape]:
    return [tuple(sizes.get(size, size) for size in shape) for shape in shapes]


def drawn_shapes(shapes: Sequence[Shape], rng: np.random.Generator) -> list[Shape]:
    """New sizes, often one off a power of two. Axes of equal size stay equal."""
    old = _distinct_sizes(shapes)
    sizes: dict[int, int] = {}
    for size in map(int, rng.permutation(old)):
        tried = sizes | {size: int(rng.choice(_SIZES))}
        if max(map(math.prod, resized(shapes, tried))) <= _MAX_ELEMENTS:
            sizes = tried
    return resized(shapes, sizes)


def smaller_shapes(shapes: Sequence[Shape]) -> Iterator[list[Shape]]:
    """The shapes with one size cut down in all of them, boldest first."""
    for size in _distinct_sizes(shapes):
        for smaller in dict.fromkeys([2, size // 2, size // 2 + 1, size - 1]):
            if smaller < size:
                yield resized(shapes, {size: smaller})


def refitted(values: Array, shape: Shape) -> Array:
    """Host `values` in another shape: cropped if they cover it, and else repeated."""
    if values.ndim == len(shape) and all(n <= m for n, m in zip(shape, values.shape)):
        return values[(*map(slice, shape), ...)].copy()
    return np.resize(values, shape)


def _distinct_sizes(shapes: Sequence[Shape]) -> list[int]:
    """Largest first. An axis of 0 or 1 means something else than a size: empty, or broadcast."""
    return sorted({size for shape in shapes for size in shape if size > 1}, reverse=True)
