"""Which parameters the ranks hold alike, and so what gradient each is due.

The objective is the sum of the ranks' losses. Replicas are due the sum of their derivatives, and
the optimizer may see one factor on all, such as a mean.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import median_low

import torch

from ...frameworks.plain import Tensor
from ...replay.tape import Buffer
from ..ledger import listed
from .collectives import Message
from .graph import Graph
from .record import Parameter

GradientPair = tuple[Tensor, Tensor]
"""A gradient's formula, and the truth."""
PARALLEL = 1e-4
"""Two gradients point the same way if this share of one is left beside the other."""
ROUGHLY = 0.05
"""The same where none does, as when ranks exchange their gradients in half precision."""


class Replicas:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        groups: dict[object, list[Parameter]] = defaultdict(list)
        counts = Counter[object]()
        for parameter in graph.step.parameters:
            key = _digest(parameter) if graph.step.ranks > 1 else id(parameter)
            counts[key, parameter.rank] += 1  # a rank may hold equal ones, such as zeros
            groups[key, counts[key, parameter.rank]].append(parameter)
        self.groups = list(groups.values())

    def paired(
        self, formulas: Mapping[Parameter, Tensor], own: Mapping[Parameter, Tensor]
    ) -> tuple[float, list[str], dict[Parameter, GradientPair]]:
        """The common factor, what was assumed, and each one's formula beside what it is due."""
        if self.graph.step.ranks == 1:
            return 1.0, [], {x: (formulas[x], own[x]) for x in formulas}
        pairs, assumed = (
            dict[Parameter, GradientPair](),
            {"replicas": list[str](), "shards": list[str]()},
        )
        for whole in self.groups:
            groups = [whole]
            if _is_uniform(whole[0]) and len(alike := _by_gradient(formulas, whole)) > 1:
                are_shards = not whole[0].is_replicated and any(
                    x in self._beside_shards for x in whole
                )
                groups = alike if are_shards else groups
                if not whole[0].is_replicated:
                    assumed["shards" if are_shards else "replicas"].append(whole[0].name)
            for group in groups:
                total = _sum([own[x] for x in group])
                pairs |= {x: (formulas[x], total) for x in group}
                if all(x.is_partial for x in group):
                    pairs |= dict.fromkeys(group, (_sum([formulas[x] for x in group]), total))
        fits = [fit for pair in pairs.values() if (fit := _fit(*pair))[0] > 0]
        limit = PARALLEL if any(left <= PARALLEL for _, left in fits) else ROUGHLY
        factors = [factor for factor, left in fits if left <= limit]
        factor = median_low(factors) if factors else 1.0
        notes = [
            f"taken for {kind}, as each rank holds the same one value throughout: {listed(names)}"
            for kind, names in assumed.items()
            if names
        ]
        return factor, notes, {x: (formula, factor * true) for x, (formula, true) in pairs.items()}

    @cached_property
    def _beside_shards(self) -> set[Parameter]:
        """Those that meet values which come from a shard, with no collective in between."""
        shards = (x for group in self.groups if len(group) < self.graph.step.ranks for x in group)
        sharded = {tap.view.buffer for x in shards if not _is_uniform(x) for tap in x.origins}
        met = set[Buffer]()
        for entry in self.graph.entries:
            reads = {view.buffer for view in entry.reads}
            if entry.writes and reads & sharded and not self.graph.scopes[entry].is_backward:
                met |= reads
                writes = (view.buffer for view in entry.writes)
                sharded.update(x for x in writes if not isinstance(x, Message) or x.is_direct)
            elif entry.writes:
                sharded -= {view.buffer for view in entry.writes if view.is_whole}
        parameters = self.graph.step.parameters
        casts = {
            read.buffer
            for entry in self.graph.entries
            if len(entry.reads) == 1 and any(view.buffer in met for view in entry.writes)
            for read in entry.reads
        }
        return {x for x in parameters if any(y.view.buffer in met | casts for y in x.origins)}


def _digest(parameter: Parameter) -> object:
    if parameter.values is None or (
        parameter.shard_axis is not None and not parameter.is_replicated
    ):
        return id(parameter)
    bits = parameter.values.contiguous().reshape(-1).view(torch.uint8).numpy()
    return parameter.shape, hashlib.sha1(bits).digest()


def _is_uniform(parameter: Parameter) -> bool:
    flat = parameter.values.reshape(-1) if parameter.values is not None else torch.zeros(0)
    return bool(len(flat) and (flat == flat[0]).all())


def _by_gradient(
    formulas: Mapping[Parameter, Tensor], group: Sequence[Parameter]
) -> list[list[Parameter]]:
    """Those that get the same one, together."""
    found: list[list[Parameter]] = []
    for x in group:
        limit = PARALLEL * formulas[x].norm()
        same = next((y for y in found if torch.dist(formulas[x], formulas[y[0]]) <= limit), None)
        same.append(x) if same else found.append([x])
    return found


def _fit(formula: Tensor, true: Tensor) -> tuple[float, float]:
    """The best factor, and the share of the formula that it leaves."""
    if not (true.any() and formula.any()):
        return 0.0, 1.0
    factor = float((formula * true).sum() / true.square().sum())
    return factor, float(torch.dist(formula, factor * true) / formula.norm())


def _sum(tensors: Sequence[Tensor]) -> Tensor:
    return sum(tensors[1:], tensors[0])
