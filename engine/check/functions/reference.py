"""Comparing a function, element by element, with a plain implementation of it in float64."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ....kernels import errors
from ....kernels.arrays import Array, module_of
from ....kernels.errors import UserCodeError
from ..closeness import Results, largest
from ..frameworks.plain import TensorKind
from ..log import Entry, Status
from ..numeric.method import EMPTY
from ..numeric.rows import malformed
from ..options import Options
from ..pair import results_of
from ..precision import is_float, widened
from ..reductions import quantile, ratio
from ..report import Contract, Diagnosis, InputReport, Witness
from ..verdict import claiming, judged
from ..weights import random_dys
from .allowance import Allowance
from .function import FunctionPair

POINTS = 8
DISAGREES = "the gradient disagrees with the reference"
TOO_COARSE = "the reference is too coarsely rounded here to show a 10% error"


class ReferenceWitness(Witness):
    sides = "backward gives", "the reference gives"


class ReferenceCheck:
    """A function beside its reference, at the caller's inputs."""

    def __init__(self, function: FunctionPair, reference: FunctionPair, seed: int) -> None:
        self.function, self.reference = function, reference
        self.gradients = reference.adapter.differentiates or not reference.is_automatic
        self.rng = np.random.default_rng([seed, 0xEF])
        self.precision = function.precision
        self.outputs: Sequence[Array] = results_of(function.forward, function.inputs, "forward")
        self.dys = [
            self._leaning(*pair) for pair in zip(random_dys(self.outputs, seed), self.outputs)
        ]
        self.rounded = self._run(function.inputs, self.dys, self.precision.name)
        exact = self._exact(function.inputs, self.dys)
        sizes = [quantile(gradient.reshape(-1), 0.5) for gradient in exact[len(self.outputs) :]]
        typical = min(filter(None, sizes), default=0.0)
        self.allowances = [
            Allowance(result, self.precision.eps, typical if k >= len(self.outputs) else 0.0)
            for k, result in enumerate(exact)
        ]
        self._observe(self.rounded, exact)
        for _ in range(POINTS - 1):
            with suppress(UserCodeError):  # the point has left the domain
                self._observe_nearby(exact)

    def forward(self) -> Contract:
        name = "forward matches the reference"
        names = [self.function.output_names[k] for k in self.function.kept]
        for what, given, rounded, allowance in zip(
            names, self.outputs, self.rounded, self.allowances
        ):
            if given.shape != rounded.shape:
                shapes = f"{list(given.shape)}, and the reference's {list(rounded.shape)}"
                return Contract(name, f"{what} has shape {shapes}")
            if given.size and (index := allowance.mismatch(given, rounded)) is not None:
                value, exact = float(given[index]), float(allowance.exact[index])
                values = f"{value:.9g}, and the reference's {exact:.9g}"
                return Contract(name, f"{what} at {list(index)} is {values}")
        return Contract(name)

    def reports(self, options: Options) -> list[InputReport]:
        function, start = self.function, len(self.outputs)
        results_of(function.forward, function.inputs, "forward")  # backward may read what it saves
        gradients = results_of(function.backward, [*function.inputs, *self.dys], "backward")
        for k in self.reference.unreached - function.unreached:
            problem = f"the reference does not use {function.names[k]}, which forward does"
            errors.require(function.signature.leaves[k].paths, problem)
        return [
            self._report(k, gradients[k], rounded, allowance, options)
            for k, rounded, allowance in zip(
                function.wrt, self.rounded[start:], self.allowances[start:]
            )
        ]

    def _report(
        self, k: int, given: Array | None, rounded: Array, allowance: Allowance, options: Options
    ) -> InputReport:
        row = self.function.row(k)
        if fault := malformed(given, self.function.inputs[k]):
            return judged(row, [fault], options)
        if given is None or not given.size:
            return judged(replace(row, notes=(EMPTY.note,)), [EMPTY], options)

        found = allowance.deviation(given, rounded, options.accept or 0.0)
        difference, notes = found.difference, ["compared with the reference in float64"]
        if found.left_out:
            notes.append(f"left out elements that it has no number for: {found.left_out:,}")
        entry = replace(difference.entry("reference", ""), status=Status.AGREES)
        if found.differs:
            at = difference.worst
            values = float(difference.given[at]), float(difference.expected[at])
            diagnosis = Diagnosis(None if found.mistake else found.wrong, mistake=found.mistake)
            row = replace(row, witness=ReferenceWitness(k, at, *values, (at,)), diagnosis=diagnosis)
            entry = replace(entry, status=Status.FAULT, reason=DISAGREES)
        elif found.is_zero and found.left_out < given.size:
            notes.append("the gradient is zero, and so is the reference's")
            entry = replace(entry, status=Status.ZERO)
        elif found.is_zero:
            entry = Entry("reference", Status.UNCLEAR, reason="no element is finite")
        else:
            entry = claiming(replace(entry, reason=TOO_COARSE), found.resolution)
        error = float(difference.gaps.max())
        relative = ratio(error, largest(difference.expected))
        row = replace(row, max_abs_error=error, max_rel_error=relative, notes=tuple(notes))
        return judged(row, [entry], options)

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
            results += (self._checked(gradients, k) for k in reference.wrt)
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
            self._nudged(x, leaf.kind) if k in function.wrt else x
            for k, (x, leaf) in enumerate(zip(function.inputs, function.signature.leaves))
        ]
        dys = list(map(self._nudged, self.dys, function.output_kinds))
        rounded = self._run(inputs, dys, self.precision.name)
        # float64 has no wider type, so there the error is how far a few roundings move a result.
        is_double = self.precision.name == "float64"
        self._observe(rounded, exact_here if is_double else self._exact(inputs, dys))

    def _observe(self, rounded: Sequence[Array], exact: Sequence[Array]) -> None:
        for allowance, a, b in zip(self.allowances, rounded, exact):
            if a.shape == b.shape == allowance.exact.shape:
                allowance.observe(a, b.astype(np.float64))

    def _nudged(self, array: Array, kind: TensorKind) -> Array:
        """A few roundings nearer to zero, at values that its type holds."""
        xp, adapter = module_of(array), self.function.adapter
        factors = xp.asarray(1 - 8 * self.precision.eps * self.rng.random(array.shape))
        moved = xp.asarray(array * factors).astype(array.dtype)
        with adapter.settings([moved]):
            return adapter.array(adapter.tensor(moved, kind))
