"""How many calls, and how much time, the probes of one check may take."""

import time

from .options import Options

CALLS, SECONDS = 10_000, 120.0
"""The defaults, for each gradient that is checked."""


class OutOfBudget(Exception):
    pass


class Budget:
    """All inputs and modes of a check draw on one. The clock starts when it is made."""

    def __init__(self, options: Options, gradients: int) -> None:
        self.max_calls = options.max_calls or CALLS * gradients
        self.max_seconds = options.max_seconds or SECONDS * gradients
        self.calls, self._start = 0, time.monotonic()

    @property
    def left(self) -> dict[str, float]:
        """As keywords of `gradcheck`."""
        seconds = self.max_seconds - (time.monotonic() - self._start)
        return {"max_calls": self.max_calls - self.calls, "max_seconds": seconds}

    def require_room(self) -> None:
        if self.calls >= self.max_calls:
            raise OutOfBudget(f"the budget of {self.max_calls:,} calls ran out")
        if time.monotonic() - self._start >= self.max_seconds:
            raise OutOfBudget(f"the budget of {self.max_seconds:.3g} s ran out")
