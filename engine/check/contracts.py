"""What a backward owes its caller besides the right formula.

Each contract is a method that says how it was broken, or returns an empty string.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Generic, TypeVar

from ...kernels.arrays import Array, module_of
from ...kernels.errors import UserCodeError, user_code
from .closeness import Results, are_identical, first_change
from .options import Options
from .pair import Pair, copies, kept_results, results_of
from .report import Contract
from .weights import random_dys

P = TypeVar("P", bound=Pair)
Terms = Iterable[tuple[str, Callable[[], str]]]
"""Contracts by name, in the order that they are tried."""
ViewFunction = Callable[[Array], Array]


class Mild(str):
    """A breach that fails only a strict check."""


class Contracts(Generic[P]):
    """Those of every pair. A subclass adds what only its kind of pair can break."""

    eps = 0.0
    """For a pair that may round more coarsely than its results' type."""

    def __init__(self, pair: P, inputs: Sequence[Array], seed: int) -> None:
        self.pair, self.inputs = pair, inputs
        self.outputs: Sequence[Array] = results_of(pair.forward, inputs, "forward")
        self.dys = random_dys(self.outputs, seed)
        self.arguments = [*inputs, *self.dys]
        gradients = results_of(pair.backward, self.arguments, "backward") if pair.wrt else []
        self.gradients = only(gradients, pair.wrt)

    @cached_property
    def gradient_names(self) -> list[str]:
        return [f"the gradient of {name}" for name in self.pair.names]

    def terms(self) -> Terms:
        yield "repeated backward", self.repeated_backward
        yield "dy layout", self.dy_layout
        if len(self.pair.wrt) > 1:
            yield "wanted subsets", self.wanted_subsets

    def tried(self, options: Options, terms: Terms | None = None) -> tuple[Contract, ...]:
        """Every one. Of several terms with one name, the first that is broken speaks."""
        found: dict[str, Contract] = {}
        for name, term in terms or self.terms():
            if name in options.waived or (name in found and found[name].problem):
                continue
            problem = breach_of(term)
            is_mild = isinstance(problem, Mild) or self.only_warns(name)
            is_warning = bool(problem) and is_mild and not options.strict
            found[name] = Contract(name, str(problem), is_warning)
        return tuple(found.values())

    def only_warns(self, name: str) -> bool:
        """Whether a breach fails only a strict check."""
        return False

    def repeated_backward(self) -> str:
        return self.change_on_repeating(self.pair.backward, self.arguments)

    def dy_layout(self, layouts: Mapping[str, ViewFunction] | None = None) -> str:
        """Other operators' gradients arrive as views: slices, transposes and broadcasts."""
        for layout, view in (LAYOUTS if layouts is None else layouts).items():
            views, dense = [view(dy) for dy in self.dys], self.gradients
            if not all(map(are_identical, views, self.dys)):
                arguments = [*self.inputs, *views]
                dense = only(results_of(self.pair.backward, arguments, "backward"), self.pair.wrt)
            arguments = [*copies(self.inputs), *map(self.handed, views)]
            given = kept_results(self.pair.backward, arguments, f"backward with {layout}")
            if found := self.change(given, dense):
                return f"{layout} changes {found}"
        return ""

    def wanted_subsets(self) -> str:
        for subset in proper_subsets(self.pair.wrt):
            asked = f"asking only for {', '.join(self.gradient_names[k] for k in subset)}"
            backward = partial(self.pair.backward, wrt=subset)
            given = results_of(backward, self.arguments, f"backward, when {asked},")
            if found := self.change(given, only(self.gradients, subset)):
                return f"{asked} changes {found}"
        return ""

    def handed(self, view: Array) -> Array:
        """What backward gets in place of this view of dy."""
        return view

    def change(self, given: Results, expected: Results) -> str:
        return first_change(given, expected, self.gradient_names, self.gradients, self.eps)

    def change_on_repeating(
        self, backward: Callable[..., Results], arguments: Sequence[Array]
    ) -> str:
        try:
            again = results_of(backward, arguments, "a second backward")
        except UserCodeError as refusal:  # which is loud, and no wrong result
            return Mild(refusal)
        found = self.change(again, self.gradients)
        return found and f"a second call changes {found}"


def breach_of(term: Callable[[], str]) -> str:
    try:
        return term()
    except UserCodeError as error:  # the ordinary call has worked
        return str(error)


def overwritten(
    function: Callable[..., object], arguments: Sequence[Array], names: Sequence[str], what: str
) -> str:
    """`what` is "forward" or "backward", and `names` are those of the arguments."""
    handed = copies(arguments)
    with user_code(what):
        function(*handed)
    changed = ", ".join(n for n, a, b in zip(names, arguments, handed) if not are_identical(a, b))
    return changed and f"{what} overwrites {changed}, which others may still read"


def only(gradients: Results, positions: Sequence[int]) -> Results:
    return [gradient if k in positions else None for k, gradient in enumerate(gradients)]


def _strided(dy: Array) -> Array:
    view = module_of(dy).zeros((*dy.shape, 2), dy.dtype)[..., 1]
    view[...] = dy
    return view


def _broadcast(dy: Array, axes: int) -> Array:
    return module_of(dy).broadcast_to(dy[(*[slice(1)] * min(axes, dy.ndim), ...)].copy(), dy.shape)


LAYOUTS: dict[str, ViewFunction] = {
    "a strided dy": _strided,
    "a transposed dy": lambda dy: dy.T.copy().T,
    "a broadcast dy": lambda dy: _broadcast(dy, dy.ndim),
    "a row-broadcast dy": lambda dy: _broadcast(dy, 1),
}


def proper_subsets(positions: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """All of them for up to five inputs; beyond that, each alone and all but each."""
    count = len(positions)
    for size in range(1, count) if count <= 5 else (1, count - 1):
        yield from itertools.combinations(positions, size)
