"""What can be read off a step's tape without running it."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from operator import itemgetter
from typing import cast

import torch
from torch.utils._pytree import tree_leaves

from ...replay.base import FEW
from ...replay.tape import AtenOp, Buffer, Given, Line, StopGradient, Tap, TapeEntry, View
from ...replay.torch_record import aten
from .collectives import Message
from .record import BackwardPass, Node, NodeGradient, Parameter, Step, Twin

MOST_ESCAPES = 64
_COPIES = {aten.clone, aten._to_copy, aten.copy_, aten.cat, aten.stack}
_SCALINGS = {aten.mul, aten.mul_, aten.div, aten.div_, aten.neg, aten.add, aten.add_, aten.sum}


class Graph:
    def __init__(self, step: Step) -> None:
        """Its messages must have been joined."""
        self.step, record = step, step.record
        self.entries = cast(list[TapeEntry], record.entries)
        self.scopes = dict(zip(self.entries, record.scopes))
        self.positions = {entry: k for k, entry in enumerate(self.entries)}
        self.writers: dict[Buffer, list[TapeEntry]] = defaultdict(list)
        self.readers: dict[Buffer, list[TapeEntry]] = defaultdict(list)
        for entry in self.entries:
            for buffer in {view.buffer for view in entry.writes}:
                self.writers[buffer].append(entry)
            for buffer in () if isinstance(entry, Tap) else {view.buffer for view in entry.reads}:
                self.readers[buffer].append(entry)

    # The losses

    @cached_property
    def losses(self) -> list[tuple[Tap, Tap]]:
        """Each output with its dy, but for those of passes that only carry on another."""
        passes = (x for x in self.step.backwards if x not in self._continuations)
        return [pair for x in passes for pair in zip(x.outputs, x.dys)]

    @cached_property
    def _continuations(self) -> dict[BackwardPass, set[StopGradient]]:
        """As in a pipeline: the output was handed on, and its dy is the gradient that came back.

        With each, the stop-gradients that only served to hand it on.
        """
        found = {}
        for backward in self.step.backwards if len(self.step.backwards) > 1 else ():
            copies = [entry for y in backward.outputs for entry in self._copies_of(y.view.buffer)]
            stops = {view.stop for entry in copies for view in entry.reads if view.stop}
            is_sent = any(isinstance(entry.writes[0].buffer, Message) for entry in copies)
            if (stops or is_sent) and any(map(self._is_gradient, backward.dys)):
                found[backward] = stops
        return found

    def _copies_of(self, buffer: Buffer) -> Iterator[TapeEntry]:
        pending, seen = [buffer], {buffer}
        while pending:
            for entry in self.readers[pending.pop()]:
                is_copy = isinstance(entry, AtenOp) and entry.overload.overloadpacket in _COPIES
                if is_copy and not self.scopes[entry].is_backward:
                    yield entry
                    pending += {view.buffer for view in entry.writes} - seen
                    seen.update(pending)

    def _is_gradient(self, dy: Tap) -> bool:
        entry: TapeEntry | None = dy
        view = dy.view
        while entry and (entry := self.last_writer(view.buffer, entry)):
            if self.scopes[entry].is_backward:
                return True
            kind = entry.overload.overloadpacket if isinstance(entry, AtenOp) else None
            if not (kind in _COPIES or (kind in _SCALINGS and len(entry.reads) == 1)):
                break
            view = entry.reads[-1]
        return False

    def last_writer(self, buffer: Buffer, before: TapeEntry) -> TapeEntry | None:
        earlier = (
            x for x in self.writers[buffer][::-1] if self.positions[x] < self.positions[before]
        )
        return next(earlier, None)

    # StopGradient-gradients

    @cached_property
    def stops(self) -> frozenset[StopGradient]:
        """Those that the user wrote, on the way to a loss."""
        record, forward = self.step.record, self.sliced(y for y, _ in self.losses)
        found = {view.stop for entry in forward for view in entry.reads if view.stop}
        real = {stop for stop in found if not stop.is_inner or stop in record.recomputed_stops}
        return frozenset(real.difference(record.false_stops, *self._continuations.values()))

    @cached_property
    def escaped(self) -> dict[Parameter, tuple[Line, bool]]:
        """For those that get no gradient: where a number that depends on them left its tensor,
        and whether the loss is seen to use that very number."""
        lost = [x for x in self.step.parameters if x.is_held and not x.gradient and x.origins]
        found: dict[Parameter, tuple[Line, bool]] = {}
        for escape in self.step.record.escapes[-MOST_ESCAPES:] if lost else ():
            behind = self.sliced([escape.tap])
            is_cut = any(x.stop and not x.stop.is_inner for e in behind for x in e.reads)
            for parameter in lost:
                if not is_cut and behind.intersection(parameter.origins):
                    line, is_used = self.scopes[escape.tap].line, escape.value in self._numbers_used
                    found[parameter] = max(
                        found.get(parameter, (line, False)), (line, is_used), key=itemgetter(1)
                    )
        return found

    @cached_property
    def _numbers_used(self) -> set[float]:
        """By the losses. Whole ones are there by chance."""
        found = set[float]()
        for entry in self.sliced(y for y, _ in self.losses):
            given = tree_leaves([entry.args, entry.kwargs]) if isinstance(entry, AtenOp) else []
            found.update(x for x in given if isinstance(x, float))
            for values in (view.buffer.initial for view in entry.reads):
                found.update(values.tolist() if values is not None and len(values) <= FEW else ())
        return {x for x in found if x % 1}

    # Nodes

    def dys(self, node: Node) -> list[NodeGradient]:
        return self._of_this_step(self._second_runs.get(node, node).dys)

    def dxs(self, node: Node) -> list[NodeGradient]:
        return self._of_this_step(self._second_runs.get(node, node).dxs)

    def _of_this_step(self, flows: Iterable[NodeGradient]) -> list[NodeGradient]:
        return [flow for flow in flows if flow.backward in self._numbers[self._rank_of(flow.tap)]]

    def _rank_of(self, entry: TapeEntry) -> int:
        return self.scopes[entry].rank

    @cached_property
    def _numbers(self) -> dict[int, set[int]]:
        numbers: dict[int, set[int]] = defaultdict(set)
        for backward in self.step.backwards:
            numbers[self._rank_of(backward.outputs[0])].add(backward.number)
        return numbers

    @cached_property
    def nodes(self) -> list[Node]:
        """Those on the way to a loss, the last first, which is the order of the backward."""
        forward = self.sliced((y for y, _ in self.losses), self.step.record.nodes)
        found = [x for x in self.step.record.nodes if any(y in forward for y in x.outputs.values())]
        return sorted(
            found, key=lambda x: -max(map(self.positions.__getitem__, x.outputs.values()))
        )

    @cached_property
    def _second_runs(self) -> dict[Node, Node]:
        """A call inside a reentrant checkpoint has no backward, but its recomputation has."""
        again: dict[object, list[Node]] = defaultdict(list)

        def kind(node: Node) -> object:
            taps = list(node.outputs.values())
            return node.name, node.line, self._rank_of(taps[0]), taps[0].view.shape

        for node in self.step.record.nodes:
            is_redone = any(self.scopes[y].is_backward for y in node.outputs.values())
            if is_redone and self._of_this_step(node.dys):
                again[kind(node)].append(node)
        found = {}
        for node in self.nodes:
            if node.parent and not node.dys and (runs := again[kind(node)]):
                found[node] = min(runs, key=lambda run: abs(run.fingerprint - node.fingerprint))
                runs.remove(found[node])
                node.wanted = found[node].wanted
        return found

    def with_backward(self, node: Node) -> Node | None:
        """The node, or else the innermost call around it, if a gradient came back through it."""
        return next((each for each in node.lineage if self.dys(each)), None)

    def alike(self, calls: Collection[Node]) -> list[Node]:
        """The calls that run the same ops. One class may make functions of several kinds."""

        def outline(call: Node) -> object:
            return call.definition, *(getattr(x, "overload", type(x)) for x in self.inside(call))

        outlines, definitions = set(map(outline, calls)), {x.definition for x in calls}
        return [x for x in self.nodes if x.definition in definitions and outline(x) in outlines]

    def hidden_inputs(self, call: Node) -> set[Buffer]:
        """What its forward reads that needs a gradient, beside its inputs."""
        entries = self.inside(call)
        reads = {x.buffer for entry in entries for x in entry.reads if x.stop not in self.stops}
        reads -= {view.buffer for entry in entries for view in entry.writes}
        return (reads & self._differentiable) - {tap.view.buffer for tap in call.inputs.values()}

    @cached_property
    def _differentiable(self) -> set[Buffer]:
        taped = (x for x in self.step.record.nodes if x.is_taped and not x.parent)
        taps = [tap for node in taped for tap in node.outputs.values()]
        taps += (tap for parameter in self.step.parameters for tap in parameter.origins)
        return {tap.view.buffer for tap in taps}

    def inside(self, node: Node) -> list[TapeEntry]:
        """The entries of a call's forward."""
        taps = [*node.inputs.values(), *node.outputs.values()]
        start, end = (pick(map(self.positions.__getitem__, taps)) for pick in (min, max))
        within = ((x, self.scopes[x].node) for x in self.entries[start:end])
        return [x for x, call in within if call and node in call.lineage and not isinstance(x, Tap)]

    # Slices

    def sliced(self, taps: Iterable[Tap], words: Collection[Node] = ()) -> set[TapeEntry]:
        """All that the taps depend on. The outputs of `words` depend on all of their inputs."""
        wanted, needed, found = set(taps), set[Buffer](), set[TapeEntry]()
        inputs = {y: node.inputs for node in words for y in node.outputs.values()}
        for entry in reversed(self.entries):
            if isinstance(entry, Tap):
                if entry in wanted or entry.view.buffer in needed:
                    found.add(entry)
                    needed.add(entry.view.buffer)
                    wanted.update(inputs.get(entry, {}).values())
            elif any(view.buffer in needed for view in entry.writes):
                found.add(entry)
                if isinstance(entry, AtenOp | Given):
                    needed -= {view.buffer for view in entry.writes if view.is_whole}
                needed |= {view.buffer for view in _read_for_values(entry)}
        return found

    @cached_property
    def sources(self) -> set[Buffer]:
        """The parameters' own buffers."""
        taps = (tap for x in self.step.parameters for tap in (*x.origins, *x.retired))
        return {tap.view.buffer for tap in taps if not self.writers[tap.view.buffer]}

    @cached_property
    def twins(self) -> list[Twin]:
        twins = self.step.record.twins
        forward = self.sliced(y for y, _ in self.losses) if twins else set()
        passes = (x for x in twins if x.backward in self._numbers[self._rank_of(x.formula)])
        return [*(x for x in twins if not x.backward and x.formula in forward), *passes]

    @cached_property
    def eps(self) -> float:
        """Of the coarsest type on the tape."""
        dtypes = {buffer.dtype for buffer in (*self.writers, *self.readers)}
        floats = (x for x in (torch.float64, *dtypes) if x.is_floating_point)
        return max(float(torch.finfo(x).eps) for x in floats)


def _read_for_values(entry: TapeEntry) -> list[View]:
    """What `copy_` and its like overwrite in full does not matter."""
    if isinstance(entry, AtenOp) and entry.overload.overloadpacket in (aten.copy_, aten.zero_):
        return entry.reads[entry.reads[0].is_whole and not entry.reads[0].stop :]
    return entry.reads
