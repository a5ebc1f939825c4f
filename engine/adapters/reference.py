"""Comparing a function, element by element, with a plain implementation of it in float64.

The allowance is measured: it is a multiple of the error that the reference itself makes in the
given type. One run's error at one element may be small by luck, so the reference runs at several
points a few roundings apart, and an element is allowed at least what its row or column shows.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from ...kernels import errors
from ...kernels.arrays import Array, module_of
from ...kernels.errors import UserCodeError
from ..check.contracts import Contract, Results, results_of
from ..check.reductions import count, dot, norm, quantile, ratio
from ..check.report import Diagnosis, Index, InputReport, Resolution, Verdict, Witness
from ..check.subject import is_float, is_ordinary
from ..check.survey import COARSEST
from .function import Function, dys_for, widened
from .plain import Kind

MULTIPLE = 4
POINTS = 8
CROWD = 32
"""A row or column with fewer elements says too little about its errors."""


class ReferenceWitness(Witness):
    def __str__(self) -> str:
        return (
            f"at {list(self.index)}: backward gives {self.analytic:.9g}, "
            f"the reference gives {self.numeric:.9g}"
        )


class _Standard:
    """One result of the reference in float64, and how far off a right one may be."""

    def __init__(self, exact: Array, eps: float) -> None:
        self.xp = module_of(exact)
        self.exact, self.eps = exact.astype(np.float64), eps
        self.worst = self.xp.zeros(exact.shape)
        self.bias = 0.0
        # Another order of summation costs float32 more than the reference's own shows.
        self.slack = min(1e-5, eps**0.5)

    def observe(self, rounded: Array, exact: Array) -> None:
        known = self.xp.isfinite(rounded - exact)
        error, exact = (self.xp.where(known, a, 0) for a in (rounded - exact, exact))
        self.worst = self.xp.maximum(self.worst, abs(error))
        self.bias = max(self.bias, abs(_factor(error, exact)))

    def allowance(self, exact: Array) -> Array:
        xp, worst = self.xp, self.worst
        shared = xp.quantile(worst, 0.99, method="higher")
        for axis, length in enumerate(worst.shape):
            if worst.size >= CROWD * length and worst.ndim > 1:
                others = tuple(k for k in range(worst.ndim) if k != axis)
                line = xp.quantile(worst, 0.99, axis=others, method="higher", keepdims=True)
                shared = xp.minimum(shared, line)
        measured = xp.maximum(xp.maximum(worst, shared), self.eps / 2 * abs(exact))
        return MULTIPLE * measured + self.slack * (abs(exact) + quantile(exact.reshape(-1), 0.5))

    def mismatch(self, given: Array, rounded: Array) -> Index | None:
        """Where an output is wrong. Unlike a gradient, it must share the reference's masks."""
        masked = ~is_ordinary(rounded) & (self.exact == self.exact)
        unmasked = masked & (abs(given) < abs(self.exact) / 2) & is_ordinary(given * 1.0)
        if count(unmasked):
            return _largest_at(unmasked)
        found = self.judge(given, rounded)
        return found.index if found.differs else None

    def judge(self, given: Array, rounded: Array) -> "_Finding":
        """Only where the reference, as `rounded`, still gives a number in the given type."""
        xp = self.xp
        known = xp.isfinite(self.exact) & is_ordinary(rounded)
        exact, given = (xp.where(known, a, 0).astype(np.float64) for a in (self.exact, given))
        error, allowed = given - exact, self.allowance(exact)
        excess = xp.where(error == 0, 0, abs(error) / allowed)
        excess = xp.where(excess == excess, excess, xp.inf)
        factor = _factor(error, exact)
        limit = MULTIPLE * self.bias + 2 * self.eps + self.slack
        index = _largest_at(excess)
        typical = quantile(exact.reshape(-1), 0.5)
        rest = error - factor * exact
        return _Finding(
            index,
            float(given[index]),
            float(exact[index]),
            wrong=count(excess > 1) / exact.size,
            factor=factor,
            is_biased=abs(factor) > limit,
            is_scaled=not count(~(abs(rest) <= allowed * max(1, abs(1 + factor)))),
            is_zero=norm(exact.reshape(-1)) <= 1e-3 * norm(allowed.reshape(-1)),
            resolution=Resolution(
                limit + abs(factor), ratio(quantile(allowed.reshape(-1), 0.5), typical)
            ),
            abs_error=float(abs(error).max()),
            rel_error=ratio(float(abs(error).max()), float(abs(exact).max())),
            left_out=count(~known),
        )


