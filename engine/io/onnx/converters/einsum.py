"""Einsum, as transposes, sums and batched matrix products."""

import math
import re
from collections.abc import Collection, Sequence

from .....kernels.errors import require
from ..builder import NetTensor
from .registry import converts

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"
Labels = list[str]


@converts("Einsum")
def einsum(*xs: NetTensor, equation: str) -> NetTensor:
    equation = equation.replace(" ", "")
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    require(
        len(terms) == len(xs) and all(re.fullmatch(_TERM, term) for term in (*terms, right)),
        f"{equation!r} is no equation for {len(xs)} inputs",
    )
    operands = [_labels(term, x.ndim) for term, x in zip(terms, xs)]
    sizes: dict[str, int] = {}
    for labels, x in zip(operands, xs):
        require(len(labels) == x.ndim, f"{equation!r} does not fit shape {x.spec}")
        require(len(set(labels)) == x.ndim, "a diagonal is not supported")
        for label, size in zip(labels, x.shape):
            require(sizes.setdefault(label, size) == size, "broadcasting is not supported")
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = _labels(right, sum(map(str.isalpha, right)) + sum(map(str.isdigit, sizes)))
    require(len(set(wanted) & set(sizes)) == len(wanted), f"{equation!r} has an impossible result")

    y, held = xs[0], operands[0]
    for done, (x, labels) in enumerate(zip(xs[1:], operands[1:]), 2):
        later = set(wanted).union(*operands[done:])
        y, held = _contract(y, held, x, labels, later)
    y, held = _summed(y, held, wanted)
    return y.transpose(*map(held.index, wanted))


def _labels(term: str, ndim: int) -> Labels:
    """The axes of an ellipsis are numbered from the right."""
    before, ellipsis, after = term.partition("...")
    hidden = ndim - len(before + after) if ellipsis else 0
    return [*before, *map(str, range(hidden, 0, -1)), *after]


def _summed(x: NetTensor, labels: Labels, kept: Collection[str]) -> tuple[NetTensor, Labels]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    return x.op("reduce_sum", axes=axes) if axes else x, [c for c in labels if c in kept]


def _contract(
    a: NetTensor, of_a: Labels, b: NetTensor, of_b: Labels, kept: set[str]
) -> tuple[NetTensor, Labels]:
    (a, of_a), (b, of_b) = _summed(a, of_a, kept | {*of_b}), _summed(b, of_b, kept | {*of_a})
    sizes = dict(zip(of_a + of_b, a.shape + b.shape))
    batch = [c for c in of_a if c in of_b and c in kept]
    inner = [c for c in of_a if c not in kept]
    rows, columns = [c for c in of_a if c not in of_b], [c for c in of_b if c not in of_a]

    def matrices(x: NetTensor, labels: Labels, groups: Sequence[Labels]) -> NetTensor:
        ordered = x.transpose(*(labels.index(c) for group in groups for c in group))
        return ordered.reshape(*(math.prod(sizes[c] for c in group) for group in groups))

    stack = [[label] for label in batch]  # kept apart, or an attention would not be recognised
    left, right = (
        matrices(a, of_a, (*stack, rows, inner)),
        matrices(b, of_b, (*stack, inner, columns)),
    )
    labels = batch + rows + columns
    return left.op("matmul", right).reshape(*(sizes[c] for c in labels)), labels
