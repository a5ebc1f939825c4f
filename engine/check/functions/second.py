"""Second derivatives: (x, dy) ↦ backward(x, dy), checked as a function of its own."""

from collections.abc import Sequence
from dataclasses import replace

from ..frameworks.plain import Tensor
from ..pair import results_of
from ..report import Report
from ..weights import random_dys
from .function import Function
from .modes import Inquiry, placed
from .reference import Comparison
from .reverse import by_differences
from .signature import Leaf


def check_second(inquiry: Inquiry) -> Report:
    function, reference = inquiry.function, inquiry.reference
    dys = _dy_leaves(function, inquiry.seed)
    gradient, unchecked = _gradient_of(function, dys), list[str]()
    if reference and reference.is_automatic:
        comparison = Comparison(gradient, _gradient_of(reference, dys, gradient), inquiry.seed)
        reports = comparison.reports(inquiry.options)
    else:
        reports = by_differences(replace(inquiry, function=gradient))
        unchecked += ["second derivatives against the reference"] if reference else []
    rows = (placed(gradient, k, report) for k, report in zip(gradient.wrt, reports))
    return replace(Report.of(rows), unchecked=tuple(unchecked))


def _dy_leaves(function: Function, seed: int) -> list[Leaf]:
    """Their positions count on from the last input's."""
    arrays = random_dys(results_of(function.forward, function.inputs, "forward"), seed)
    with function.adapter.settings(arrays):
        dys = zip(function.kept, function.dys(arrays), function.output_kinds)
    first = 1 + max(leaf.position for leaf in function.signature.leaves)
    return [
        Leaf(f"dy of {function.output_names[k]}", position, dy, kind, lent=False)
        for position, (k, dy, kind) in enumerate(dys, first)
    ]


def _gradient_of(function: Function, dys: Sequence[Leaf], like: Function | None = None) -> Function:
    count = len(function.inputs)

    def gradient(tensors: Sequence[Tensor]) -> list[Tensor]:
        inputs = list(tensors[:count])
        return function.adapter.vjp(function.call, inputs, function.wrt, tensors[count:])

    wrt = [*function.wrt, *range(count, count + len(dys))]
    names = [f"the gradient of {function.names[k]}" for k in function.wrt]
    return function.derived(gradient, [*function.signature.leaves, *dys], wrt, like, names)
