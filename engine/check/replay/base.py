"""What a record of any framework can do."""

import contextlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ....kernels.arrays import Array, module_of, to_host
from ....kernels.errors import InputError, is_ours, printable
from ..closeness import Results
from ..frameworks.plain import Tensor
from ..precision import Precision

Trace = Callable[
    [list[Tensor], list[Tensor], Callable[[list[Tensor]], object]], list[Tensor | None]
]
"""Takes the inputs and the dys, shows the outputs to a callback, and returns wanted gradients."""
FEW = 16


class Unreplayable(InputError):
    """Says why a record is not whole, or cannot run in float64."""


class Opaque(Unreplayable):
    """Some of the work is done by code that cannot be seen into, and may not survive float64."""


class Uninterpretable(Opaque):
    """A Triton kernel uses something that only a GPU can do."""


@dataclass(frozen=True)
class Manner:
    """How to replay. By default every float is float64, and every decision is made anew."""

    keeps_decisions: bool = False
    """Whether masks and indices are those that the function's own types gave."""
    rounds: frozenset[str] = frozenset()
    """The ops, as `Replay.narrow_ops` names them, that round as they did."""
    nudge: int = 0
    """Unless 0, each narrow constant moves by all that its rounding may have lost: up if its rank
    among them has this bit, and else down."""

    def nudged(self, constant: Array, precision: Precision, among: Sequence[float]) -> Array:
        """Equal constants move alike, and short ones such as 0.5 are taken as exact."""
        if not self.nudge:
            return constant
        signs = np.where(np.searchsorted(among, abs(constant)) & self.nudge, 1, -1)
        half_units = np.ldexp(precision.eps / 4, np.frexp(constant)[1]) * np.sign(constant)
        return constant + np.where(is_inexact(constant, precision), signs * half_units, 0)


@dataclass(frozen=True)
class ReplayResult:
    outputs: Sequence[Array]
    gradients: Sequence[Array] = ()
    """One for each wanted input."""


class Replay(ABC):
    """Its arrays are on the host. `inputs` are those whose gradients are wanted."""

    has_kernels = has_decisions = False
    narrow_constants: Sequence[float] = ()
    """The magnitudes, in order, of those that were rounded before they were recorded."""
    precision: Precision
    """The coarsest type that it computes in."""
    narrow_ops: Sequence[str] = ()
    """Each op that rounds, with its file and line."""
    breaches: Mapping[str, str] = {}
    """The contracts on memory that its kernels were seen to break, once it has run."""

    @abstractmethod
    def run(
        self, inputs: Sequence[Array], dys: Sequence[Array] | None, manner: Manner
    ) -> ReplayResult:
        """The recorded forward and, with `dys`, the recorded backward."""

    @abstractmethod
    def derivative(
        self, inputs: Sequence[Array], dys: Sequence[Array], manner: Manner
    ) -> list[Array]:
        """Of the recorded forward alone, by automatic differentiation."""


@dataclass(frozen=True)
class Widened:
    """A replay as a pair of functions of all the inputs, for finite differences."""

    replay: Replay
    wrt: Sequence[int]
    count: int

    def forward(self, *arrays: Array) -> list[Array]:
        outputs = self.replay.run([to_host(arrays[k]) for k in self.wrt], None, Manner()).outputs
        return list(map(module_of(arrays[self.wrt[0]]).asarray, outputs))

    def backward(self, *arrays: Array) -> Results:
        inputs, dys = (
            [to_host(arrays[k]) for k in self.wrt],
            list(map(to_host, arrays[self.count :])),
        )
        found = dict(zip(self.wrt, self.replay.run(inputs, dys, Manner()).gradients))
        xp = module_of(arrays[self.wrt[0]])
        return [xp.asarray(found[k]) if k in found else None for k in range(self.count)]


def rounded_among(constant: Array, precision: Precision) -> set[float]:
    """Of a few numbers in a half-precision type, which were probably typed into the code."""
    if precision.eps < 1e-6 or np.size(constant) > FEW:
        return set()
    wide = np.asarray(constant).astype(np.float64)
    return set(abs(wide[is_inexact(wide, precision)]).tolist())


def is_inexact(constant: Array, precision: Precision) -> Array:
    """Whether it fills more than half of its type's digits, as one that was rounded does."""
    with np.errstate(invalid="ignore"):
        fraction = np.frexp(constant)[0] * 2.0 ** np.ceil(-np.log2(precision.eps) / 2)
        return np.isfinite(constant) & (fraction % 1 != 0)


def place(file: str, line: int) -> str:
    path, folder = Path(file), Path.cwd()
    return printable(f"{path.relative_to(folder) if path.is_relative_to(folder) else path}:{line}")


def users_line(framework: str) -> tuple[str, int]:
    """The innermost that is running, and is neither ours nor in the framework's folder."""
    frame, foreign = inspect.currentframe(), (framework, contextlib.__file__)
    while frame:
        file = frame.f_code.co_filename
        if not (is_ours(file) or file.startswith(foreign)):
            return file, frame.f_lineno
        frame = frame.f_back
    return "", 0
