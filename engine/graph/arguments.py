"""An op's arguments, in either of the forms that a file may use."""

import itertools
from collections.abc import Sequence
from typing import Any

from ...kernels.attributes import convert
from ...kernels.declaration import Slot
from ...kernels.errors import InputError, located, require, unknown
from .op import EMPTY, Arguments, format_of


def read_arguments(
    side: str, slots: Sequence[Slot], given: Any, offsets: Any, *, of_grad_op: bool
) -> Arguments:
    """The variables in each slot. `side` is "input" or "output", and `offsets` is its format."""
    with located(f"{side}s"):
        given = convert(given, list[str] | dict[str, Any])
    if offsets is not None:
        with located(f"{side}_format"):
            offsets = convert(offsets, list[int])
            _check_format(offsets, slots)

    if isinstance(given, dict):
        by_slot = _by_slot(side, slots, given)
        if offsets not in (None, format_of(by_slot)):
            raise InputError(f"{side}_format is {offsets}, but the slots give {format_of(by_slot)}")
    else:
        offsets = offsets or _implied_format(side, slots, len(given))
        if offsets[-1] != len(given):
            raise InputError(
                f"{side}_format {offsets} must end at {len(given)}, the number of {side}s"
            )
        spans = zip(slots, itertools.pairwise(offsets))
        by_slot = {slot.name: tuple(given[start:stop]) for slot, (start, stop) in spans}
    return {slot.name: _checked(side, slot, by_slot[slot.name], of_grad_op) for slot in slots}


def _check_format(offsets: list[int], slots: Sequence[Slot]) -> None:
    require(
        len(offsets) == len(slots) + 1,
        f"{offsets} must have {len(slots) + 1} entries, one more than the slots ({_names(slots)})",
    )
    require(offsets[0] == 0, f"{offsets} must start at 0")
    require(offsets == sorted(offsets), f"{offsets} must never fall")


def _by_slot(side: str, slots: Sequence[Slot], given: dict[str, Any]) -> Arguments:
    by_slot: dict[str, tuple[str, ...]] = {slot.name: () for slot in slots}
    if strays := [unknown(f"{side} slot", key, by_slot) for key in given if key not in by_slot]:
        raise InputError(*strays)
    for key, entry in given.items():
        with located(f"{side} slot {key!r}"):
            names = convert(entry, str | list[str])
        by_slot[key] = (names,) if isinstance(names, str) else tuple(names)
    return by_slot


def _implied_format(side: str, slots: Sequence[Slot], count: int) -> list[int]:
    """One name to a slot, as far as the list goes, and any surplus to the variadic slot."""
    variadic = [slot for slot in slots if slot.variadic]
    if len(variadic) > 1:
        raise InputError(
            f"{side}s in a flat list need an {side}_format, as {_names(variadic)} are all variadic"
        )
    surplus = max(0, count - len(slots))
    if surplus and not variadic:
        raise InputError(f"has {count} {side}s, but only the slots {_names(slots)}")
    sizes = (1 + surplus * slot.variadic for slot in slots)
    return [min(offset, count) for offset in itertools.accumulate(sizes, initial=0)]


def _checked(side: str, slot: Slot, names: tuple[str, ...], of_grad_op: bool) -> tuple[str, ...]:
    if len(names) > 1 and not slot.variadic:
        raise InputError(f"{side} slot {slot.name!r} takes one variable, not {len(names)}")
    if "" in names:
        raise InputError(f"{side} slot {slot.name!r} holds an empty name")
    holds_places = of_grad_op and (side == "output" or slot.reads == "nothing")
    if names == (EMPTY,) and slot.optional and not holds_places:
        return ()
    if not (names or slot.optional or holds_places) or (EMPTY in names and not holds_places):
        raise InputError(f"{side} slot {slot.name!r} needs a variable")
    return names


def _names(slots: Sequence[Slot]) -> str:
    return ", ".join(slot.name for slot in slots)
