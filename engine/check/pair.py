"""What the checker needs of an operator, a net or a function: two maps between lists of arrays."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ...kernels.arrays import Array
from ...kernels.errors import user_code
from .closeness import Results


class Pair(Protocol):
    @property
    def names(self) -> Sequence[str]:
        """Of the inputs."""

    @property
    def wrt(self) -> Sequence[int]:
        """The positions of the inputs whose gradients are checked."""

    def forward(self, *inputs: Array) -> list[Array]: ...

    def backward(self, *arguments: Array, wrt: Sequence[int] | None = None) -> Results:
        """A gradient or None for each input, from the inputs and then a dy for each output."""


def results_of(function: Callable[..., Results], arguments: Sequence[Array], what: str) -> Results:
    """One call, on copies of the arguments."""
    return kept_results(function, copies(arguments), what)


def kept_results(
    function: Callable[..., Results], arguments: Sequence[Array], what: str
) -> Results:
    """The results are copied, as the next call may reuse their memory."""
    with user_code(what):
        return [None if result is None else result.copy() for result in function(*arguments)]


def copies(arrays: Sequence[Array]) -> list[Array]:
    return [array.copy() for array in arrays]
