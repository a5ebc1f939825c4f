"""Forward mode: ⟨dy, jvp(d)⟩ against finite differences, for a few directions d at a time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ....kernels.arrays import Array, module_of, to_host
from ....kernels.errors import user_code
from ..closeness import first_change
from ..log import Entry, Status
from ..numeric.bounds import CHANCE
from ..numeric.method import EMPTY, check_arrays
from ..numeric.rows import region
from ..numeric.singular import AT_A_KINK, SAMPLED
from ..options import Options
from ..precision import is_ordinary
from ..reductions import count, quantile, thinned
from ..report import Contract, Diagnosis, InputReport, Report, Resolution, Verdict, Witness
from ..verdict import claiming, judged, stop_in, summary
from ..weights import random_weights
from .modes import Request, placed
from .subspace import Elements, Subspace, split

ONE_BY_ONE = 32
"""Up to this many elements each get a tangent of their own."""
BLOCKS = 8
"""A larger input gets one for each of this many blocks, and a wrong block is split again."""


class TangentWitness(Witness):
    sides = "forward mode gives", "finite differences give"


def check_forward(request: Request) -> Report:
    function, options = request.function, request.options
    check = _Tangents(request)
    reports = check.non_finite() or {k: check.report_on(k) for k in function.wrt}
    rows = (placed(function, k, judged(row, row.log, options)) for k, row in reports.items())
    report = Report.of(rows)
    if report and options.contracts and "linear tangents" not in options.waived:
        report = report.under([Contract("linear tangents", check.nonlinearity())])
    unchecked = ("forward mode against the reference",) if request.reference else ()
    return replace(report, unchecked=unchecked)


class _Tangents:
    def __init__(self, request: Request) -> None:
        self.request, self.function = request, request.function
        self.rng = np.random.default_rng([request.seed, 0xF0])
        self.directions = {k: self._weights(k) for k in self.function.wrt}
        self.together = self._tangents(self.directions)
        self.xp = module_of(self.together[0])
        self.finite = [self.xp.isfinite(tangent) for tangent in self.together]

    def report_on(self, k: int) -> InputReport:
        x = self.function.inputs[k]
        if not x.size and any(self.function.inputs[j].size for j in self.function.wrt):
            return replace(self._row(k, EMPTY), notes=(EMPTY.note,))
        if x.size and not any(count(mask) or not mask.size for mask in self.finite):
            reason = "the tangent of every output is NaN or infinite"
            return self._row(k, Entry("tangents", Status.OBSTACLE, reason=reason))
        if x.size <= ONE_BY_ONE:
            report = self._checked(k, Elements(self.function, k, slice(0, x.size), self.finite))
            return _failure_in(report, x, range(x.size)) if report.witness else report
        reports = []
        for weights in self.directions[k], self._weights(k), self._weights(k, relative=True):
            reports.append(self._by_blocks(k, weights, slice(0, x.size)))
            if reports[-1].verdict == Verdict.FAIL:
                return reports[-1]
        return _summed_up(reports, x, self.request.options)

    def non_finite(self) -> dict[int, InputReport]:
        """A failure on an output that is smooth and has no finite tangent, if there is one."""
        function = self.function
        for kept in self._each_without_a_tangent():
            alone = Subspace(function, self.directions, [slice(None)], kept)
            report = self._checked(function.wrt[0], alone)
            if report.witness and not math.isfinite(report.witness.analytic):
                j = next(j for j, mask in enumerate(kept) if count(mask))
                name = function.output_names[function.kept[j]]
                at = to_host(self.xp.argwhere(kept[j]))[0].tolist()
                reason = f"the tangent of {name} at {at} is not finite, though it is smooth there"
                k = min(function.wrt, key=lambda k: self._is_finite_alone(k, j, kept[j]))
                return {k: self._row(k, Entry("non-finite", Status.FAULT, reason=reason))}
            if stop := stop_in(report.log):
                return {k: self._row(k, stop) for k in function.wrt}
        return {}

    def nonlinearity(self) -> str:
        """The rest of the check gives one input a tangent at a time, and often of one sign."""
        zeros = {k: 0 * weights for k, weights in self.directions.items()}
        parts = [self._tangents(zeros | {k: -d}) for k, d in self.directions.items()]
        summed = [-sum(each) for each in zip(*parts)]
        expected = [self.xp.where(self.xp.isfinite(a), a, b) for a, b in zip(summed, self.together)]
        sizes = [sum(map(abs, each)) for each in zip(*parts)]
        function = self.function
        names = [f"the tangent of {function.output_names[k]}" for k in function.kept]
        found = first_change(self.together, expected, names, sizes, function.eps)
        return found and f"giving the tangents at once, with other signs, changes {found}"

    def _by_blocks(self, k: int, weights: Array, span: slice) -> InputReport:
        function, blocks = self.function, split(span, BLOCKS)
        x = function.inputs[k]
        if span.stop - span.start <= ONE_BY_ONE:
            report = self._checked(k, Elements(function, k, span, self.finite))
            return _failure_in(report, x, range(span.start, span.stop))
        report = self._checked(k, Subspace(function, {k: weights}, blocks, self.finite))
        if not report.witness:
            return report
        block = blocks[report.witness.index[0]]
        finer = self._by_blocks(k, weights, block)
        if finer.verdict != Verdict.FAIL and report.reason == AT_A_KINK:
            # The kinks of several elements can cancel.
            entry = Entry("blocks", Status.UNCLEAR, "", "it has many kinks")
            return self._row(k, replace(entry, details=(*report.log, *finer.log)))
        if finer.verdict != Verdict.FAIL:
            size = sum(blocks[i].stop - blocks[i].start for (i,) in report.witness.indices)
            finer = _failure_in(report, x, [each.start for each in blocks], size)
        is_everywhere = report.diagnosis and not report.diagnosis.where
        mistake = report.diagnosis.mistake if report.diagnosis and is_everywhere else None
        return replace(finer, diagnosis=Diagnosis(mistake=mistake))

    def _checked(self, k: int, subspace: Subspace) -> InputReport:
        function = self.function
        (report,) = check_arrays(
            subspace.forward,
            [*function.inputs, subspace.start],
            subspace.backward,
            int(self.rng.integers(2**31)),
            replace(self.request.options, require=None),
            names=[*function.names, function.names[k]],
            wrt=[len(function.inputs)],
            precision=function.emulated,
            budget=self.request.budget,
        ).inputs
        return replace(report, shape=function.inputs[k].shape)

    def _row(self, k: int, entry: Entry) -> InputReport:
        return judged(self.function.row(k), [entry], self.request.options)

    def _weights(self, k: int, relative: bool = False) -> Array:
        """At the tensor's scale, or in proportion to each element, which stays inside domains."""
        x = self.function.inputs[k].reshape(-1)
        sizes = abs(x) if relative else quantile(x[is_ordinary(x)], 0.5) or 1.0
        return module_of(x).where(is_ordinary(x), sizes * random_weights(self.rng, x.size, x), 0)

    def _tangents(self, directions: Mapping[int, Array]) -> list[Array]:
        inputs = self.function.inputs
        given = {
            k: d.reshape(inputs[k].shape).astype(inputs[k].dtype) for k, d in directions.items()
        }
        with user_code("forward mode"):
            return self.function.tangents(inputs, given)

    def _is_finite_alone(self, k: int, output: int, mask: Array) -> bool:
        tangent = self._tangents({k: self.directions[k]})[output]
        return bool(count(self.xp.isfinite(tangent) & mask))

    def _each_without_a_tangent(self) -> Iterator[list[Array]]:
        """Masks that keep one such output, for a sample of them."""
        for j, finite in enumerate(self.finite):
            for element in to_host(thinned(self.xp.flatnonzero(~finite), SAMPLED)).tolist():
                kept = [self.xp.zeros(mask.shape, bool) for mask in self.finite]
                kept[j].reshape(-1)[element] = True
                yield kept