@dataclass(frozen=True)
class _Finding:
    index: Index
    """Of the element that is furthest beyond its allowance."""
    given: float
    exact: float
    wrong: float
    """The share of the elements that are beyond theirs."""
    factor: float
    """By how much the whole is too high, as a fraction."""
    is_biased: bool
    is_scaled: bool
    """Whether that factor explains every element."""
    is_zero: bool
    resolution: Resolution
    abs_error: float
    rel_error: float
    left_out: int

    @property
    def differs(self) -> bool:
        return self.wrong > 0 or (self.is_biased and not self.is_zero)

    @property
    def mistake(self) -> str | None:
        if not (self.is_biased and self.is_scaled):
            return None
        scale = f"{1 + self.factor:.{3 if abs(self.factor) > 0.01 else 7}g}"
        named = {"0": "the gradient is left at zero", "-1": "the sign is flipped"}
        return named.get(scale, f"a constant factor: it is {scale} times the right gradient")


class Comparison:
    """A function beside its reference, at the caller's inputs."""

    def __init__(self, function: Function, reference: Function, seed: int, gradients: bool) -> None:
        self.function, self.reference, self.gradients = function, reference, gradients
        self.rng = np.random.default_rng([seed, 0xEF])
        self.precision = function.precision
        self.outputs: Sequence[Array] = results_of(function.forward, function.inputs, "forward")
        self.dys = [self._leaning(*pair) for pair in zip(dys_for(self.outputs, seed), self.outputs)]
        self.rounded = self._run(function.inputs, self.dys, self.precision.name)
        exact = self._exact(function.inputs, self.dys)
        self.standards = [_Standard(result, self.precision.eps) for result in exact]
        self._observe(self.rounded, exact)
        for _ in range(POINTS - 1):
            with suppress(UserCodeError):  # the point has left the domain
                self._observe_nearby(exact)

    def forward(self) -> Contract:
        name = "forward matches the reference"
        names = [self.function.output_names[k] for k in self.function.kept]
        for what, given, rounded, standard in zip(
            names, self.outputs, self.rounded, self.standards
        ):
            if given.shape != rounded.shape:
                shapes = f"{list(given.shape)}, and the reference's {list(rounded.shape)}"
                return Contract(name, f"{what} has shape {shapes}")
            if given.size and (index := standard.mismatch(given, rounded)) is not None:
                value, exact = float(given[index]), float(standard.exact[index])
                values = f"{value:.9g}, and the reference's {exact:.9g}"
                return Contract(name, f"{what} at {list(index)} is {values}")
        return Contract(name)

    def reports(self, require: float | None) -> list[InputReport]:
        function, start = self.function, len(self.outputs)
        results_of(function.forward, function.inputs, "forward")  # backward may read what it saves
        gradients = results_of(function.backward, [*function.inputs, *self.dys], "backward")
        for k in self.reference.unreached - function.unreached:
            problem = f"the reference does not use {function.names[k]}, which forward does"
            errors.require(function.signature.leaves[k].paths, problem)
        return [
            self._report(k, gradients[k], rounded, standard, require)
            for k, rounded, standard in zip(
                function.wanted, self.rounded[start:], self.standards[start:]
            )
        ]

    def _report(
        self,
        k: int,
        given: Array | None,
        rounded: Array,
        standard: _Standard,
        require: float | None,
    ) -> InputReport:
        shape = self.function.inputs[k].shape
        failure = InputReport(self.function.names[k], shape, self.precision.name, Verdict.FAIL)
        if given is None:
            return replace(failure, reason="backward returned no gradient for it")
        if given.shape != shape:
            reason = f"the gradient has shape {list(given.shape)}, not {list(shape)}"
            return replace(failure, reason=reason)
        if not given.size:
            return replace(failure, verdict=Verdict.PASS, notes=("it has no elements",))

        found = standard.judge(given, rounded)
        notes = ["compared with the reference in float64"]
        if found.left_out:
            notes.append(f"left out elements that it has no number for: {found.left_out:,}")
        report = replace(
            failure,
            max_abs_error=found.abs_error,
            max_rel_error=found.rel_error,
            notes=tuple(notes),
        )
        if found.differs:
            return replace(
                report,
                reason="the gradient disagrees with the reference",
                witness=ReferenceWitness(k, found.index, found.given, found.exact, (found.index,)),
                diagnosis=Diagnosis(None if found.mistake else found.wrong, mistake=found.mistake),
            )
        if found.is_zero and found.left_out < given.size:
            notes.append("the gradient is zero, and so is the reference's")
            return replace(report, verdict=Verdict.PASS, notes=tuple(notes))
        seen, goal = found.resolution.factor, min(require or COARSEST, COARSEST)
        if found.is_zero:
            return replace(report, verdict=Verdict.INCONCLUSIVE, reason="no element is finite")
        reason = f"the resolution is {seen:.1e}, coarser than the required {goal:.1e}"
        if seen > goal:
            report = replace(report, verdict=Verdict.INCONCLUSIVE, reason=reason)
        else:
            report = replace(report, verdict=Verdict.PASS)
        return replace(report, resolution=found.resolution)

    def _leaning(self, dy: Array, y: Array) -> Array:
        """Mostly with the output's signs. Under a wholly random dy, a norm's mean term is tiny."""
        if not is_float(y):
            return dy
        xp = module_of(y)
        follows = xp.asarray(self.rng.random(y.shape) < 0.5)
        return xp.where(follows, xp.copysign(dy, y), dy)

    def _run(self, inputs: Sequence[Array], dys: Sequence[Array], dtype: str) -> list[Array]:
        """The reference's outputs, and then its wanted gradients."""
        reference, what = self.reference, f"the reference in {dtype}"
        results: list[Array] = list(results_of(reference.forward, inputs, what))
        if self.gradients and [y.shape for y in results] == [dy.shape for dy in dys]:
            dys = [dy.astype(y.dtype) for dy, y in zip(dys, results)]
            gradients = results_of(reference.backward, [*inputs, *dys], what)
            results += (self._checked(gradients, k) for k in reference.wanted)
        return [r if is_float(r) else r.astype(np.float64) for r in results]

    def _checked(self, gradients: Results, k: int) -> Array:
        gradient, name = gradients[k], self.function.names[k]
        fits = gradient is not None and gradient.shape == self.function.inputs[k].shape
        errors.require(fits, f"the reference gives no gradient of the shape of {name}")
        return gradient

    def _exact(self, inputs: Sequence[Array], dys: Sequence[Array]) -> list[Array]:
        return self._run(widened(inputs), dys, "float64")

    def _observe_nearby(self, exact_here: Sequence[Array]) -> None:
        function = self.function
        inputs = [
            self._nudged(x, leaf.kind) if k in function.wanted else x
            for k, (x, leaf) in enumerate(zip(function.inputs, function.signature.leaves))
        ]
        dys = list(map(self._nudged, self.dys, function.output_kinds))
        rounded = self._run(inputs, dys, self.precision.name)
        # float64 has no wider type, so there the error is how far a few roundings move a result.
        is_double = self.precision.name == "float64"
        self._observe(rounded, exact_here if is_double else self._exact(inputs, dys))

    def _observe(self, rounded: Sequence[Array], exact: Sequence[Array]) -> None:
        for standard, a, b in zip(self.standards, rounded, exact):
            if a.shape == b.shape == standard.exact.shape:
                standard.observe(a, b.astype(np.float64))

    def _nudged(self, array: Array, kind: Kind) -> Array:
        """A few roundings nearer to zero, at values that its type holds."""
        xp, adapter = module_of(array), self.function.adapter
        factors = xp.asarray(1 - 8 * self.precision.eps * self.rng.random(array.shape))
        moved = xp.asarray(array * factors).astype(array.dtype)
        with adapter.settings([moved]):
            return adapter.array(adapter.tensor(moved, kind))


def _largest_at(array: Array) -> Index:
    return tuple(map(int, np.unravel_index(int(array.argmax()), array.shape)))


def _factor(error: Array, exact: Array) -> float:
    """The multiple of `exact` that is nearest to `error`."""
    length = norm(exact.reshape(-1))
    return dot(error.reshape(-1), exact.reshape(-1) / length) / length if length else 0.0
