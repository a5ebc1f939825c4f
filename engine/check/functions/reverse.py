"""Reverse mode: a function's gradients, and then its contracts."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ....kernels.arrays import Array
from ..closeness import Results
from ..frameworks.layout import conjugated
from ..numeric.method import check_arrays
from ..numeric.subject import Backward
from ..replay.base import Uninterpretable, Unreplayable
from ..report import Contract, Diagnosis, InputReport, Report, Verdict
from ..verdict import obstructed, stop_in
from .function_contracts import FunctionContracts
from .modes import Request, placed
from .reference import ReferenceCheck
from .replayed import ZERO_WOULD_PASS

CONJUGATE = "a conjugate is missing or extra, as in another framework's convention"
NO_ROOM = "the formula passes, but its contracts ran out of memory"


def check_reverse(request: Request) -> Report:
    function, reference, options = request.function, request.reference, request.options
    contracts, unchecked = list[Contract](), list[str]()
    comparison = reference and ReferenceCheck(function, reference, request.seed)
    replayed = request.replayed
    if comparison:
        contracts.append(comparison.forward())
    if comparison and comparison.gradients:
        reports = comparison.reports(options)
        if replayed and (sharper := replayed.against(comparison.reference, reports)):
            reports = sharper
            contracts = [replace(contracts[0], problem="")] if replayed.has_tf32 else contracts
    else:
        reports = _with_outputs_off_the_tape(request, _without_a_reference(request))
        unchecked += ["gradients against the reference"] if comparison else []
    reports = [_if_unreached(request, k, report) for k, report in zip(function.wrt, reports)]
    contracts += replayed.contracts() if replayed and options.contracts else ()

    verdicts = {report.verdict for report in reports}
    # Where nothing passed, forward may be random, which would break every contract.
    is_sound = Verdict.PASS in verdicts and Verdict.FAIL not in verdicts
    fits = True
    if options.contracts:
        try:
            terms = FunctionContracts(
                function, request.seed, options, replayed.zeros if replayed else None
            )
            contracts += terms.tried(options) if is_sound else terms.causes(options)
        except MemoryError:
            fits = False
    unchecked += [] if options.contracts and is_sound and fits else ["contracts"]
    rows = (placed(function, k, report) for k, report in zip(function.wrt, reports))
    report = replace(Report.of(rows).under(contracts), unchecked=tuple(unchecked))
    if report and not fits:
        return replace(report, verdict=Verdict.INCONCLUSIVE, reason=NO_ROOM)
    return report


def first_failure(request: Request) -> Report | None:
    """In a number of calls that does not grow with that of the inputs."""
    function = request.function
    row = request.replayed.first_mistake() if request.replayed else None
    try:
        row = row or _differences(request, function.wrt, joint=True)[0]
    except Unreplayable:
        return None
    if not (row.verdict == Verdict.FAIL and row.witness):
        return None
    report = Report.of([placed(function, row.witness.input, row)], function.calls)
    report = report if request.options.trace else report.without_logs()
    return replace(report, unchecked=("each other input on its own", "contracts"))


def by_differences(request: Request, wrt: Sequence[int] = ()) -> list[InputReport]:
    function = request.function
    reports = _differences(request, wrt or function.wrt)
    return [_if_conjugated(request, k, row) for k, row in zip(wrt or function.wrt, reports)]


def _without_a_reference(request: Request) -> list[InputReport]:
    if request.replayed:
        return request.replayed.rows(partial(by_differences, request))
    return [
        _unreplayed(request, k, row)
        for k, row in zip(request.function.wrt, by_differences(request))
    ]


def _unreplayed(request: Request, k: int, row: InputReport) -> InputReport:
    function, why = request.function, request.unreplayed
    if row.verdict != Verdict.PASS or not why:
        return row
    if isinstance(why, Uninterpretable):
        return obstructed(row, "replay", str(why), request.options)
    is_blind = request.is_narrow_only and not row.resolution and function.inputs[k].size
    if is_blind and k not in function.unreached:
        return obstructed(row, "replay", ZERO_WOULD_PASS, request.options)
    return row


def _differences(
    request: Request, wrt: Sequence[int], backward: Backward | None = None, joint: bool = False
) -> Sequence[InputReport]:
    """Of the function's own backward, unless another is given."""
    function, replayed = request.function, request.replayed
    is_replayed = replayed and replayed.function is function and not backward
    function = replayed.probed if replayed and is_replayed else function
    return check_arrays(
        function.forward,
        function.inputs,
        backward or function.backward,
        request.seed,
        request.options,
        names=function.names,
        wrt=wrt,
        precision=function.emulated,
        joint=joint,
        wide=(replayed.wide.forward, replayed.wide.backward) if replayed and is_replayed else None,
        budget=request.budget,
    ).inputs


def _with_outputs_off_the_tape(request: Request, reports: list[InputReport]) -> list[InputReport]:
    """A detached statistic is ordinary. One that is an input's only way out is a lost gradient."""
    function = request.function
    if not (function.off_tape and function.unreached):
        return reports
    whole = function.with_every_output()
    lost = sorted(function.unreached)
    again = dict(zip(lost, _differences(replace(request, function=whole), lost)))
    mistake = f"{' or '.join(function.off_tape)} depends on it, but is off the tape"
    found = {k: _blamed(row, mistake) for k, row in again.items() if row.verdict == Verdict.FAIL}
    found |= {k: row for k, row in again.items() if stop_in(row.log)}
    return [found.get(k, report) for k, report in zip(function.wrt, reports)]


def _if_conjugated(request: Request, k: int, report: InputReport) -> InputReport:
    function = request.function
    kinds = [*(leaf.kind for leaf in function.signature.leaves), *function.output_kinds]
    count = len(function.inputs)
    if not (report.witness and any(kind.is_complex for kind in [kinds[k], *kinds[count:]])):
        return report

    def backward(*arrays: Array) -> Results:
        dys = (conjugated(a) if t.is_complex else a for a, t in zip(arrays[count:], kinds[count:]))
        found = function.backward(*arrays[:count], *dys)
        return [
            conjugated(g) if t.is_complex and g is not None else g for g, t in zip(found, kinds)
        ]

    (other,) = _differences(request, [k], backward)
    return _blamed(report, CONJUGATE) if other.verdict == Verdict.PASS else report


def _blamed(report: InputReport, mistake: str) -> InputReport:
    return replace(report, diagnosis=replace(report.diagnosis or Diagnosis(), mistake=mistake))


def _if_unreached(request: Request, k: int, report: InputReport) -> InputReport:
    function = request.function
    if k in function.unreached:
        report = replace(report, notes=(*report.notes, "its gradient is None, read as zero"))
    if report.verdict == Verdict.PASS and function.unreached >= set(function.wrt):
        reason = "no output depends on any input that is checked"
        report = obstructed(report, "tape", reason, request.options)
    return report
