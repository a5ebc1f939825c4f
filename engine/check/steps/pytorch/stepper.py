"""Cutting a script's run into steps, and recording those that are due.

A step ends where an optimizer takes its gradients or, in a script that has none, with each pass.
Steps that are due in a row share one tape, since a graph or a cache may outlast a step.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch.autograd.graph import GradientEdge

from ...definitions import Definition
from ...frameworks.plain import Tensor
from ...frameworks.torch_graph import nodes_behind
from ...replay.base import Unreplayable, place
from ...replay.shadows import is_dense
from ...replay.tape import Tap
from ..ledger import CHEAP, Ledger, is_due
from .collectives import Channels
from .gradients import (
    Pending,
    aligned,
    batches_of,
    holds_gradient_in,
    is_linear,
    masters_for,
    on_host,
)
from .mode import StepMode, is_capturing, unobserved
from .reader import address_of, is_inexact, leaf_of, local_of
from .record import NOWHERE, Backward, Parameter, Step
from .scribe import Scribe

BYTES = 8
"""Of a replay, for each element that a step's tape has seen."""
OP = 256
"""An entry costs a replay about as much time as this many elements."""
MOST_ENTRIES = 400_000
MOST_GRADS = 4
"""Calls of `autograd.grad` that are judged in one step."""
MOST_EXTRA_STEPS = 12
"""That are checked out of turn, for parameters that no step has covered yet."""
_ACCUMULATOR = torch._C._functions.AccumulateGrad


