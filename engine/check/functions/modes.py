"""What the checks of all modes share: what was asked, and the way back to the caller's terms."""

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import CodeType

from ....kernels.errors import UserCodeError, is_ours, printable
from ..budget import Budget
from ..frameworks.plain import Adapter
from ..options import Options
from ..pair import results_of
from ..precision import DOUBLE
from ..replay.base import Opaque, Unreplayable
from ..report import InputReport, Mode
from ..weights import random_dys
from .function import FunctionPair
from .replayed import Replayed

_COMPLEX = {"float32": "complex64", "float64": "complex128"}


@dataclass(frozen=True)
class Request:
    function: FunctionPair
    reference: FunctionPair | None
    seed: int
    options: Options
    budget: Budget
    replayed: Replayed | None = None
    unreplayed: Unreplayable | None = None
    """Why there is no replay, where the framework has them."""

    @classmethod
    def of(
        cls, function: FunctionPair, reference: FunctionPair | None, seed: int, options: Options
    ) -> "Request":
        """With a replay if there can be one, which also shows whether float64 is safe to pass."""
        budget = Budget(options, len(function.wrt) * len(options.asked_modes))
        request = cls(function, reference, seed, options, budget)
        is_needed = Mode.REVERSE in options.asked_modes or function.precision != DOUBLE
        if not (is_needed and function.adapter.can_replay):
            return request
        try:
            replayed = Replayed(function, seed, options, budget)
        except Unreplayable as why:
            return request.without_replay(why)
        except MemoryError:
            return request.without_replay(Opaque("a record of it does not fit in memory"))
        except UserCodeError:  # the check says so, unless it asks for no backward
            return request
        request = replace(request, replayed=replayed)
        return request._kept_narrow() if replayed.replay.has_kernels else request

    def without_replay(self, why: Unreplayable) -> "Request":
        request = replace(self, replayed=None, unreplayed=why)
        return request._kept_narrow() if isinstance(why, Opaque) else request

    def _kept_narrow(self) -> "Request":
        return replace(self, options=replace(self.options, widen=False))

    @property
    def is_narrow_only(self) -> bool:
        """Whether finite differences never get to run it in float64."""
        function = self.function
        is_kept_narrow = not self.options.widen or function.emulated is not None
        return is_kept_narrow and function.precision != DOUBLE

    @property
    def fallback(self) -> str:
        if not self.unreplayed or self.reference or self.function.precision == DOUBLE:
            return ""
        how = f" in {self.function.precision.name} alone" * self.is_narrow_only
        return f"checked by finite differences{how}, with no replay: {self.unreplayed}"


class Lacking(Exception):
    """The function does not have a mode, for the reason given."""


@contextlib.contextmanager
def lacking_as_such(function: FunctionPair) -> Iterator[None]:
    """Frameworks raise errors of any class and wording for a rule that nobody wrote.

    So what counts is where it was raised. Code that reverse mode never runs was written for this
    mode, and its error is a fault.
    """
    try:
        yield
    except UserCodeError as error:
        cause, written = error.__cause__, foreign_code_in(error, function.adapter)
        if not isinstance(cause, NotImplementedError) and written - _code_in_reverse(function):
            raise
        sentence = re.split(r"\.\s|\n", str(cause).strip())[0].rstrip(".")
        raise Lacking(printable(sentence or type(cause).__name__)) from cause


def foreign_code_in(error: UserCodeError, adapter: Adapter) -> set[CodeType]:
    """What was running when it was raised, and is not ours, the framework's or Python's."""
    frames = traceback.walk_tb((error.__cause__ or error).__traceback__)
    own = (sys.modules[adapter.package].__path__[0], "<frozen ", contextlib.__file__)
    codes = (frame.f_code for frame, _ in frames)
    return {c for c in codes if not (is_ours(c.co_filename) or c.co_filename.startswith(own))}


def _code_in_reverse(function: FunctionPair) -> set[CodeType]:
    seen, profiler = set[CodeType](), sys.getprofile()
    sys.setprofile(lambda frame, *_: seen.add(frame.f_code))
    try:
        with contextlib.suppress(UserCodeError):
            dys = random_dys(results_of(function.forward, function.inputs, "forward"), 0)
            results_of(function.backward, [*function.inputs, *dys], "backward")
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
    return seen


def placed(function: FunctionPair, k: int, report: InputReport) -> InputReport:
    """The report on leaf `k`, in the caller's terms."""
    leaf = function.signature.leaves[k]
    if report.witness:
        report = replace(report, witness=replace(report.witness, input=leaf.position))
    return _without_pairs(report) if leaf.kind.is_complex else report


def _without_pairs(report: InputReport) -> InputReport:
    """The checker saw a last axis of real and imaginary parts."""
    report = replace(
        report, shape=report.shape[:-1], dtype=_COMPLEX.get(report.dtype, report.dtype)
    )
    if report.diagnosis:
        report = replace(report, diagnosis=replace(report.diagnosis, where=None, error_map=None))
    if not (witness := report.witness):
        return report
    note = f"the witness is the {('real', 'imaginary')[witness.index[-1]]} part"
    indices = tuple(dict.fromkeys(index[:-1] for index in witness.indices))
    return replace(
        report,
        witness=replace(witness, index=witness.index[:-1], indices=indices),
        notes=(*report.notes, note) if witness.count == 1 else report.notes,
    )
