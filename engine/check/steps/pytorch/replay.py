"""One run of a step's tape in float64: its backward as recorded, and its forward differentiated."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import torch

from ...frameworks.plain import Tensor
from ...replay.base import Manner, Unreplayable, is_inexact
from ...replay.machine import Machine, precision_of
from ...replay.tape import AtenOp, Buffer, Given, StopGradient, Tap, TapeEntry
from ...replay.torch_record import aten
from .graph import Graph
from .record import Node, NodeGradient

_ALONG_AN_AXIS = {aten.max, aten.min, aten.topk, aten.sort, aten.kthvalue, aten.median, aten.cummax}
_POOLS = {aten.max_pool2d_with_indices: 2, aten.max_pool3d_with_indices: 3}
_POOLS |= {aten.adaptive_max_pool2d: 2, aten.adaptive_max_pool3d: 3}
_NUDGE = 4
"""In units of a constant's last place, since several roundings may have gone into it."""


class Keeps(IntEnum):
    """Which decisions stay as they fell in the script's own types."""

    NOTHING, INDICES, ALL = range(3)


@dataclass(frozen=True)
class Interpretation:
    """What a step is taken to mean."""

    stops: frozenset[StopGradient]
    words: frozenset[Node] = frozenset()
    """The nodes whose backward is taken at its word."""
    pins: frozenset[Node] = frozenset()
    """Those whose dy is, since a trusted hook has changed it."""
    keeps: Keeps = Keeps.NOTHING
    nudges: bool = False
    """Whether each constant moves by what its rounding may have lost."""


