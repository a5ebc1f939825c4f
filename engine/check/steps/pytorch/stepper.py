"""Cutting a script's run into steps, and recording those that are due.

A step ends where an optimizer takes its gradients or, in a script that has none, with each pass.
Steps that are due in a row may share one tape, since a graph or a cache may outlast a step.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...definitions import Definition
from ...frameworks.plain import Tensor
from ...replay.base import place
from ...report import Report, Verdict
from ..ledger import CHEAP, Judgement, Ledger, is_due
from .collectives import Channels
from .gradients import Pending
from .leaves import Holders, Leaves
from .mode import StepMode, is_capturing, unobserved
from .passes import Pass
from .record import NOWHERE, BackwardPass, Parameter, Step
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


class Stepper:
    def __init__(self, ledger: Ledger, deliver: Callable[[Step, bool], None]) -> None:
        """`deliver` takes a step, and whether it is cheap to replay."""
        self.ledger, self._deliver, self.mode = ledger, deliver, StepMode()
        self.communicating: set[Definition] = set()
        self.solvers: set[Definition] = set()
        self.restart()

    def restart(self) -> None:
        """As at the start of a job."""
        self.leaves, self.rank, self.ranks = Leaves(), 0, 1
        self.has_passed = self._has_returned = False
        self._is_new = False
        """Whether a pass has run since the last step was counted."""
        self._pass: Pass | None = None
        self._last = BackwardPass(0, [], [], NOWHERE)
        self._stepping_inside: list[Any] = []
        """The optimizers that have run in this pass's hooks."""
        self._grads = self._extra_steps = self._size = 0
        self._start = 0, 0
        """The tape's elements and entries as this step began."""

    @property
    def is_exported(self) -> bool:
        return self.ranks > 1 or self.ledger.is_for_comparing

    # Tapes

    def open(self) -> None:
        scribe = self.mode.scribe
        if not scribe:
            self.leaves.forget_earlier_uses()
        if not scribe or scribe.problem:
            scribe = self._start_tape(Channels())
        self._start = scribe.shadows.elements, len(scribe.entries)
        scribe.idle_ops, scribe.has_pending = 0, False
        self.mode.enter()

    def close(self) -> None:
        self.mode.scribe = None
        self.leaves.pending.clear()
        self.mode.leave()

    def on_group(self) -> None:
        """A process group has been made. A later one begins a job of its own."""
        if self.ranks > 1:
            self.finish(is_cut_short=True)
            self.ledger.steps = 0
            self.restart()
            self.open()
        self.rank, self.ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        if scribe := self.mode.scribe:
            scribe.is_distributed = self.ranks > 1

    def on_parameters(self, optimizer: Any) -> None:
        self.leaves.optimizers.add(optimizer)
        if scribe := self.mode.scribe:
            self._hold_all(scribe)
            if scribe.draws and not self.has_passed:  # those so far made the weights
                scribe.draws.clear()

    def _start_tape(self, channels: Channels) -> Scribe:
        old, scribe = self.mode.scribe, Scribe(channels)
        scribe.is_distributed, scribe.has_been_live = self.ranks > 1, self.has_passed
        scribe.on_growth, scribe.on_write = self._on_growth, self._on_write
        scribe.communicating, scribe.solvers = self.communicating, self.solvers
        if self.ledger.is_for_comparing:
            scribe.draws = old.draws if old else []
        self.mode.scribe, self._start = scribe, (0, 0)
        self.leaves.pending.clear()
        self._hold_all(scribe)
        return scribe

    def _hold_all(self, scribe: Scribe) -> None:
        """A shard is only ever read by the code that gathers it, and a solver under `no_grad`."""
        with scribe.guarded():
            for parameter in self.leaves.held().values():
                scribe.hold(parameter)

    def _growth(self, scribe: Scribe) -> tuple[int, int]:
        return scribe.shadows.elements - self._start[0], len(scribe.entries) - self._start[1]

    def _on_growth(self) -> None:
        """Of a forward that does not fit, only the end is kept. Its backward takes as much."""
        scribe, pending = self.mode.scribe, list(self.leaves.pending.values())
        if not scribe or scribe.backward or scribe.local.calls:
            return
        elements, entries = self._growth(scribe)
        if (
            BYTES * elements * (1 if pending else 2) <= self.ledger.memory
            and entries < MOST_ENTRIES
        ):
            return
        if self.is_exported:
            scribe.problem = "it is too large for the memory budget, which --step-memory raises"
            return
        if pending:
            self._judge(scribe, pending, {}, "checked in pieces, some backward passes at a time")
        fresh = self._start_tape(Channels())
        fresh.is_live = fresh.is_cut = scribe.is_live

    def _on_write(self, op: Any, args: Sequence[Any], written: list[Tensor]) -> None:
        if self.mode.scribe and self.ranks > 1:
            self.leaves.before_write(self.mode.scribe, op, args, written)

    # Passes

    def around_backward(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """An outermost pass."""
        mode, self.has_passed = self.mode, True
        if self.leaves.is_updated_by_hand and mode.scribe:
            self._end_step_of_ranks(mode.scribe)
        is_seen = mode.is_entered and not (mode.local.is_paused or is_capturing())
        run = partial(run, *args, **kwargs)
        if mode.scribe and is_seen and not mode.scribe.backward:
            run = partial(self._recorded, mode.scribe, run, args, kwargs.get("accumulate_grad"))
        result, self._is_new = run(), True
        if self._stepping_inside or not (self.leaves.optimizers or self.ranks > 1):
            self._stepping_inside.clear()
            self._count_step()
        return result

    def before_inner_backward(self, outputs: Sequence[Any], accumulates: bool) -> None:
        if (scribe := self.mode.active) and scribe.backward and (current := self._pass):
            with scribe.guarded():
                leaves = current.begin_inner(outputs, accumulates)
                self.leaves.enlist(scribe, current.backward, leaves, current.outside)

    def _recorded(self, scribe: Scribe, run: Callable[[], Any], args: Any, adds: bool) -> Any:
        current = self._pass = Pass(scribe, self._last.number + 1, args)
        self._last = current.backward
        unobserved(self._begin, scribe, current, adds)
        scribe.backward = current.backward.number
        try:
            result = run()
        except BaseException:  # what it left is part of no derivative
            self.leaves.pending.clear()
            self.mode.local.is_paused = False
            raise
        finally:
            scribe.backward = self._pass = None
            current.end()
        unobserved(partial(self._end if adds else self._end_grad, scribe, current), result)
        return result

    def _begin(self, scribe: Scribe, current: Pass, adds: bool) -> None:
        with scribe.guarded():
            leaves = current.begin()
            if scribe.shards and not self.leaves.optimizers:
                leaves = scribe.shards
            elif scribe.has_shards:
                leaves += self.leaves.held().values()
            self.leaves.enlist(scribe, current.backward, leaves * adds, current.outside)

    def _end(self, scribe: Scribe, current: Pass, _: None) -> None:
        with scribe.guarded():
            scribe.look_around()
            self.leaves.after_backward(scribe, current.backward, self.is_exported)
        scribe.is_live, scribe.has_pending = False, True
        if self._stepping_inside:
            self._judge(scribe, list(self._holders(scribe, self._stepping_inside)), {})
        elif not self.leaves.optimizers and self.ranks == 1:
            self._judge(scribe, self.leaves.reached_by(current.backward), {})
        elif scribe.problem and not self.leaves.pending:
            self._judge(scribe, [], {})

    def _end_grad(self, scribe: Scribe, current: Pass, gradients: Any) -> None:
        """No optimizer takes what `autograd.grad` returns, though a script may hand it on."""
        self._grads, self._has_returned = self._grads + 1, True
        if self._grads > MOST_GRADS or (self.ranks > 1 and self.leaves.optimizers):
            return
        parameters: list[Parameter] = []
        with scribe.guarded():
            scribe.look_around()
            found = dict(current.returned(gradients, self.is_exported))
            parameters += found.values()
            self.leaves.returned |= found
        if parameters or scribe.problem:
            self._send(scribe, [current.backward], parameters, [])

    # Optimizers

    def before_step(self, optimizer: Any) -> None:
        scribe, pending = self.mode.scribe, self.leaves.pending
        if torch._C._current_graph_task_id() >= 0:  # in a hook, as each gradient is complete
            self._stepping_inside.append(optimizer)
            for key in self.leaves.held([optimizer]).keys() & pending.keys():
                if scribe:
                    with scribe.guarded():
                        pending[key].take_for_good(scribe)
        elif scribe and not pending:
            self._check_assigned(scribe, optimizer)
        elif scribe:
            holders = self._holders(scribe, [optimizer])
            self._judge(scribe, list(holders or pending.values()), holders)

    def after_step(self, optimizer: Any) -> None:
        if self._stepping_inside:
            return
        leaves = self.leaves
        is_news = leaves.after_update(optimizer) and self.ranks == 1 and not self._has_returned
        self._count_step(is_news or leaves.awaits_an_optimizer)
        if scribe := self.mode.scribe:
            with scribe.guarded():
                scribe.retire(leaves.held([optimizer]).values())
                if not (leaves.pending or scribe.has_living_graph):  # its copies can go
                    self._start_tape(scribe.channels)

    def _check_assigned(self, scribe: Scribe, optimizer: Any) -> None:
        """The script has handed on what `autograd.grad` returned."""
        with scribe.guarded():
            for name, other in self.leaves.misassigned(optimizer):
                if not other:
                    self.ledger.warn(
                        "the script edits the gradients that it assigns, which is not checked"
                    )
                    continue
                report = Report(Verdict.FAIL, (), f"{name} is given the gradient of {other}")
                self.ledger.add(Judgement(self.ledger.steps + 1, report, place(*self._last.line)))
                break

    def _holders(self, scribe: Scribe, optimizers: Sequence[Any]) -> Holders:
        with scribe.guarded():
            scribe.look_around()
            for warning in self.leaves.unused(scribe):
                self.ledger.warn(warning)
            return self.leaves.before_update(scribe, optimizers, self._last)
        return {}

    # Steps

    def finish(self, is_cut_short: bool) -> None:
        """Ranks that were stopped within a step have yet to sum its gradients."""
        leaves, scribe, ledger = self.leaves, self.mode.scribe, self.ledger
        is_midway = self.ranks > 1 and leaves.optimizers and (is_cut_short or leaves.has_stepped)
        if scribe and leaves.pending and not is_midway:
            self._judge_all(scribe)
        ledger.steps += self._is_new
        missed = len(leaves.updated - leaves.judged)
        if missed and not (ledger.has_failed or self._has_returned):
            ledger.warn(f"{missed} of the parameters that were updated are in no checked step")
        if leaves.optimizers and self.has_passed and not (leaves.has_stepped or is_cut_short):
            ledger.warn("no optimizer ever takes a step, so the gradients go unused")
        self.close()

    def _end_step_of_ranks(self, scribe: Scribe) -> None:
        """With no optimizer, only the next pass shows that a step is over. Two are checked."""
        unobserved(self._judge_all, scribe)
        self.ledger.steps, self.leaves.is_updated_by_hand = self.ledger.steps + 1, False
        self._is_new = False
        if self.ledger.steps > 1:
            self.close()

    def _judge_all(self, scribe: Scribe) -> None:
        with scribe.guarded():
            for pending in self.leaves.pending.values() if self.ranks > 1 else ():
                pending.take_for_good(scribe)
        self._judge(scribe, list(self.leaves.pending.values()), {})

    def _judge(self, scribe: Scribe, first: list[Pending], holders: Holders, *notes: str) -> None:
        backwards = sorted({y for x in first for y in x.backwards}, key=lambda x: x.number)
        chosen = self.leaves.take_out(scribe, first, self.ledger.is_for_comparing)
        parameters: list[Parameter] = []
        with scribe.guarded():
            for pending in chosen if self.is_exported else ():
                pending.keep_values()
            parameters += self.leaves.as_parameters(scribe, chosen, backwards, holders)
        if scribe.has_older_nodes and len(parameters) < len(chosen):
            late = "only the end of its forward fits the memory budget"
            why = late if scribe.is_cut else "its forward began before it was recorded"
            notes += (f"checked in part, for {len(parameters)} of {len(chosen)} parameters: {why}",)
        if parameters or scribe.problem or self.ranks > 1:
            self._send(scribe, backwards, parameters, list(notes))

    def _send(
        self,
        scribe: Scribe,
        backwards: list[BackwardPass],
        parameters: list[Parameter],
        notes: list[str],
    ) -> None:
        elements, entries = self._growth(scribe)
        self._size = max(self._size, elements + OP * entries)
        step = Step(self.ledger.steps + 1, scribe.record, backwards, parameters, notes)
        step.problem, step.is_transformed = scribe.problem, scribe.is_transformed
        step.rank, step.ranks, step.is_in_part = self.rank, self.ranks, scribe.has_older_nodes
        step.activations, scribe.activations = scribe.activations, []
        step.draws = scribe.draws or []
        for parameter in parameters:
            parameter.rank = self.rank
        scribe.sweep()
        self._deliver(step, elements + OP * entries < CHEAP)

    def _count_step(self, is_news: bool = False) -> None:
        """Every rank must choose the same steps, whatever the size of its own."""
        if not self._is_new:
            return
        ledger = self.ledger
        ledger.steps, self._is_new, self._grads = ledger.steps + 1, False, 0
        self.leaves.returned.clear()
        is_wanted = is_due(ledger.steps + 1, math.inf if self.ranks > 1 else self._size)
        if is_news and not is_wanted and self._extra_steps < MOST_EXTRA_STEPS:
            is_wanted, self._extra_steps = True, self._extra_steps + 1
        if ledger.is_for_comparing or (is_wanted and not ledger.has_failed):
            self.open()
        else:
            self.close()
