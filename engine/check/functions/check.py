"""Checking one call of a function, in each mode that was asked for."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ....kernels.arrays import module_of
from ....kernels.errors import InputError, located, printable, require, user_code
from ..options import Options, UserFunction
from ..patching import warnings_ignored
from ..replay.base import Uninterpretable, Unreplayable
from ..replay.kernels import each_configuration, kernels_on_the_cpu, launches_remembered
from ..report import Mode, Report, Verdict
from . import trees
from .batched import check_batched
from .function import FunctionPair
from .modes import Lacking, Request, lacking_as_such
from .placement import device_for
from .reverse import check_reverse
from .second import check_second
from .signature import CallSignature, name_of, owner, within_reach
from .tangents import check_forward

NAN_OUTPUTS = "the outputs that are NaN"
_TRANSFORMS = {Mode.FORWARD: check_forward, Mode.SECOND: check_second, Mode.BATCHED: check_batched}
_LISTED_IF_SKIPPED = Mode.REVERSE, Mode.SECOND, Mode.FORWARD
"""`vmap` is a transform and no derivative, so a report does not miss it."""


@dataclass(frozen=True)
class FunctionCheck:
    forward: UserFunction
    backward: UserFunction | None
    seed: int
    options: Options

    def run(self, inputs: Any) -> Report:
        try:
            with self.prepared(inputs) as function:
                if function is None:
                    return replace(Report.of([]), unchecked=self._skipped_modes())
                return self.report_on(function)
        except Uninterpretable as why:
            return Report(Verdict.INCONCLUSIVE, (), str(why))

    def run_configurations(self, inputs: Any) -> Report:
        """With each configuration of its autotuned kernels, up to the first that fails."""
        reports = []
        with closing(each_configuration()) as configurations:
            for chosen in configurations:
                report = self.run(inputs)
                named = "; ".join(f"{kernel} with {values}" for kernel, values in chosen.items())
                reports.append(replace(report, configuration=printable(named)))
                if report.verdict == Verdict.FAIL:
                    return reports[-1]
        return next((report for report in reports if not report), reports[0])

    @contextmanager
    def prepared(self, inputs: Any) -> Iterator[FunctionPair | None]:
        """None if there is nothing to differentiate. Afterwards all is as it was."""
        automatic = self.backward is None
        args = trees.spread(inputs)
        # They cannot all be meant as settings.
        if all(isinstance(value, float | complex) for value in args):
            args = tuple(map(np.asarray, args))
        kwargs = dict(self.options.kwargs or {})
        signature = CallSignature.of(self.forward, args, kwargs, merge=automatic)
        require(
            not automatic or signature.adapter.differentiates,
            "plain arrays need a backward: backward(*inputs, *dys)",
        )
        if not (wrt := self._wrt(signature)):
            yield None
            return

        device, restore = device_for(signature, wrt), self._restorer(signature)
        members = (leaf.tensor for leaf in signature.leaves if leaf.is_member)
        try:
            # Probes leave domains and overflow by design.
            with (
                device.current(),
                np.errstate(all="ignore"),
                warnings_ignored(),
                kernels_on_the_cpu(),
                launches_remembered(),
                signature.adapter.gradients_kept(members),
            ):
                yield FunctionPair(self.forward, self.backward, signature, wrt, restore)
        finally:
            restore()

    def _restorer(self, signature: CallSignature) -> Callable[[], None]:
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

    def _wrt(self, signature: CallSignature) -> list[int]:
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

    def report_on(self, function: FunctionPair) -> Report:
        return self.answer(Request.of(function, self._reference(function), self.seed, self.options))

    def answer(self, request: Request) -> Report:
        try:
            return self._answer(request)
        except Unreplayable as why:  # as under a dy for which backward would take another branch
            if not request.replayed:
                raise
            return self._answer(request.without_replay(why))

    def _answer(self, request: Request) -> Report:
        function = request.function
        parts, lacked = [], []
        for mode in self.options.asked_modes:
            try:
                parts.append(_in_mode(request, mode))
            except Lacking as why:
                if self.options.insists_on(mode):
                    raise InputError(f"{mode.topic} cannot be checked: {why}") from None
                lacked.append(f"{mode.topic} ({why})")
        whole = Report.of((row for part in parts for row in part.inputs), function.calls)
        whole = whole.under(contract for part in parts for contract in part.contracts)
        if whole and (doubts := [part.reason for part in parts if not part]):
            whole = replace(whole, verdict=Verdict.INCONCLUSIVE, reason=doubts[0])
        left_out = (what for part in parts for what in part.unchecked)
        unchecked = *_left_out(function), *left_out, *lacked, *self._skipped_modes()
        whole = replace(whole, unchecked=unchecked, unreplayed=request.fallback)
        return whole if self.options.trace else whole.without_logs()

    def _skipped_modes(self) -> tuple[str, ...]:
        return tuple(m.topic for m in _LISTED_IF_SKIPPED if m not in self.options.asked_modes)

    def _reference(self, function: FunctionPair) -> FunctionPair | None:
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
            return FunctionPair(
                forward, backward, signature, function.wrt, function.restore, like=function
            )


def _in_mode(request: Request, mode: Mode) -> Report:
    function = request.function
    if mode == Mode.REVERSE:
        return check_reverse(request)
    if not function.is_automatic:
        raise Lacking("an explicit backward is reverse mode only")
    if mode not in function.adapter.modes:
        raise Lacking(f"{function.adapter.name} has no such transform")
    with lacking_as_such(function):
        report = _TRANSFORMS[mode](request)
    return replace(report, inputs=tuple(replace(row, mode=mode) for row in report.inputs))


def _left_out(function: FunctionPair) -> Iterator[str]:
    signature = function.signature
    for k, leaf in enumerate(signature.leaves):
        is_constant = not leaf.paths and not function.adapter.is_marked(leaf.tensor)
        if leaf.kind.is_float and k not in function.wrt and not is_constant:
            yield leaf.name
    yield from (f"{tensor.name} (passed as it is)" for tensor in signature.opaque)
    for path, value in trees.leaves((signature.args, signature.kwargs)):
        is_array = isinstance(value, module_of(value).ndarray) and value.dtype.kind == "f"
        may_have_gradient = isinstance(value, float) and not function.is_automatic and not path[0]
        if (is_array or may_have_gradient) and not function.adapter.is_tensor(value):
            yield printable(f"{name_of(path)} (a constant {type(value).__name__})")
    for k, name in enumerate(function.output_names):
        if k not in function.kept:
            yield f"{name} (not differentiable)"
    if function.returns_nan:
        yield NAN_OUTPUTS
    if function.all_or_none and len(function.wrt) > 1:
        yield f"wanted subsets ({function.all_or_none} gives all its gradients or none)"
