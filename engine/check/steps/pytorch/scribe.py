"""Putting a script's ops, kernels and collectives on a step's tape.

Each method here that takes `run` calls it exactly once, and whatever else goes wrong is kept in
`problem`. Nothing may be raised into the script.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from .....kernels.errors import printable
from ...definitions import Definition, callers
from ...frameworks.plain import Tensor
from ...replay.base import FEW, Unreplayable, place
from ...replay.shadows import is_dense
from ...replay.tape import Line, StopGradient
from ...replay.torch_record import BLANKS, aten, is_random, mutated_by
from .collectives import Channels
from .reader import Moment, Reader, address_of, changes_of, is_freed, is_inexact, local_of
from .record import Activation, Node, NodeGradient, Receive, Send

Action = Callable[[], Any]
_OVERWRITERS = {aten.copy_, aten.fill_, aten.zero_, aten._foreach_copy_, aten._foreach_zero_}
_VENDORS = "mkldnn", "cudnn", "miopen"
_IDLE_OPS = 5000
"""Under `no_grad` before a forward, this many may be a solver's. More are an evaluation."""
_SWEEP = 2**24
"""Shadows of freed storages are dropped each time that this many more elements have been seen."""


class Scribe(Reader):
    def __init__(self, channels: Channels) -> None:
        super().__init__()
        self.problem = ""
        self.backward: int | None = None
        """The number of the pass that is running."""
        self.is_distributed = self.has_been_live = False
        self.has_sharding = self.has_older_nodes = self.is_transformed = False
        self.is_cut = False
        """Whether the tape began in the middle of a forward."""
        self.idle_ops = 0
        self.has_pending = False
        """Whether a gradient is on its way to the optimizer."""
        self.draws: list[str] | None = None
        self.communicating: set[Definition] = set()
        self.activations: list[Activation] = []
        self.on_growth: Callable[[], None] = lambda: None
        self.leaf_hooks: dict[int, list[Definition]] = {}
        self.on_write: Callable[[Any, Sequence[Any], list[Tensor]], None] = lambda *_: None
        """Before an op writes in place, between passes. A collective's op is None."""
        self.origin: tuple[Line, str] | None = None
        """The line and the module that a compiled graph's op came from."""
        self.channels, self._swept = channels, 0
        self._recomputed: dict[Node, dict[StopGradient, bool]] = {}

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
                yield
        except Exception as error:
            if __import__("os").environ.get("DBG"):
                __import__("traceback").print_exc()
            is_known = isinstance(error, Unreplayable)
            why = str(error) if is_known else f"recording it raised {error!r}"
            self.problem = self.problem or printable(why.partition("\n")[0])

    def look_around(self, *, is_taping: bool | None = None) -> Moment:
        local, here = self.local, self.places.here()
        if self.origin and self.origin[0][0]:
            here = replace(
                here, line=self.origin[0], module=self.origin[1] or here.module, code=None
            )
        running = torch._C._current_autograd_node() if self.backward else None
        is_backward = bool(self.backward) and torch._C._current_graph_task_id() >= 0
        local.moment = Moment(
            here,
            torch.is_grad_enabled() if is_taping is None else is_taping,
            local.calls[-1] if local.calls else None,
            running and self.node_of(running),
            is_backward,
            _is_transformed(),
        )
        self.has_sharding |= here.is_sharding
        if local.moment.is_taping or local.calls or is_backward:
            local.region = None
        elif not local.region:
            local.region = Node("", local.moment.place.line, here.module)
        return local.moment

    # Ops

    def on_op(self, op: Any, args: Any, kwargs: Any, run: Action) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        enter, is_idle = None, False
        with self.guarded():
            is_idle = self.is_idle(tensors)
            enter = None if is_idle else self._before(op, args, kwargs, tensors)
        result = run()
        with self.guarded():
            results = [y for y in tree_leaves(result) if isinstance(y, torch.Tensor)]
            self.on_results(op, tensors[0] if tensors and not is_idle else None, results)
            if is_idle:
                return result
            if enter:
                enter(result)
            self._after(op, args, kwargs, results)
        return result

    def is_idle(self, tensors: Sequence[Tensor]) -> bool:
        """Whether an op has nothing to do with a step, as those that prepare the data have not."""
        if self.is_live or self.backward or self.local.calls or self.draws is not None:
            return False
        if (
            self.is_distributed
            or any(x.requires_grad or not is_dense(x) for x in tensors)
            or _is_transformed()
        ):
            return False
        return not any(self.is_wanted(x) or self.shadows.find(x) for x in tensors)

    def on_wrappers(self, args: Any, kwargs: Any) -> None:
        """A subclass is about to turn an op into ops on its parts, which autograd never sees."""
        with self.guarded():
            moment = self.look_around()
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, torch.Tensor):
                    self.notice(tensor)
                    self.is_live |= tensor.requires_grad and moment.is_taping and not self.backward

    def _before(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """What will enter the op once it has run, or None if it stays off the tape."""
        moment = self.look_around()
        is_cast = op is aten._to_copy.default and _is_autocasts(args[0])
        if is_cast:  # it is cached, and under `no_grad` some releases cache it with no gradient
            self.local.moment = moment = replace(moment, is_taping=True)
        for tensor in tensors:
            self.notice(tensor)
        self._note_backward_code(op, tensors, moment)
        is_view = op.is_view and op is not aten.view.dtype
        if is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in BLANKS:
            return None
        mutated = list(filter(is_dense, mutated_by(op, args, kwargs)))
        if mutated and self._ends_a_collective(op, mutated[0], tensors):
            return None
        if mutated and not (moment.call or moment.is_backward):
            self.on_write(op, args, mutated)
        is_tracked = moment.is_taping and any(x.requires_grad for x in tensors)
        is_forward = (is_tracked and not is_cast) or moment.is_transformed
        self.is_live |= is_forward and not moment.is_backward
        self.has_been_live |= self.is_live
        if not self._is_recorded(op, tensors, mutated, moment):
            for tensor in mutated:
                self.blanks.pop(address_of(tensor), None)
                if buffer := self.shadows.find(tensor):
                    self.forget(buffer)
            return None
        if not (all(map(is_dense, tensors)) and _runs_on_host(op)):
            return self._as_opaque(op, tensors, mutated, f"{_name(op)} has no float64 form")
        outs = tree_leaves([kwargs.get(x.name) for x in op._schema.arguments if x.is_out])
        overwritten = mutated if op.overloadpacket in _OVERWRITERS else outs
        for tensor in mutated if is_tracked else ():
            if not tensor.requires_grad:
                self.cut_off(tensor)

        def view(tensor: Tensor) -> Any:
            is_own = _among(tensor, mutated) or op is aten.view.dtype
            return self.read(tensor, is_overwritten=_among(tensor, overwritten), is_own=is_own)

        given = tree_map_only(torch.Tensor, view, (args, kwargs))
        if is_random(op, args, kwargs) and _draws_inside(op, tensors):
            return self._as_opaque(op, tensors, mutated, f"{_name(op)} draws its random numbers")

        def enter(result: Any) -> None:
            try:
                self.enter(op, (args, kwargs), given, result)
            except Unreplayable as problem:
                self._as_opaque(op, tensors, mutated, str(problem))(result)
            self._note_answer(result)

        return enter

    def _ends_a_collective(self, op: Any, target: Tensor, tensors: list[Tensor]) -> bool:
        """gloo copies some results into place, and averages them, as they are waited for."""
        if self.shadows.find(target) not in self.arrivals:
            return False
        is_waiting = next(callers()).f_code.co_filename.endswith("distributed_c10d.py")
        return is_waiting or (op is aten.copy_.default and not self.is_wanted(tensors[1]))

    def _is_recorded(
        self, op: Any, tensors: list[Tensor], mutated: list[Tensor], moment: Moment
    ) -> bool:
        if moment.is_backward and self.is_cut and not (moment.call or moment.node):
            running = torch._C._current_autograd_node()
            if running and running._sequence_nr() < max(self.first_nodes.values()):
                return False
        if moment.node and moment.node.is_call and not moment.is_taping:
            return True
        is_active = moment.is_taping or self.is_live or moment.is_backward or self.is_distributed
        is_active |= moment.place.is_sharding
        if not (is_active or self.has_pending or moment.call):
            self.idle_ops += any(map(self.is_wanted, tensors))
            is_active = self.idle_ops < _IDLE_OPS and self.shadows.elements < _SWEEP
        if moment.call:
            return self.is_live or moment.is_backward or self.is_distributed
        if not (moment.is_backward or moment.place.is_sharding or moment.is_transformed):
            if any(map(self.is_parameter, mutated)):  # as it is initialised or updated
                return False
        is_scratch = op.overloadpacket is aten.zeros and self.is_live  # a kernel may fill it
        return is_active and (is_scratch or any(map(self.is_wanted, tensors)))

    def _after(self, op: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        moment = self.local.moment
        if op.overloadpacket in BLANKS and is_dense(results[0]):
            is_modelled = any(self.is_wanted(x) for x in args[:1] if isinstance(x, torch.Tensor))
            is_suspect = self.is_live or moment.is_backward or moment.call or is_modelled
            line = moment.place.line if is_suspect and is_inexact(results[0]) else None
            self.blanks[address_of(results[0])] = StorageWeakRef(results[0].untyped_storage()), line
        if node := self._hand_written(moment):
            is_brought_in = op is aten.lift_fresh.default and is_inexact(results[0])
            if is_brought_in and (
                results[0].numel() > FEW or not results[0].untyped_storage().resizable()
            ):
                node.opaque = node.opaque or "some of its tensors are computed outside PyTorch"
            elif moment.place.lets_values_out:
                node.opaque = node.opaque or "some of its values leave their tensors"
        if self.draws is not None and is_random(op, args, kwargs):
            drawn = local_of(results[-1]).detach().cpu().reshape(-1)[:4096].bfloat16()
            self.draws.append(hashlib.sha1(drawn.view(torch.int16).numpy()).hexdigest()[:16])
        if self.shadows.elements > self._swept + _SWEEP or not len(self.entries) % 4096:
            self._swept = self.shadows.elements
            self.sweep()
        self.on_growth()

    def _hand_written(self, moment: Moment) -> Node | None:
        node = moment.call or moment.node
        return node if node and node.definition else None

    def _note_answer(self, result: Any) -> None:
        if node := self._hand_written(self.local.moment):
            node.branches |= isinstance(result, bool | float)
            if isinstance(result, float):
                node.opaque = node.opaque or "some of its values leave their tensors"

    def _note_backward_code(self, op: Any, tensors: list[Tensor], moment: Moment) -> None:
        """The user's code in a backward is a hook, or a function's own."""
        if not (moment.is_backward and moment.place.code) or moment.call:
            return
        node, line = moment.node, moment.place.line
        if node and node in self._recomputed:
            stops = self._recomputed[node]
            if op.overloadpacket is aten.detach and moment.is_taping and tensors[0].requires_grad:
                stops[StopGradient(line, is_inner=True)] = True
            stop = StopGradient(line, False, is_inner=True)
            stops[stop] = stops.get(stop, True) and not moment.is_taping
        is_own = node in self._recomputed and node and node.definition
        if not (is_own or moment.is_taping or op.is_view):
            leaf = getattr(torch._C._current_autograd_node(), "variable", None)
            hooks = (
                node.hooks if node else self.leaf_hooks.setdefault(getattr(leaf, "_cdata", 0), [])
            )
            if moment.place.function not in hooks:
                hooks.append(moment.place.function)

    def _as_opaque(self, op: Any, tensors: list[Tensor], mutated: list[Tensor], why: str) -> Any:
        """PyTorch's own derivative of it is then taken at its word."""
        moment = self.local.moment
        node = Node(_name(op), moment.place.line, moment.place.module, parent=moment.call)
        node.opaque = why
        for slot, tensor in enumerate(x for x in tensors if x.requires_grad or moment.call):
            if is_dense(tensor) and is_inexact(tensor):
                node.inputs[slot] = self.tap(self.read(tensor))

        def enter(result: Any) -> None:
            near = f" near {place(*node.line)}" * bool(node.line[0])
            results = [y for y in tree_leaves(result) if isinstance(y, torch.Tensor)]
            for slot, y in enumerate([*results, *mutated]):
                if is_dense(y):
                    self.give(
                        view := self.shadows.wrote(y), f"a result of {node.name}{near}: {why}"
                    )
                    if (
                        is_inexact(y) and slot < len(results) and not moment.is_backward
                    ) or moment.is_taping:
                        node.outputs[slot], self.makers[view.buffer] = self.tap(view), node
            node.fingerprint = _fingerprint(results)
            self.record.nodes.append(node)

        return enter

    # Kernels and collectives

    def on_launch(self, launch: Any, run: Action) -> Any:
        given = None
        with self.guarded():
            moment, tensors = self.look_around(), launch.found(torch.Tensor)
            for tensor in tensors:
                self.notice(tensor)
            self.is_live |= moment.is_taping and any(x.requires_grad for x in tensors)
            if self._is_recorded(aten.clone.default, tensors, [], moment):
                given = launch.mapped(torch.Tensor, lambda _, tensor: self._operand(tensor))
        result = run()
        with self.guarded():
            if given:
                self.enter_launch(launch, given)
            for tensor in () if given else launch.found(torch.Tensor):
                self.blanks.pop(address_of(tensor), None)
                if buffer := self.shadows.find(tensor):
                    self.forget(buffer)
        return result

    def _operand(self, tensor: Tensor) -> Any:
        is_blank = address_of(tensor) in self.blanks and not self.shadows.find(tensor)
        self.shadows.view(tensor, is_new=is_blank)
        self.blanks.pop(address_of(tensor), None)
        return self.read(tensor, is_overwritten=is_blank)

    def on_collective(self, op: Any, args: Any, kwargs: Any, run: Action) -> Any:
        exchange = None
        with self.guarded():
            moment = self.look_around()
            if node := moment.call or moment.node:
                self.communicating.update(x.definition for x in node.lineage if x.definition)
            exchange = self.channels.count(op, args, kwargs)
            # Weights that are made alike at the start are no part of a step.
            is_wanted = bool(exchange and (self.has_been_live or exchange.kind != "broadcast"))
            for channel, tensor in exchange.sends() if exchange and is_wanted else ():
                if exchange and is_inexact(tensor):
                    self.add(Send(channel, self._sent(tensor, exchange.operands[1])))
            if exchange and exchange.operands[0] is not None:  # before it starts to write them
                self._await(exchange, None, is_wanted)
        result = run()
        with self.guarded():
            if exchange and exchange.operands[0] is None:
                self._await(exchange, result, is_wanted)
        return result

    def _sent(self, part: Tensor, inputs: Any) -> Any:
        """A part is cut out below autograd, so its stop-gradient is that of the whole."""
        whole = next(x for x in tree_leaves(inputs) if address_of(x) == address_of(part))
        self.notice(whole)
        view = self.read(whole, is_own=True)
        return replace(self.shadows.view(part), buffer=self.read(whole).buffer, stop=view.stop)

    def _await(self, exchange: Any, result: Any, is_wanted: bool) -> None:
        receives = list(exchange.receives(result))
        if not self.local.moment.is_backward:
            self.on_write(None, (), [tensor for _, tensor in receives])
        targets = []
        for channels, tensor in receives:
            if is_wanted and is_inexact(tensor):
                if result is not None and not self.shadows.find(tensor):
                    self.shadows.view(tensor)
                targets.append((channels, self.read(tensor, is_overwritten=True, is_own=True)))
            elif buffer := self.shadows.find(tensor):
                self.forget(buffer)
            self.blanks.pop(address_of(tensor), None)
        for channels, view in targets:
            self.tainted.add(view.buffer)
            receive = Receive(channels, replace(view, stop=None), exchange.reduction)
            self.arrivals[view.buffer].append((receive, self.scope))

    # Functions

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
                view = self.alias(y, when_viewed=_among(y, list(inputs.values())))
            self.tainted.add(view.buffer)
            views[slot] = view
            if is_taping and any(x.requires_grad for x in given):
                self.track(view)
        node.exits = {slot: self.tap(tap.view) for slot, tap in node.inputs.items()}
        node.outputs = {slot: self.tap(view) for slot, view in views.items()}
        node.fingerprint = _fingerprint(list(tensors.values()))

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
                        Activation(path, tap, self.constant_values(local), is_input)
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


def _is_transformed() -> bool:
    """A mode sees nothing else of `torch.func.grad` than that it turns these hooks off."""
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is not None


def _name(op: Any) -> str:
    return str(op.overloadpacket.__name__)


@cache
def _runs_on_host(op: Any) -> bool:
    has_kernel = torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), "CPU")
    return bool(has_kernel) and not any(vendor in op.name() for vendor in _VENDORS)


def _draws_inside(op: Any, tensors: list[Tensor]) -> bool:
    has_one_draw = len(op._schema.returns) == 1 and not any(x.requires_grad for x in tensors)
    return not (
        has_one_draw or op.overloadpacket in (aten.native_dropout, aten.bernoulli)
    ) and not _name(op).endswith(("_", "_like"))


def _is_autocasts(tensor: Tensor) -> bool:
    """Autocast turns itself off while it casts."""
    if not (tensor.requires_grad and not tensor._is_view() and tensor.is_leaf):
        return False
    torch.autocast_increment_nesting()
    is_inside = torch.autocast_decrement_nesting() > 0
    return bool(is_inside and not torch.is_autocast_enabled(tensor.device.type))


def _among(tensor: Tensor, others: Sequence[Any]) -> bool:
    return any(tensor is other for other in others)


def _fingerprint(tensors: Sequence[Tensor]) -> float:
    floats = (x for x in tensors if is_dense(x) and x.is_floating_point() and not is_freed(x))
    return sum(float(x.detach().abs().sum(dtype=torch.float32)) for x in floats)
