"""Which parameter of one run is which of another, with shards joined."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ...frameworks.plain import Tensor
from .record import Parameter

Source = Mapping[Parameter, Tensor]


@dataclass(frozen=True, eq=False)
class Whole:
    """A parameter as its model has it, which ranks may hold alike or in parts."""

    name: str
    parts: Sequence[Parameter]
    """Those with different values, in the order of their ranks."""
    replicas: Sequence[Parameter]
    axis: int | None = None
    """Along which the parts are joined."""
    span: slice | None = None
    """Within a flat parameter that holds many."""
    shape: tuple[int, ...] | None = None

    def of(self, source: Source) -> Tensor:
        tensors = [source[x] for x in self.parts]
        if self.axis is None:
            return tensors[0]
        joined = torch.cat(tensors, self.axis)
        return (joined[self.span] if self.span else joined).reshape(self.shape or joined.shape)

    @property
    def values(self) -> Tensor:
        return self.of({x: x.values for x in self.parts})

    @property
    def is_joined(self) -> bool:
        return len(self.parts) == 1 or self.axis is not None

    def joinings(self, shape: tuple[int, ...]) -> Iterator["Whole"]:
        """The ways in which parts with no known layout could make up that shape."""
        sizes = [x.shape for x in self.parts]
        if (
            all(len(x) == 1 for x in sizes)
            and sum(x[0] for x in sizes) == torch.Size(shape).numel()
        ):
            yield replace(self, axis=0, shape=shape)
        for axis in range(len(shape)) if all(len(x) == len(shape) for x in sizes) else ():
            others = all(
                x[:axis] + x[axis + 1 :] == shape[:axis] + shape[axis + 1 :] for x in sizes
            )
            if others and sum(x[axis] for x in sizes) == shape[axis]:
                yield replace(self, axis=axis)


def wholes_of(parameters: Sequence[Parameter]) -> list[Whole]:
    named: dict[str, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        named[parameter.name].append(parameter)
    found = []
    for name, group in named.items():
        parts = [x for k, x in enumerate(group) if not any(_are_alike(x, y) for y in group[:k])]
        axis = group[0].shard_axis
        parts = group if axis is not None and not group[0].is_replicated else parts
        whole, start = Whole(name, parts, group, axis), 0
        for member, shape in group[0].members:
            span = slice(start, start := start + torch.Size(shape).numel())
            found.append(replace(whole, name=member, parts=group, axis=0, span=span, shape=shape))
        found += [whole] * (not group[0].members)
    return found


def matched(first: list[Whole], second: list[Whole]) -> tuple[list[tuple[Whole, Whole]], list[str]]:
    """By name, else by starting value, else by order. Also the names of those that are left."""
    pairs, left, right = list[tuple[Whole, Whole]](), list(first), list(second)
    rules: list[Callable[[Whole, Whole], bool]] = [
        lambda a, b: a.name == b.name,
        lambda a, b: a.name.endswith(f".{b.name}") or b.name.endswith(f".{a.name}"),
        lambda a, b: start_alike(a, b) and bool(a.values.min() < a.values.max()),
        start_alike,
        lambda a, b: len(left) == len(right),
    ]
    for rule in rules:
        for a in list(left):
            fits = ((b, pair) for b in right for pair in _fitting(a, b) if rule(*pair))
            if found := next(fits, None):
                left.remove(a)
                right.remove(found[0])
                pairs.append(found[1])
    return pairs, [x.name for x in (*left, *right)]


def start_alike(a: Whole, b: Whole) -> bool:
    """But for rounding."""
    x, y = a.values, b.values
    limits = max((torch.finfo(z.dtype) for z in (x, y)), key=lambda each: each.eps)
    return bool(torch.allclose(x.double(), y.double(), limits.eps, limits.tiny))


def _fitting(a: Whole, b: Whole) -> Iterator[tuple[Whole, Whole]]:
    if a.is_joined and b.is_joined and _shape_of(a) == _shape_of(b):
        yield a, b
        return
    for one, other, order in (a, b, 1), (b, a, -1):
        if other.is_joined and one.axis is None and len(one.replicas) > 1:
            ways = (
                x
                for parts in (one.parts, one.replicas)
                for x in replace(one, parts=parts).joinings(_shape_of(other))
            )
            yield from ((x, other)[::order] for x in ways if start_alike(x, other))  # type: ignore[misc]


def _shape_of(whole: Whole) -> tuple[int, ...]:
    meta = {
        x: torch.empty(x.values.shape if x.values is not None else 0, device="meta")
        for x in whole.parts
    }
    return tuple(whole.of(meta).shape)


def _are_alike(a: Parameter, b: Parameter) -> bool:
    return a.shape == b.shape and bool(torch.equal(a.values, b.values))
