"""Putting calls of functions and modules on a step's tape, with the gradients of their nodes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...frameworks.plain import Tensor
from ...replay.shadows import is_dense
from .ops import OpScribe, among, fingerprint
from .reader import changes_of, is_freed, is_inexact, local_of
from .record import ModuleActivation, Node, NodeGradient


class Scribe(OpScribe):
    def begin_call(self, node: Node, context: Any, args: Sequence[Any], is_taping: bool) -> None:
        with self.guarded():
            moment = self.look_around(is_taping=is_taping)
            node.line, node.module, node.parent = (
                moment.place.line,
                moment.place.module,
                moment.call,
            )
            tensors = [x for x in args if isinstance(x, torch.Tensor)]
            node.is_taped = any(x.requires_grad for x in tensors)
            self.is_live |= is_taping and not moment.is_backward
            if self.is_live or moment.is_backward or self.is_distributed:
                for slot, tensor in enumerate(tensors):
                    self.notice(tensor)
                    local = local_of(tensor)
                    is_known = is_dense(local) and (
                        self.is_wanted(local) or self.shadows.find(local)
                    )
                    if is_known and is_inexact(local) and not is_freed(local):
                        node.inputs[slot] = self.tap(self.read(local))
                self.record.nodes.append(node)
            if context is not None:
                context.metadata[self.key] = node
        self.local.calls.append(node)

    def end_call(self, node: Node, args: Sequence[Any], result: Any, is_taping: bool) -> None:
        with self.guarded():
            moment = self.look_around(is_taping=False)
            if self.is_live or moment.is_backward or self.is_distributed:
                given = [x for x in args if isinstance(x, torch.Tensor)]
                outputs = result if isinstance(result, tuple) else (result,)
                self._enter_outputs(node, given, outputs, is_taping)
        self.local.calls.pop()

    def _enter_outputs(
        self, node: Node, given: list[Tensor], outputs: Sequence[Any], is_taping: bool
    ) -> None:
        tensors = {k: local_of(y) for k, y in enumerate(outputs) if isinstance(y, torch.Tensor)}
        tensors = {
            k: y for k, y in tensors.items() if is_inexact(y) and is_dense(y) and not is_freed(y)
        }
        inputs = {slot: local_of(given[slot]) for slot in node.inputs}
        for tensor in inputs.values():  # a kernel may have written it
            if not is_freed(tensor):
                self.read(tensor)
        start = self._position_of(next(iter(node.inputs.values()), None))
        written = {x.buffer for entry in self.entries[start:] for x in changes_of(entry)}
        views = {}
        for slot, y in tensors.items():
            view = replace(self.read(y), stop=None)
            is_passed_on = any(view.buffer is x.view.buffer for x in node.inputs.values())
            if is_passed_on and node.definition and view.buffer not in written:
                view = self.alias(y, when_viewed=among(y, list(inputs.values())))
            self.tainted.add(view.buffer)
            views[slot] = view
            if is_taping and any(x.requires_grad for x in given):
                self.track(view)
        node.exits = {slot: self.tap(tap.view) for slot, tap in node.inputs.items()}
        node.outputs = {slot: self.tap(view) for slot, view in views.items()}
        node.fingerprint = fingerprint(list(tensors.values()))

    def _position_of(self, entry: Any) -> int:
        positions = range(len(self.entries) - 1, -1, -1) if entry else ()
        return next((k for k in positions if self.entries[k] is entry), len(self.entries))

    def on_module(self, module: Any, args: Sequence[Any], outputs: Sequence[Any]) -> None:
        with self.guarded():
            moment = self.look_around()
            if moment.is_backward or not self.is_live:
                return
            path, depth = moment.place.module, moment.place.depth
            given = [
                (x, True) for x in args if depth == 1 and not getattr(x, "requires_grad", True)
            ]
            first = [
                (y, False) for y in outputs if isinstance(y, torch.Tensor) and y.is_floating_point()
            ][:1]
            for tensor, is_input in [*given, *first]:
                if is_dense(local := local_of(tensor)):
                    tap = self.tap(self.read(local))
                    self.activations.append(
                        ModuleActivation(path, tap, self.constant_values(local), is_input)
                    )

    def watch_node(self, grad_fn: Any, unobserved: Callable[..., Any]) -> list[Any]:
        """Tap the gradients that it takes and gives. Returns the handles of the hooks."""
        if not (node := self.node_of(grad_fn)):
            return []
        handles = [grad_fn.register_prehook(partial(unobserved, self._enter_dys, node))]
        if node.inputs:
            slots = [k for k, (earlier, _) in enumerate(grad_fn.next_functions) if earlier]
            places = dict(zip(slots, slots if node.is_call else range(len(slots))))
            node.wanted = list(places.values())
            handles.append(
                grad_fn.register_hook(partial(unobserved, self._enter_dxs, node, places))
            )
        return handles

    def on_inner_backward(self) -> None:
        running = torch._C._current_autograd_node()
        if running and (node := self.node_of(running)):
            node.recomputes = True

    def _enter_dys(self, node: Node, dys: Sequence[Tensor | None]) -> None:
        with self.guarded():
            self.look_around()
            node.dys += self._flows({k: dy for k, dy in enumerate(dys) if k in node.outputs})
            if node.is_call:
                self._recomputed[node] = {}

    def _enter_dxs(self, node: Node, places: dict[int, int], dxs: Any, _dys: Any) -> None:
        with self.guarded():
            self.look_around()
            node.dxs += self._flows({places[k]: dx for k, dx in enumerate(dxs) if k in places})
            stops = self._recomputed.pop(node, {})
            if node.recomputes:
                self.record.recomputed_stops += (stop for stop, holds in stops.items() if holds)

    def _flows(self, gradients: dict[int, Tensor | None]) -> list[NodeGradient]:
        found = ((slot, local_of(x)) for slot, x in gradients.items() if x is not None)
        dense = [(slot, x) for slot, x in found if is_dense(x)]
        return [NodeGradient(slot, self.tap(self.read(x)), self.backward or 0) for slot, x in dense]
