"""Compiled code runs compiled. What goes on the tape is its uncompiled self, run beside it.

The two get the same inputs, random draws and dys. Their gradients are then compared, so that a
fault of the compiler shows.
"""

import copy
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves

from ...frameworks.plain import Tensor
from ...replay.base import Unreplayable
from ...replay.shadows import is_dense
from ...replay.tape import AtenOp, Line, copying
from ...replay.torch_record import CHOOSERS
from .draws import Draws
from .gradients import tapped
from .mode import StepMode, unobserved
from .reader import address_of, is_inexact, local_of
from .record import Node, Twin
from .scribe import Scribe

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_KINKED = "threshold", "leaky_relu", "max_pool", "where", "topk", "sort", "hard"
FAR = 8
"""Outputs that are further apart, in units of their last place, come from different draws."""


class Compiled:
    """Stands for what a back end made of one graph."""

    def __init__(self, mode: StepMode, graph: Any) -> None:
        """`graph` is about to be compiled, which may change it."""
        self.mode = mode
        self.graph = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
        self.communicates = any(
            "c10d" in str(node.target)
            or "distributed" in str(getattr(node.target, "__module__", ""))
            for node in graph.graph.nodes
        )

    def __call__(self, compiled: Callable[..., Any], *inputs: Any) -> Any:
        mode = self.mode
        scribe = mode.active if mode.is_entered else None
        if not (scribe and (torch.is_grad_enabled() or scribe.local.calls)):
            with mode.lifted():
                return compiled(*inputs)
        tensors = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor)]
        if self.communicates or not all(map(is_dense, tensors)):
            scribe.problem = (
                "its compiled code communicates, or takes tensors of a class of their own"
            )
            return compiled(*inputs)
        run = _Invocation(self, scribe, inputs)
        with run.guarded():
            run.copy_inputs()
        with mode.paused(), _diverted(mode, run.draws.note):
            outputs = compiled(*inputs)
        with run.guarded():
            run.follow(outputs)
        return outputs


