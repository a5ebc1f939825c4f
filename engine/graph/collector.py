"""Keeping Python's cycle collector out of work that builds many lasting objects."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_MANY = 10_000
_pauses: list[None] = []


@contextmanager
def collector_paused() -> Iterator[None]:
    """Its passes over a growing graph free nothing, and took a third of a large net's set-up."""
    if not gc.isenabled():  # by the user, or by a pause that will end it
        yield
        return
    try:
        _pauses.append(None)
        gc.disable()
        yield
    finally:
        if gc.get_count()[0] > _MANY and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()  # straight to the oldest generation, which saves two passes
        gc.enable()
        del _pauses[-1:]


def _resume_in_child() -> None:
    """The thread that would have ended the pause is not there."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
