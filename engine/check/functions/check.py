"""Checking one call of a function: its gradients, then its contracts."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ....kernels.arrays import module_of
from ....kernels.errors import located, printable, require, user_code
from ..numeric.method import check_arrays
from ..options import Options, UserFunction
from ..report import Contract, InputReport, Report, Verdict
from . import trees
from .function import Function
from .function_contracts import FunctionContracts
from .placement import device_for
from .reference import Comparison
from .signature import Signature, name_of, owner, within_reach

NEVER_CHECKED = ("second derivatives", "forward mode")


@dataclass(frozen=True)
class FunctionCheck:
    forward: UserFunction
    backward: UserFunction | None
    seed: int
    options: Options

    def run(self, inputs: Any) -> Report:
        automatic = self.backward is None
        args = trees.spread(inputs)
        if all(isinstance(value, float) for value in args):  # they cannot all be meant as settings
            args = tuple(map(np.asarray, args))
        kwargs = dict(self.options.kwargs or {})
        signature = Signature.of(self.forward, args, kwargs, merge=automatic)
        require(
            not automatic or signature.adapter.differentiates,
            "plain arrays need a backward: backward(*inputs, *dys)",
        )
        if not (wrt := self._wrt(signature)):
            return replace(Report.of([]), unchecked=NEVER_CHECKED)

        device, restore = device_for(signature, wrt), self._restorer(signature)
        try:
            # Probes leave domains and overflow by design.
            with (
                device.current(),
                np.errstate(all="ignore"),
                warnings.catch_warnings(action="ignore"),
            ):
                return self._report(Function(self.forward, self.backward, signature, wrt, restore))
        finally:
            restore()

    def _restorer(self, signature: Signature) -> Callable[[], None]:
        """What puts the generators, the modules and the user's own state back as they are now."""
        functions = self.forward, *trees.spread(self.options.reference)
        holders = (value for function in functions for value in within_reach(function).values())
        tensors = (leaf.tensor for leaf in signature.leaves)
        steps = signature.adapter.saved_state([*holders, *signature.values, *tensors])

        def restore() -> None:
            for step in steps:
                step()
            if self.options.reset:
                with user_code("reset"):
                    self.options.reset()

        return restore

    def _wrt(self, signature: Signature) -> list[int]:
        chosen = signature.chosen(self.options.wrt)
        if self.backward is None:
            return chosen
        leaves = signature.leaves
        positional = [k for k in chosen if any(path[0] == 0 for path in leaves[k].paths)]
        others = ", ".join(leaves[k].name for k in chosen if k not in positional)
        require(
            self.options.wrt is None or not others,
            f"wrt: backward returns gradients only for positional inputs, and not for {others}",
        )
        return positional

    def _report(self, function: Function) -> Report:
        options, contracts = self.options, list[Contract]()
        unchecked = list(_left_out(function))
        comparison = self._comparison(function)
        if comparison:
            contracts.append(comparison.forward())
        if comparison and comparison.gradients:
            reports = comparison.reports(options)
        else:
            reports = self._by_differences(function)
            unchecked += ["gradients against the reference"] if comparison else []
        reports = [_placed(function, k, report) for k, report in zip(function.wrt, reports)]

        verdicts = {report.verdict for report in reports}
        # Where nothing passed, forward may be random, which would break every contract.
        if options.contracts and Verdict.PASS in verdicts and Verdict.FAIL not in verdicts:
            declared = options.overwrites_dy
            may_overwrite_dy = not function.is_automatic if declared is None else declared
            contracts += FunctionContracts(function, self.seed, may_overwrite_dy).tried()
        else:
            unchecked.append("contracts")
        whole = Report.of(reports, function.calls).under(contracts)
        return replace(whole, unchecked=(*unchecked, *NEVER_CHECKED))

    def _by_differences(self, function: Function) -> list[InputReport]:
        report = check_arrays(
            function.forward,
            function.inputs,
            function.backward,
            self.seed,
            self.options,
            names=function.names,
            wrt=function.wrt,
            precision=function.carried,
        )
        return list(report.inputs)

    def _comparison(self, function: Function) -> Comparison | None:
        if self.options.reference is None:
            return None
        parts = trees.spread(self.options.reference)
        require(
            len(parts) in (1, 2) and all(map(callable, parts)),
            "reference must be a function, or a pair of them: (forward, backward)",
        )
        forward, backward = parts[0], parts[1] if len(parts) == 2 else None
        signature, adapter = function.signature, function.adapter
        if theirs := adapter.members(owner(forward)):
            signature = signature.moved_to(theirs, adapter.members(owner(self.forward)))
        with located("reference"):
            reference = Function(
                forward, backward, signature, function.wrt, function.restore, like=function
            )
        return Comparison(function, reference, self.seed, bool(backward) or adapter.differentiates)


def _placed(function: Function, k: int, report: InputReport) -> InputReport:
    """The report on leaf `k`, in the caller's terms."""
    if report.witness:
        position = function.signature.leaves[report.witness.input].position
        report = replace(report, witness=replace(report.witness, input=position))
    if k in function.unreached:
        report = replace(report, notes=(*report.notes, "its gradient is None, read as zero"))
    if report.verdict == Verdict.PASS and function.unreached >= set(function.wrt):
        reason = "no output depends on any input that is checked"
        report = replace(report, verdict=Verdict.INCONCLUSIVE, reason=reason)
    return report


def _left_out(function: Function) -> Iterator[str]:
    signature = function.signature
    for k, leaf in enumerate(signature.leaves):
        is_constant = not leaf.paths and not function.adapter.is_marked(leaf.tensor)
        if leaf.kind.is_float and k not in function.wrt and not is_constant:
            yield leaf.name
    for path, value in trees.leaves((signature.args, signature.kwargs)):
        is_array = isinstance(value, module_of(value).ndarray) and value.dtype.kind == "f"
        may_have_gradient = isinstance(value, float) and not function.is_automatic and not path[0]
        if (is_array or may_have_gradient) and not function.adapter.is_tensor(value):
            yield printable(f"{name_of(path)} (a constant {type(value).__name__})")
    for k, name in enumerate(function.output_names):
        if k not in function.kept:
            yield f"{name} (not differentiable)"
    if function.all_or_none and len(function.wrt) > 1:
        yield f"wanted subsets ({function.all_or_none} gives all its gradients or none)"
