"""Second derivatives: (x, dy) ↦ backward(x, dy), checked as a function of its own."""

from collections.abc import Sequence
from dataclasses import replace

from ..closeness import largest
from ..frameworks.plain import Tensor
from ..log import Entry, Status
from ..options import Options
from ..pair import results_of
from ..report import InputReport, Report
from ..verdict import judged
from ..weights import random_dys
from .function import FunctionPair
from .modes import Request, placed
from .reference import ReferenceCheck
from .reverse import by_differences
from .signature import Leaf


def check_second(request: Request) -> Report:
    function, reference = request.function, request.reference
    dys = _dy_leaves(function, request.seed)
    gradient, unchecked = _gradient_of(function, dys), list[str]()
    if reference and reference.is_automatic:
        comparison = ReferenceCheck(gradient, _gradient_of(reference, dys, gradient), request.seed)
        reports = comparison.reports(request.options)
    else:
        found = by_differences(replace(request, function=gradient))
        reports = [
            _unless_rounding(gradient, k, report, request.options)
            for k, report in zip(gradient.wrt, found)
        ]
        unchecked += ["second derivatives against the reference"] if reference else []
    rows = (placed(gradient, k, report) for k, report in zip(gradient.wrt, reports))
    return replace(Report.of(rows), unchecked=tuple(unchecked))


def _unless_rounding(
    gradient: FunctionPair, k: int, report: InputReport, options: Options
) -> InputReport:
    """A gradient whose terms cancel, as a saturated softmax's do, is all rounding."""
    if not (witness := report.witness):
        return report
    outputs = results_of(gradient.forward, gradient.inputs, "backward")
    rounding = gradient.precision.eps**0.75 * max(map(largest, outputs))
    if (
        not (abs(witness.analytic) + abs(witness.numeric)) * (largest(gradient.inputs[k]) or 1)
        < rounding
    ):
        return report
    reason = "it differs from finite differences only within the gradients' rounding"
    entry = Entry("differences", Status.OBSTACLE, reason=reason, details=report.log)
    return judged(gradient.row(k), [entry], options)


def _dy_leaves(function: FunctionPair, seed: int) -> list[Leaf]:
    """Their positions count on from the last input's."""
    arrays = random_dys(results_of(function.forward, function.inputs, "forward"), seed)
    with function.adapter.settings(arrays):
        dys = zip(function.kept, function.dys(arrays), function.output_kinds)
    first = 1 + max(leaf.position for leaf in function.signature.leaves)
    return [
        Leaf(f"dy of {function.output_names[k]}", position, dy, kind, is_member=False)
        for position, (k, dy, kind) in enumerate(dys, first)
    ]


def _gradient_of(
    function: FunctionPair, dys: Sequence[Leaf], like: FunctionPair | None = None
) -> FunctionPair:
    count = len(function.inputs)

    def gradient(tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = list(tensors[:count])
        return function.adapter.vjp(function.call, inputs, function.wrt, tensors[count:])

    wrt = [*function.wrt, *range(count, count + len(dys))]
    names = [f"the gradient of {function.names[k]}" for k in function.wrt]
    return function.derived(gradient, [*function.signature.leaves, *dys], wrt, like, names)