class StepReplay(Machine):
    def __init__(
        self,
        graph: Graph,
        reading: Interpretation,
        values: Iterable[Tap],
        adjoints: Collection[Tap] = (),
        shifts: Mapping[Tap, Tensor] | None = None,
    ) -> None:
        """Runs at once, and keeps what was asked for. `shifts` are added to the values at taps."""
        self.graph, self.reading, self._shifts = graph, reading, shifts or {}
        self.values_at: dict[Tap, Tensor] = {}
        self.adjoints_at: dict[Tap, Tensor | None] = dict.fromkeys(adjoints)
        self.foreign: list[Given] = []
        """Those that the gradient passes through, and that no word stands for."""
        self._wanted, self._forward = set(values), set[TapeEntry]()
        self._on_tap: dict[Tap, list[Callable[[], None]]] = defaultdict(list)
        self._factors: dict[Node, list[float]] = defaultdict(lambda: [0.0, 0.0])
        if adjoints:
            self._plan_derivative()
        needed = self._forward | graph.sliced([*self._wanted, *self._shifts])
        entries = [entry for entry in graph.entries if entry in needed]
        super().__init__(entries, Manner())
        self._rewritten |= {tap.view.buffer for tap in self._shifts}
        self.stops, pulls = reading.stops, list[Callable[[], None]]()
        self._pulls = pulls
        self.run(entries)
        self.pulls = pulls
        self.pull_back()
        # Callbacks refer to it, and a cycle would keep its tensors until the next collection.
        self._on_tap.clear()
        self._adjoints.clear()

    def total(self, flows: Sequence[NodeGradient], slot: int) -> Tensor | None:
        found = [self.values_at[flow.tap] for flow in flows if flow.slot == slot]
        return sum(found[1:], found[0]) if found else None

    def run_entry(self, entry: TapeEntry) -> None:
        self.pulls = self._pulls if entry in self._forward else None
        if isinstance(entry, Tap):
            self._tap(entry)
            return
        if isinstance(entry, Given) and entry.foreign and self.pulls is not None:
            self.moving.add(entry.target.buffer)
        super().run_entry(entry)
        if isinstance(entry, Given) and entry.foreign:
            self.on_pull(partial(self._reach, entry), entry.target)
            if self.reading.nudges and entry.values.is_floating_point():
                self.write(entry.target, _moved(entry.values.double(), self.graph.eps))

    def initial(self, buffer: Buffer) -> Tensor:
        assert buffer.initial is not None
        is_constant = buffer.dtype.is_floating_point and buffer not in self.graph.sources
        return (
            _nudged(buffer.initial)
            if self.reading.nudges and is_constant
            else super().initial(buffer)
        )

    def is_kept(self, decision: Tensor) -> bool:
        is_index = not (decision.is_floating_point() or decision.dtype == torch.bool)
        return self.reading.keeps >= (Keeps.INDICES if is_index else Keeps.ALL)

    def results(
        self, op: AtenOp, function: Callable[..., Any], args: Any, kwargs: Any
    ) -> list[Any]:
        """A maximum whose index is kept must come from that index."""
        kind, indices = op.overload.overloadpacket, op.decisions[-1] if op.decisions else None
        if kind is aten._amp_foreach_non_finite_check_and_unscale_:
            return [torch._foreach_mul_(args[0], args[2])]
        if not (self.reading.keeps and len(op.results) == 2 and indices is not None):
            return super().results(op, function, args, kwargs)
        x = args[0]
        if axes := _POOLS.get(kind):
            return [x.flatten(-axes).gather(-1, indices.flatten(-axes)).view_as(indices), indices]
        if kind in _ALONG_AN_AXIS and x.ndim:
            given = dict(zip((each.name for each in op.overload._schema.arguments), args)) | kwargs
            axis = given.get("dim", -1)
            spread = indices if indices.ndim == x.ndim else indices.unsqueeze(axis)
            return [x.gather(axis, spread).view_as(indices), indices]
        return super().results(op, function, args, kwargs)

    def _plan_derivative(self) -> None:
        graph, reading, on_tap = self.graph, self.reading, self._on_tap
        self._forward = graph.sliced((y for y, _ in graph.losses), reading.words)
        for y, dy in graph.losses:
            self._wanted.add(dy)
            on_tap[y].append(partial(self._seed, y, dy))
        for tap in self.adjoints_at:
            on_tap[tap].append(partial(self._keep_adjoint, tap))
        for node in reading.pins | reading.words:
            self._wanted.update(flow.tap for flow in (*graph.dys(node), *graph.dxs(node)))
            for slot, tap in node.outputs.items():
                if node in reading.pins:
                    on_tap[tap].insert(0, partial(self._pin, node, slot))
                if node in reading.words:
                    on_tap[tap].append(partial(self._enter_word, node, slot))
            for slot, tap in node.inputs.items() if node in reading.words else ():
                on_tap[tap].insert(0, partial(self._leave_word, node, slot))

    def _tap(self, tap: Tap) -> None:
        if tap in self._shifts:
            self.write(tap.view, self.values(tap.view) + self._shifts[tap])
        if tap in self._wanted:
            self.values_at[tap] = self.values(tap.view)
        if self.pulls is not None and tap in self._on_tap:
            self.moving.add(tap.view.buffer)
            self.pulls += reversed(self._on_tap[tap])

    def _seed(self, y: Tap, dy: Tap) -> None:
        self.accumulate(y.view, self.values_at[dy])

    def _keep_adjoint(self, tap: Tap) -> None:
        adjoint = self.adjoint(tap.view)
        is_final = tap.view.buffer in self.graph.sources
        self.adjoints_at[tap] = adjoint if adjoint is None or is_final else adjoint.clone()

    def _pin(self, node: Node, slot: int) -> None:
        self.taken(node.outputs[slot].view)
        if (dy := self.total(self.graph.dys(node), slot)) is not None:
            self.accumulate(node.outputs[slot].view, dy)

    def _enter_word(self, node: Node, slot: int) -> None:
        """Over several ranks, the true dy may be a multiple of the one that the backward got."""
        true, dy = self.taken(node.outputs[slot].view), self.total(self.graph.dys(node), slot)
        if true is not None and dy is not None and true.shape == dy.shape:
            self._factors[node][0] += float((true * dy).sum())
            self._factors[node][1] += float((dy * dy).sum())

    def _leave_word(self, node: Node, slot: int) -> None:
        view, dx = node.inputs[slot].view, self.total(self.graph.dxs(node), slot)
        along, length = self._factors[node]
        factor = along / length if length and self.graph.step.ranks > 1 else 1.0
        if dx is not None and view.stop not in self.stops:
            if tuple(dx.shape) != view.shape:
                raise Unreplayable(f"the gradients of {node.name} do not fit its inputs")
            self.accumulate(view, factor * dx)

    def _reach(self, given: Given) -> None:
        adjoint = self.adjoint(given.target)
        if adjoint is not None and adjoint.any():
            self.foreign.append(given)


def _nudged(values: Tensor) -> Tensor:
    wide, precision = values.double(), precision_of(values.dtype)
    moves = torch.from_numpy(is_inexact(wide.numpy(), precision))
    return torch.where(moves, _moved(wide, precision.eps), wide)


def _moved(values: Tensor, eps: float) -> Tensor:
    """Equal values move alike."""
    return values * (1 + _NUDGE * eps / 2 * (1e3 * values).cos())
