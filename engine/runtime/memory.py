"""Where each tensor lives, and for how long."""

import bisect
import contextlib
import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...kernels.devices import Device
from ...kernels.errors import InputError
from ...kernels.spec import Spec
from .call import Call

_ALIGNMENT = 256


@dataclass(frozen=True)
class Layout:
    offsets: dict[str, int]
    """Where in the arena each buffer that a kernel fills begins."""
    arena_bytes: int
    releases: dict[int, list[str]]
    """The arrays that kernels returned, by the call after which nothing reads them."""
    returned_bytes: int
    """The most that such arrays hold at one time."""


def plan_memory(calls: Sequence[Call], specs: Mapping[str, Spec], keep: Collection[str]) -> Layout:
    """Let tensors whose lives do not overlap share memory. Those in `keep` outlive the step."""
    last_read = {name: index for index, call in enumerate(calls) for name in call.op.writes}
    last_read |= {name: index for index, call in enumerate(calls) for name in call.op.values_read}
    last_read |= dict.fromkeys(keep, len(calls))
    last_view = _last_use_through_views(calls, last_read)

    arena = _Arena()
    offsets: dict[str, int] = {}
    ending: defaultdict[int, list[str]] = defaultdict(list)
    for call in calls:
        for name in call.op.writes:  # a view keeps a returned array alive by itself
            viewed = last_view.get(name, 0) if call.fills_buffers else 0
            ending[max(last_read[name], viewed)].append(name)
    releases: dict[int, list[str]] = {}
    owners: set[str] = set()
    returned = peak = 0
    for index, call in enumerate(calls):
        for position, name in enumerate(call.op.writes):
            donor = overwritable(call) if position == 0 else None
            if not call.fills_buffers:
                returned += specs[name].nbytes
            elif donor in owners and last_read[donor] == index > last_view.get(donor, -1):
                offsets[name] = offsets[donor]
                owners.symmetric_difference_update((donor, name))
            else:
                offsets[name] = arena.take(specs[name].nbytes)
                owners.add(name)
        peak = max(peak, returned)
        for name in ending[index]:
            if name in owners:
                arena.give_back(offsets[name], specs[name].nbytes)
            elif name not in offsets:
                releases.setdefault(index, []).append(name)
                returned -= specs[name].nbytes
    return Layout(offsets, arena.size, releases, peak)


def require_room(needed: int, specs: Mapping[str, Spec], device: Device) -> None:
    available = available_bytes(device)
    if needed > available:
        largest = sorted(specs.items(), key=lambda item: -item[1].nbytes)[:3]
        listed = ", ".join(f"{name!r} {spec} ({size_text(spec.nbytes)})" for name, spec in largest)
        raise InputError(
            f"needs {size_text(needed)} of memory, but {device} has {size_text(available)}; "
            f"its largest tensors are {listed}"
        )


def available_bytes(device: Device) -> float:
    if device.kind == "gpu":
        return float(device.xp.cuda.Device(device.index).mem_info[1])
    if os.name != "posix":
        return float("inf")
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits += (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    with contextlib.suppress(OSError, ValueError):  # only a container has a number here
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


def size_text(count: float) -> str:
    power = min((int(count).bit_length() - 1) // 10, 6)
    if power > 5:
        return "over 1 EiB"
    return f"{count / 1024**power:.1f} {'KMGTP'[power - 1]}iB" if power > 0 else f"{count:.0f} B"


def _last_use_through_views(calls: Sequence[Call], last_read: Mapping[str, int]) -> dict[str, int]:
    """A kernel that returns its outputs may return views, which keep its inputs in use."""
    last_view: dict[str, int] = {}
    for call in reversed(calls):
        if not call.fills_buffers:
            end = max((max(last_read[v], last_view.get(v, 0)) for v in call.op.writes), default=0)
            for name in call.op.values_read:
                last_view[name] = max(last_view.get(name, 0), end)
    return last_view


def overwritable(call: Call) -> str | None:
    """The input whose buffer the kernel is content to have as its first output's."""
    op, slot = call.op, call.kernel.overwrites
    if slot is None or op.outputs[0] != op.writes[0]:
        return None
    name = op.input_slots[slot][0]
    fits = call.specs[name] == call.specs[op.writes[0]]
    return name if fits and op.values_read.count(name) == 1 else None


class _Arena:
    """Best-fit allocation of offsets in a block that grows at its end."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # (length, start), sorted
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, nbytes: int) -> int:
        length = _aligned(nbytes)
        position = bisect.bisect_left(self._gaps, (length, 0))
        if position < len(self._gaps):
            start = self._gaps[position][1]
        else:
            start = self._start_of.get(self.size, self.size)
        end = self._remove(start) if start in self._end_of else start
        if end > start + length:
            self._add(start + length, end)
        self.size = max(self.size, start + length)
        return start

    def give_back(self, start: int, nbytes: int) -> None:
        end = start + _aligned(nbytes)
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        self._add(start, self._remove(end) if end in self._end_of else end)

    def _add(self, start: int, end: int) -> None:
        bisect.insort(self._gaps, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        return end


def _aligned(nbytes: int) -> int:
    return (nbytes // _ALIGNMENT + 1) * _ALIGNMENT