@dataclass
class _Invocation:
    owner: Compiled
    scribe: Scribe
    inputs: Sequence[Any]
    draws: Draws = field(default_factory=Draws)
    copies: list[Any] = field(default_factory=list)
    leaves: dict[int, Tensor] = field(default_factory=dict)
    """For each input that needs a gradient, where the uncompiled graph begins."""
    outputs: dict[int, Tensor] = field(default_factory=dict)
    """The uncompiled one in each slot of the compiled node."""
    node: Node = field(default_factory=lambda: Node("torch.compile"))
    has_kinks: bool = False
    eps: float = 0.0
    is_following: bool = False
    gradients: dict[int, Tensor] = field(default_factory=dict)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Unlike the scribe's own guard, this leaves the script's modes and transforms on."""
        try:
            yield
        except Exception as error:
            with self.scribe.guarded():
                raise Unreplayable(f"its compiled code does not run uncompiled: {error}") from error

    def copy_inputs(self) -> None:
        """The graph may write any but a parameter, and must do so only once."""
        with _only(self.owner.mode):
            for k, x in enumerate(self.inputs):
                if isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled():
                    x = self.leaves[k] = unobserved(self._continued, x)
                is_shared = not isinstance(x, torch.Tensor) or isinstance(
                    self.inputs[k], torch.nn.Parameter
                )
                self.copies.append(x if is_shared else _cloned(x))

    def _continued(self, tensor: Tensor) -> Tensor:
        """A leaf for autograd, and the same tensor for the tape."""
        scribe = self.scribe
        scribe.look_around()
        scribe.notice(tensor)
        leaf = tensor.detach().requires_grad_()
        scribe.stand_in(leaf, tensor)
        return leaf

    def follow(self, outputs: Sequence[Any]) -> None:
        scribe, mode = self.scribe, self.owner.mode
        start, devices = len(scribe.entries), _devices(self.inputs)
        with (
            _only(mode),
            torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda"),
            torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x),
            _diverted(mode, self.draws.repeat),
        ):
            own = _FxInterpreter(self.owner, scribe).run(*self.copies)
        ops = (x.overload for x in scribe.entries[start:] if isinstance(x, AtenOp))
        self.has_kinks = any(
            x.overloadpacket in CHOOSERS or any(k in x.name() for k in _KINKED) for x in ops
        )
        dtypes = {
            y.buffer.dtype
            for x in scribe.entries[start:]
            if isinstance(x, AtenOp)
            for y in x.writes
        }
        self.eps = max((torch.finfo(x).eps for x in dtypes if x.is_floating_point), default=0.0)
        unobserved(self._join, list(outputs), list(own))

    def _join(self, outputs: list[Any], own: list[Any]) -> None:
        scribe, given = (
            self.scribe,
            {address_of(x) for x in self.inputs if isinstance(x, torch.Tensor)},
        )
        moment = scribe.look_around(is_taping=True)
        self.node.line, self.node.module = moment.place.line, moment.place.module
        changed = [
            (x, y)
            for x, y in zip(self.inputs, self.copies)
            if isinstance(x, torch.Tensor) and y._version and not isinstance(x, torch.nn.Parameter)
        ]
        pairs = [(x, y) for x, y in zip(outputs, own) if isinstance(x, torch.Tensor)]
        grad_fn = None
        for output, twin in [*changed, *pairs]:
            if self.draws.count and is_inexact(output) and _are_far(output, twin, self.eps):
                raise Unreplayable(
                    "its outputs differ, as they do where the compiler draws its own random numbers"
                )
            base, own_base = (
                x._base if x._is_view() and not _is_compiled(output.grad_fn) else x
                for x in (output, twin)
            )
            if _is_compiled(base.grad_fn) and own_base is not None and own_base.shape == base.shape:
                grad_fn, self.outputs[base.output_nr] = base.grad_fn, own_base
                output, twin = base, own_base
            if address_of(output) not in given or any(output is x for x, _ in changed):
                self._assign(output, twin)
        if grad_fn is not None:
            edges = {k: get_gradient_edge(self.inputs[k]) for k in self.leaves}
            slots = {edge: slot for slot, edge in enumerate(grad_fn.next_functions)}
            places = {k: slots.get((edge.node, edge.output_nr)) for k, edge in edges.items()}
            self.leaves = {slot: self.leaves[k] for k, slot in places.items() if slot is not None}
            grad_fn.metadata[scribe.key] = self.node
            grad_fn.register_prehook(self._before_backward)
            grad_fn.register_hook(self._after_backward)
        self.inputs = self.copies = []

    def _assign(self, tensor: Tensor, twin: Tensor) -> None:
        """The tape takes the one for the other."""
        scribe = self.scribe
        scribe.notice(twin)
        source = scribe.read(twin)
        if twin.is_floating_point() and not self.draws.count:
            tap, own = tapped(scribe, twin)
            compiled = scribe.constant_values(tensor)
            scribe.record.twins.append(Twin(self.node, 0, tap, compiled, own, self.has_kinks))
        scribe.add(copying(source, target := scribe.shadows.wrote(tensor), scribe.line()))
        scribe.on_results(torch.ops.aten.clone.default, None, [tensor])
        if twin.requires_grad:
            scribe.track(target)

    def _before_backward(self, dys: Sequence[Tensor | None]) -> None:
        mode, scribe = self.owner.mode, self.scribe
        if mode.active is not scribe or not scribe.backward:
            self.outputs = {}
            return
        pairs = [
            (y, dys[k]) for k, y in self.outputs.items() if dys[k] is not None and y.requires_grad
        ]
        with self.guarded(), _only(mode):
            ys, own = [y for y, _ in pairs], [_cloned(dy) for _, dy in pairs]
            keeps = torch._C._autograd._get_current_graph_task_keep_graph()
            found = (
                torch.autograd.grad(
                    ys, list(self.leaves.values()), own, retain_graph=keeps, allow_unused=True
                )
                if pairs
                else ()
            )
            self.gradients = {k: dx for k, dx in zip(self.leaves, found) if dx is not None}
            self.outputs = self.outputs if keeps else {}
        self.is_following = mode.local.is_paused = True

    def _after_backward(self, dxs: Sequence[Tensor | None], _dys: Any) -> None:
        if self.is_following:
            self.is_following = self.owner.mode.local.is_paused = False
            unobserved(self._compare, dxs)

    def _compare(self, dxs: Sequence[Tensor | None]) -> None:
        scribe, gradients, self.gradients = self.scribe, self.gradients, {}
        with scribe.guarded():
            scribe.look_around()
            sizes = (float(x.abs().mean()) for x in gradients.values() if x.numel())
            cancelled = self.eps * max(sizes, default=0.0)
            for slot, leaf in self.leaves.items():
                own, dx = gradients.get(slot), dxs[slot]
                if own is None and dx is None:
                    continue
                own = torch.zeros_like(leaf) if own is None else own
                tap, uncompiled = tapped(scribe, own)
                compiled = (
                    torch.zeros_like(uncompiled) if dx is None else scribe.constant_values(dx)
                )
                scribe.record.twins.append(
                    Twin(
                        self.node,
                        scribe.backward or 0,
                        tap,
                        compiled,
                        uncompiled,
                        self.has_kinks,
                        cancelled * own.numel() ** 0.5,
                    )
                )
                if dx is not None:
                    scribe.add(
                        copying(
                            replace(tap.view, stop=None),
                            scribe.shadows.wrote(local_of(dx)),
                            scribe.line(),
                        )
                    )


class _FxInterpreter(torch.fx.Interpreter):  # type: ignore[misc]
    """Tells the scribe each op's line and module."""

    def __init__(self, owner: Compiled, scribe: Scribe) -> None:
        super().__init__(owner.graph)
        self.scribe, self.extra_traceback = scribe, False

    def run_node(self, node: Any) -> Any:
        scribe, outer = self.scribe, self.scribe.origin
        paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        scribe.origin = _line_of(node), _module_of(paths[-1]) if paths else ""
        try:
            return super().run_node(node)
        finally:
            scribe.origin = outer


