"""Putting a script's ops, kernels and collectives on a step's tape.

Each method here that takes `run` calls it exactly once, and whatever else goes wrong is kept in
`problem`. Nothing may be raised into the script.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

from .....kernels.errors import printable
from ...definitions import Definition, callers
from ...frameworks.plain import Tensor
from ...replay.base import FEW, Unreplayable, place
from ...replay.shadows import is_dense
from ...replay.tape import Line, StopGradient, View
from ...replay.torch_record import BLANKS, aten, is_random, mutated_by
from .collectives import Channels
from .reader import Moment, Reader, address_of, is_freed, is_inexact, local_of
from .record import Escape, ModuleActivation, Node, Receive, Send

Action = Callable[[], Any]
_OVERWRITERS = {aten.copy_, aten.fill_, aten.zero_, aten._foreach_copy_, aten._foreach_zero_}
_VENDORS = "mkldnn", "cudnn", "miopen"
_IDLE_OPS = 5000
"""Under `no_grad` before a forward, this many may be a solver's. More are an evaluation."""
_SWEEP = 2**24
"""Shadows of freed storages are dropped each time that this many more elements have been seen."""


class OpScribe(Reader):
    def __init__(self, channels: Channels) -> None:
        super().__init__()
        self.problem = ""
        self.backward: int | None = None
        """The number of the pass that is running."""
        self.is_distributed = self.has_been_live = False
        self.has_sharding = self.has_older_nodes = self.is_transformed = False
        self.is_cut = False
        """Whether the tape began in the middle of a forward."""
        self.shards: list[Tensor] = []
        """A sharded model's own parameters, which stand in for an optimizer's if there is none."""
        self.idle_ops = 0
        self.has_pending = False
        """Whether a gradient is on its way to the optimizer."""
        self.draws: list[str] | None = None
        self.communicating: set[Definition] = set()
        self.solvers: set[Definition] = set()
        self.activations: list[ModuleActivation] = []
        self.on_growth: Callable[[], None] = lambda: None
        self.leaf_hooks: dict[int, list[Definition]] = {}
        self.on_write: Callable[[Any, Sequence[Any], list[Tensor]], None] = lambda *_: None
        """Before an op writes in place, between passes. A collective's op is None."""
        self.origin: tuple[Line, str] | None = None
        """The line and the module that a compiled graph's op came from."""
        self.channels, self._swept = channels, 0
        self._recomputed: dict[Node, dict[StopGradient, bool]] = {}

    @property
    def has_shards(self) -> bool:
        """Whether what an optimizer holds may get its gradient by way of other leaves."""
        return self.is_distributed or self.has_sharding

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
                yield
        except Exception as error:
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
        for shard in self.places.new_parameters() if here.is_sharding else ():
            self.shards.append(shard)
            self.hold(shard)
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
        if _has_group() or _is_transformed():
            return False
        if any(x.requires_grad or not is_dense(x) for x in tensors):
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
            is_own = among(tensor, mutated) or op is aten.view.dtype
            return self.read(tensor, is_overwritten=among(tensor, overwritten), is_own=is_own)

        given = tree_map_only(torch.Tensor, view, (args, kwargs))
        if is_random(op, args, kwargs) and _draws_inside(op, tensors):
            return self._as_opaque(op, tensors, mutated, f"{_name(op)} draws its random numbers")

        def enter(result: Any) -> None:
            try:
                self.enter(op, (args, kwargs), given, result)
            except Unreplayable as problem:
                self._as_opaque(op, tensors, mutated, str(problem))(result)
            self._note_answer(result)
            if isinstance(result, float) and is_tracked:
                self._note_escape(given[0][0], result)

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
        is_plain = not (moment.is_backward or moment.place.is_sharding or moment.is_transformed)
        if is_plain and any(map(self.is_parameter, mutated)):  # as it is initialised or updated
            return False
        is_scratch = op.overloadpacket is aten.zeros and self.is_live  # a kernel may fill it
        return is_active and (is_scratch or any(map(self.is_wanted, tensors)))

    def _after(self, op: Any, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        moment = self.local.moment
        if op.overloadpacket in BLANKS and is_dense(results[0]):
            is_modelled = any(self.is_wanted(x) for x in args[:1] if isinstance(x, torch.Tensor))
            is_users = not next(callers()).f_code.co_filename.startswith(torch.__path__[0])
            is_suspect = moment.call or (is_users and (self.is_live or is_modelled))
            is_suspect = is_suspect or moment.is_backward
            line = moment.place.line if is_suspect and is_inexact(results[0]) else None
            self.blanks[address_of(results[0])] = StorageWeakRef(results[0].untyped_storage()), line
        if op is aten.lift_fresh.default:
            self._note_copied_numbers(results[0])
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
            node.branches += isinstance(result, bool | float)
            if node.definition and node.is_solver:
                self.solvers.add(node.definition)
            if isinstance(result, float):
                node.opaque = node.opaque or "some of its values leave their tensors"

    def _note_escape(self, view: View, value: float) -> None:
        moment = self.local.moment
        if self.is_live and not (moment.call or moment.is_backward):
            self.record.escapes.append(Escape(self.tap(view), value))

    def _note_copied_numbers(self, tensor: Tensor) -> None:
        """`torch.tensor([a, b])` reads its elements out of sight, so they are known by value."""
        if self.is_live and tensor.is_floating_point() and tensor.numel() <= FEW:
            numbers = set(tensor.reshape(-1).tolist())
            for buffer in self.tainted & self.shadows.known.keys():
                if buffer.size == 1 and (value := self.shadows.known[buffer].item()) in numbers:
                    self._note_escape(View.whole(buffer), value)
                    self.tainted.add(self.read(tensor, is_own=True).buffer)  # to see its uses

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
            node.fingerprint = fingerprint(results)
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


def _has_group() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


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


def among(tensor: Tensor, others: Sequence[Any]) -> bool:
    return any(tensor is other for other in others)


def fingerprint(tensors: Sequence[Tensor]) -> float:
    floats = (x for x in tensors if is_dense(x) and x.is_floating_point() and not is_freed(x))
    return sum(float(x.detach().abs().sum(dtype=torch.float32)) for x in floats)
