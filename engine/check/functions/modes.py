"""What the checks of all modes share: the question, and the way back to the caller's terms."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ....kernels.errors import UserCodeError, printable
from ..frameworks.plain import Adapter
from ..options import Options
from ..report import InputReport
from .function import Function

_COMPLEX = {"float32": "complex64", "float64": "complex128"}


@dataclass(frozen=True)
class Inquiry:
    function: Function
    reference: Function | None
    seed: int
    options: Options


class Lacking(Exception):
    """The function does not have a mode, for the reason given."""


@contextmanager
def lacking_as_such(adapter: Adapter) -> Iterator[None]:
    """Frameworks raise errors of any class for a rule that nobody wrote."""
    try:
        yield
    except UserCodeError as error:
        cause = error.__cause__
        if isinstance(cause, NotImplementedError) or re.search(adapter.lacking, str(cause)):
            sentence = re.split(r"\.\s|\n", str(cause).strip())[0].rstrip(".")
            raise Lacking(printable(sentence or type(cause).__name__)) from cause
        raise


def placed(function: Function, k: int, report: InputReport) -> InputReport:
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
