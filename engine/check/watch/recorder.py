"""Which calls are kept to be checked: the first of each signature, up to a cap."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..report import Mode
from .calls import Call, Snapshot
from .definitions import Definition

MOST_SIGNATURES = 24
"""Of one function. Beyond it, a new layout or new settings count only while they are fewer."""
DIVERGED = 1e3
"""A later call whose values have grown this much says more of the training than of the function."""


class Stop(BaseException):
    """Ends the watched code. Its own `except Exception` lets this through."""


@dataclass
class Sample:
    snapshot: Snapshot
    calls: int = 1
    is_provisional: bool = False
    """A backward that forgets a scale is right while that is all ones, so later is better."""


@dataclass
class Record:
    calls: int = 0
    samples: dict[tuple[Hashable, Hashable], Sample] = field(default_factory=dict)
    beyond_cap: int = 0
    unseen: str = ""
    """Why the tensors of some calls could not be had."""
    modes: set[Mode] = field(default_factory=set)
    """The derivatives that the watched code takes of it."""
    weighted: set[int] = field(default_factory=set)
    """The output tensors that have got a dy, if the framework tells."""

    def has_room_for(self, signature: tuple[Hashable, Hashable]) -> bool:
        """So that a setting which never repeats does not crowd out the short last batch."""
        kept = [{known[k] for known in self.samples} for k in range(len(signature))]
        return len(self.samples) < MOST_SIGNATURES or any(
            part not in parts and len(parts) < MOST_SIGNATURES
            for part, parts in zip(signature, kept)
        )


class Recorder:
    """What the hooks report to. JAX does so from threads of its own."""

    def __init__(
        self,
        only: Sequence[str] = (),
        steps: int | None = None,
        is_enough: Callable[[Snapshot], bool] | None = None,
    ) -> None:
        self.only, self.steps, self._is_enough = only, steps, is_enough
        self.records: dict[Definition, Record] = {}
        self.differentiated: set[Definition] = set()
        """Whether they were chosen or not."""
        self.passes, self.is_recording = 0, True
        self._lock, self._local = threading.RLock(), threading.local()

    def notice(self, call: Call) -> bool:
        """Whether the watched code should stop now."""
        with self._lock:
            if not (call.marked and (record := self._record_of(call.callee.definition))):
                return False
            record.calls += 1
            record.modes.update(call.modes)
            if sample := record.samples.get(signature := call.signature):
                self._repeat(sample, call)
            elif record.has_room_for(signature):
                snapshot = Snapshot.of(call)
                record.samples[signature] = Sample(snapshot, is_provisional=bool(snapshot.uniform))
                return self._ends_if(self._is_enough is not None and self._is_enough(snapshot))
            else:
                record.beyond_cap += 1
            return False

    def notice_backward(
        self, definition: Definition, weighted: Iterable[int], is_taped: bool
    ) -> None:
        """`is_taped` says that this backward can be differentiated in turn."""
        with self._lock:
            if self.is_recording and (record := self.records.get(definition)):
                record.weighted.update(weighted)
                if is_taped:
                    record.modes.add(Mode.SECOND)

    def miss(self, definition: Definition, reason: str) -> None:
        with self._lock:
            if record := self._record_of(definition):
                record.unseen = reason

    @contextmanager
    def backward_pass(self) -> Iterator[bool]:
        """Yields whether it is one of the script's, and not a part of another."""
        depth = getattr(self._local, "depth", 0)
        self._local.depth = depth + 1
        try:
            yield not depth
        finally:
            self._local.depth = depth

    def count_pass(self) -> bool:
        """Whether the watched code should stop now."""
        with self._lock:
            self.passes += self.is_recording
            return self._ends_if(self.is_recording and self.passes == self.steps)

    def _ends_if(self, is_over: bool) -> bool:
        self.is_recording &= not is_over
        return is_over

    def _record_of(self, definition: Definition) -> Record | None:
        self.differentiated.add(definition)
        is_chosen = not self.only or definition in self.records or definition.matches(self.only)
        if not (self.is_recording and is_chosen):
            return None
        return self.records.setdefault(definition, Record())

    def _repeat(self, sample: Sample, call: Call) -> None:
        sample.calls += 1
        if sample.is_provisional and sample.calls.bit_count() == 1:  # few copies, ever later
            later = Snapshot.of(call)
            sample.is_provisional = later.magnitude < DIVERGED * sample.snapshot.magnitude
            if sample.is_provisional and len(later.uniform) <= len(sample.snapshot.uniform):
                sample.snapshot = later