def _failure_in(
    report: InputReport, x: Array, elements: Sequence[int], size: int = 0
) -> InputReport:
    """With the witness in `x`, given the element at which each coefficient starts."""
    if not (seen := report.witness):
        return report
    indices = seen.indices
    if len(elements) < x.size:
        flat = (elements[i] for (i,) in indices)
        indices = tuple(tuple(map(int, np.unravel_index(k, x.shape))) for k in flat)
    values = seen.analytic, seen.numeric
    return replace(
        report, witness=TangentWitness(0, indices[0], *values, indices, size or seen.count)
    )


def _summed_up(reports: Sequence[InputReport], x: Array, options: Options) -> InputReport:
    """From two level tangents and a relative one. An error hides from each by chance."""
    names = "level tangent", "level tangent", "relative tangent"
    parts = tuple(summary(name, r.log, options) for name, r in zip(names, reports))
    best = min(reports, key=lambda r: (r.verdict != Verdict.PASS, not r.resolution))
    whole = replace(summary("bound", best.log, options), details=parts, calls=0)
    if best.resolution:
        level = (r.resolution.norm if r.resolution else math.inf for r in reports[:2])
        norm, factor = CHANCE * max(level), best.resolution.factor
        whole = claiming(whole, Resolution(factor, norm * math.sqrt(x.size), norm))
    if best.verdict != Verdict.PASS and not stop_in(parts):
        whole = replace(whole, status=Status.OBSTACLE)
    elif best.verdict == Verdict.PASS and any(entry.status == Status.ZERO for entry in best.log):
        whole = replace(whole, status=Status.ZERO)
    unmoved = region(~is_ordinary(x).reshape(-1), [x], [best.name])
    best = replace(best, unmoved=unmoved, forward_calls=sum(r.forward_calls for r in reports))
    return judged(best, [whole], options)