class Stepper:
    def __init__(
        self, ledger: Ledger, deliver: Callable[[Step, bool], None], mode: StepMode | None = None
    ) -> None:
        """`deliver` takes a step, and whether it is cheap to replay."""
        self.ledger, self._deliver, self.mode = ledger, deliver, mode or StepMode()
        self.optimizers, self.stepped = WeakSet[Any](), WeakSet[Any]()
        self._judged: set[int] = set()
        self._unjudged: set[int] = set()
        """The parameters that were updated, and that no checked step has covered."""
        self._extra_steps = 0
        self._has_returned = False
        """Whether `autograd.grad` has been called, whose results a script may hand on itself."""
        self.communicating: set[Definition] = set()
        self.rank, self.ranks = 0, 1
        self.has_stepped = self.has_passed = False
        self._pending: dict[int, Pending] = {}
        self._used: set[int] = set()
        """The leaves whose gradients an optimizer has used, and that have not been reset since."""
        self._count = self._grads = 0
        self._marks = 0, 0
        """The tape's elements and entries as this step began."""
        self._size = 0.0
        self._backward = Backward(0, [], [], NOWHERE)
        self._outside: set[int] = set()
        self._is_new = False
        """Whether a pass has run since the last step was counted."""
        self._steps_in_backward: list[Any] = []
        self._notes: list[str] = []

    @property
    def is_exported(self) -> bool:
        return self.ranks > 1 or self.ledger.is_for_comparing

    @property
    def _has_shards(self) -> bool:
        """Whether what an optimizer holds may get its gradient by way of other leaves."""
        return self.ranks > 1 or bool(self.mode.scribe and self.mode.scribe.has_sharding)

    # Windows

    def open(self) -> None:
        if not self.mode.scribe:
            self._start_tape(Channels())
        self.mode.enter()

    def close(self) -> None:
        self._end_tape()
        self.mode.leave()

    def on_group(self) -> None:
        """A process group has been made. A later one begins a job of its own."""
        if self.ranks > 1:
            self.finish(is_cut_short=True)
            self.ledger.steps, self._is_new, self.has_passed, self.has_stepped = (
                0,
                False,
                False,
                False,
            )
            self.optimizers.clear()
            self.open()
        self.rank, self.ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        if scribe := self.mode.scribe:
            scribe.is_distributed = self.ranks > 1
            self._hold_all(scribe)

    def on_parameters(self, optimizer: Any) -> None:
        self.optimizers.add(optimizer)
        if scribe := self.mode.scribe:
            self._hold_all(scribe)
            if scribe.draws and not self.has_passed:  # those so far made the weights
                scribe.draws.clear()

    def _start_tape(self, channels: Channels) -> Scribe:
        old = self._end_tape()
        scribe = self.mode.scribe = Scribe(channels)
        scribe.is_distributed, scribe.has_been_live = self.ranks > 1, self.has_passed
        scribe.on_write, scribe.on_growth = self._on_write, self._on_growth
        scribe.communicating = self.communicating
        if self.ledger.is_for_comparing:
            scribe.draws = old.draws if old else []
        self._marks = 0, 0
        self._hold_all(scribe)
        return scribe

    def _end_tape(self) -> Scribe | None:
        old, self.mode.scribe = self.mode.scribe, None
        self._pending.clear()
        return old

    def _hold_all(self, scribe: Scribe) -> None:
        """A shard is only ever read by the code that gathers it, and a solver under `no_grad`."""
        with scribe.guarded():
            for parameter in self._held(self.optimizers):
                scribe.hold(parameter)

    def _held(self, optimizers: Iterable[Any]) -> list[Tensor]:
        found = (
            x for each in list(optimizers) for group in each.param_groups for x in group["params"]
        )
        return list(
            {x._cdata: x for x in found if isinstance(x, torch.Tensor) and x.requires_grad}.values()
        )

    def _on_growth(self) -> None:
        """Of a forward that does not fit, only the end is kept."""
        scribe, limit = self.mode.scribe, self.ledger.memory / BYTES
        if not scribe or scribe.backward or scribe.local.calls:
            return
        elements = scribe.shadows.elements - self._marks[0]
        is_long = len(scribe.entries) - self._marks[1] > MOST_ENTRIES
        if elements <= limit / 2 and not is_long:
            return
        if self._pending and elements <= limit and not is_long:
            return
        if self.is_exported:
            scribe.problem = "it is too large for the memory budget, which --step-memory raises"
            return
        if self._pending:
            self._notes.append(
                "checked in part: only its first backward passes fit the memory budget"
            )
            self._judge(list(self._pending.values()), {})
        was_live = scribe.is_live
        fresh = self._start_tape(Channels())
        fresh.is_live = fresh.is_cut = was_live

    # Passes

    def around_backward(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """An outermost pass."""
        scribe = (
            self.mode.scribe if self.mode.is_entered and not self.mode.local.is_paused else None
        )
        accumulates = bool(kwargs.get("accumulate_grad"))
        self.has_passed = True
        if not scribe or scribe.backward or is_capturing():
            result = run(*args, **kwargs)
        else:
            result = self._recorded(scribe, run, args, kwargs, accumulates)
        self._is_new = True
        if not self.optimizers or self._steps_in_backward:
            self._steps_in_backward.clear()
            self._count_step()
        return result

    def around_inner_backward(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        handles: list[Any] = []
        if (scribe := self.mode.active) and scribe.backward:
            unobserved(self._begin_inner, scribe, args, kwargs, handles)
        try:
            return run(*args, **kwargs)
        finally:
            for handle in handles:
                handle.remove()

    def _recorded(self, scribe: Scribe, run: Any, args: Any, kwargs: Any, accumulates: bool) -> Any:
        handles: list[Any] = []
        backward = unobserved(self._begin, scribe, args, accumulates, handles)
        try:
            result = run(*args, **kwargs)
        except BaseException:  # what it left is part of no derivative
            self._pending.clear()
            self.mode.local.is_paused = False
            raise
        finally:
            scribe.backward = None
            for handle in handles:
                handle.remove()
        unobserved(self._end, scribe, backward, args, None if accumulates else result)
        return result

    def _begin(self, scribe: Scribe, args: Any, accumulates: bool, handles: list[Any]) -> Backward:
        self._count += 1
        self._backward = backward = Backward(self._count, [], [], NOWHERE)
        with scribe.guarded():
            moment = scribe.look_around(is_taping=True)
            self._backward = backward = replace(backward, line=moment.place.line)
            if any(isinstance(y, GradientEdge) for y in args[0]):
                raise Unreplayable("its backward starts from the edges of a graph")
            batches = batches_of([*args[0], *(dy for dy in args[1] if dy is not None)])
            for y, dy in zip(args[0], args[1]):
                scribe.notice(y)
                if dy is not None and is_dense(local_of(y)):
                    backward.outputs.append(scribe.tap(scribe.read(local_of(y))))
                    scribe.tainted.add(scribe.read(local_of(dy), is_own=True).buffer)
                    backward.dys.append(aligned(scribe, dy, y, batches)[0])
            leaves, self._outside = self._walk(scribe, args[0], handles)
            if accumulates:
                chosen = {x._cdata for x in args[4] if isinstance(x, torch.Tensor)}
                shards = self._held(self.optimizers) if self._has_shards else []
                self._enlist(
                    scribe, [*(x for x in leaves if not chosen or x._cdata in chosen), *shards]
                )
        scribe.backward, scribe.is_transformed = backward.number, any(map(_is_transformed, args[0]))
        return backward

    def _begin_inner(self, scribe: Scribe, args: Any, kwargs: Any, handles: list[Any]) -> None:
        with scribe.guarded():
            scribe.look_around(is_taping=True)
            for output in args[0]:
                if isinstance(output, torch.Tensor):
                    scribe.notice(output)
            leaves, _ = self._walk(scribe, args[0], handles)
            if kwargs.get("accumulate_grad"):
                scribe.on_inner_backward()
                self._enlist(
                    scribe,
                    [
                        x
                        for x in leaves
                        if leaf_of(x) in scribe.forward_leaves or isinstance(x, torch.nn.Parameter)
                    ],
                )

    def _walk(
        self, scribe: Scribe, outputs: Any, handles: list[Any]
    ) -> tuple[list[Tensor], set[int]]:
        """The leaves behind them, and those that nodes older than the tape lead to."""
        leaves, older = [], []
        for node in nodes_behind(outputs):
            if isinstance(node, _ACCUMULATOR):
                leaves.append(node.variable)
            elif scribe.is_older(node):
                older.append(GradientEdge(node, 0))
            else:
                handles += scribe.watch_node(node, unobserved)
        behind = (x for x in nodes_behind(older) if isinstance(x, _ACCUMULATOR))
        scribe.has_older_nodes |= bool(older)
        return leaves, {node.variable._cdata for node in behind}

    def _enlist(self, scribe: Scribe, leaves: Sequence[Tensor]) -> None:
        backward = self._backward
        for leaf in leaves:
            pending = self._pending.get(leaf._cdata)
            if pending and backward in pending.backwards:
                continue
            is_sharded = self._has_shards and pending  # its gradient may be elsewhere until the end
            held = None if is_sharded else on_host(leaf.grad)
            if not pending:
                pending = self._pending[leaf._cdata] = Pending(leaf, held)
                pending.is_stale = held is not None and leaf._cdata in self._used
            elif (
                held is None
                and not is_sharded
                and pending.shipped is not None
                and pending.shipped.any()
            ):
                pending.dropped += pending.backwards if pending.shipped.isfinite().all() else ()
                pending.backwards, pending.before, pending.is_stale = [], None, False
            if held is None:
                self._used.discard(leaf._cdata)
            pending.backwards.append(backward)
            pending.is_final, pending.is_outside = (
                False,
                pending.is_outside or leaf._cdata in self._outside,
            )

    def _end(self, scribe: Scribe, backward: Backward, args: Any, gradients: Any) -> None:
        reached = [x for x in self._pending.values() if backward in x.backwards]
        with scribe.guarded():
            scribe.look_around()
            if unnamed := [x for x in reached if not x.name]:
                names = scribe.places.names_of(x.leaf for x in unnamed)
                for k, pending in enumerate(unnamed):
                    pending.name = names.get(id(pending.leaf), f"leaf {k}")
            for pending in reached:
                if not pending.is_final:
                    pending.take(scribe)
                if self.is_exported:
                    pending.keep_values()
        if gradients is not None:
            self._judge_returned(scribe, backward, args, gradients)
            return
        scribe.is_live, scribe.has_pending = False, True
        if self._steps_in_backward:
            self._before_update(self._steps_in_backward, is_over=True)
        elif not self.optimizers and self.ranks == 1:
            self._judge(reached, {})

    def _judge_returned(
        self, scribe: Scribe, backward: Backward, args: Any, gradients: Any
    ) -> None:
        """Those of `autograd.grad`, which no optimizer takes."""
        self._grads, self._has_returned = self._grads + 1, True
        if self._grads > MOST_GRADS or (self.is_exported and self.optimizers and self.ranks > 1):
            return
        parameters = []
        with scribe.guarded():
            inputs = [(x, dx) for x, dx in zip(args[4], gradients) if isinstance(x, torch.Tensor)]
            names = scribe.places.names_of(x for x, _ in inputs)
            batches = batches_of([*args[0], *(dy for dy in args[1] if dy is not None)])
            for k, (x, dx) in enumerate(inputs):
                origins = self._origins_of(scribe, x)
                if origins is not None and x._cdata not in self._outside and is_inexact(x):
                    parameter = Parameter(names.get(id(x), f"input {k}"), tuple(x.shape), origins)
                    if dx is not None:
                        parameter.gradient, parameter.shipped = aligned(scribe, dx, x, batches)
                    if self.is_exported:
                        parameter.values = local_of(x).detach().to("cpu", copy=True)
                    parameters.append(parameter)
        if parameters or scribe.problem:
            self._send(scribe, [backward], parameters)

    def _origins_of(self, scribe: Scribe, tensor: Tensor) -> list[Tap] | None:
        if _is_transformed(tensor):
            return list(scribe.origins[leaf_of(local_of(tensor))])
        if tensor.is_leaf:
            return list(scribe.origins[leaf_of(tensor)])
        node = scribe.node_of(tensor.grad_fn)
        return (
            [node.outputs[tensor.output_nr]] if node and tensor.output_nr in node.outputs else None
        )

    def _on_write(self, op: Any, args: Sequence[Any], written: list[Tensor]) -> None:
        """Between the backward and the optimizer, ranks may yet sum their gradients."""
        scribe = self.mode.scribe
        if not (scribe and self.ranks > 1 and self._pending):
            return
        addresses = {address_of(x) for x in written if is_dense(x)}
        for pending in self._pending.values():
            is_updated = not self.optimizers and leaf_of(pending.leaf)[1] in addresses
            if is_updated or holds_gradient_in(pending, addresses):
                is_edit = is_updated or not is_linear(op, args)
                if is_edit and not pending.is_final:
                    pending.take(scribe)
                pending.is_final = is_edit or (
                    pending.is_final and op is not None and "copy" not in op.name()
                )

    # Optimizers

    def before_step(self, optimizer: Any) -> None:
        scribe = self.mode.scribe
        if scribe and scribe.backward:  # it runs in a hook, as each gradient is complete
            self._steps_in_backward.append(optimizer)
            with scribe.guarded():
                for parameter in self._held([optimizer]):
                    if pending := self._pending.get(parameter._cdata):
                        pending.take(scribe)
                        pending.is_final = True
        elif torch._C._current_graph_task_id() >= 0:
            self._steps_in_backward.append(optimizer)
        elif scribe:
            self._before_update([optimizer], is_over=False)

    def after_step(self, optimizer: Any) -> None:
        self.has_stepped = True
        if self._steps_in_backward:
            return
        held = self._held([optimizer])
        missed = {x._cdata for x in held if x.grad is not None} - self._judged
        is_news = not missed <= self._unjudged and self.ranks == 1 and not self._has_returned
        self._unjudged |= missed
        self._count_step(is_news or self._awaits_an_optimizer())
        if scribe := self.mode.scribe:
            self._used.update(x._cdata for x in held if x.grad is not None)
            with scribe.guarded():
                scribe.retire(held)
                if not (self._pending or scribe.has_living_graph):  # its copies can go
                    self._start_tape(scribe.channels)

    def _awaits_an_optimizer(self) -> bool:
        """One that has yet to take a step, as a generator's does while its critic takes five."""
        waiting = [each for each in self.optimizers if each not in self.stepped]
        return any(x._cdata not in self._judged for x in self._held(waiting))

    def _before_update(self, optimizers: Sequence[Any], is_over: bool) -> None:
        scribe, held = self.mode.scribe, self._held(optimizers)
        assert scribe
        if not self._pending:
            return
        holders: dict[Pending, Tensor] = {}
        with scribe.guarded():
            scribe.look_around()
            self._warn_of_unused(scribe, held)
            holders = self._holders_among(scribe, held)
            for pending, holder in holders.items():
                if self.ranks > 1 and not pending.is_final:
                    pending.take(scribe, holder)
                scale = getattr(optimizers[0], "grad_scale", None)  # a fused one unscales itself
                pending.scale = 1.0 if scale is None else float(scale)
        self._judge(list(holders) or list(self._pending.values()), {} if is_over else holders)

    def _holders_among(self, scribe: Scribe, held: Sequence[Tensor]) -> dict[Pending, Tensor]:
        """For each leaf that is about to be updated, what the optimizer holds of it."""
        known = {x._cdata for x in self._held(self.optimizers)}
        holders = {self._pending[x._cdata]: x for x in held if x._cdata in self._pending}
        unread = [x for x in held if not scribe.origins[leaf_of(x)] and x.grad is not None]
        masters = masters_for(unread, (x for key, x in self._pending.items() if key not in known))
        holders = {x: y for x, y in holders.items() if not any(y is z for z in masters.values())}
        backwards = [y for x in (*holders, *masters) for y in x.backwards]
        lost = [x for x in held if x._cdata not in self._pending and x.grad is None]
        names = scribe.places.names_of(lost) if lost else {}
        for k, leaf in enumerate(lost if backwards or self._pending else ()):
            name = names.get(id(leaf), f"parameter {k}")
            holders[Pending(leaf, name=name, backwards=backwards or [self._backward])] = leaf
        return holders | masters

    def _warn_of_unused(self, scribe: Scribe, held: Sequence[Tensor]) -> None:
        leaves = list(self._pending.values())
        for backward in {y for x in leaves for y in x.dropped} - {
            y for x in leaves for y in x.backwards
        }:
            self.ledger.warn(
                f"the gradients of the backward at {place(*backward.line)} are reset before an optimizer uses them"
            )
        known = {x._cdata for x in self._held(self.optimizers)}
        has_copies = any(x._cdata not in self._pending and x.grad is not None for x in held)
        idle = [
            x.name
            for key, x in self._pending.items()
            if key not in known and isinstance(x.leaf, torch.nn.Parameter)
        ]
        if idle and not has_copies and not self._has_shards:
            more = f" and {len(idle) - 1} more" * (len(idle) > 1)
            self.ledger.warn(f"no optimizer holds {idle[0]}{more}, so the gradient goes unused")

    # Steps

    def finish(self, is_cut_short: bool) -> None:
        if self._pending and not (
            self.optimizers and self.ranks > 1 and (is_cut_short or self.has_stepped)
        ):
            with (scribe := self.mode.scribe).guarded():  # type: ignore[union-attr]
                assert scribe
                for pending in self._pending.values():
                    if self.ranks > 1 and not pending.is_final:
                        pending.take(scribe)
            self._judge(list(self._pending.values()), {})
        self.ledger.steps += self._is_new
        if (count := len(self._unjudged - self._judged)) and not (
            self.ledger.has_failed or self._has_returned
        ):
            self.ledger.warn(
                f"{count} of the parameters that were updated are in no step that was checked"
            )
        if self.optimizers and self.has_passed and not (self.has_stepped or is_cut_short):
            self.ledger.warn("no optimizer ever takes a step, so the gradients go unused")
        self.close()

    def _judge(self, leaves: Sequence[Pending], holders: dict[Pending, Tensor]) -> None:
        """And with them, in one process, every other leaf that the same passes reached."""
        scribe = self.mode.scribe
        assert scribe
        backwards = {y for x in leaves for y in x.backwards}
        others = [
            x
            for x in self._pending.values()
            if x not in leaves and backwards.issuperset(x.backwards)
        ]
        held = {x._cdata for x in self._held(self.optimizers)}
        chosen = [
            *leaves,
            *(
                x
                for x in others
                if not self._has_shards and not (self.is_exported and x.leaf._cdata not in held)
            ),
        ]
        if (
            self.ranks > 1
            and not holders
            and any(isinstance(x.leaf, torch.nn.Parameter) for x in chosen)
        ):
            chosen = [
                x for x in chosen if isinstance(x.leaf, torch.nn.Parameter) or x.leaf._cdata in held
            ]
        parameters = []
        with scribe.guarded():
            for pending in chosen:
                is_read = bool(scribe.origins[leaf_of(pending.leaf)])
                is_outside = pending.is_outside or (
                    scribe.has_older_nodes and not (is_read and pending.gradient)
                )
                if not (is_outside or backwards.intersection(pending.dropped)):
                    if self.is_exported:
                        pending.keep_values()
                    parameters.append(pending.as_parameter(scribe, holders.get(pending)))
                    if pending.gradient:
                        self._judged.update(
                            x._cdata for x in (pending.leaf, holders.get(pending, pending.leaf))
                        )
        for pending in [*chosen, *(others if self.ranks == 1 else self._pending.copy().values())]:
            if self.ranks == 1 or pending in chosen or pending.leaf._cdata not in held:
                self._pending.pop(pending.leaf._cdata, None)
        if scribe.has_older_nodes and len(parameters) < len(chosen):
            why = (
                "only the end of its forward fits the memory budget"
                if scribe.is_cut
                else "its forward began before it was recorded"
            )
            self._notes.append(
                f"checked in part, for {len(parameters)} of {len(chosen)} parameters: {why}"
            )
        if parameters or scribe.problem or self.ranks > 1:
            self._send(scribe, sorted(backwards, key=lambda x: x.number), parameters)
        self._notes.clear()

    def _send(self, scribe: Scribe, backwards: list[Backward], parameters: list[Parameter]) -> None:
        size = (
            scribe.shadows.elements - self._marks[0] + OP * (len(scribe.entries) - self._marks[1])
        )
        self._size = max(self._size, size)
        step = Step(self.ledger.steps + 1, scribe.record, backwards, parameters, list(self._notes))
        step.problem, step.is_transformed = scribe.problem, scribe.is_transformed
        step.rank, step.ranks = self.rank, self.ranks
        step.activations, step.draws = scribe.activations, scribe.draws or []
        scribe.activations = []
        for parameter in parameters:
            parameter.rank = self.rank
        step.is_in_part = scribe.has_older_nodes
        scribe.sweep()
        self._deliver(step, size < CHEAP)

    def _count_step(self, is_news: bool = False) -> None:
        """Every rank must choose the same steps, whatever the size of its own."""
        if not self._is_new:
            return
        if self.ranks > 1 and not self.optimizers and self.mode.scribe:
            return  # its passes make one step, which ends with the script
        self.ledger.steps, self._is_new, self._grads = self.ledger.steps + 1, False, 0
        size = math.inf if self.ranks > 1 else self._size
        is_wanted = is_due(self.ledger.steps + 1, size)
        if is_news and not is_wanted and self._extra_steps < MOST_EXTRA_STEPS:
            is_wanted, self._extra_steps = True, self._extra_steps + 1
        is_wanted &= not self.ledger.has_failed
        if self.ledger.is_for_comparing or is_wanted:
            if (scribe := self.mode.scribe) and scribe.problem:
                self._end_tape()
            self.open()
            assert self.mode.scribe
            self._marks = self.mode.scribe.shadows.elements, len(self.mode.scribe.entries)
            self.mode.scribe.idle_ops, self.mode.scribe.has_pending = 0, False
        else:
            self.close()


def _is_transformed(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    )
