"""What a watch has been asked for. Its child processes are asked the same."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from ....kernels.errors import require
from ..options import Options
from ..report import Mode
from ..steps.declarations import Declarations

MEMORY = 1.0
"""The default budget for copies of calls, in GB."""
STEP_MEMORY = 8.0
"""The default for a step's replay, in GB, unless that is over a third of the machine's."""


@dataclass(frozen=True)
class WatchSettings:
    declarations: Declarations = field(default_factory=Declarations)
    steps: int | None = None
    memory: float = MEMORY
    step_memory: float | None = None
    seed: int = 0
    require: float | None = None
    accept: float | None = None
    modes: Sequence[str] = ()
    """By default, those that the watched code takes."""
    strict: bool = False
    waive: Sequence[str] = ()
    max_calls: int | None = None
    max_seconds: float | None = None
    trace: bool = False
    repro: str = ""
    """A folder for failing calls."""
    replay: str = ""
    """A saved call, which alone is to be checked."""
    records: str = ""
    """A folder in which the ranks' records are to stay."""
    is_for_comparing: bool = False

    def __post_init__(self) -> None:
        steps, seed, memory = self.steps, self.seed, min(self.memory, self.step_memory or 0)
        require(steps is None or steps > 0, f"steps must be above 0, but is {steps}")
        require(seed >= 0, f"the seed must not be negative, but is {seed}")
        require(memory >= 0, f"memory must not be negative, but is {memory}")
        for contracts in self.waive, *self.declarations.waivers.values():
            Options(waive=contracts)
        assert self.options

    @property
    def options(self) -> Options:
        return Options(
            require=self.require,
            accept=self.accept,
            modes=self.modes or Mode.REVERSE,
            strict=self.strict,
            waive=self.waive,
            max_calls=self.max_calls,
            max_seconds=self.max_seconds,
            trace=self.trace,
        )

    @property
    def step_bytes(self) -> float:
        if self.step_memory is not None:
            return 1e9 * self.step_memory
        if not hasattr(os, "sysconf"):
            return 1e9 * STEP_MEMORY
        return min(1e9 * STEP_MEMORY, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 3)
