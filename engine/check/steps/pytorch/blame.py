"""Finding the first place in a step's backward where the gradient goes wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from .....kernels.errors import printable
from ...definitions import Definition
from ...frameworks.plain import Tensor
from ...replay.base import place
from ...replay.tape import AtenOp, KernelLaunch, Line, Tap, TapeEntry, View
from ..ledger import Blame
from .collectives import Message
from .comparison import FLOOR, Comparison, Discrepancy, dot, length
from .reader import changes_of
from .record import Node
from .replay import StepReplay
from .surrogates import has_a_step, is_piecewise_constant

SHORT, LONG = 1e-6, 1e-3
"""Steps, relative to the inputs. The long one is for a forward that is a fine staircase."""


@dataclass(frozen=True)
class Accusation:
    blame: Blame
    call: Node | None = None
    """If it is one whose own backward is wrong."""


class Inspection:
    """A replay that keeps the true and the recorded gradient at every node."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.graph = comparison, comparison.graph
        graph = self.graph
        self.calls = [x for x in graph.nodes if x.is_call and graph.dys(x)]
        flows = [flow.tap for x in graph.nodes for flow in (*graph.dys(x), *graph.dxs(x))]
        taps = [y for x in graph.nodes for y in x.outputs.values()]
        taps += (y for x in self.calls for y in (*x.inputs.values(), *x.exits.values()))
        inputs = (y for x in self.calls for y in x.inputs.values())
        self.replay = (
            StepReplay(graph, comparison.reading, [*flows, *inputs], taps) if taps else None
        )

    def surrogates(self) -> set[Node]:
        found = set()
        for call in self.calls:
            if call.definition and call not in self.comparison.reading.words:
                gaps = self._gaps_of(call).values()
                is_flat = self._has_dy(call) and not any(gap.size for gap in gaps)
                if any(gap.formula.any() for gap in gaps) and (
                    is_piecewise_constant(self.graph, call)
                    or (is_flat and has_a_step(self.graph, call))
                ):
                    found.add(call)
        return found

    def culprit(self) -> Accusation | None:
        if self.graph.step.ranks > 1:
            return self._among_ranks()
        if not (first := self._first_wrong):
            return None
        tap, hooks = first
        consumers = self._consumers(tap)
        scopes = [self.graph.scopes[entry] for entry in consumers]
        calls = [x for scope in scopes if scope.node for x in scope.node.lineage if x.is_call]
        calls += (
            x
            for x in self.calls
            if any(y.view.buffer is tap.view.buffer for y in x.inputs.values())
        )
        calls += (
            self.calls if self.graph.step.is_transformed else ()
        )  # whose other nodes are hidden
        nested = [x for x in self.calls if any(outer in calls for outer in x.lineage)]
        wrong = [x for x in nested if self._is_wrong(x)]
        innermost = [x for x in wrong if not any(x in list(y.lineage)[1:] for y in wrong)]
        for node in [*innermost, *self._nodes_of(consumers)]:
            if overwriter := self._overwriter(node):
                return overwriter
        if innermost:
            return self._of_call(innermost[0])
        if hooks:
            name, line = hooks[0].name, (hooks[0].file, hooks[0].line)
            return Accusation(_blame(name, line, "", "this hook changes the gradient"))
        return next(self._of_consumers(tap, consumers), None)

    def is_confirmed(self, call: Node) -> bool:
        """Whether finite differences side with the truth, as they do not for a bisection."""
        assert self.replay
        gaps = {tap: gap for tap, gap in self._gaps_of(call).items() if gap.is_wrong}
        directions = {tap: (gap.formula - gap.true).nan_to_num() for tap, gap in gaps.items()}
        claimed = sum(dot(gaps[tap].formula, v) for tap, v in directions.items())
        true = sum(dot(gaps[tap].true, v) for tap, v in directions.items())
        if call.recomputes or not abs(claimed - true) > 0:
            return True
        size = sum(length(self.replay.values_at[tap].nan_to_num(0, 0, 0)) for tap in gaps) or 1.0
        unit, margin = size / sum(map(length, directions.values())), abs(claimed - true) / 4
        dys = {
            y: dy for y in call.outputs.values() if (dy := self.replay.adjoints_at[y]) is not None
        }

        def value(step: float) -> float:
            shifts = {tap: step * unit * v for tap, v in directions.items()}
            ys = StepReplay(self.graph, self.comparison.reading, dys, shifts=shifts).values_at
            return sum(float((ys[y] * dy)[dy != 0].sum()) for y, dy in dys.items()) / unit

        here = value(0)
        sides = (here - value(-SHORT)) / SHORT, (value(SHORT) - here) / SHORT
        if abs(sum(sides) / 2 - true) > margin or abs(sides[0] - sides[1]) > margin:
            return False
        return abs((value(LONG) - value(-LONG)) / (2 * LONG) - claimed) > margin

    def is_carrier(self, call: Node) -> bool:
        """Whether it gives a gradient to inputs that its forward never reads, and is else right."""
        read = {view.buffer for entry in self.graph.inside(call) for view in entry.reads}
        read |= {tap.view.buffer for tap in call.outputs.values()}
        wrong = [tap for tap, gap in self._gaps_of(call).items() if gap.is_wrong]
        return bool(wrong) and not any(tap.view.buffer in read for tap in wrong)

    def disagreement_of(self, call: Node) -> float:
        return max((gap.disagreement for gap in self._gaps_of(call).values()), default=0.0)

    # Where it first goes wrong

    @cached_property
    def _first_wrong(self) -> tuple[Tap, list[Definition]] | None:
        """The last tensor of the forward whose gradient is wrong, and the hooks on it."""
        graph, comparison = self.graph, self.comparison
        found = [(x.origins[-1], x.hooks) for x in comparison.wrong if x.origins]
        for node in graph.nodes if self.replay else ():
            is_hidden = (node.parent or not node.is_taped) and not graph.dys(node)
            for slot, tap in () if is_hidden else node.outputs.items():
                assert self.replay
                if (gap := comparison.gap_of(self.replay, node, slot)) and gap.is_wrong:
                    found.append((tap, node.hooks))

        def lateness(pair: tuple[Tap, list[Definition]]) -> tuple[bool, int]:
            """A parameter is as late as its last use, and comes after every node."""
            if pair[0].view.buffer not in graph.sources:
                return True, graph.positions[pair[0]]
            return False, max(graph.positions[x] for x in (pair[0], *self._consumers(pair[0])))

        return max(found, key=lateness, default=None)

    def _consumers(self, tap: Tap) -> list[TapeEntry]:
        graph = self.graph
        readers = graph.readers[tap.view.buffer]
        later = (x for x in readers if graph.positions[x] > graph.positions[tap])
        return [x for x in later if x in self._forward][::-1]

    @cached_property
    def _forward(self) -> set[TapeEntry]:
        return self.graph.sliced((y for y, _ in self.graph.losses), self.comparison.reading.words)

    def _nodes_of(self, consumers: list[TapeEntry]) -> list[Node]:
        made = {view.buffer for entry in consumers for view in entry.writes}
        own = (x for x in self.graph.nodes if not x.is_call)
        return [x for x in own if any(y.view.buffer in made for y in x.outputs.values())]

    def _of_call(self, call: Node) -> Accusation:
        why = "its backward is not the derivative of its forward"
        if call.hooks and not (call.definition or call.recomputes):
            hook = call.hooks[0]
            return Accusation(
                _blame(
                    hook.name, (hook.file, hook.line), call.module, "this hook changes the gradient"
                )
            )
        if call.recomputes:
            why = "what its backward recomputes is not what its forward did"
        return Accusation(_blame_on(call, why), call)

    def _of_consumers(self, tap: Tap, consumers: list[TapeEntry]) -> Iterator[Accusation]:
        graph = self.graph
        for entry in consumers:
            scope = graph.scopes[entry]
            calls = [x for x in (scope.node.lineage if scope.node else ()) if x.is_call]
            is_input = any(
                x.view.buffer is tap.view.buffer for y in calls for x in y.inputs.values()
            )
            if calls and calls[-1].recomputes:
                yield self._of_call(calls[-1])
            elif calls and not (is_input and graph.dys(calls[-1])):
                why = "its forward reads a tensor that needs a gradient, and autograd does not know"
                yield Accusation(_blame_on(calls[-1], why))
            elif isinstance(entry, KernelLaunch) and not calls:
                why = "the kernel runs outside any autograd function, so no gradient passes it"
                yield Accusation(
                    _blame(entry.launch.kernel.__name__, scope.line, scope.module, why)
                )
        for node in self._nodes_of(consumers):
            redone = (
                x for x in graph.entries if graph.scopes[x].is_backward and graph.scopes[x].line[0]
            )
            made = {view.buffer for entry in redone for view in entry.writes}
            if any(
                view.buffer in made for entry in self._backward_of(node) for view in entry.reads
            ):
                yield Accusation(
                    _blame_on(
                        node, "it is given other values than its forward had, as by a checkpoint"
                    )
                )
        for entry in consumers:
            scope = graph.scopes[entry]
            name = (
                entry.overload.overloadpacket.__name__ if isinstance(entry, AtenOp) else "a kernel"
            )
            is_sent = isinstance(entry.writes[0].buffer, Message)
            why = "the gradient that comes back from here is not the derivative"
            yield Accusation(
                _blame("a collective" if is_sent else name, scope.line, scope.module, why)
            )

    def _overwriter(self, node: Node) -> Accusation | None:
        """What wrote a tensor between a node's forward and the backward that reads it."""
        graph = self.graph
        start = min(map(graph.positions.__getitem__, node.outputs.values()))
        for entry in self._backward_of(node):
            for buffer in {view.buffer for view in entry.reads}:
                uses = (*graph.writers[buffer], *graph.readers[buffer])
                is_saved = any(graph.positions[x] < start for x in uses)
                for writer in graph.writers[buffer] if is_saved else ():
                    scope = graph.scopes[writer]
                    is_between = start < graph.positions[writer] < graph.positions[entry]
                    is_own = scope.is_backward and scope.node is node
                    if (
                        is_between
                        and not is_own
                        and any(x.buffer is buffer for x in changes_of(writer))
                    ):
                        why = f"it overwrites a tensor that {node.name} has saved for its backward"
                        if scope.node and scope.node.is_call:
                            return Accusation(_blame_on(scope.node, why))
                        return Accusation(_blame("a write in place", scope.line, scope.module, why))
        return None

    def _backward_of(self, node: Node) -> list[TapeEntry]:
        scopes = self.graph.scopes.items()
        own = (x for x, scope in scopes if scope.is_backward and scope.node is node)
        return [entry for entry in own if not isinstance(entry, Tap)]

    def _among_ranks(self) -> Accusation | None:
        """Each rank's share of a gradient is a convention, so only a local call can be blamed."""
        for call in self.calls:
            made = (
                view.buffer
                for entry in self.graph.inside(call)
                for view in (*entry.reads, *entry.writes)
            )
            sent = (
                view.buffer
                for entry in self._backward_of(call)
                for view in (*entry.reads, *entry.writes)
            )
            is_local = not any(isinstance(x, Message) for x in (*made, *sent))
            if call.definition and is_local and self._is_wrong(call):
                return self._of_call(call)
        return None

    # One call

    def _has_dy(self, call: Node) -> bool:
        assert self.replay
        adjoints = (self.replay.adjoints_at[y] for y in call.outputs.values())
        return any(x is not None and x.any() for x in adjoints)

    def _is_wrong(self, call: Node) -> bool:
        """Though its dys are right."""
        assert self.replay
        dys = (self.comparison.gap_of(self.replay, call, slot) for slot in call.outputs)
        if call in self.comparison.reading.words or any(gap and gap.is_wrong for gap in dys):
            return False
        return any(gap.is_wrong for gap in self._gaps_of(call).values())

    def _gaps_of(self, call: Node) -> dict[Tap, Discrepancy]:
        """For each input, its dx beside what the call truly adds to its gradient."""
        replay, found = self.replay, dict[View, tuple[Tap, Tensor, Tensor]]()
        assert replay
        changed = {view.buffer for entry in self.graph.inside(call) for view in changes_of(entry)}
        for slot, tap in call.inputs.items():
            if slot not in call.wanted or tap.view.stop in replay.stops:
                continue
            zeros = torch.zeros(tap.view.shape, dtype=torch.float64)
            dx = replay.total(self.graph.dxs(call), slot)
            before, after = (replay.adjoints_at.get(x) for x in (tap, call.exits.get(slot, tap)))
            true = zeros if before is None else before
            true = true if after is None or tap.view.buffer in changed else true - after
            first, earlier, _ = found.get(tap.view, (tap, zeros, true))
            if dx is None or dx.shape == zeros.shape:
                found[tap.view] = (
                    first,
                    earlier if dx is None else earlier + dx,
                    true * self._factor(call),
                )
        slack = 1e-9 * max(
            (float(true.abs().max()) for *_, true in found.values() if true.numel()), default=0.0
        )
        return {
            tap: Discrepancy(dx, true, slack, FLOOR + self.comparison.accept)
            for tap, dx, true in found.values()
        }

    def _factor(self, call: Node) -> float:
        """Of the dy that it got to the true one, which over several ranks need not be 1."""
        assert self.replay
        for slot, y in call.outputs.items() if self.graph.step.ranks > 1 else ():
            true, dy = self.replay.adjoints_at[y], self.replay.total(self.graph.dys(call), slot)
            if true is not None and dy is not None and dy.shape == true.shape and true.any():
                return dot(dy, true) / dot(true, true)
        return 1.0


def _blame_on(node: Node, why: str) -> Blame:
    if node.definition and node.definition.file:
        return Blame(
            node.name, printable(node.definition.place(Path.cwd())), node.module, why, True
        )
    return _blame(node.name, node.line, node.module, why)


def _blame(name: str, line: Line, module: str, why: str) -> Blame:
    return Blame(printable(name), place(*line) if line[0] else "", printable(module), why)
