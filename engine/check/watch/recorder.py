"""What the hooks report to: each function's calls, and how the watched code uses it."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ..definitions import Definition
from ..steps.declarations import Declarations
from ..steps.ledger import Ledger
from ..usage import Usage
from .calls import Pool, Snapshot, WatchedCall
from .gaps import Gap
from .sampling import SampledCall, Selection, make_room
from .settings import MEMORY
from .traits import Priority, Trait, extremes_of, inward_traits, outward_traits


class Stop(SystemExit):
    """Ends the watched code, past its own `except Exception`. A child then exits with 0."""


@dataclass
class FunctionRecord:
    calls: int = 0
    selection: Selection = field(default_factory=Selection)
    usage: Usage = field(default_factory=Usage)
    gap: Gap | None = None
    """Why some calls could not be seen at all."""
    is_solver: bool = False

    @property
    def gaps(self) -> list[Gap]:
        """Those that stand in the way of a pass."""
        missed = (gap for t, gap in self.selection.missed.items() if t.need == Priority.BRANCH)
        return list(dict.fromkeys(filter(None, [self.gap, *missed])))


class Recorder:
    """It is called from the frameworks' own threads too, and never raises into the script."""

    def __init__(
        self,
        declarations: Declarations | None = None,
        steps: int | None = None,
        memory: float = MEMORY,
        is_enough: Callable[[Snapshot], bool] | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        self.ledger = ledger
        """Without one, whole steps are not checked."""
        self.declarations = declarations or Declarations()
        self.steps, self._is_enough = steps, is_enough
        self.records: dict[Definition, FunctionRecord] = {}
        self.differentiated: set[Definition] = set()
        """Whether they were chosen or not."""
        self.passes = 0
        self.is_cut_short = self.has_paddle = False
        self.on_backward: Callable[[], None] = lambda: None
        self.on_group: Callable[[int, int, Any], None] = lambda *_: None
        self.on_fork: list[Callable[[], None]] = []
        self._is_on, self._process = True, os.getpid()
        self._budget, self._pool = memory * 1e9, Pool()
        self._lock, self._local = threading.RLock(), threading.local()

    @classmethod
    def listener(cls) -> "Recorder":
        """One that only learns which functions are differentiated."""
        recorder = cls()
        recorder._is_on = False
        return recorder

    @property
    def is_recording(self) -> bool:
        return self._is_on and os.getpid() == self._process

    def record_of(self, definition: Definition) -> FunctionRecord | None:
        """Of a function that is being differentiated; None if it is not wanted."""
        self.differentiated.add(definition)
        is_chosen = definition in self.records or not self.declarations.leaves_out(definition)
        if not (self.is_recording and is_chosen):
            return None
        return self.records.get(definition) or self.records.setdefault(definition, FunctionRecord())

    def miss(self, definition: Definition, gap: Gap) -> None:
        if record := self.record_of(definition):
            record.gap = record.gap or gap

    def notice(self, call: WatchedCall) -> bool:
        """Whether the watched code should stop now."""
        if not (record := self.record_of(call.callee.definition)):
            return False
        self.on_backward()
        with self._lock:
            self.has_paddle |= call.callee.adapter.package == "paddle"
            record.calls += 1
            record.usage.modes.update(call.modes)
            try:
                snapshot = self._sampled(record, call)
            except Exception:
                record.gap = record.gap or Gap.UNREADABLE
                return False
            return self._ends_if(bool(snapshot and self._is_enough and self._is_enough(snapshot)))

    @contextmanager
    def nested(self) -> Iterator[bool]:
        """Around a backward pass or a function's forward. Yields whether it is inside none."""
        depth = getattr(self._local, "depth", 0)
        self._local.depth = depth + 1
        try:
            yield not depth
        finally:
            self._local.depth = depth

    def count_pass(self, waits: bool = False) -> bool:
        """Whether the watched code should stop now. If it `waits`, that is left to its step."""
        self.on_backward()
        with self._lock:
            self.passes += self._is_on
            return self._ends_if(self._is_on and self.passes == self.steps and not waits)

    def count_step(self) -> bool:
        """The same, after an optimizer's step."""
        is_in_steps = self.ledger and self.ledger.is_for_comparing
        count = self.ledger.steps if self.ledger and is_in_steps else self.passes
        return self._ends_if(bool(self._is_on and self.steps and count >= self.steps))

    def withdraw(self, definition: Definition, gap: Gap) -> None:
        """Its calls must not be checked alone."""
        self.records[definition].selection, self.records[definition].gap = Selection(), gap

    def restart(self) -> None:
        """In a fork, whose parent keeps what there has been."""
        self.records, self.passes, self._process = {}, 0, os.getpid()
        self._lock = threading.RLock()
        for restart in self.on_fork:
            restart()

    def _ends_if(self, is_over: bool) -> bool:
        self._is_on &= not is_over
        self.is_cut_short |= is_over
        return is_over

    def _sampled(self, record: FunctionRecord, call: WatchedCall) -> Snapshot | None:
        """A copy of the call, if it is kept."""
        selection, adapter = record.selection, call.callee.adapter
        traits = selection.new_among(outward_traits(call))
        if not call.may_be_read:
            selection.miss(traits, Gap.CAPTURED)
            return None
        try:
            extremes = extremes_of(call)
            has_diverged = not all(highest < math.inf for _, highest in extremes.values())
            if not has_diverged:  # which says more of the training than of the function
                traits += selection.new_among(inward_traits(call, extremes))
                traits += selection.records_broken_by(extremes)
                # A backward that forgets a scale is right while that is all ones.
                traits += [Trait(Priority.LATER, "later")] * (record.calls.bit_count() == 1)
            if not traits:
                return None
            sample = SampledCall(Snapshot.of(call, self._pool), min(trait.need for trait in traits))
            sample.step = self.ledger.steps + 1 if self.ledger else 0
        except Exception as error:
            if not adapter.is_out_of_memory(error):
                raise
            selection.miss(traits, Gap.NO_MEMORY)
            return None
        selections = [each.selection for each in list(self.records.values())]
        if selection.holders and not make_room(selections, sample, self._budget):
            selection.miss(traits, Gap.OVER_BUDGET)
            return None
        selection.keep(sample, traits)
        return sample.snapshot
