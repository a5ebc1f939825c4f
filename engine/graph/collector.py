"""Keeping Python's cycle collector out of work that builds many lasting objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MANY = 10_000


@contextmanager
def collector_paused() -> Iterator[None]:
    """Its passes over a growing graph free nothing, and took a third of a large net's set-up."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _MANY and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()  # straight to the oldest generation, which saves two passes
        if was_on:
            gc.enable()
