"""`vmap` of a function and of its backward, against a loop over the examples."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ....kernels.arrays import Array, module_of
from ....kernels.errors import UserCodeError, user_code
from ..closeness import Difference, Results, first_change, largest
from ..frameworks.plain import Tensor
from ..log import Entry, Status
from ..pair import copies, results_of
from ..reductions import ratio
from ..report import Contract, InputReport, Report, Witness
from ..verdict import COARSEST, claiming, judged, resolution_of
from ..weights import random_dys
from .modes import Lacking, Request, lacking_as_such, placed

SCALES = 1.0, 0.875, 0.625
"""The examples are the inputs times these, which keeps signs, zeros, ties and symmetry."""
CANCELLED = 16
"""What is left when terms cancel, in machine epsilons of those terms."""
OVER_DYS = "vmap of backward"


class LoopWitness(Witness):
    sides = "vmap gives", "a loop gives"


@dataclass(frozen=True)
class _Mapping:
    """Gradients with the examples on their first axis."""

    what: str
    mapped: Results
    looped: Results
    problem: str = ""
    """How the outputs differ."""


def check_batched(request: Request) -> Report:
    function, batch = request.function, _BatchedFunction(request)
    mappings, lacked = list[_Mapping](), dict[str, Lacking]()
    for what, run in batch.mappings():
        try:
            with lacking_as_such(function):
                mappings.append(run())
        except Lacking as why:
            lacked.setdefault(what, why)
    if not mappings:
        raise next(iter(lacked.values()))
    rows = (batch.report_on(k, mappings) for k in function.wrt)
    report = Report.of(map(partial(placed, function), function.wrt, rows))
    if any(mapping.what != OVER_DYS for mapping in mappings):
        problem = next((f"{t.what} changes {t.problem}" for t in mappings if t.problem), "")
        report = report.under([Contract("vmap matches a loop", problem)])
    return replace(report, unchecked=tuple(f"{what} ({why})" for what, why in lacked.items()))


class _BatchedFunction:
    def __init__(self, request: Request) -> None:
        self.function, self.options = request.function, request.options
        self.outputs = results_of(self.function.forward, self.function.inputs, "forward")
        self.xp = module_of(self.outputs[0])
        self.dys = [random_dys(self.outputs, request.seed + n) for n in range(len(SCALES))]

    def mappings(self) -> Iterator[tuple[str, Callable[[], _Mapping]]]:
        """A rule for `vmap` has a branch for each input that is mapped, and for each axis."""
        yield OVER_DYS, self._over_dys
        function = self.function
        passed = [k for k in function.wrt if not function.signature.leaves[k].is_member]
        choices = [(passed, False), (passed, True)] if passed else []
        choices += (([k], False) for k in passed if len(passed) > 1)
        for mapped, is_last in choices:
            yield "vmap of forward", partial(self._over_inputs, mapped, is_last)

    def report_on(self, k: int, mappings: Sequence[_Mapping]) -> InputReport:
        row, log = self.function.row(k), list[Entry]()
        for mapping in mappings:
            mapped, looped = mapping.mapped[k], mapping.looped[k]
            if mapped is None or looped is None or not looped.size:
                continue
            found = Difference(mapped, looped, allowed := self._allowance(k, mapping.looped))
            error = float(found.gaps.max())
            row = replace(
                row,
                max_abs_error=max(row.max_abs_error, error),
                max_rel_error=max(row.max_rel_error, ratio(error, largest(looped))),
            )
            entry = found.entry("vmap", f"{mapping.what} disagrees with a loop")
            if found.count:
                at = found.worst
                witness = LoopWitness(k, at[1:], float(mapped[at]), float(looped[at]), (at[1:],))
                return judged(replace(row, witness=witness), [*log, entry], self.options)
            entry = replace(entry, note=mapping.what)
            # A gradient may be no larger than what is left of cancelling terms.
            is_zero = largest(looped) <= allowed
            # Beside a larger gradient, a gap that is allowed may still be too wide for a pass.
            passing = (COARSEST / 2 + (self.options.accept or 0.0)) * largest(looped)
            seen = Difference(mapped, looped, min(allowed, passing)).resolution
            log.append(entry if is_zero else claiming(entry, seen))
        # Each mapping runs other code, so the coarsest speaks for all.
        coarsest = max((x for x in log if x.norm < math.inf), key=lambda x: x.norm, default=None)
        whole = Entry("all mappings", Status.ZERO, details=tuple(log))
        if coarsest:
            whole = claiming(replace(whole, status=Status.AGREES), resolution_of((coarsest,)))
        return judged(replace(row, notes=("compared with a loop",)), [whole], self.options)

    def _allowance(self, k: int, gradients: Results) -> float:
        """Half of the digits, or what is left where terms of the usual size cancel."""
        eps, slope = self.function.eps, max(map(largest, self.outputs))
        slope /= largest(self.function.inputs[k]) or math.inf
        usual = max(slope, *(largest(each) for each in gradients if each is not None))
        own = max(math.sqrt(eps), self.options.accept or 0.0) * largest(gradients[k])
        return max(own, CANCELLED * eps * usual)

    def _over_dys(self) -> _Mapping:
        function, adapter = self.function, self.function.adapter
        reached = [k for k in function.wrt if k not in function.unreached]
        mapped: list[Array | None] = [None] * len(function.inputs)
        with user_code(OVER_DYS), function.tensors(copies(function.inputs)) as tensors:
            _, pullback = adapter.differentiate(function.call, tensors, reached, again=True)
            found = reached and adapter.vmap(lambda dys: list(pullback(dys)))(
                function.dys(self._dys)
            )
            for k, gradients in zip(reached, found):
                mapped[k] = function.gradient(k, gradients)
        looped = [
            results_of(function.backward, [*function.inputs, *d], "backward") for d in self.dys
        ]
        return _Mapping(OVER_DYS, mapped, self._stacked(looped))

    def _over_inputs(self, mapped: Sequence[int], is_last: bool) -> _Mapping:
        function, adapter = self.function, self.function.adapter
        examples = [self._example(mapped, scale) for scale in SCALES]
        outputs = [results_of(function.forward, inputs, "forward") for inputs in examples]
        gradients = [
            results_of(function.backward, [*inputs, *dys], "backward")
            for inputs, dys in zip(examples, self.dys)
        ]
        leaves = list(function.signature.leaves)
        axes = {k: leaves[k].tensor.ndim * is_last for k in mapped}
        with adapter.settings(function.inputs):
            for k, axis in axes.items():
                stacked = self.xp.stack([inputs[k] for inputs in examples], axis)
                tensor = adapter.tensor(stacked.copy(), leaves[k].kind)
                leaves[k] = replace(leaves[k], tensor=adapter.as_class_of(tensor, leaves[k].tensor))

        def transform(tensors: Sequence[Tensor]) -> list[Tensor]:
            def one(example: Sequence[Tensor]) -> list[Tensor]:
                given = dict(zip(mapped, example))
                return function.call([given.get(k, tensor) for k, tensor in enumerate(tensors)])

            return adapter.vmap(one, -1 if is_last else 0)([tensors[k] for k in mapped])

        names = ", ".join(function.names[k] for k in mapped)
        what = f"vmap over the {'last' if is_last else 'first'} axis of {names}"
        batch = function.derived(transform, leaves)
        given, expected = results_of(batch.forward, batch.inputs, what), self._stacked(outputs)
        names_out = [function.output_names[k] for k in function.kept]
        problem = first_change(given, expected, names_out, eps=function.eps)
        if problem:
            return _Mapping(what, [None] * len(leaves), [None] * len(leaves), problem)
        found = list(results_of(batch.backward, [*batch.inputs, *self._dys], what))
        looped = self._stacked(gradients)
        for k in function.wrt:
            if k in axes:
                found[k] = self.xp.moveaxis(found[k], axes[k], 0)
            else:  # all the examples share it
                found[k], looped[k] = self.xp.stack([found[k]]), self.xp.sum(looped[k], 0)[None]
        return _Mapping(what, found, looped)

    def _example(self, mapped: Sequence[int], scale: float) -> list[Array]:
        """The inputs as they are, if the function refuses the scaled ones."""
        inputs = self.function.inputs
        scaled = [self.xp.asarray(x * scale) if k in mapped else x for k, x in enumerate(inputs)]
        try:
            outputs = results_of(self.function.forward, scaled, "forward")
        except UserCodeError:
            return inputs
        shapes = [[*map(self.xp.shape, each)] for each in (outputs, self.outputs)]
        return scaled if shapes[0] == shapes[1] else inputs

    @cached_property
    def _dys(self) -> list[Array]:
        return self._stacked(self.dys)

    def _stacked(self, examples: Sequence[Results]) -> list[Array]:
        return [None if each[0] is None else self.xp.stack(each) for each in zip(*examples)]
