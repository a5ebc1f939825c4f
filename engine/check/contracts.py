"""What a backward owes its caller besides the right formula.

Each contract takes plain functions from arrays to lists of arrays, and runs them on copies.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ...kernels.arrays import Array, module_of
from ...kernels.errors import user_code
from .numeric.subject import is_float, random_weights

Results = Sequence[Array | None]
Function = Callable[..., Results]


@dataclass(frozen=True)
class Contract:
    name: str
    problem: str = ""
    """How it was broken; empty if it holds."""


def random_dys(outputs: Sequence[Array], seed: int) -> list[Array]:
    rng = np.random.default_rng([seed, 0xC0])
    return [random_weights(rng, y.size, y).reshape(y.shape).astype(y.dtype) for y in outputs]


def results_of(function: Function, arguments: Sequence[Array], what: str) -> Results:
    """One call, on copies. The results are copied too, as the next call may reuse their memory."""
    return _kept(function, _copies(arguments), what)


def inputs_unchanged(
    function: Function, arguments: Sequence[Array], names: Sequence[str], what: str
) -> Contract:
    """`what` is "forward" or "backward", and `names` are those of the arguments."""
    handed = _copies(arguments)
    with user_code(what):
        function(*handed)
    changed = [name for name, a, b in zip(names, arguments, handed) if not _identical(a, b)]
    problem = f"{what} overwrites {', '.join(changed)}, which others may still read"
    return Contract("inputs unchanged", problem if changed else "")


def repeatable(
    backward: Function,
    arguments: Sequence[Array],
    expected: Results,
    names: Sequence[str],
    eps: float = 0.0,
) -> Contract:
    """`expected` is what the first call gave, and `names` are those of the results."""
    found = difference(
        results_of(backward, arguments, "a second backward"), expected, names, eps=eps
    )
    return Contract("repeated backward", found and f"a second call changes {found}")


def any_dy_layout(
    backward: Function,
    inputs: Sequence[Array],
    dys: Sequence[Array],
    expected: Results,
    names: Sequence[str],
    eps: float = 0.0,
) -> Contract:
    """Other operators' gradients arrive as views: slices, transposes and broadcasts."""
    for layout, view in _LAYOUTS.items():
        what, views = f"backward with a {layout} dy", [view(dy) for dy in dys]
        same_values = all(map(_identical, views, dys))
        plain = expected if same_values else results_of(backward, [*inputs, *views], "backward")
        given = _kept(backward, [*_copies(inputs), *views], what)
        if found := difference(given, plain, names, like=expected, eps=eps):
            return Contract("dy layout", f"a {layout} dy changes {found}")
    return Contract("dy layout")


def any_subset_wanted(
    backward_for: Callable[[Sequence[int]], Function],
    arguments: Sequence[Array],
    wrt: Sequence[int],
    expected: Results,
    names: Sequence[str],
    eps: float = 0.0,
) -> Contract:
    """`backward_for(positions)` is the backward that is asked for just those of `wrt`."""
    for subset in _proper_subsets(wrt):
        asked = f"asking only for {', '.join(names[k] for k in subset)}"
        given = results_of(backward_for(subset), arguments, f"backward, when {asked},")
        wanted = [expected[k] if k in subset else None for k in range(len(expected))]
        if found := difference(given, wanted, names, eps=eps):
            return Contract("wanted subsets", f"{asked} changes {found}")
    return Contract("wanted subsets")


def difference(
    given: Results, expected: Results, names: Sequence[str], like: Results = (), eps: float = 0.0
) -> str:
    """The first result that is off by more than rounding, and where; empty if none is.

    A result that cancels to nothing is all rounding, so `like` may lend its magnitudes.
    `eps` is for a function that rounds more coarsely than its results' type.
    """
    for name, a, b, other in zip(names, given, expected, like or expected):
        if b is None:
            continue
        if a is None or a.shape != b.shape:
            return f"{name} to {'nothing' if a is None else f'shape {list(a.shape)}'}"
        wrong = (a != b) & ((a == a) | (b == b))
        if is_float(b) and wrong.any():
            unit = max(eps, float(np.finfo(b.dtype).eps))
            allowed = max(unit**0.5 * max(_largest(b), _largest(other)), unit**0.75)
            with np.errstate(all="ignore"):
                wrong &= ~(abs(a - b) <= allowed)
        if wrong.any():
            index = tuple(map(int, np.unravel_index(int(wrong.argmax()), b.shape)))
            return f"{name} at {list(index)} from {float(b[index]):.9g} to {float(a[index]):.9g}"
    return ""


def _copies(arrays: Sequence[Array]) -> list[Array]:
    return [array.copy() for array in arrays]


def _kept(function: Function, arguments: Sequence[Array], what: str) -> Results:
    with user_code(what):
        return [None if result is None else result.copy() for result in function(*arguments)]


def _identical(a: Array, b: Array) -> bool:
    same = a == b
    return bool(same.all() or (same | ((a != a) & (b != b))).all())


def _largest(array: Array) -> float:
    xp = module_of(array)
    return float(xp.where(xp.isfinite(array), abs(array), 0).max())


def _strided(dy: Array) -> Array:
    view = module_of(dy).zeros((*dy.shape, 2), dy.dtype)[..., 1]
    view[...] = dy
    return view


def _broadcast(dy: Array, axes: int) -> Array:
    return module_of(dy).broadcast_to(dy[(*[slice(1)] * min(axes, dy.ndim), ...)].copy(), dy.shape)


_LAYOUTS: dict[str, Callable[[Array], Array]] = {
    "strided": _strided,
    "transposed": lambda dy: dy.T.copy().T,
    "broadcast": lambda dy: _broadcast(dy, dy.ndim),
    "row-broadcast": lambda dy: _broadcast(dy, 1),
}


def _proper_subsets(positions: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """All of them for up to five inputs; beyond that, each alone and all but each."""
    count = len(positions)
    for size in range(1, count) if count <= 5 else (1, count - 1):
        yield from itertools.combinations(positions, size)