def _line_of(node: Any) -> Line:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    users = [(file, int(line)) for file, line in frames if not file.startswith(torch.__path__[0])]
    return users[-1] if users else ("", 0)


def _module_of(source: str) -> str:
    """From the way to it, as in `L['self'].blocks[0].mlp`."""
    parts = re.findall(r"\w+", source)
    return ".".join(x for x in parts if x not in ("L", "G", "self", "getattr", "_modules", "fn"))


def _is_compiled(grad_fn: Any) -> bool:
    return isinstance(grad_fn, BackwardCFunction) and hasattr(grad_fn._forward_cls, "_aot_id")


def _are_far(a: Tensor, b: Tensor, eps: float) -> bool:
    a, b = (torch.view_as_real(x) if x.is_complex() else x for x in (a.detach(), b.detach()))
    a, b = (x.double().nan_to_num(0, 0, 0) for x in (a, b))
    return bool(
        a.shape != b.shape
        or torch.dist(a, b) > max(1e-3, FAR * eps) * b.norm() + 1e-6 * a.numel() ** 0.5
    )


def _cloned(tensor: Tensor) -> Tensor:
    """With its strides, on which a graph's views rely."""
    if tensor.is_contiguous() or 0 in tensor.stride():
        return tensor.clone()
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _devices(inputs: Sequence[Any]) -> list[Any]:
    return list({x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda})


@contextmanager
def _only(mode: StepMode) -> Iterator[None]:
    """The script's own modes must not see its ops twice."""
    with torch.utils._python_dispatch._disable_current_modes():
        mode.enter()
        try:
            yield
        finally:
            mode.leave()


@contextmanager
def _diverted(mode: StepMode, diversion: Callable[..., Any]) -> Iterator[None]:
    outer, mode.local.diversion = mode.local.diversion, diversion
    try:
        yield
    finally:
        mode.local.diversion = outer
