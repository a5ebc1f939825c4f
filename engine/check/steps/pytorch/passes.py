"""Putting a backward pass on the tape: its outputs, its dys and the nodes that it runs."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.graph import GradientEdge

from ...frameworks.plain import Tensor
from ...frameworks.torch_graph import nodes_behind
from ...replay.base import Unreplayable
from ...replay.shadows import is_dense
from ...replay.tape import Tap
from .gradients import aligned, batches_of
from .mode import unobserved
from .reader import is_inexact, leaf_of, local_of
from .record import BackwardPass, Parameter
from .scribe import Scribe

_ACCUMULATOR = torch._C._functions.AccumulateGrad
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


class Pass:
    """An outermost one, with those that run inside it."""

    def __init__(self, scribe: Scribe, number: int, args: Sequence[Any]) -> None:
        """`args` are those of PyTorch's engine."""
        self.scribe, self.outputs, self.dys, self.inputs = scribe, args[0], args[1], args[4]
        self.backward = BackwardPass(number, [], [], scribe.places.here().line)
        self.outside: set[int] = set()
        """The leaves that nodes older than the tape lead to."""
        self._hooks: list[Any] = []

    def begin(self) -> list[Tensor]:
        """Returns the leaves that it may reach."""
        scribe, backward = self.scribe, self.backward
        scribe.look_around(is_taping=True)
        if any(isinstance(y, GradientEdge) for y in self.outputs):
            raise Unreplayable("its backward starts from the edges of a graph")
        scribe.is_transformed = any(map(_is_transformed, self.outputs))
        for y, dy in zip(self.outputs, self.dys):
            scribe.notice(y)
            if dy is not None and is_dense(local_of(y)):
                backward.outputs.append(scribe.tap(scribe.read(local_of(y))))
                scribe.tainted.add(scribe.read(local_of(dy), is_own=True).buffer)
                backward.dys.append(aligned(scribe, dy, y, self._batches)[0])
        chosen = {x._cdata for x in self.inputs if isinstance(x, torch.Tensor)}
        return [x for x in self._walk(self.outputs) if not chosen or x._cdata in chosen]

    def begin_inner(self, outputs: Sequence[Any], accumulates: bool) -> list[Tensor]:
        """Returns the leaves that it adds to, but for those that a checkpoint has just made."""
        scribe = self.scribe
        scribe.look_around(is_taping=True)
        for output in outputs:
            if isinstance(output, torch.Tensor):
                scribe.notice(output)
        leaves = self._walk(outputs)
        if not accumulates:
            return []
        scribe.on_inner_backward()
        known = scribe.forward_leaves
        return [x for x in leaves if isinstance(x, torch.nn.Parameter) or leaf_of(x) in known]

    def end(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def returned(
        self, gradients: Sequence[Tensor | None], keeps_values: bool
    ) -> Iterator[tuple[int, Parameter]]:
        """The inputs of an `autograd.grad`, by address, each with its result."""
        scribe = self.scribe
        pairs = [(x, dx) for x, dx in zip(self.inputs, gradients) if isinstance(x, torch.Tensor)]
        names = scribe.places.names_of(x for x, _ in pairs)
        for k, (x, dx) in enumerate(pairs):
            origins = self._origins_of(x)
            if origins is not None and x._cdata not in self.outside and is_inexact(x):
                parameter = Parameter(names.get(id(x), f"input {k}"), tuple(x.shape), origins)
                if dx is not None:
                    parameter.gradient, parameter.shipped = aligned(scribe, dx, x, self._batches)
                if keeps_values:
                    parameter.values = local_of(x).detach().to("cpu", copy=True)
                yield x._cdata, parameter

    @property
    def _batches(self) -> dict[int, int]:
        return batches_of([*self.outputs, *(dy for dy in self.dys if dy is not None)])

    def _walk(self, outputs: Sequence[Any]) -> list[Tensor]:
        scribe, leaves, older = self.scribe, [], []
        for node in nodes_behind(outputs):
            if isinstance(node, _ACCUMULATOR):
                leaves.append(node.variable)
            elif scribe.is_older(node):
                older.append(GradientEdge(node, 0))
            else:
                self._hooks += scribe.watch_node(node, unobserved)
        behind = (x for x in nodes_behind(older) if isinstance(x, _ACCUMULATOR))
        self.outside.update(node.variable._cdata for node in behind)
        scribe.has_older_nodes |= bool(older)
        return leaves

    def _origins_of(self, tensor: Tensor) -> list[Tap] | None:
        if _is_transformed(tensor) or tensor.is_leaf:
            leaf = local_of(tensor) if _is_transformed(tensor) else tensor
            return list(self.scribe.origins[leaf_of(leaf)])
        node, slot = self.scribe.node_of(tensor.grad_fn), tensor.output_nr
        return [node.outputs[slot]] if node and slot in node.outputs else None
